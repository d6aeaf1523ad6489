//! A sensor of the owner's: a program that a runner starts at intervals.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use roost_host::report;
use roost_proto::{
    Name, Scalar,
    sensor::{MAX_UNIT_CHARS, Reading, tidy},
};
use roost_text::time::Span;
use serde::Deserialize;
use tokio::time::timeout;

use super::{PATIENCE, printed};
use crate::{
    Runners,
    runner::wire::{Channel, Program, Sensed},
};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Sensor {
    run: Vec<String>,
    pub(super) every: Span,
    timeout: Span,
    dir: Option<PathBuf>,
    env: BTreeMap<String, Scalar>,
    user: Option<String>,
    pub(super) unit: Option<String>,
    pub(super) above: Option<f64>,
    pub(super) below: Option<f64>,
}

#[derive(Default)]
pub(super) struct LastRun {
    runner: Option<Channel>,
    code: i32,
}

impl Default for Sensor {
    fn default() -> Self {
        Self {
            run: Vec::new(),
            every: Span(Duration::from_secs(60)),
            // Nagios plugins give up by themselves after ten seconds, and say why.
            timeout: Span(Duration::from_secs(30)),
            dir: None,
            env: BTreeMap::new(),
            user: None,
            unit: None,
            above: None,
            below: None,
        }
    }
}

impl Sensor {
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            self.run.first().is_some_and(|it| !it.is_empty()),
            "`run` must list the program and its arguments"
        );
        ensure!(
            (1..=86_400).contains(&self.every.0.as_secs()),
            "`every` must be from 1s to 24h"
        );
        ensure!(
            (1..=3_600_000).contains(&self.timeout.0.as_millis()),
            "`timeout` must be more than 0, and at most 1h"
        );
        ensure!(
            self.unit
                .iter()
                .all(|it| it.chars().count() <= MAX_UNIT_CHARS),
            "`unit` has at most {MAX_UNIT_CHARS} characters"
        );
        ensure!(
            self.above
                .iter()
                .chain(&self.below)
                .all(|it| it.is_finite()),
            "`above` and `below` must be numbers"
        );
        ensure!(
            self.above
                .zip(self.below)
                .is_none_or(|(above, below)| below <= above),
            "with `below` over `above`, every value would be critical"
        );
        Ok(())
    }

    pub(crate) fn program(&self) -> Program {
        Program {
            argv: self.run.clone(),
            env: self
                .env
                .iter()
                .map(|(key, value)| (key.clone(), value.0.clone()))
                .collect(),
            dir: self.dir.clone().unwrap_or("/".into()),
            user: self.user.clone(),
            limit_ms: self.timeout.0.as_millis() as u64,
            reboots: false,
        }
    }

    /// The longest that one measurement takes.
    pub(super) fn patience(&self) -> Duration {
        self.timeout.0 + 2 * PATIENCE
    }

    /// Its main value, and further ones. It first waits until the last run is over.
    pub(super) async fn measure(
        &self,
        name: &Name,
        runners: Runners,
        last: &mut LastRun,
    ) -> (Reading, Vec<(Name, Reading)>) {
        if let Some(mut runner) = last.runner.take() {
            runner.receive::<()>().await;
        }
        let ask = async {
            let channel = last.runner.insert(runners.sense()?);
            channel.send(&(name, self.program())).await;
            let answer = timeout(self.patience(), channel.receive::<Sensed>()).await;
            answer.ok().flatten().context("its runner has not answered")
        };
        let reason = match ask.await {
            Ok(Sensed::Exited {
                code,
                stdout,
                stderr,
            }) => {
                // It could have a secret, so it stays on the box.
                if std::mem::replace(&mut last.code, code) != code
                    && code != 0
                    && !stderr.0.is_empty()
                {
                    let said = String::from_utf8_lossy(&stderr.0);
                    tracing::warn!(
                        "the sensor `{name}` has exited with {code}: {}",
                        tidy(&said, 500)
                    );
                }
                return printed::read(name, self, code, &stdout.0);
            }
            Ok(Sensed::TimedOut) => format!("it was killed at its time limit of {}", self.timeout),
            Ok(Sensed::Failed(why)) => why,
            Err(error) => report::line(&error),
        };
        (Reading::unknown(&reason), Vec::new())
    }
}
