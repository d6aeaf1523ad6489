//! The login that last worked, which keeps a box within reach when its config's `url` is lost or wrong.

use std::path::{Path, PathBuf};

use anyhow::Result;
use roost_agent::{Config, join};
use roost_client::Profile;
use roost_host::files;

/// A copy of the config's `url`, made once the broker has taken it.
const FILE: &str = "last-url.toml";

pub(crate) struct Fallback {
    data: PathBuf,
    last_url: Option<Profile>,
}

impl Fallback {
    pub(crate) fn load(data: &Path) -> Self {
        Self {
            data: data.into(),
            last_url: Profile::load(&data.join(FILE)).ok(),
        }
    }

    /// The login that the box is told to use. A config that cannot be read does not say that its `url` is gone.
    pub(crate) fn wanted(&self, config: &Config) -> Result<Option<Profile>> {
        let mut config = config.clone();
        if config.has_mistake() && config.url.is_none() {
            config.url.clone_from(&self.last_url);
        }
        Ok(join::login(&self.data, &config)?.or(self.last_url.clone()))
    }

    /// What to try in place of `wanted`, if that is a `url` in the config which has never worked.
    pub(crate) fn in_place_of(&self, wanted: &Profile, config: &Config) -> Option<Profile> {
        let worked = self
            .last_url
            .clone()
            .or_else(|| join::joined_login(&self.data).ok().flatten());
        worked.filter(|worked| config.url.as_ref() == Some(wanted) && worked != wanted)
    }

    /// Notes that the broker has taken a login.
    pub(crate) fn note_success(&mut self, login: &Profile, config: &Config) -> Result<()> {
        if self.last_url.as_ref() == Some(login) {
            return Ok(());
        } else if config.url.as_ref() == Some(login) {
            self.last_url = Some(login.clone());
            login.save(&self.data.join(FILE))?;
        } else if config.url.is_none() && !config.has_mistake() && self.last_url.take().is_some() {
            files::remove(&self.data.join(FILE))?;
        }
        Ok(())
    }
}
