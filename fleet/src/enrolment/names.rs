//! Which name a token may promise, and which a box gets. No I/O.

use anyhow::{Context, Result, anyhow, bail, ensure};
use roost_acl::{Directory, Login};
use roost_host::report::Hinted;
use roost_proto::{
    Name,
    needs::Component,
    verbs::{Invitation, TokenInfo},
};

pub(crate) fn is_token(login: &Login) -> bool {
    login.role == Component::Joiner.role()
}

/// The name of the one box that an invitation is for, if it is for one.
pub(super) fn promised_by(invitation: &Invitation) -> Option<&Name> {
    invitation.name.as_ref().filter(|_| !invitation.reusable)
}

pub(super) fn is_promised(name: &Name, tokens: &[TokenInfo]) -> bool {
    tokens
        .iter()
        .any(|token| promised_by(&token.invitation) == Some(name))
}

pub(super) fn check_invitation(directory: &Directory, invitation: &Invitation) -> Result<()> {
    let Invitation {
        token,
        role,
        replace,
        ..
    } = invitation;
    Directory::check_new(
        &directory.rules,
        &invitation.name.as_ref().unwrap_or(token).into(),
        role,
    )?;
    ensure!(
        directory.login(token).is_none_or(is_token),
        "`{token}` is a login"
    );
    let Some(name) = promised_by(invitation) else {
        ensure!(!replace, "only a token for one name can replace a login");
        return Ok(());
    };
    match directory.login(name) {
        Some(login) if login.is_unclaimed() => Ok(()),
        Some(_) if !replace => Err(anyhow!("the login `{name}` exists").hint(format!(
            "to give its name and its queue to a box that was flashed anew, use `ctl enroll {name} --replace`"
        ))),
        Some(login) if login.role != *role => {
            Err(anyhow!("`{name}` has the role `{}`", login.role).hint("name that with --role"))
        }
        None if *replace => bail!("there is no login `{name}` to replace"),
        _ => Ok(()),
    }
}

/// The invitation's own name, or else the first of `stem`, `stem-2`, `stem-3`… that no login has and no token promises.
pub(super) fn free_name(
    directory: &Directory,
    invitation: &Invitation,
    host_name: &Name,
    tokens: &[TokenInfo],
) -> Result<Name> {
    if let Some(name) = promised_by(invitation) {
        check_invitation(directory, invitation)?;
        return Ok(name.clone());
    }
    let stem = invitation.name.as_ref().unwrap_or(host_name);
    let numbered = (2..).filter_map(|number| Name::exact(&format!("{stem:.55}-{number}")));
    let is_free = |name: &Name| {
        name.check_unreserved().is_ok()
            && directory.login(name).is_none()
            && !is_promised(name, tokens)
    };
    std::iter::once(stem.clone())
        .chain(numbered)
        .find(is_free)
        .context("no name is free")
}
