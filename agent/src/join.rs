//! Joining a broker with a token, and finding the login again afterwards.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use roost_client::{AskError, Failure, Profile};
use roost_courier::KeyOffer;
use roost_host::{files, report};
use roost_proto::Token;

use crate::Config;

const LOGIN_FILE: &str = "login.toml";
/// Under the package it is not believed, and root keeps its own.
pub const OWNER_DIR: &str = "owner";
pub(crate) const COURIER_KEY_FILE: &str = "courier.key";
/// Raspberry Pi OS mounts its boot partition at the first, and most others at the second.
const BOOT_DIRS: [&str; 2] = ["/boot/firmware", "/boot"];
/// Notepad adds the second `.txt`, and Windows hides it.
pub(crate) const JOIN_FILES: [&str; 2] = ["roost-join.txt", "roost-join.txt.txt"];
/// The longest pause between tries while the broker cannot be reached.
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// A refusal seldom passes, and each try is a line in the broker's log.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(600);

/// The box's login: `ROOST_URL`, or else the config's `url`, or else what it saved when it joined.
pub fn login(data: &Path, config: &Config) -> Result<Option<Profile>> {
    match Profile::from_environment()?.or(config.url.clone()) {
        None => joined_login(data),
        given => Ok(given),
    }
}

/// What it saved when it joined.
pub fn joined_login(data: &Path) -> Result<Option<Profile>> {
    let saved = data.join(LOGIN_FILE);
    saved.exists().then(|| Profile::load(&saved)).transpose()
}

/// A file with a join token, if there is one.
pub fn find_file(data: &Path, config: &Config) -> Option<PathBuf> {
    let usual = [data]
        .into_iter()
        .chain(BOOT_DIRS.map(Path::new))
        .flat_map(|dir| JOIN_FILES.map(|name| dir.join(name)));
    config
        .join_file
        .clone()
        .into_iter()
        .chain(usual)
        .find(|file| file.is_file())
}

/// Joins, and saves the login. With a token that this box has already joined with, it only gives that login.
pub async fn join(data: &Path, token: &Token) -> Result<Profile> {
    files::create_dir(data)?;
    let offer = KeyOffer::generate();
    let public = offer.public();
    let save_key = |theirs: Option<_>| {
        crate::keep_owner_of(token, &data.join(OWNER_DIR))?;
        match theirs {
            Some(theirs) => files::write(&data.join(COURIER_KEY_FILE), offer.agree(&theirs)?.0),
            None => Ok(()),
        }
    };
    roost_client::join(token, &data.join(LOGIN_FILE), Some(public), save_key).await
}

/// Whether a join failed only because the network or the broker is not there yet.
pub fn is_passing(error: &anyhow::Error) -> bool {
    error.is::<Failure>()
        || matches!(
            error.downcast_ref(),
            Some(AskError::NoAnswer | AskError::NoFleet)
        )
}

/// The tries at joining with a token in a file. They start afresh when the file's text changes.
#[derive(Default)]
pub struct FileTries {
    text: Option<String>,
    /// The end of the pause after the last try.
    due: Option<Instant>,
    pause: Duration,
    joined: bool,
    last_error: String,
}

impl FileTries {
    /// Joins and removes the file, if there is one and a try is due. An error is given only once in a row.
    pub async fn next(&mut self, data: &Path, config: &Config) -> Result<()> {
        let Some(file) = find_file(data, config) else {
            return Ok(());
        };
        let text = files::read_text(&file);
        if text.as_ref().ok() != self.text.as_ref() {
            *self = Self {
                text: text.as_ref().ok().cloned(),
                ..Self::default()
            };
        }
        if self.joined || self.due.is_some_and(|due| Instant::now() < due) {
            return Ok(());
        }
        match async { join(data, &text?.parse()?).await }.await {
            Ok(profile) => {
                tracing::info!("joined as `{}`", profile.name);
                self.joined = true;
                if let Err(error) = files::remove(&file) {
                    tracing::warn!("remove the join token yourself: {}", report::line(&error));
                }
                Ok(())
            }
            Err(error) => {
                self.pause = match is_passing(&error) {
                    true => (self.pause * 2).clamp(Duration::from_secs(1), MAX_PAUSE),
                    false => PAUSE_AFTER_REFUSAL,
                };
                self.due = Some(Instant::now() + self.pause);
                let before = std::mem::replace(&mut self.last_error, report::line(&error));
                if before == self.last_error {
                    return Ok(());
                }
                Err(error).with_context(|| format!("cannot use {}", file.display()))
            }
        }
    }
}
