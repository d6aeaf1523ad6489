//! The box's own config, which is the only list of what may run on it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use roost_client::Profile;
use roost_host::{report::Hinted, settings};
use roost_proto::{ActionInfo, DEFAULT_INTERVAL, Name, builtin, time::Span};
use serde::Deserialize;

use crate::action::Action;

/// With their descriptions, that many fit the output of `info`.
const MAX_ACTIONS: usize = 200;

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
}

impl Default for Config {
    fn default() -> Self {
        Self {
            url: None,
            heartbeat: Span(DEFAULT_INTERVAL),
            courier: Vec::new(),
            join_file: None,
            actions: BTreeMap::new(),
        }
    }
}

impl Config {
    /// With no file, the box has the built-in actions only.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let config: Self = settings::load(path)?;
        (config.check().with_context(|| {
            format!("cannot use the config file {}", path.unwrap_or(Path::new("")).display())
        }))
        .hint("correct it; `roost-agent --check` tries a config without starting")?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        let allowed = Duration::from_millis(100)..=Duration::from_secs(3_600);
        ensure!(allowed.contains(&self.heartbeat.0), "`heartbeat` must be from 100ms to 1h");
        ensure!(self.actions.len() <= MAX_ACTIONS, "a box has at most {MAX_ACTIONS} actions");
        for (name, action) in &self.actions {
            name.check_unreserved()?;
            ensure!(!builtin::ALL.contains(&&**name), "`{name}` is built in; give your action another name");
            action.check().with_context(|| format!("in actions.{name}"))?;
        }
        let described = roost_proto::Encoding::Json.encode(&self.describe()).len();
        ensure!(
            described <= crate::output::HEAD_BYTES,
            "the actions' descriptions and arguments are too long for `info` to list"
        );
        Ok(())
    }

    pub fn describe(&self) -> BTreeMap<Name, ActionInfo> {
        self.actions.iter().map(|(name, action)| (name.clone(), action.describe())).collect()
    }
}
