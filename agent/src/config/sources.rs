//! The texts that a config is made of.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use roost_host::{files, report};
use serde::{Deserialize, Serialize};

use crate::owner::Trust;

/// The only config that the package's runners read.
pub const SYSTEM_CONFIG: &str = "/etc/roost/agent.toml";
/// As it was at the service's last start or reload. It stays in force while the file is edited.
pub(crate) const KEPT_CONFIG: &str = "/run/roost-runner.json";
pub(crate) const PACKAGE_SCRIPTS: &str = "/usr/lib/roost-agent";

/// What the names of the agent's own files in its data directory have before the first dot.
const STEMS_IN_DATA: [&str; 10] = [
    "agent", "courier", "journal", "last-url", "lock", "login", "owner", "renamed", "runs",
    "upgrade",
];

/// Where an agent's own files are. No transfer reaches them.
#[derive(Clone, Debug, Default)]
pub struct Places {
    pub config: Option<PathBuf>,
    pub data: Option<PathBuf>,
    /// For what the owner has signed. Without it, the agent takes no config and no upgrade.
    pub owner: Option<PathBuf>,
    /// The file that an upgrade replaces.
    pub program: Option<PathBuf>,
}

impl Places {
    /// Of the packaged service. Its user can write only to `data`.
    pub fn of_package() -> Self {
        Self {
            config: Some(SYSTEM_CONFIG.into()),
            data: Some(files::system_data_dir("roost-agent")),
            owner: Some(files::system_data_dir("roost-owner")),
            program: Some("/usr/bin/roost-agent".into()),
        }
    }

    /// Whether a path is one of the agent's own, or below one. `real` resolves the links in a path, as they are in this one.
    pub(crate) fn covers(&self, path: &Path, real: impl Fn(&Path) -> Option<PathBuf>) -> bool {
        let drop_ins = self.config.as_deref().map(drop_in_dir);
        let candidate = self.program.as_deref().map(candidate_beside);
        let draft = candidate.as_ref().map(|it| it.with_added_extension("part"));
        let [kept, scripts] = [KEPT_CONFIG, PACKAGE_SCRIPTS].map(|path| Some(path.into()));
        let places = [
            &self.config,
            &drop_ins,
            &self.owner,
            &self.program,
            &candidate,
            &draft,
            &kept,
            &scripts,
        ];
        let mut places = places.into_iter().flatten().filter_map(|place| real(place));
        let data = self.data.as_deref().and_then(&real);
        let in_data = data.and_then(|data| path.strip_prefix(data).ok()?.iter().next()?.to_str());
        let stem = in_data.and_then(|name| name.split('.').next());
        places.any(|place| path.starts_with(place))
            || stem.is_some_and(|stem| STEMS_IN_DATA.contains(&stem))
    }
}

/// Where a new agent waits, so that one rename replaces the program.
pub(crate) fn candidate_beside(program: &Path) -> PathBuf {
    program.with_file_name(format!(
        ".{}.new",
        program.file_name().unwrap_or_default().display()
    ))
}

fn drop_in_dir(config: &Path) -> PathBuf {
    config.with_file_name("agent.d")
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Sources {
    pub(super) main: String,
    /// Each with its name below the config's directory.
    pub(super) drop_ins: Vec<(String, String)>,
    /// Or why it cannot be read.
    pub(super) trust: Result<Trust, String>,
}

impl Default for Sources {
    fn default() -> Self {
        Self {
            main: String::new(),
            drop_ins: Vec::new(),
            trust: Ok(Trust::default()),
        }
    }
}

impl Sources {
    /// `vet` may refuse each file or directory before it is read.
    pub(crate) fn read(places: &Places, vet: impl Fn(&Path) -> Result<()>) -> Result<Self> {
        let mut sources = Self::default();
        if let Some(config) = &places.config {
            vet(config)?;
            sources.main = files::read_text(config)?;
            for path in drop_ins(&drop_in_dir(config))? {
                vet(&path)?;
                let name = format!("agent.d/{}", path.file_name().unwrap_or_default().display());
                let text = files::read_text(&path).context("cannot use agent.d")?;
                sources.drop_ins.push((name, text));
            }
        }
        if let Some(dir) = places.owner.as_deref().filter(|dir| dir.exists()) {
            sources.trust = vet(dir)
                .and_then(|()| Trust::load(dir))
                .map_err(|error| report::line(&error));
        }
        Ok(sources)
    }

    pub(crate) fn trust(&self) -> Result<Trust> {
        self.trust.clone().map_err(anyhow::Error::msg)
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
