//! One file of the config as it is written, and how the files add up.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use anyhow::{Context, Result, bail, ensure};
use roost_client::Profile;
use roost_host::{report::Hinted, settings};
use roost_proto::{Name, builtin, errand, owner::OwnerKey};
use roost_text::time::Span;
use serde::Deserialize;

use super::{CHECK_HINT, files::Files, ready::Choice};
use crate::{
    run::action::Action,
    sensors::{Source, program::Sensor},
    wake::Sleeper,
};

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Part {
    pub(super) url: Option<Profile>,
    pub(super) join_file: Option<PathBuf>,
    pub(super) owner_key: Option<OwnerKey>,
    pub(super) heartbeat: Option<Span>,
    pub(super) courier: Option<Vec<PathBuf>>,
    pub(super) actions: BTreeMap<Name, Action>,
    pub(super) files: Files,
    #[serde(rename = "use")]
    sets: Vec<String>,
    units: Vec<String>,
    containers: Vec<String>,
    wake: BTreeMap<Name, Sleeper>,
    disks: Vec<String>,
    services: Vec<String>,
    sensors: BTreeMap<Name, Sensor>,
}

impl Part {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let part: Self = settings::parse(text).hint(settings::HINT)?;
        check_actions(&part.actions).hint(CHECK_HINT)?;
        for (name, sensor) in &part.sensors {
            sensor
                .check()
                .with_context(|| format!("in sensors.{name}"))
                .hint(CHECK_HINT)?;
        }
        Ok(part)
    }

    /// Fails if it says who the box or its owner is.
    fn check_is_not_main(&self) -> Result<()> {
        let keys = [
            ("url", self.url.is_some()),
            ("join_file", self.join_file.is_some()),
            ("owner_key", self.owner_key.is_some()),
        ];
        match keys.into_iter().find(|&(_, is_set)| is_set) {
            Some((key, _)) => bail!("only the box's own agent.toml can set `{key}`"),
            None => Ok(()),
        }
    }

    pub(super) fn add_drop_in(&mut self, drop_in: Self) -> Result<()> {
        drop_in.check_is_not_main()?;
        ensure!(
            drop_in.heartbeat.is_none() && drop_in.courier.is_none(),
            "`heartbeat` and `courier` belong in agent.toml"
        );
        check_is_new(&self.actions, &drop_in.actions, "the action")?;
        check_is_new(&self.wake, &drop_in.wake, "the machine")?;
        check_is_new(&self.sensors, &drop_in.sensors, "the sensor")?;
        self.add(drop_in);
        Ok(())
    }

    pub(super) fn add_pushed(&mut self, mut pushed: Self) -> Result<()> {
        pushed.check_is_not_main()?;
        // It would shut out all further pushes.
        for name in [errand::PUSH_CONFIG, errand::SHOW_CONFIG, errand::UPGRADE] {
            ensure!(
                !pushed.actions.contains_key(name),
                "`{name}` is built in; give your action another name"
            );
        }
        let own_ready_made = self.ready_made()?;
        pushed
            .actions
            .retain(|name, _| !own_ready_made.contains_key(name));
        self.add(pushed);
        Ok(())
    }

    /// Lists are joined. Of all else, what is here already stays.
    fn add(&mut self, more: Self) {
        self.heartbeat = self.heartbeat.or(more.heartbeat);
        self.courier = self.courier.take().or(more.courier);
        self.files.add(more.files);
        self.sets.extend(more.sets);
        self.units.extend(more.units);
        self.containers.extend(more.containers);
        self.disks.extend(more.disks);
        self.services.extend(more.services);
        add_new(&mut self.sensors, more.sensors);
        add_new(&mut self.wake, more.wake);
        add_new(&mut self.actions, more.actions);
    }

    pub(super) fn sensors(&self) -> Result<Vec<Source>> {
        ensure!(
            self.disks.iter().all(|path| path.starts_with('/')),
            "each entry of `disks` must start with /"
        );
        let is_unit = |unit: &String| {
            !unit.is_empty() && !unit.contains(|c: char| c.is_whitespace() || "*?[".contains(c))
        };
        ensure!(
            self.services.iter().all(is_unit),
            "each entry of `services` must be one unit's name"
        );
        let disks = BTreeSet::from_iter(&self.disks)
            .into_iter()
            .cloned()
            .map(Source::Disk);
        let services = BTreeSet::from_iter(&self.services)
            .into_iter()
            .cloned()
            .map(Source::Service);
        let programs = self
            .sensors
            .iter()
            .map(|(name, sensor)| Source::Program(name.clone(), sensor.clone()));
        let sources: Vec<_> = disks.chain(services).chain(programs).collect();
        Source::check_names(&sources)?;
        Ok(sources)
    }

    pub(super) fn add_ready_made(&mut self) -> Result<()> {
        let ready_made = self.ready_made()?;
        add_new(&mut self.actions, ready_made);
        Ok(())
    }

    fn ready_made(&self) -> Result<BTreeMap<Name, Action>> {
        let choice = Choice {
            sets: &self.sets,
            units: &self.units,
            containers: &self.containers,
            wake: &self.wake,
        };
        let actions = choice.actions()?;
        check_actions(&actions)?;
        Ok(actions)
    }
}

fn check_actions(actions: &BTreeMap<Name, Action>) -> Result<()> {
    for (name, action) in actions {
        name.check_unreserved()?;
        ensure!(
            !builtin::ALL.contains(&&**name),
            "`{name}` is built in; give your action another name"
        );
        action
            .check()
            .with_context(|| format!("in actions.{name}"))?;
    }
    Ok(())
}

fn check_is_new<T>(known: &BTreeMap<Name, T>, more: &BTreeMap<Name, T>, kind: &str) -> Result<()> {
    match more.keys().find(|name| known.contains_key(*name)) {
        Some(name) => bail!("{kind} `{name}` is there a second time"),
        None => Ok(()),
    }
}

fn add_new<T>(known: &mut BTreeMap<Name, T>, more: BTreeMap<Name, T>) {
    for (name, value) in more {
        known.entry(name).or_insert(value);
    }
}
