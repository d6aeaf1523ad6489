//! The box's own config, which is the only list of what may run on it.

mod ready;
pub(crate) mod sources;

use std::{
    collections::BTreeMap,
    mem::take,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use roost_client::Profile;
use roost_host::{
    files,
    report::{self, Hinted},
    settings,
};
use roost_proto::{ActionInfo, DEFAULT_INTERVAL, Name, builtin};
use roost_text::time::Span;
use serde::Deserialize;

use self::{ready::Choice, sources::Sources};
use crate::{
    run::{action::Action, launch::Runners},
    wake::Sleeper,
};

/// With their descriptions, that many fit the output of `info`.
const MAX_ACTIONS: usize = 200;
const CHECK_HINT: &str = "correct it; `roost-agent --check` tries a config without starting";

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// For a box that has not joined with a token. `ROOST_URL` overrides it.
    pub url: Option<Profile>,
    pub(crate) heartbeat: Span,
    /// Where drives are mounted. The agent looks for a courier's drive in each, and two levels below.
    pub(crate) courier: Vec<PathBuf>,
    /// Where to look for a join token, beside the usual places.
    pub join_file: Option<PathBuf>,
    pub(crate) actions: BTreeMap<Name, Action>,
    /// These four become actions as the config is loaded.
    #[serde(rename = "use")]
    sets: Vec<String>,
    units: Vec<String>,
    containers: Vec<String>,
    wake: BTreeMap<Name, Sleeper>,
    /// Why the file cannot be used. No action runs meanwhile.
    #[serde(skip)]
    pub(crate) mistake: Option<String>,
    /// What else the box's owner should hear about the file. It goes into the heartbeat.
    #[serde(skip)]
    pub notices: Vec<String>,
    #[serde(skip)]
    pub runners: Runners,
}

/// A file in `agent.d`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct DropIn {
    #[serde(rename = "use")]
    sets: Vec<String>,
    units: Vec<String>,
    containers: Vec<String>,
    wake: BTreeMap<Name, Sleeper>,
    actions: BTreeMap<Name, Action>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            url: None,
            heartbeat: Span(DEFAULT_INTERVAL),
            courier: Vec::new(),
            join_file: None,
            actions: BTreeMap::new(),
            sets: Vec::new(),
            units: Vec::new(),
            containers: Vec::new(),
            wake: BTreeMap::new(),
            mistake: None,
            notices: Vec::new(),
            runners: Runners::default(),
        }
    }
}

impl Config {
    /// With `agent.d/*.toml` beside it. With no file, the box has the built-in actions only.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else {
            return Ok(Self::default());
        };
        let sources = Sources::read(path, |_| Ok(()))?;
        Self::of(&sources).with_context(|| format!("cannot use the config file {}", path.display()))
    }

    pub(crate) fn of(sources: &Sources) -> Result<Self> {
        let mut config: Self = settings::parse(&sources.main).hint(settings::HINT)?;
        let mut choice = Choice {
            sets: take(&mut config.sets),
            units: take(&mut config.units),
            containers: take(&mut config.containers),
            wake: take(&mut config.wake),
        };
        check_actions(&config.actions).hint(CHECK_HINT)?;
        for (file, text) in &sources.drop_ins {
            config
                .add_drop_in(text, &mut choice)
                .with_context(|| format!("in {file}"))?;
        }
        for (name, action) in choice.actions().hint(CHECK_HINT)? {
            config.actions.entry(name).or_insert(action);
        }
        config.check().hint(CHECK_HINT)?;
        Ok(config)
    }

    fn add_drop_in(&mut self, text: &str, choice: &mut Choice) -> Result<()> {
        let drop_in: DropIn = settings::parse(text).hint(settings::HINT)?;
        check_actions(&drop_in.actions).hint(CHECK_HINT)?;
        choice.sets.extend(drop_in.sets);
        choice.units.extend(drop_in.units);
        choice.containers.extend(drop_in.containers);
        add_new(&mut choice.wake, drop_in.wake, "the machine")?;
        add_new(&mut self.actions, drop_in.actions, "the action")
    }

    /// What can be had from a file that does not load: no actions, and each setting whose own line is right.
    /// The box then stays within reach, and says what is wrong.
    pub fn salvage(path: Option<&Path>, error: &anyhow::Error) -> Self {
        let text = path
            .and_then(|path| files::read_text(path).ok())
            .unwrap_or_default();
        let usable = |text: &str| {
            settings::parse::<Self>(text)
                .ok()
                .filter(|config| config.check().is_ok())
        };
        let mut config = Self::default();
        let mut kept = String::new();
        let top_level = text
            .lines()
            .take_while(|line| !line.trim_start().starts_with('['));
        for line in top_level
            .filter(|line| line.contains('=') && !line.trim_start().starts_with('#'))
            .take(32)
        {
            let tried = format!("{kept}{line}\n");
            if let Some(better) = usable(&tried) {
                config = better;
                kept = tried;
            }
        }
        let mistake = format!(
            "it runs no action, because its config has a mistake: {}",
            Self::cause_of(error)
        );
        Self {
            actions: BTreeMap::new(),
            mistake: Some(mistake),
            ..config
        }
    }

    /// An error of [`Config::load`] on one line, without the file's name. It is for the broker, so it has no value
    /// from the file, which could be a secret.
    pub fn cause_of(error: &anyhow::Error) -> String {
        let mut cause = report::layers(error)[1..].join(": ");
        // Text is quoted, and may have quotes in it. Serde has a number behind its type.
        if let Some((first, last)) = cause.find('"').zip(cause.rfind('"')) {
            cause.replace_range(first..=last, "\"…\"");
        }
        let number =
            regex_lite::Regex::new("(integer|floating point) `[^`]*`").expect("a valid pattern");
        number.replace_all(&cause, "$1").into_owned()
    }

    pub fn has_mistake(&self) -> bool {
        self.mistake.is_some()
    }

    /// The `ttl` of an action, if it exists and has one.
    pub(crate) fn ttl_of(&self, action: &Name) -> Option<Duration> {
        self.actions.get(action)?.ttl()
    }

    fn check(&self) -> Result<()> {
        let allowed = Duration::from_millis(100)..=Duration::from_secs(3_600);
        ensure!(
            allowed.contains(&self.heartbeat.0),
            "`heartbeat` must be from 100ms to 1h"
        );
        ensure!(
            self.actions.len() <= MAX_ACTIONS,
            "a box has at most {MAX_ACTIONS} actions"
        );

        let described = roost_proto::Encoding::Json.encode(&self.describe()).len();
        ensure!(
            described <= roost_proto::HEAD_BYTES,
            "the actions' descriptions and arguments are too long for `info` to list"
        );
        Ok(())
    }

    pub fn describe(&self) -> BTreeMap<Name, ActionInfo> {
        self.actions
            .iter()
            .map(|(name, action)| (name.clone(), action.describe()))
            .collect()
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

fn add_new<T>(known: &mut BTreeMap<Name, T>, more: BTreeMap<Name, T>, kind: &str) -> Result<()> {
    for (name, value) in more {
        let earlier = known.insert(name.clone(), value);
        ensure!(earlier.is_none(), "{kind} `{name}` is there a second time");
    }
    Ok(())
}
