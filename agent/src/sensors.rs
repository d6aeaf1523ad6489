//! The values in a heartbeat beyond its four measures. Whatever can be slow is measured beside the heartbeats.

mod disks;
mod kernel;
mod printed;
pub(crate) mod program;
mod services;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use roost_proto::{
    Name,
    sensor::{Reading, Readings},
};
use roost_store::clock::uptime_ms;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{MissedTickBehavior, interval},
};

pub(crate) use self::kernel::Kernel;
use self::program::Sensor;
use crate::Config;

/// Of listed disks and services.
const INTERVAL: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(5);

/// A path or a label as part of a name.
fn name_of(stem: &str, text: &str) -> Name {
    let words = text
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    let words = words.collect::<Vec<_>>().join("_").to_ascii_lowercase();
    let name = format!("{stem}_{}", if words.is_empty() { "root" } else { &words });
    Name::exact(&format!("{name:.0$}", Name::MAX_LEN)).expect("a stem is a name")
}

/// What is measured at intervals, by a task of its own.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Source {
    Disk(String),
    Service(String),
    Program(Name, Sensor),
}

impl Source {
    /// Of its main value.
    pub(crate) fn name(&self) -> Name {
        match self {
            Self::Disk(path) => name_of("disk", path),
            Self::Service(unit) => name_of("service", unit.trim_end_matches(".service")),
            Self::Program(name, _) => name.clone(),
        }
    }

    /// Fails unless each has a name that no other value has.
    pub(crate) fn check_names(sources: &[Self]) -> anyhow::Result<()> {
        let mut names: Vec<_> = kernel::NAMES.map(Name::known).into();
        for name in sources.iter().map(Self::name) {
            anyhow::ensure!(
                !names.contains(&name),
                "two sensors would be called `{name}`"
            );
            names.push(name);
        }
        let most = roost_proto::sensor::MAX_READINGS - kernel::NAMES.len();
        anyhow::ensure!(
            sources.len() <= most,
            "a box has at most {most} disks, services and sensors"
        );
        Ok(())
    }

    async fn keep_measuring(
        self,
        config: watch::Receiver<Arc<Config>>,
        board: watch::Sender<Board>,
    ) {
        let (every, patience) = match &self {
            Self::Program(_, sensor) => (sensor.every.0, sensor.patience()),
            _ => (INTERVAL, PATIENCE),
        };
        let name = self.name();
        let mut disk = disks::Watcher::default();
        let mut last_run = program::LastRun::default();
        // A change of state is told at once, and a new value with the next heartbeat.
        let post = |main: Reading, more| {
            let good_until =
                uptime_ms().saturating_add((every + patience + PATIENCE).as_millis() as i64);
            board.send_if_modified(|board| {
                let state = main.state;
                let before = board.0.insert(
                    name.clone(),
                    Measured {
                        main,
                        more,
                        good_until,
                    },
                );
                before.is_none_or(|it| it.main.state != state)
            });
        };
        // Its absence would read as an all-clear.
        post(Reading::unknown("it has not been measured yet"), Vec::new());
        let mut ticks = interval(every);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let (main, more) = match &self {
                Self::Disk(path) => (disk.measure(path).await, Vec::new()),
                Self::Service(unit) => (services::measure(unit).await, Vec::new()),
                Self::Program(name, sensor) => {
                    let runners = config.borrow().runners;
                    sensor.measure(name, runners, &mut last_run).await
                }
            };
            post(main, more);
        }
    }
}

#[derive(Clone, Debug)]
struct Measured {
    main: Reading,
    /// A Nagios plugin's further values.
    more: Vec<(Name, Reading)>,
    /// An uptime, which goes on while the box sleeps.
    good_until: i64,
}

/// The last that each source has given.
#[derive(Clone, Debug, Default)]
pub(crate) struct Board(BTreeMap<Name, Measured>);

impl Board {
    /// Adds its main values, and gives the further ones.
    pub(crate) fn add_to(&self, readings: &mut Readings, uptime: i64) -> Vec<(Name, Reading)> {
        let mut further = Vec::new();
        for (name, measured) in &self.0 {
            if uptime <= measured.good_until {
                readings.0.insert(name.clone(), measured.main.clone());
                further.extend(measured.more.iter().cloned());
            } else {
                readings
                    .0
                    .insert(name.clone(), Reading::unknown("its last value is too old"));
            }
        }
        further
    }
}

/// A reload leaves alone the sources that it has not changed.
pub(crate) async fn keep_measuring(
    mut config: watch::Receiver<Arc<Config>>,
    board: watch::Sender<Board>,
) {
    let mut tasks = JoinSet::new();
    let mut running: Vec<(Source, tokio::task::AbortHandle)> = Vec::new();
    loop {
        let sources = config.borrow_and_update().sensors.clone();
        for (source, task) in running.extract_if(.., |(source, _)| !sources.contains(source)) {
            task.abort();
            board.send_modify(|board| _ = board.0.remove(&source.name()));
        }
        while tasks.try_join_next().is_some() {}
        for source in sources {
            if running.iter().all(|(known, _)| *known != source) {
                let task =
                    tasks.spawn(source.clone().keep_measuring(config.clone(), board.clone()));
                running.push((source, task));
            }
        }
        if config.changed().await.is_err() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use roost_proto::sensor::State;

    use super::*;

    #[test]
    fn a_value_that_has_not_been_renewed_does_not_stand() {
        let name = Name::known("a");
        let measured = Measured {
            main: Reading::of_number(1.0, None),
            more: vec![(name_of("a", "/Var/LOG x"), Reading::default())],
            good_until: 10,
        };
        let board = Board([(name.clone(), measured)].into());
        let mut readings = Readings::default();
        assert_eq!(&*board.add_to(&mut readings, 10)[0].0, "a_var_log_x");
        assert_eq!(readings.0[&name].number(), Some(1.0));
        assert_eq!(board.add_to(&mut readings, 11), []);
        assert_eq!(
            (readings.0[&name].number(), readings.0[&name].state),
            (None, State::Unknown)
        );
    }
}
