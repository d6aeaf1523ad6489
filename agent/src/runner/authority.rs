//! What a runner may start. One that systemd starts as root takes nothing from the agent but an action's name and arguments.

use std::{os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result, anyhow};
use roost_host::{files, report::Hinted};

use super::wire::{Launch, Program};
use crate::{Config, config::sources::Sources};

/// The only config that the package's runners read.
pub const SYSTEM_CONFIG: &str = "/etc/roost/agent.toml";
/// As it was at the agent's last start or reload. It stays in force while the config has a mistake.
const KEPT_CONFIG: &str = "/run/roost-runner.json";

#[derive(Clone, Copy, Debug)]
pub enum Authority {
    /// The runner has no rights that the agent lacks.
    Agent,
    SystemConfig,
}

impl Authority {
    pub(super) fn program_for(self, launch: Launch, agents_uid: u32) -> Result<Program> {
        if let Self::Agent = self {
            return Ok(launch.program);
        }
        let sources = Sources::read(SYSTEM_CONFIG.as_ref(), check_is_roots)?;
        // The error may quote the file, which the sender must not see.
        let config = Config::of(&sources).or_else(|_| kept_config()).ok();
        let config = config.context("the box's config has a mistake")?;
        let action = roost_proto::find_action(&config.actions, &launch.action)
            .map_err(anyhow::Error::msg)?;
        let mut program = action
            .invoke(&launch.args)
            .map_err(anyhow::Error::msg)?
            .into_program();
        if program.user.is_none() {
            let agent =
                uzers::get_user_by_uid(agents_uid).context("the agent's user has no name")?;
            program.user = Some(agent.name().to_string_lossy().into());
        }
        Ok(program)
    }
}

/// Fails if runners could not use the system's config.
pub fn keep_system_config() -> Result<()> {
    let sources = Sources::read(SYSTEM_CONFIG.as_ref(), check_is_roots)?;
    Config::of(&sources).with_context(|| format!("cannot use the config file {SYSTEM_CONFIG}"))?;
    files::write(KEPT_CONFIG.as_ref(), serde_json::to_vec(&sources)?)
}

/// Only root can write to its directory.
fn kept_config() -> Result<Config> {
    Config::of(&serde_json::from_slice(&std::fs::read(KEPT_CONFIG)?)?)
}

/// Fails if anybody but root could change the file, or put another in its place.
fn check_is_roots(path: &Path) -> Result<()> {
    let target = path
        .canonicalize()
        .with_context(|| format!("cannot read {}", path.display()))?;
    for part in path.ancestors().chain(target.ancestors()) {
        let found = part.metadata()?;
        let others_write = if found.gid() == 0 { 0o002 } else { 0o022 };
        if found.uid() != 0 || found.mode() & others_write != 0 {
            let part = part.display();
            let error =
                anyhow!("{part} says what may run as root, and others than root can change it");
            return Err(error.hint(format!("run `chown root {part}` and `chmod go-w {part}`")));
        }
    }
    Ok(())
}
