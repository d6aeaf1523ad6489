//! `ctl user`, `ctl enroll`, `ctl token` and `ctl join`. Secrets are made here, and only their hashes leave.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use roost_auth::password;
use roost_client::{Caller, Profile};
use roost_host::{files, report::Hinted};
use roost_proto::{
    Name, Secret, Token,
    needs::Component,
    verbs::{self, Invitation, TokenInfo, User, Whereabouts},
};
use roost_text::time::Span;
use serde_json::json;

use super::boxes::parse_tags;
use crate::{
    cli::{Enroll, TokenTask, UserTask},
    output::{
        table::{self, Cell},
        terminal,
    },
    session::{Session, all_pages, own_profile},
};

const DAY: Duration = Duration::from_secs(86_400);
/// 100,000 retained messages take 400 commits.
const CLEAR_PATIENCE: Duration = Duration::from_secs(120);

pub(crate) async fn user(session: &Session, task: UserTask) -> Result<()> {
    match task {
        UserTask::Add {
            name,
            role,
            password_stdin,
        } => add(session, name, role, password_stdin).await?,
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
            confirm(
                session,
                json,
                format!("cleared {cleared} retained messages of `{name}`"),
            );
        }
    }
    Ok(())
}

async fn remove(session: &Session, name: &Name, clear_retained: bool) -> Result<()> {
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
    confirm(session, json, text);
    Ok(())
}

async fn clear(caller: &mut Caller, name: &Name) -> Result<u64> {
    let request = verbs::ClearRetained {
        login: name.clone(),
    };
    let cleared = caller.ask_within(CLEAR_PATIENCE, &request).await;
    cleared
        .map_err(anyhow::Error::from)
        .with_context(|| format!("cannot clear the retained messages of `{name}`"))
}

/// `None` from an older broker, or for a role that may not ask.
async fn count_retained(caller: &mut Caller, name: &Name) -> Option<u64> {
    let request = verbs::Clients {
        login: Some(name.clone()),
        after: None,
    };
    let page = caller.ask(&request).await.ok()?;
    Some(page.items.first()?.used("retained_messages"))
}

fn confirm(session: &Session, json: serde_json::Value, text: String) {
    if session.json {
        terminal::json_lines([json])
    } else {
        terminal::say(text)
    }
}

async fn add(session: &Session, name: Name, role: Name, chosen: bool) -> Result<()> {
    name.check_unreserved()?;
    let password = match chosen {
        true => Secret(
            std::io::stdin()
                .lines()
                .next()
                .transpose()?
                .unwrap_or_default(),
        ),
        false => Secret::generate(),
    };
    ensure!(
        !password.0.is_empty(),
        "the password on standard input is empty"
    );
    let hash = if chosen {
        password::hash_chosen(&password.0)?
    } else {
        password.hash()
    };
    session
        .ask(&verbs::UserAdd {
            name: name.clone(),
            role: role.clone(),
            hash,
        })
        .await
        .with_context(|| format!("cannot add `{name}`"))?;
    let mut json = json!({ "name": name, "role": role });
    let mut text = format!("added the login `{name}`, with the role `{role}`");
    if !chosen {
        let url = Profile {
            name,
            password: password.clone(),
            ..session.profile()?
        }
        .url();
        text += &format!(
            "\npassword: {}\nurl:      {url}\nThe password is not shown again.",
            password.0
        );
        json["password"] = password.0.into();
        json["url"] = url.into();
    }
    confirm(session, json, text);
    Ok(())
}

pub(crate) async fn enroll(
    session: &Session,
    Enroll {
        name,
        tags,
        reusable,
        replace,
        role,
        ttl,
    }: Enroll,
) -> Result<()> {
    let (login, secret): (Name, _) = (
        format!("join-{:.10}", roost_proto::random_id()).parse()?,
        Secret::generate(),
    );
    let ttl = ttl.map_or(if reusable { 7 * DAY } else { DAY }, |ttl| ttl.0);
    let is_person = role != Component::Agent.role() && {
        let rules: roost_acl::Rules = session
            .ask(&verbs::Rules { login: None })
            .await?
            .text
            .parse()?;
        !rules.role(&role).is_ok_and(|role| role.takes_commands())
    };
    let invitation = Invitation {
        token: login.clone(),
        name,
        role,
        tags: parse_tags(&tags)?,
        reusable,
        replace,
    };
    let request = verbs::Enroll {
        invitation,
        hash: secret.hash(),
        ttl_s: ttl.as_secs(),
    };
    let Whereabouts { addresses, pin } =
        session.ask(&request).await.context("cannot make a token")?;
    let token = Token {
        addresses: addresses.clone(),
        pin,
        login: login.clone(),
        secret,
    }
    .encode();
    if !session.json {
        let place = if is_person {
            "on that machine"
        } else {
            "on the box, or save it as roost-join.txt on its boot partition"
        };
        terminal::note(format!(
            "Paste this line {place}. It is secret, and expires in {}.",
            Span(ttl)
        ));
    }
    let line = format!(
        "{} {token}",
        if is_person {
            "ctl join"
        } else {
            "roost-agent --join"
        }
    );
    confirm(
        session,
        json!({ "token": token, "id": login, "addresses": addresses }),
        line,
    );
    Ok(())
}

pub(crate) async fn token(session: &Session, task: TokenTask) -> Result<()> {
    match task {
        TokenTask::List => {
            let row = |TokenInfo {
                           invitation: it,
                           expires,
                           uses,
                       }: &TokenInfo| {
                let left = Duration::try_from(expires.duration_since(jiff::Timestamp::now()))
                    .unwrap_or_default();
                let tags = it
                    .tags
                    .iter()
                    .map(|tag| &**tag)
                    .collect::<Vec<_>>()
                    .join(",");
                let uses = if it.reusable {
                    format!("{uses}, reusable")
                } else {
                    format!("{uses} of 1")
                };
                [
                    Cell::from(&it.token),
                    Cell::or_empty(it.name.as_ref()),
                    Cell::from(&it.role),
                    tags.into(),
                    uses.into(),
                    format!("in {}", Span(left)).into(),
                ]
            };
            let heads = ["TOKEN", "NAME", "ROLE", "TAGS", "USED", "EXPIRES"];
            table::print(
                session.json,
                &session.ask(&verbs::Tokens {}).await?,
                "there are no tokens",
                heads,
                row,
            );
        }
        TokenTask::Revoke { token } => {
            session
                .ask(&verbs::Revoke {
                    token: token.clone(),
                })
                .await?;
            confirm(
                session,
                json!({ "token": token, "revoked": true }),
                format!("revoked {token}"),
            );
        }
    }
    Ok(())
}

pub(crate) async fn join(session: &Session, token: &str) -> Result<()> {
    let (token, file): (Token, _) = (
        token.parse()?,
        session.profile.clone().unwrap_or_else(own_profile),
    );
    if file.exists() && !roost_client::has_tried(&token, &file) {
        return Err(anyhow!("{} already holds a login", file.display())
            .hint("remove it, or name another file with --profile"));
    }
    file.parent().map(files::create_dir).transpose()?;
    let name = roost_client::join(&token, &file, None, |_| Ok(()))
        .await?
        .name;
    confirm(
        session,
        json!({ "name": name, "profile": file }),
        format!("joined as `{name}`; the login is in {}", file.display()),
    );
    Ok(())
}
