//! The texts that a config is made of.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use roost_host::files;
use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Sources {
    pub(super) main: String,
    /// Each with its name below the config's directory.
    pub(super) drop_ins: Vec<(String, String)>,
}

impl Sources {
    /// `vet` may refuse each file or directory before it is read.
    pub(crate) fn read(config: &Path, vet: impl Fn(&Path) -> Result<()>) -> Result<Self> {
        vet(config)?;
        let mut sources = Self {
            main: files::read_text(config)?,
            drop_ins: Vec::new(),
        };
        for path in drop_ins(&config.with_file_name("agent.d"))? {
            vet(&path)?;
            let name = format!("agent.d/{}", path.file_name().unwrap_or_default().display());
            let text = files::read_text(&path).context("cannot use agent.d")?;
            sources.drop_ins.push((name, text));
        }
        Ok(sources)
    }
}

/// Not what editors and dpkg leave behind.
fn drop_ins(dir: &Path) -> Result<Vec<PathBuf>> {
    let list = || {
        dir.read_dir()?
            .map(|entry| Ok(entry?.path()))
            .collect::<std::io::Result<Vec<_>>>()
    };
    let mut paths = match list() {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        other => other.with_context(|| format!("cannot list {}", dir.display()))?,
    };
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        name.ends_with(b".toml") && !name.starts_with(b".")
    });
    paths.sort();
    Ok(paths)
}
