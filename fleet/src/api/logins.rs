//! The verbs about logins, tokens and rules.

use std::{ops::Bound, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures_util::FutureExt;
use roost_acl::NewLogin;
use roost_host::report::Hinted;
use roost_proto::{
    LoginName, Name,
    verbs::{self, Denial, Joined, NewRole, Page, RulesInForce, TokenInfo, User, Whereabouts},
};

use super::paging::page;
use crate::{enrolment::is_token, parts::Parts};

const LIST_HINT: &str = "`ctl user list` shows the logins";
const OTHER_ADMIN_HINT: &str = "use another admin's profile";

/// A login that changes its own password is cut off only once it has had its answer.
const ANSWER_TIME: Duration = Duration::from_secs(3);

/// The login that a person means.
fn find(parts: &Parts, typed: &LoginName) -> Result<User> {
    let directory = parts.link.directory();
    let name = directory.resolve(typed);
    let login = directory
        .login(&name)
        .with_context(|| format!("there is no login `{name}`"));
    let role = login.hint(LIST_HINT)?.role.clone();
    Ok(User { name, role })
}

pub(super) async fn rules(
    parts: &Parts,
    _sender: &Name,
    verbs::Rules { login }: verbs::Rules,
) -> Result<RulesInForce> {
    let user = login.map(|typed| find(parts, &typed)).transpose()?;
    Ok(RulesInForce {
        text: parts.link.directory().rules.text().into(),
        role: user.map(|user| user.role),
    })
}

pub(super) async fn reload(parts: &Parts, sender: &Name, _: verbs::Reload) -> Result<RulesInForce> {
    parts
        .link
        .own_broker_for("reloading the rules")?
        .reload()
        .await?;
    rules(parts, sender, verbs::Rules { login: None }).await
}

pub(super) async fn set_password(
    parts: &Arc<Parts>,
    sender: &Name,
    verbs::UserPasswd { name, hash }: verbs::UserPasswd,
) -> Result<User> {
    let user = find(parts, &name)?;
    let name = user.name.clone();
    let changed = parts
        .enrolment
        .set_password(name.clone(), hash.clone())
        .await;
    // The new password holds in memory even if the disk has failed.
    if parts.link.directory().hash_of(&name) == Some(&hash) {
        let parts = parts.clone();
        let lock_out = async move { parts.link.own_broker()?.lock_out(name).await.ok() };
        if user.name == *sender {
            tokio::spawn(tokio::time::sleep(ANSWER_TIME).then(|()| lock_out));
        } else {
            lock_out.await;
        }
    }
    changed.map(|()| user)
}

pub(super) async fn set_role(
    parts: &Parts,
    sender: &Name,
    verbs::UserRole { name, role }: verbs::UserRole,
) -> Result<NewRole> {
    let User { name, .. } = find(parts, &name)?;
    if name == *sender {
        return Err(anyhow!("a login cannot change its own role").hint(OTHER_ADMIN_HINT));
    }
    let ended_subscriptions = parts.enrolment.set_role(name.clone(), role.clone()).await?;
    Ok(NewRole {
        user: User { name, role },
        ended_subscriptions,
    })
}

pub(super) async fn rename(
    parts: &Parts,
    _sender: &Name,
    verbs::Rename { old, new }: verbs::Rename,
) -> Result<Vec<Name>> {
    parts.enrolment.rename(&old, &new).await?;
    let directory = parts.link.directory();
    let roles = directory.rules.roles().filter(|role| role.mentions(&old));
    Ok(roles.filter_map(|role| Name::exact(&role.name)).collect())
}

pub(super) async fn denials(
    parts: &Parts,
    _sender: &Name,
    asked: verbs::Denials,
) -> Result<Vec<Denial>> {
    let broker = parts.link.own_broker_for("the list of denials")?;
    let mut denials = broker.denials().await?;
    denials.retain(|denial| asked.with_failed_logins || denial.address.is_none());
    Ok(denials)
}

pub(super) async fn users(
    parts: &Parts,
    _sender: &Name,
    verbs::Users { after }: verbs::Users,
) -> Result<Page<User, LoginName>> {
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
    let name = parts.link.directory().resolve(&name);
    if name == *sender {
        return Err(anyhow!("a login cannot remove itself").hint(OTHER_ADMIN_HINT));
    }
    parts.enrolment.remove_login(name).await.hint(LIST_HINT)
}

pub(super) async fn clear_retained(
    parts: &Parts,
    _sender: &Name,
    verbs::ClearRetained { login }: verbs::ClearRetained,
) -> Result<u64> {
    let login = parts.link.directory().resolve(&login);
    if !login.is_anonymous() {
        login.check_unreserved()?;
    }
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
