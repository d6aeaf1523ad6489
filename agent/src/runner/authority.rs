//! What a runner may start. One that systemd starts as root takes nothing from the agent but an action's name and arguments.

use std::{os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result, anyhow};
use roost_host::{files, report::Hinted};

use super::wire::{Launch, Program};
use crate::Config;

/// The only config that the package's runners read.
pub const SYSTEM_CONFIG: &str = "/etc/roost/agent.toml";
/// As it was at the agent's last start or reload. It stays in force while the config has a mistake.
const KEPT_CONFIG: &str = "/run/roost-runner.toml";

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
        let config = match Config::load(Some(roots_own(SYSTEM_CONFIG)?)) {
            Ok(config) => config,
            // The error may quote the file, which the sender must not see.
            Err(_) => Config::load(Some(roots_own(KEPT_CONFIG)?))
                .ok()
                .context("the box's config has a mistake")?,
        };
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
    let path = roots_own(SYSTEM_CONFIG)?;
    Config::load(Some(path))?;
    files::write(KEPT_CONFIG.as_ref(), files::read_text(path)?)
}

/// Fails if anybody but root could change the file, or put another in its place.
fn roots_own(file: &str) -> Result<&Path> {
    let path = Path::new(file);
    let target = path
        .canonicalize()
        .with_context(|| format!("cannot read {file}"))?;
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
    Ok(path)
}
