//! Finding the login, and connecting with it.

use std::{io::ErrorKind, path::PathBuf};

use anyhow::{Context, Result, anyhow};
use roost_client::{Caller, Profile, Unanswered};
use roost_host::{files, report::Hinted};
use roost_proto::{
    needs::Component,
    verbs::{Page, Verb},
};

use crate::output::terminal;

/// The options that every command takes.
pub(crate) struct Session {
    pub(crate) profile: Option<PathBuf>,
    pub(crate) json: bool,
}

/// Where `ctl join` saves its login.
pub(crate) fn own_profile() -> PathBuf {
    files::user_config_dir("roost").join("ctl.toml")
}

impl Session {
    pub(crate) fn profile(&self) -> Result<Profile> {
        match self.profile_file()? {
            Some(file) => Profile::load(&file),
            None => Profile::from_environment()?.context("ctl has no login"),
        }
    }

    /// `None` if the login is in the environment.
    pub(crate) fn profile_file(&self) -> Result<Option<PathBuf>> {
        if self.profile.is_some() || Profile::from_environment()?.is_some() {
            return Ok(self.profile.clone());
        }
        let places = [
            own_profile(),
            files::user_data_dir("roost").join("admin.toml"),
            files::system_data_dir("roost").join("admin.toml"),
        ];
        let unreadable = |file: &PathBuf| {
            std::fs::File::open(file)
                .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
        };
        match (places.iter().find(|file| file.exists() && !unreadable(file)), places.iter().find(|file| unreadable(file))) {
            (Some(file), _) => Ok(Some(file.clone())),
            (None, Some(file)) => Err(anyhow!("this user may not read {}", file.display())
                .context("ctl has no login")
                .hint("use sudo; or get a login of your own: `sudo ctl enroll NAME --role admin`, then the line that it prints")),
            (None, None) => Err(anyhow!("there is no ROOST_URL, no {} and no broker's admin.toml", places[0].display())
                .context("ctl has no login")
                .hint("name one with --profile FILE, or run `ctl enroll NAME --role admin` on the broker's machine and paste its line here")),
        }
    }

    pub(crate) async fn connect(&self) -> Result<Caller> {
        let caller = Caller::connect(Component::Operator, &self.profile()?).await?;
        for warning in caller.connected.warnings.iter() {
            terminal::note(format!("warning: {warning}"));
        }
        Ok(caller)
    }

    /// Says that a change has been made.
    pub(crate) fn confirm(&self, json: serde_json::Value, text: String) {
        if self.json {
            terminal::json_lines([json])
        } else {
            terminal::say(text)
        }
    }

    pub(crate) async fn ask<V: Verb>(&self, request: &V) -> Result<V::Answer> {
        self.connect().await?.ask(request).await
    }
}

/// Asks for one page after another, and gives all their items.
pub(crate) async fn all_pages<V, T, C>(
    caller: &mut Caller,
    request: impl Fn(Option<C>) -> V,
) -> Result<Vec<T>, Unanswered>
where
    V: Verb<Answer = Page<T, C>>,
{
    let mut all = caller.try_ask(&request(None)).await?;
    while let Some(cursor) = all.next {
        let page = caller.try_ask(&request(Some(cursor))).await?;
        all.items.extend(page.items);
        all.next = page.next;
    }
    Ok(all.items)
}
