//! The verbs about logins, tokens and rules.

use std::ops::Bound;

use anyhow::{Context, Result, anyhow};
use roost_acl::NewLogin;
use roost_host::report::Hinted;
use roost_proto::{
    Name,
    verbs::{self, Denial, Joined, Page, RulesInForce, TokenInfo, User, Whereabouts},
};

use super::paging::page;
use crate::{enrolment::is_token, parts::Parts};

const LIST_HINT: &str = "`ctl user list` shows the logins";

pub(super) async fn rules(
    parts: &Parts,
    _sender: &Name,
    verbs::Rules { login }: verbs::Rules,
) -> Result<RulesInForce> {
    let directory = parts.link.directory();
    let mut role = None;
    if let Some(name) = login {
        let login = directory
            .logins
            .get(&name)
            .with_context(|| format!("there is no login `{name}`"))
            .hint(LIST_HINT)?;
        role = Some(login.role.clone());
    }
    Ok(RulesInForce {
        text: directory.rules.text().into(),
        role,
    })
}

pub(super) async fn denials(
    parts: &Parts,
    _sender: &Name,
    _: verbs::Denials,
) -> Result<Vec<Denial>> {
    parts
        .link
        .own_broker_for("the list of denials")?
        .denials()
        .await
}

pub(super) async fn users(
    parts: &Parts,
    _sender: &Name,
    verbs::Users { after }: verbs::Users,
) -> Result<Page<User, Name>> {
    parts.link.own_broker_for("the list of logins")?;
    let directory = parts.link.directory();
    let logins = directory.logins.range((
        after.map_or(Bound::Unbounded, Bound::Excluded),
        Bound::Unbounded,
    ));
    let listed = logins.filter(|(name, login)| !name.is_fleet() && !is_token(login));
    let users = listed.map(|(name, login)| User {
        name: name.clone(),
        role: login.role.clone(),
    });
    Ok(page(users, |user| user.name.clone()))
}

pub(super) async fn add_user(
    parts: &Parts,
    _sender: &Name,
    verbs::UserAdd { name, role, hash }: verbs::UserAdd,
) -> Result<()> {
    parts
        .enrolment
        .add_login(NewLogin {
            name,
            role,
            hash,
            replace: false,
        })
        .await
}

pub(super) async fn remove_user(
    parts: &Parts,
    sender: &Name,
    verbs::UserRemove { name }: verbs::UserRemove,
) -> Result<()> {
    parts.link.own_broker_for("removing a login")?;
    if name == *sender {
        return Err(anyhow!("a login cannot remove itself").hint("use another admin's profile"));
    }
    parts.enrolment.remove_login(name).await.hint(LIST_HINT)
}

pub(super) async fn clear_retained(
    parts: &Parts,
    _sender: &Name,
    verbs::ClearRetained { login }: verbs::ClearRetained,
) -> Result<u64> {
    login.check_unreserved()?;
    let broker = parts.link.own_broker_for("clearing retained messages")?;
    broker.clear_retained(login).await
}

pub(super) async fn enroll(
    parts: &Parts,
    _sender: &Name,
    asked: verbs::Enroll,
) -> Result<Whereabouts> {
    parts.enrolment.enroll(asked).await
}

pub(super) async fn tokens(
    parts: &Parts,
    _sender: &Name,
    _: verbs::Tokens,
) -> Result<Vec<TokenInfo>> {
    parts.enrolment.tokens().await
}

pub(super) async fn revoke(
    parts: &Parts,
    _sender: &Name,
    verbs::Revoke { token }: verbs::Revoke,
) -> Result<()> {
    parts.enrolment.revoke(token).await
}

pub(super) async fn join(parts: &Parts, token: &Name, asked: verbs::Join) -> Result<Joined> {
    parts.enrolment.join(token, asked).await
}
