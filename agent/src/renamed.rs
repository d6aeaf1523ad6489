//! The name that the broker has given a box since its login was written down.
//!
//! That login may be in a config or an environment which the agent cannot change, so the name has a file of its own.

use std::path::Path;

use anyhow::Result;
use roost_client::Profile;
use roost_host::{files, settings};
use roost_proto::{Digest, Name};
use serde::Deserialize;

const FILE: &str = "renamed.toml";

#[derive(Deserialize)]
struct Renamed {
    name: Name,
    /// Of the password, which tells the login that it is for.
    login: Digest,
}

/// The login under its present name.
pub fn apply(data: &Path, login: Profile) -> Result<Profile> {
    let path = data.join(FILE);
    if !path.exists() {
        return Ok(login);
    }
    let renamed: Renamed = settings::load(Some(&path))?;
    let is_its_own = renamed.login == Digest::of(&login.password);
    Ok(if is_its_own {
        Profile {
            name: renamed.name,
            ..login
        }
    } else {
        login
    })
}

pub fn note(data: &Path, login: &Profile, name: &Name) -> Result<()> {
    let Digest(digest) = Digest::of(&login.password);
    files::write(
        &data.join(FILE),
        format!("name = \"{name}\"\nlogin = \"{digest}\"\n"),
    )
}
