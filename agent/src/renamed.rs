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
    /// Of the name and the password that were written down.
    login: Digest,
}

/// The login under its present name.
pub fn apply(data: &Path, login: Profile) -> Result<Profile> {
    let path = data.join(FILE);
    if !path.exists() {
        return Ok(login);
    }
    let renamed: Renamed = settings::load(Some(&path))?;
    if renamed.login != digest_of(&login) {
        return Ok(login);
    }
    tracing::info!("`{}` has been renamed to `{}`", login.name, renamed.name);
    Ok(Profile {
        name: renamed.name,
        ..login
    })
}

fn digest_of(login: &Profile) -> Digest {
    Digest::of(&(&login.name, &login.password))
}

pub fn note(data: &Path, login: &Profile, name: &Name) -> Result<()> {
    let Digest(digest) = digest_of(login);
    files::write(
        &data.join(FILE),
        format!("name = \"{name}\"\nlogin = \"{digest}\"\n"),
    )
}
