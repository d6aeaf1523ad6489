//! The box's own config, which is the only list of what may run on it, and what its owner has pushed.

pub(crate) mod files;
mod part;
mod ready;
pub(crate) mod sources;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use roost_client::Profile;
use roost_host::report::{self, Hinted};
use roost_proto::{ActionInfo, DEFAULT_INTERVAL, Name, errand::MAX_CONFIG_BYTES, owner::OwnerKey};
use roost_text::time::Span;

pub use self::sources::Places;
use self::{files::Files, part::Part, sources::Sources};
use crate::{
    run::{action::Action, launch::Runners},
    sensors::Source,
};

/// With their descriptions, that many fit the output of `info`.
const MAX_ACTIONS: usize = 200;
const CHECK_HINT: &str = "correct it; `roost-agent --check` tries a config without starting";

#[derive(Clone, Debug)]
pub struct Config {
    /// For a box that has not joined with a token. `ROOST_URL` overrides it.
    pub url: Option<Profile>,
    pub(crate) heartbeat: Span,
    /// Where drives are mounted. The agent looks for a courier's drive in each, and two levels below.
    pub(crate) courier: Vec<PathBuf>,
    /// Where to look for a join token, beside the usual places.
    pub join_file: Option<PathBuf>,
    /// As the box's own file gives it. A token may have given one instead.
    pub(crate) owner_key: Option<OwnerKey>,
    pub(crate) actions: BTreeMap<Name, Action>,
    pub(crate) files: Files,
    pub(crate) sensors: Vec<Source>,
    /// Why the file cannot be used. No action runs meanwhile.
    pub(crate) mistake: Option<String>,
    /// What else the box's owner should hear about the file. It goes into the heartbeat.
    pub notices: Vec<String>,
    pub runners: Runners,
    pub places: Places,
    /// The name that the box has joined under, whatever the broker has called it since.
    pub joined_as: Option<Name>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            url: None,
            heartbeat: Span(DEFAULT_INTERVAL),
            courier: Vec::new(),
            join_file: None,
            owner_key: None,
            actions: BTreeMap::new(),
            files: Files::default(),
            sensors: Vec::new(),
            mistake: None,
            notices: Vec::new(),
            runners: Runners::default(),
            places: Places::default(),
            joined_as: None,
        }
    }
}

impl Config {
    /// With `agent.d/*.toml` beside it. With no file, the box has the built-in actions only.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        Self::load_from(Places {
            config: path.map(Into::into),
            ..Places::default()
        })
    }

    /// The same, with what the owner has pushed.
    pub fn load_from(places: Places) -> Result<Self> {
        let sources = Sources::read(&places, |_| Ok(()))?;
        let path = places
            .config
            .as_deref()
            .unwrap_or(Path::new(""))
            .display()
            .to_string();
        let config =
            Self::of(&sources).with_context(|| format!("cannot use the config file {path}"))?;
        Ok(Self { places, ..config })
    }

    /// Fails if no box could take this as its pushed config.
    pub fn check_pushed(text: &str) -> Result<()> {
        Self::of_own_and_pushed(&Sources::default(), Some(text)).map(drop)
    }

    /// A pushed config that no longer loads is left out, so that another can be pushed.
    pub(crate) fn of(sources: &Sources) -> Result<Self> {
        let mut own = Self::of_own_and_pushed(sources, None)?;
        let pushed = sources
            .trust
            .as_ref()
            .map(|trust| trust.config_for(own.owner_key.as_ref()));
        let failure = match pushed {
            Ok(None) => return Ok(own),
            Ok(text) => match Self::of_own_and_pushed(sources, text) {
                Ok(config) => return Ok(config),
                Err(error) => Self::cause_of(&error.context("")),
            },
            Err(unreadable) => unreadable.clone(),
        };
        own.notices
            .push(format!("its pushed config is not in force: {failure}"));
        Ok(own)
    }

    pub(crate) fn of_own_and_pushed(sources: &Sources, pushed: Option<&str>) -> Result<Self> {
        let mut own = Part::parse(&sources.main)?;
        for (file, text) in &sources.drop_ins {
            Part::parse(text)
                .and_then(|drop_in| own.add_drop_in(drop_in))
                .with_context(|| format!("in {file}"))?;
        }
        if let Some(text) = pushed {
            ensure!(
                text.len() as u64 <= MAX_CONFIG_BYTES,
                "a pushed config has at most {} KiB",
                MAX_CONFIG_BYTES >> 10
            );
            own.add_pushed(Part::parse(text)?)?;
        }
        Self::of_part(own).hint(CHECK_HINT)
    }

    fn of_part(mut part: Part) -> Result<Self> {
        part.add_ready_made()?;
        let config = Self {
            sensors: part.sensors()?,
            url: part.url,
            heartbeat: part.heartbeat.unwrap_or(Span(DEFAULT_INTERVAL)),
            courier: part.courier.unwrap_or_default(),
            join_file: part.join_file,
            owner_key: part.owner_key,
            actions: part.actions,
            files: part.files,
            ..Self::default()
        };
        config.check()?;
        Ok(config)
    }

    /// What can be had from a file that does not load: no actions, and each setting whose own line is right.
    /// The box then stays within reach, and says what is wrong.
    pub fn salvage(path: Option<&Path>, error: &anyhow::Error) -> Self {
        let text = path
            .and_then(|path| roost_host::files::read_text(path).ok())
            .unwrap_or_default();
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
            if let Ok(better) = Part::parse(&tried).and_then(Self::of_part) {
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
            files: Files::default(),
            sensors: Vec::new(),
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
