//! Joining a broker with a token, and finding the login again afterwards.

use std::path::{Path, PathBuf};

use anyhow::Result;
use roost_client::Profile;
use roost_host::files;
use roost_proto::{Token, courier::KeyOffer};

use crate::Config;

const LOGIN_FILE: &str = "login.toml";
pub(crate) const COURIER_KEY_FILE: &str = "courier.key";
/// Raspberry Pi OS mounts its boot partition at the first, and most others at the second.
const BOOT_DIRS: [&str; 2] = ["/boot/firmware", "/boot"];
/// Notepad adds the second `.txt`, and Windows hides it.
const JOIN_FILES: [&str; 2] = ["roost-join.txt", "roost-join.txt.txt"];

/// The box's login: `ROOST_URL`, or else the config's `url`, or else what it saved when it joined.
pub fn login(data: &Path, config: &Config) -> Result<Option<Profile>> {
    let saved = data.join(LOGIN_FILE);
    match Profile::from_environment()?.or(config.url.clone()) {
        None if saved.exists() => Profile::load(&saved).map(Some),
        given => Ok(given),
    }
}

/// A file with a join token, if there is one.
pub fn find_file(data: &Path, config: &Config) -> Option<PathBuf> {
    let usual = [data]
        .into_iter()
        .chain(BOOT_DIRS.map(Path::new))
        .flat_map(|dir| JOIN_FILES.map(|name| dir.join(name)));
    config.join_file.clone().into_iter().chain(usual).find(|file| file.is_file())
}

/// Joins, and saves the login. With a token that this box has already joined with, it only gives that login.
pub async fn join(data: &Path, token: &Token) -> Result<Profile> {
    files::create_dir(data)?;
    let offer = KeyOffer::generate();
    let public = offer.public();
    let save_key = |theirs: Option<_>| match theirs {
        Some(theirs) => files::write(&data.join(COURIER_KEY_FILE), offer.agree(&theirs)?.0),
        None => Ok(()),
    };
    roost_client::join(token, &data.join(LOGIN_FILE), Some(public), save_key).await
}
