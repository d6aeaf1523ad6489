//! `ctl user`. Passwords are made here, and only their hashes leave.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use roost_client::{Caller, Profile};
use roost_proto::{
    LoginName, Name, Secret, SecretHash,
    verbs::{self, User},
};
use serde_json::{Value, json};

use crate::{
    cli::UserTask,
    output::{table, terminal},
    session::{Session, all_pages},
};

/// 100,000 retained messages take 400 commits.
const CLEAR_PATIENCE: Duration = Duration::from_secs(120);

pub(crate) async fn run(session: &Session, task: UserTask) -> Result<()> {
    match task {
        UserTask::Add {
            name,
            role,
            password_stdin,
        } => add(session, name.folded(), role, Password::new(password_stdin)?).await?,
        UserTask::Passwd {
            name,
            password_stdin,
        } => set_password(session, name, Password::new(password_stdin)?).await?,
        UserTask::Role { name, role } => set_role(session, name, role).await?,
        UserTask::List => {
            let users = all_pages(&mut session.connect().await?, |after| verbs::Users {
                after,
            })
            .await?;
            table::print(
                session.json,
                &users,
                "there are no logins",
                ["NAME", "ROLE"],
                |User { name, role }| [name.into(), role.into()],
            );
        }
        UserTask::Remove {
            name,
            clear_retained,
        } => remove(session, &name, clear_retained).await?,
        UserTask::ClearRetained { name } => {
            let cleared = clear(&mut session.connect().await?, &name).await?;
            let json = json!({ "name": name, "cleared_retained": cleared });
            session.confirm(
                json,
                format!("cleared {cleared} retained messages of `{name}`"),
            );
        }
    }
    Ok(())
}

async fn remove(session: &Session, name: &LoginName, clear_retained: bool) -> Result<()> {
    let mut caller = session.connect().await?;
    let removed = caller.ask(&verbs::UserRemove { name: name.clone() }).await;
    removed.with_context(|| format!("cannot remove `{name}`"))?;
    let mut json = json!({ "name": name, "removed": true });
    let mut text = format!("removed the login `{name}`");
    if clear_retained {
        let cleared = clear(&mut caller, name)
            .await
            .with_context(|| format!("`{name}` is removed, but not its retained messages"))?;
        json["cleared_retained"] = cleared.into();
        text += &format!(", and cleared its {cleared} retained messages");
    } else if let Some(left @ 1..) = count_retained(&mut caller, name).await {
        terminal::note(format!(
            "its {left} retained messages stay; `ctl user clear-retained {name}` clears them"
        ));
    }
    session.confirm(json, text);
    Ok(())
}

async fn clear(caller: &mut Caller, name: &LoginName) -> Result<u64> {
    let request = verbs::ClearRetained {
        login: name.clone(),
    };
    let cleared = caller.ask_within(CLEAR_PATIENCE, &request).await;
    cleared
        .map_err(anyhow::Error::from)
        .with_context(|| format!("cannot clear the retained messages of `{name}`"))
}

/// `None` from an older broker, or for a role that may not ask.
async fn count_retained(caller: &mut Caller, name: &LoginName) -> Option<u64> {
    let request = verbs::Clients {
        login: Some(name.clone()),
        after: None,
    };
    let page = caller.ask(&request).await.ok()?;
    Some(page.items.first()?.used("retained_messages"))
}

struct Password {
    secret: Secret,
    hash: SecretHash,
}

impl Password {
    fn new(is_chosen: bool) -> Result<Self> {
        if !is_chosen {
            let secret = Secret::generate();
            return Ok(Self {
                hash: secret.hash(),
                secret,
            });
        }
        let typed = std::io::stdin()
            .lines()
            .next()
            .transpose()?
            .unwrap_or_default();
        ensure!(!typed.is_empty(), "the password on standard input is empty");
        Ok(Self {
            hash: roost_auth::hash::of_chosen(&typed)?,
            secret: Secret(typed),
        })
    }

    /// With the password, unless the person has chosen it.
    fn confirm(&self, session: &Session, profile: &Profile, user: &User, mut text: String) {
        let mut json: Value = json!(user);
        if !self.hash.is_chosen() {
            let url = profile.url_for(&user.name, &self.secret);
            let password = &self.secret.0;
            text += &format!(
                "\npassword: {password}\nurl:      {url}\nThe password is not shown again."
            );
            json["password"] = password.as_str().into();
            json["url"] = url.into();
        }
        session.confirm(json, text);
    }
}

async fn add(session: &Session, name: LoginName, role: Name, password: Password) -> Result<()> {
    name.check_unreserved()?;
    let request = verbs::UserAdd {
        name: name.clone(),
        role: role.clone(),
        hash: password.hash.clone(),
    };
    session
        .ask(&request)
        .await
        .with_context(|| format!("cannot add `{name}`"))?;
    let text = format!("added the login `{name}`, with the role `{role}`");
    password.confirm(session, &session.profile()?, &User { name, role }, text);
    Ok(())
}

async fn set_password(session: &Session, name: LoginName, password: Password) -> Result<()> {
    let profile = session.profile()?;
    let request = verbs::UserPasswd {
        name: name.clone(),
        hash: password.hash.clone(),
    };
    let user = session
        .ask(&request)
        .await
        .with_context(|| format!("cannot change the password of `{name}`"))?;
    let text = format!(
        "the login `{}` has a new password; its clients are locked out until they have it",
        user.name
    );
    password.confirm(session, &profile, &user, text);
    if let Some(file) = session
        .profile_file()?
        .filter(|_| user.name == profile.name)
    {
        Profile {
            password: password.secret,
            ..profile
        }
        .save(&file)?;
        terminal::note(format!("{} has it", file.display()));
    }
    Ok(())
}

async fn set_role(session: &Session, name: LoginName, role: Name) -> Result<()> {
    let request = verbs::UserRole {
        name: name.clone(),
        role,
    };
    let changed = session
        .ask(&request)
        .await
        .with_context(|| format!("cannot change the role of `{name}`"))?;
    let user = &changed.user;
    if let count @ 1.. = changed.ended_subscriptions {
        terminal::note(format!(
            "{count} of its subscriptions have ended, since the role does not allow them; messages that it may not read have left its queues"
        ));
    }
    if user.name.as_name().is_none() && &*user.role == "homeassistant" {
        terminal::note(
            "Home Assistant gets buttons only under a login whose name is made of a-z, 0-9, _ and -",
        );
    }
    session.confirm(
        json!(changed),
        format!("the login `{}` has the role `{}`", user.name, user.role),
    );
    Ok(())
}
