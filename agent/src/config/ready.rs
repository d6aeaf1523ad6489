//! Ready-made actions. Each set is a file in `ready/`, in the config's own syntax, and is off until `use` names it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use roost_host::settings;
use roost_proto::Name;
use roost_text::quoted;

use crate::{
    run::{action::Action, launch::OWN_PROGRAM},
    wake::Sleeper,
};

const SETS: [&str; 8] = [
    "reboot", "poweroff", "apt", "logs", "systemd", "docker", "podman", "wake",
];

/// What all of a config's files say of ready-made actions.
pub(super) struct Choice<'a> {
    pub(super) sets: &'a [String],
    pub(super) units: &'a [String],
    pub(super) containers: &'a [String],
    pub(super) wake: &'a BTreeMap<Name, Sleeper>,
}

impl Choice<'_> {
    pub(super) fn actions(&self) -> Result<BTreeMap<Name, Action>> {
        let mut actions = BTreeMap::new();
        for set in self.sets {
            let text = self.text_of(set).context("in `use`")?;
            actions.append(&mut settings::parse(&text)?);
        }

        Ok(actions)
    }

    fn text_of(&self, set: &str) -> Result<String> {
        Ok(match set {
            "reboot" => include_str!("ready/reboot.toml").into(),
            "poweroff" => include_str!("ready/poweroff.toml").into(),
            "apt" => include_str!("ready/apt.toml").into(),
            "logs" => include_str!("ready/logs.toml").into(),
            "systemd" => with_listed(include_str!("ready/systemd.toml"), set, "units", self.units)?,
            "docker" | "podman" => {
                let text = include_str!("ready/containers.toml").replace("$SET", set);
                with_listed(&text, set, "containers", self.containers)?
            }
            "wake" => self.wake_text()?,
            _ => match roost_text::closest(set, SETS) {
                Some(meant) => bail!("there is no set {}; did you mean `{meant}`?", quoted(set)),
                None => bail!(
                    "there is no set {}; there are {}",
                    quoted(set),
                    roost_text::listed(SETS)
                ),
            },
        })
    }

    fn wake_text(&self) -> Result<String> {
        ensure!(
            !self.wake.is_empty(),
            "`wake` needs at least one machine, as wake.NAME.mac"
        );
        let text = |(name, sleeper): (&Name, &Sleeper)| {
            include_str!("ready/wake.toml")
                .replace("$NAME", name)
                .replace("$PROGRAM", OWN_PROGRAM)
                .replace("$SLEEPER", &sleeper.to_string())
        };
        Ok(self.wake.iter().map(text).collect())
    }
}

/// Puts in the names that the owner has listed under `key`.
fn with_listed(text: &str, set: &str, key: &str, listed: &[String]) -> Result<String> {
    ensure!(
        !listed.is_empty(),
        "`{set}` needs the list `{key}`, with those that it may act on"
    );
    ensure!(
        listed
            .iter()
            .all(|name| !name.is_empty() && !name.contains(char::is_whitespace)),
        "each entry of `{key}` must be one name"
    );
    // JSON's arrays of text are TOML's too.
    Ok(text.replace("$LISTED", &serde_json::to_string(listed)?))
}

#[cfg(test)]
mod tests {
    use roost_proto::Args;

    use crate::config::{Config, Sources};

    fn load(main: &str, drop_in: &str) -> Result<Config, String> {
        let sources = Sources {
            main: main.into(),
            drop_ins: vec![("agent.d/more.toml".into(), drop_in.into())],
            ..Sources::default()
        };
        Config::of(&sources).map_err(|error| format!("{error:#}"))
    }

    fn names(config: &Config) -> String {
        roost_text::listed(config.actions.keys().map(|name| &**name))
    }

    #[test]
    fn only_the_sets_that_are_named_are_on_and_an_action_of_the_owners_comes_first() {
        assert_eq!(
            names(&load("units = ['a']\ncontainers = ['a']", "").unwrap()),
            "none"
        );
        let config = load(
            "use = ['reboot', 'apt', 'logs']",
            "use = ['apt']\nactions.reboot.run = ['mine']",
        )
        .unwrap();
        assert_eq!(names(&config), "apt-check, apt-upgrade, logs, reboot");
        assert!(!config.actions["reboot"].reboots);
    }

    #[test]
    fn a_unit_or_container_must_be_listed_in_one_of_the_files_and_stays_as_it_is_written() {
        let main = format!(
            "use = {:?}\nunits = ['a']\nwake.nas.mac = '00-11-22-AA-bb-cc'",
            super::SETS
        );
        let config = load(
            &main,
            r#"units = ['mnt-a\x2db"$SET.mount']
            containers = ['web']"#,
        )
        .unwrap();
        let argv = |action: &str, key: &str, value: &str| {
            let args = Args([(key.into(), value.into())].into());
            config.actions[action]
                .invoke(&args)
                .map(|it| it.argv.join(" "))
        };
        let odd = r#"mnt-a\x2db"$SET.mount"#;
        assert_eq!(
            argv("unit-stop", "unit", odd),
            Ok(format!("systemctl stop -- {odd}"))
        );
        assert_eq!(
            argv("podman-start", "container", "web").unwrap(),
            "podman start -- web"
        );
        assert!(
            argv("unit-stop", "unit", "ssh").is_err()
                && argv("docker-logs", "container", "a").is_err()
        );
        assert!(config.actions.contains_key("wake-nas"));
    }

    #[test]
    fn a_set_that_is_unknown_or_lacks_its_list_is_refused() {
        for (main, why) in [
            ("use = ['rebot']", "did you mean `reboot`"),
            ("use = ['systemd']", "needs the list `units`"),
            ("use = ['docker']\ncontainers = ['a b']", "must be one name"),
            ("use = ['wake']", "wake.NAME.mac"),
            (
                "use = ['wake']\nwake.nas.mac = '00:11:22:33:44'",
                "not a MAC address",
            ),
        ] {
            let error = load(main, "").unwrap_err();
            assert!(error.contains(why), "{error}");
        }
    }
}
