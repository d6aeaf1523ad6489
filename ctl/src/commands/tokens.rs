//! `ctl enroll`, `ctl token` and `ctl join`. Secrets are made here, and only their hashes leave.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use roost_host::{files, report::Hinted};
use roost_proto::{
    Name, Owner, Secret, Token,
    needs::Component,
    verbs::{self, Invitation, TokenInfo, Whereabouts},
};
use roost_text::time::Span;
use serde_json::json;

use super::boxes::parse_tags;
use crate::{
    cli::{Enroll, TokenTask},
    output::{
        table::{self, Cell},
        terminal,
    },
    session::{Session, own_profile},
    shipment::Signer,
};

const DAY: Duration = Duration::from_secs(86_400);

pub(crate) async fn enroll(
    session: &Session,
    Enroll {
        name,
        tags,
        reusable,
        replace,
        role,
        ttl,
        managed,
    }: Enroll,
) -> Result<()> {
    let owner = managed
        .then(|| Signer::load(None))
        .transpose()?
        .map(|signer| Owner {
            key: signer.public(),
            name: name.clone().filter(|_| !reusable),
        });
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
        owner,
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
    session.confirm(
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
            session.confirm(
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
    session.confirm(
        json!({ "name": name, "profile": file }),
        format!("joined as `{name}`; the login is in {}", file.display()),
    );
    Ok(())
}
