//! Mosquitto's password file: a line `name:hash` for each login.

use std::path::Path;

use anyhow::{Context, Result};
use roost_proto::{LoginName, SecretHash};

use super::{
    report::Report,
    source::{self, Line},
};

pub(super) struct Entry {
    pub(super) name: LoginName,
    pub(super) hash: SecretHash,
    pub(super) line: Line,
}

/// Mosquitto lets nobody in by a line that it cannot read, so such a line is only reported.
pub(super) fn read(file: &Path, report: &mut Report) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for line in source::read(file)? {
        match parse(&line.text) {
            Ok((name, hash)) => entries.push(Entry { name, hash, line }),
            Err(error) => report.leave_out(&line, format_args!("{error:#}")),
        }
    }
    Ok(entries)
}

fn parse(text: &str) -> Result<(LoginName, SecretHash)> {
    let (name, hash) = text
        .split_once(':')
        .context("it is not of the form name:hash")?;
    let name: LoginName = name.trim_ascii().parse()?;
    let hash = roost_auth::hash::read(hash.trim_ascii())
        .with_context(|| format!("the password of `{name}`"))?;
    Ok((name, hash))
}
