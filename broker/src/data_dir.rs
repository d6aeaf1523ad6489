//! The files in the data directory, other than the stores.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use roost_acl::{Directory, Login, Rules, SHIPPED};
use roost_client::{Address, Profile, Security};
use roost_host::{
    files,
    report::{self, Hinted},
};
use roost_proto::{LoginName, Name, Secret};
use roost_store::db;

use tokio::sync::watch;

use crate::{
    config::Config,
    mqtt::{STORE_FILE, STORE_FILES},
    tls,
};

pub(crate) const ADMIN_FILE: &str = "admin.toml";

/// The text of the rules. `None` before the first start.
pub(crate) fn read_rules(config: &Config) -> Result<Option<String>> {
    let path = config.rules_path();
    if config.rules.is_some() || path.try_exists()? {
        return files::read_text(&path).map(Some);
    }
    // Starting with other rules than the owner's would revoke, and so delete, what is queued under them.
    if config.data.join(STORE_FILE).try_exists()? {
        let error = anyhow::anyhow!("{} is missing", path.display());
        return Err(error.hint("put it back, name the rules with --rules, or write the shipped ones there with `ctl acl shipped`"));
    }
    Ok(None)
}

/// Reads the rules, and logs what `ctl acl check` would find in them.
pub(crate) fn load_rules(config: &Config) -> Result<Rules> {
    let path = config.rules_path();
    match read_rules(config)? {
        None => files::write(&path, SHIPPED)?,
        Some(old) if roost_acl::is_outdated_copy(&old) => upgrade_rules(&path, &old),
        Some(_) => {}
    }
    roost_auth::load_rules(&path)
}

fn upgrade_rules(path: &Path, old: &str) {
    let kept = path.with_added_extension("old");
    match files::write(&kept, old).and_then(|()| files::rewrite(path, SHIPPED)) {
        Ok(()) => tracing::info!(
            "{} now has this version's shipped rules; the old ones are in {}",
            path.display(),
            kept.display()
        ),
        Err(error) => tracing::warn!(
            "this version's shipped rules stand in for an earlier one's: {}",
            report::line(&error)
        ),
    }
}

/// One that has no stored logins yet.
pub(crate) fn empty_directory(rules: Rules, anonymous: Option<Name>) -> watch::Sender<Directory> {
    let anonymous = anonymous.map(|role| (LoginName::anonymous(), Login::of_role(role)));
    watch::Sender::new(Directory::new(rules, anonymous.into_iter().collect()))
}

/// A login for a client on the broker's own machine.
pub(crate) fn local_profile(plain: SocketAddr, name: Name, password: Secret) -> Profile {
    let host = match plain.ip() {
        ip if ip.is_unspecified() => Ipv4Addr::LOCALHOST.to_string(),
        ip => ip.to_string(),
    };
    Profile {
        name,
        password,
        addresses: vec![Address {
            host,
            port: plain.port(),
        }],
        security: Security::Plain,
    }
}

/// Copies all that a broker has stored into a new directory, which can be used as a data directory as it is.
/// The broker may be running.
pub fn back_up(config: &Config, copy: &Path) -> Result<()> {
    let back_up = || {
        ensure!(
            config.data.join(STORE_FILE).try_exists()?,
            "{} has no {}",
            config.data.display(),
            STORE_FILE
        );
        files::create_dir(copy)?;
        ensure!(
            copy.read_dir()?.next().is_none(),
            "{} is not empty",
            copy.display()
        );
        // The history goes first. If it is the older of the two, it lacks a job at worst, and never waits for a lost one.
        #[cfg(feature = "fleet")]
        roost_fleet::back_up(&config.data, copy)?;
        // A broker of an earlier version has only the first.
        for file in STORE_FILES
            .into_iter()
            .filter(|file| config.data.join(file).exists())
        {
            db::back_up(&config.data.join(file), &copy.join(file))?;
        }
        let mut others = vec![(config.rules_path(), "rules.toml")];
        others.extend(
            tls::FILES
                .into_iter()
                .chain([ADMIN_FILE, "broker.toml"])
                .map(|name| (config.data.join(name), name)),
        );
        for (path, name) in others.into_iter().filter(|(path, _)| path.exists()) {
            files::write(&copy.join(name), std::fs::read(path)?)?;
        }
        Ok(())
    };
    back_up()
        .context("cannot make a backup")
        .hint("run this as the broker's user, with its --data, and name a new directory")
}
