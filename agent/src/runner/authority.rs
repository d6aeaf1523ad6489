//! What a runner may start. One that systemd starts as root believes nothing that root's own config does not say too.

use std::{os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use roost_host::{files, report::Hinted};

use roost_proto::{Name, errand};

use super::wire::{Launch, Program};
use crate::{
    Config, Places,
    config::sources::{KEPT_CONFIG, SYSTEM_CONFIG, Sources},
    sensors::Source,
};

#[derive(Clone, Copy, Debug)]
pub enum Authority {
    /// The runner has no rights that the agent lacks.
    Agent,
    SystemConfig,
}

impl Authority {
    pub(super) fn program_for(
        self,
        launch: Launch,
        has_input: bool,
        agents_uid: u32,
    ) -> Result<Program> {
        ensure!(
            has_input == launch.args.contains_key(errand::STDIN),
            "its input has not been handed over"
        );
        self.check(|config| lists(config, &launch))?;
        self.with_user(launch.program, agents_uid)
    }

    pub(super) fn program_of_sensor(
        self,
        name: &Name,
        program: Program,
        agents_uid: u32,
    ) -> Result<Program> {
        let is_it = |source: &Source| matches!(source, Source::Program(known, sensor) if known == name && sensor.program() == program);
        self.check(|config| config.sensors.iter().any(is_it))?;
        self.with_user(program, agents_uid)
    }

    fn check(self, is_listed_in: impl Fn(&Config) -> bool) -> Result<()> {
        // A SIGHUP has the agent read the file, and leaves the kept one as it was.
        if matches!(self, Self::Agent) || kept_config().is_ok_and(|config| is_listed_in(&config)) {
            return Ok(());
        }
        // Its error may quote the file, which the sender must not see.
        let is_listed = Config::of(&system_sources()?).is_ok_and(|config| is_listed_in(&config));
        ensure!(
            is_listed,
            "the box's config has changed; run `systemctl reload roost-agent` there"
        );
        Ok(())
    }

    fn with_user(self, mut program: Program, agents_uid: u32) -> Result<Program> {
        if matches!(self, Self::SystemConfig) && program.user.is_none() {
            program.user = Some(name_of_user(agents_uid)?);
        }
        Ok(program)
    }
}

pub(crate) fn name_of_user(uid: u32) -> Result<String> {
    let user = uzers::get_user_by_uid(uid).context("the agent's user has no name")?;
    Ok(user.name().to_string_lossy().into())
}

pub(crate) fn system_sources() -> Result<Sources> {
    Sources::read(&Places::of_package(), check_is_roots)
}

/// As it is on disk, or as it was last kept while that has a mistake.
pub(crate) fn system_config() -> Result<Config> {
    let config = system_sources()
        .and_then(|sources| Config::of(&sources))
        .or_else(|_| kept_config());
    Ok(Config {
        places: Places::of_package(),
        ..config.ok().context(
            "root cannot use the box's config; `systemctl reload roost-agent` there says why",
        )?
    })
}

/// Whether the config makes just this program of the action and its arguments.
fn lists(config: &Config, launch: &Launch) -> bool {
    let action = config.actions.get(&launch.action);
    let invocation = action.and_then(|action| action.invoke(&launch.args).ok());
    invocation.is_some_and(|invocation| invocation.into_program() == launch.program)
}

/// Fails if runners could not use the system's config.
pub fn keep_system_config() -> Result<()> {
    let sources = system_sources()?;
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
        if found.uid() != 0 || found.mode() & 0o022 != 0 {
            let part = part.display();
            let error =
                anyhow!("{part} says what may run as root, and others than root can change it");
            return Err(error.hint(format!("run `chown root {part}` and `chmod go-w {part}`")));
        }
    }
    Ok(())
}
#[cfg(test)]
mod tests {
    use roost_proto::{Args, Name};

    use super::*;

    #[test]
    fn a_launch_that_differs_from_the_config_in_any_way_is_not_listed() {
        let text = "[actions.show]\nrun = ['cat', '{file}']\nargs.file.one_of = ['a']";
        let config = Config::of_own_and_pushed(&Sources::default(), Some(text)).unwrap();
        let is_listed = |change: fn(&mut Launch)| {
            let args = Args([("file".into(), "a".into())].into());
            let program = config.actions["show"].invoke(&args).unwrap().into_program();
            let mut launch = Launch {
                action: Name::known("show"),
                args,
                program,
                awaits_reader: false,
            };
            change(&mut launch);
            lists(&config, &launch)
        };
        assert!(is_listed(|_| {}));
        let changes: [fn(&mut Launch); 5] = [
            |launch| launch.action = Name::known("other"),
            |launch| launch.program.user = Some("root".into()),
            |launch| launch.program.env.push(("LD_PRELOAD".into(), "x".into())),
            |launch| launch.program.argv[0] = "rm".into(),
            |launch| {
                launch.args.0.insert("file".into(), "b".into());
                launch.program.argv[1] = "b".into();
            },
        ];
        assert_eq!(changes.map(is_listed), [false; 5]);
    }
}
