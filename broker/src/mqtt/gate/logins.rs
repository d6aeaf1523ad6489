//! Changes to the logins in a directory. No I/O.

use anyhow::{Context, Result, anyhow, ensure};
use roost_acl::{Directory, Login, NewLogin};
use roost_host::report::Hinted;
use roost_proto::{Incarnation, LoginName, Name, SecretHash};

/// Adding the same login again is no error, so a request whose answer was lost can be repeated. True if its clients
/// know only an old password.
pub(crate) fn add(directory: &mut Directory, new: &NewLogin) -> Result<bool> {
    let NewLogin {
        name,
        role,
        hash,
        replace,
    } = new;
    Directory::check_new(&directory.rules, name, role)?;
    let mut login = Login {
        role: role.clone(),
        incarnation: Some(Incarnation::of(hash)),
        hash: Some(hash.clone()),
    };
    let mut locks_out = false;
    match directory.login(name) {
        None => {}
        Some(old) if old.is_unclaimed() && old.role == *role => {}
        Some(old) if old.role == *role && (*replace || old.hash == login.hash) => {
            locks_out = old.hash != login.hash;
            login.incarnation.clone_from(&old.incarnation);
        }
        Some(old) => {
            let error = anyhow!("the login `{name}` exists, with role `{}`", old.role);
            return Err(error.hint(format!(
                "choose another name; `ctl user remove {name}` would free this one, and delete all that is queued for it"
            )));
        }
    }
    directory.logins.insert(name.clone(), login);
    Ok(locks_out)
}

fn existing<'a>(directory: &'a mut Directory, name: &LoginName) -> Result<&'a mut Login> {
    name.check_unreserved()?;
    let login = directory.logins.get_mut(name);
    login.with_context(|| format!("there is no login `{name}`"))
}

pub(crate) fn set_password(
    directory: &mut Directory,
    name: &LoginName,
    hash: SecretHash,
) -> Result<()> {
    existing(directory, name)?.hash = Some(hash);
    Ok(())
}

pub(crate) fn set_role(directory: &mut Directory, name: &LoginName, role: Name) -> Result<()> {
    Directory::check_new(&directory.rules, name, &role)?;
    existing(directory, name)?.role = role;
    Ok(())
}

pub(crate) fn rename(directory: &mut Directory, old: &LoginName, new: &LoginName) -> Result<()> {
    let login = existing(directory, old)?.clone();
    new.check_unreserved()?;
    ensure!(directory.login(new).is_none(), "the login `{new}` exists");
    let mut former_names = take_former_names(directory, old);
    former_names.push(old.clone());
    for former in former_names.into_iter().filter(|former| former != new) {
        directory.former_names.insert((former, new.clone()));
    }
    directory.logins.remove(old);
    directory.logins.insert(new.clone(), login);
    Ok(())
}

pub(crate) fn remove(directory: &mut Directory, name: &LoginName) -> Result<()> {
    existing(directory, name)?;
    take_former_names(directory, name);
    directory.logins.remove(name);
    Ok(())
}

fn take_former_names(directory: &mut Directory, login: &LoginName) -> Vec<LoginName> {
    let own = directory
        .former_names
        .extract_if(.., |(_, present)| present == login);
    own.map(|(former, _)| former).collect()
}
