//! The box's heartbeat, its will and its goodbye, all on its one control topic.

use std::{sync::Arc, time::Duration};

use roost_client::{Client, Message, PublishError};
use roost_host::report;
use roost_program::service;
use roost_proto::{Digest, Encoding, Heartbeat, Name, Topic, Vital};
use roost_text::clipped;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout},
};

use super::{fit::fit, measures, temperature};
use crate::{
    Config,
    sensors::{Board, Kernel},
};

/// A refused heartbeat is logged again this often.
const REMINDER: Duration = Duration::from_secs(600);

/// What the dispatcher knows. A change other than to `running` is told at once.
#[derive(Clone, Debug, Default)]
pub(crate) struct Health {
    pub(crate) running: u32,
    pub(crate) problem: Option<String>,
    pub(crate) connections: u64,
    pub(crate) will_refused: bool,
    /// The broker refused the subscription to its commands.
    pub(crate) deaf: bool,
    pub(crate) courier_trouble: Option<String>,
    /// The broker has said that the login has this name now.
    pub(crate) new_name: Option<Name>,
}

impl Health {
    /// All that is wrong, the gravest first.
    fn problems(&self, config: &Config) -> Option<String> {
        let deaf = self
            .deaf
            .then(|| "the broker refuses its subscription to its commands".to_owned());
        let grave = [&self.problem, &config.mistake, &deaf]
            .into_iter()
            .flatten();
        let all: Vec<&str> = grave
            .chain(&config.notices)
            .chain(&self.courier_trouble)
            .map(|it| &**it)
            .collect();
        (!all.is_empty()).then(|| clipped(&all.join("; "), Heartbeat::MAX_PROBLEM_CHARS).into())
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Heart {
    pub(crate) name: Name,
    pub(crate) journal: String,
    pub(crate) instance: String,
}

impl Heart {
    fn bare(&self, status: Vital) -> Heartbeat {
        Heartbeat {
            v: Some(1),
            name: Some(self.name.clone()),
            status,
            instance: Some(self.instance.clone()),
            ..Heartbeat::default()
        }
    }

    fn message(&self, beat: &Heartbeat, config: &Config) -> Message {
        Message {
            expiry: Some(3 * config.heartbeat.0),
            ..Message::encoded(Topic::Heartbeat(self.name.clone()), Encoding::Json, beat)
        }
    }

    /// The will, or the last word of a clean stop.
    pub(crate) fn farewell(&self, status: Vital, config: &Config) -> Message {
        self.message(&self.bare(status), config)
    }

    fn beat(
        &self,
        config: &Config,
        health: &Health,
        kernel: &mut Kernel,
        board: &Board,
    ) -> Message {
        let uptime_ms = roost_store::clock::uptime_ms();
        let mut sensors = kernel.measure(uptime_ms);
        let further = board.add_to(&mut sensors, uptime_ms);
        let interval = config.heartbeat.0;
        let mut beat = Heartbeat {
            sensors,
            time: jiff::Timestamp::from_second(jiff::Timestamp::now().as_second()).ok(),
            interval_s: if interval.subsec_nanos() == 0 {
                Some(interval.as_secs().into())
            } else {
                serde_json::Number::from_f64(interval.as_secs_f64())
            },
            uptime_s: Some(uptime_ms as u64 / 1_000),
            load1: measures::load1(),
            mem_used_pct: measures::mem_used_pct(),
            disk_used_pct: measures::disk_used_pct("/".as_ref()),
            temp_c: temperature::of_cpu("/sys/class".as_ref()),
            running: Some(health.running),
            version: Some(env!("CARGO_PKG_VERSION").into()),
            journal: Some(self.journal.clone()),
            actions: (!config.has_mistake()).then(|| Digest::of(&config.describe())),
            features: Some(vec![Heartbeat::RENAME.into(), Heartbeat::LIVE.into()]),
            problem: health.problems(config),
            ..self.bare(Vital::Up)
        };
        fit(&mut beat, further);
        self.message(&beat, config)
    }

    /// The box calls itself healthy only once the broker has accepted a heartbeat.
    pub(crate) async fn keep_beating(
        self,
        client: Client,
        mut config: watch::Receiver<Arc<Config>>,
        mut health: watch::Receiver<Health>,
        mut board: watch::Receiver<Board>,
    ) {
        let mut kernel = Kernel::default();
        let mut reported = 0;
        let mut complained = None::<Instant>;
        loop {
            let now = health.borrow_and_update().clone();
            let current = config.borrow_and_update().clone();
            let next = Instant::now() + current.heartbeat.0;
            let beat = self.beat(&current, &now, &mut kernel, &board.borrow_and_update());
            match timeout(current.heartbeat.0, client.publish(beat)).await {
                Ok(Ok(_)) if now.will_refused => client.reconnect(),
                // It is tried again now and then, in case the grant has come back.
                Ok(Ok(_)) if now.deaf => {
                    service::set_status(
                        "not healthy: the broker refuses the subscription to this box's commands",
                    );
                    tokio::time::sleep(current.heartbeat.0).await;
                    client.reconnect();
                }
                Ok(Ok(_)) => {
                    let news = complained.take().is_some()
                        | (std::mem::replace(&mut reported, now.connections) != now.connections);
                    service::set_status(now.problems(&current).as_deref().unwrap_or("up"));
                    if news && now.problem.is_none() {
                        tracing::info!(
                            "up as `{}`: the broker accepts this box's heartbeats",
                            self.name
                        );
                    }
                }
                Ok(Err(error @ PublishError::Refused { .. }))
                    if complained.is_none_or(|at| at.elapsed() > REMINDER) =>
                {
                    let line = format!(
                        "the broker refused this box's heartbeat, so it shows as down: {}",
                        report::line(&error.explain())
                    );
                    complained = Some(Instant::now());
                    service::set_status(&line);
                    tracing::error!("{line}");
                }
                _ => {}
            }
            tokio::select! {
                () = sleep_until(next) => {}
                Ok(()) = health.changed() => {}
                Ok(()) = config.changed() => {}
                Ok(()) = board.changed() => {}
            }
        }
    }
}
