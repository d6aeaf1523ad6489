//! An action as the config describes it, and how a command's arguments become its argv.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Result, bail, ensure};
use roost_proto::{ActionInfo, Args, Argument, MAX_TTL, Name, Scalar};
use roost_text::{quoted, time::Span};
use serde::Deserialize;

use crate::runner::wire::Program;

/// Long enough for a package upgrade on a small box.
const DEFAULT_TIMEOUT: Span = Span(Duration::from_secs(600));
const SHELLS: [&str; 9] = [
    "sh", "bash", "dash", "ash", "zsh", "ksh", "fish", "su", "runuser",
];

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Action {
    run: Vec<String>,
    args: BTreeMap<String, Argument>,
    description: Option<String>,
    pub(crate) timeout: Span,
    ttl: Option<Span>,
    pub(crate) dir: Option<PathBuf>,
    env: BTreeMap<String, Scalar>,
    pub(crate) user: Option<String>,
    pub(crate) repeatable: bool,
    pub(crate) parallel: bool,
    pub(crate) reboots: bool,
    stdin: bool,
}

impl Default for Action {
    fn default() -> Self {
        let (run, args, description, ttl, dir, env, user) = Default::default();
        Self {
            run,
            args,
            description,
            timeout: DEFAULT_TIMEOUT,
            ttl,
            dir,
            env,
            user,
            repeatable: false,
            parallel: false,
            reboots: false,
            stdin: false,
        }
    }
}

/// An action with a command's arguments filled in.
#[derive(Clone, Debug)]
pub(crate) struct Invocation {
    pub(crate) action: Action,
    pub(crate) argv: Vec<String>,
    pub(crate) env: Vec<(String, String)>,
}

impl Invocation {
    pub(crate) fn into_program(self) -> Program {
        let Self { action, argv, env } = self;
        Program {
            argv,
            env,
            dir: action.dir.unwrap_or("/".into()),
            user: action.user,
            limit_ms: action.timeout.0.as_millis().try_into().unwrap_or(u64::MAX),
            reboots: action.reboots,
        }
    }
}

fn placeholder(name: &str) -> String {
    format!("{{{name}}}")
}

/// Replaces each `{name}` in one pass, so a value is never read as a template. Other braces stay as they are.
fn fill(template: &str, values: &BTreeMap<&str, &str>) -> String {
    let mut pieces = template.split('{');
    let mut filled = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match piece
            .split_once('}')
            .and_then(|(name, rest)| Some([*values.get(name)?, rest]))
        {
            Some(replaced) => filled.extend(replaced),
            None => filled.extend(["{", piece]),
        }
    }
    filled
}

impl Action {
    pub(crate) fn check(&self) -> Result<()> {
        let Some(program) = self.run.first().filter(|program| !program.is_empty()) else {
            bail!("`run` must list the program and its arguments, such as [\"uptime\", \"-p\"]");
        };
        ensure!(!self.timeout.0.is_zero(), "`timeout` must not be 0");
        ensure!(
            self.ttl
                .is_none_or(|ttl| (Duration::from_secs(1)..=MAX_TTL).contains(&ttl.0)),
            "`ttl` must be from 1s to 30d"
        );
        ensure!(
            !(self.reboots && self.repeatable),
            "an action that reboots cannot be repeatable: it could loop"
        );
        ensure!(
            self.env
                .keys()
                .all(|key| !key.is_empty() && !key.contains('=')),
            "a name in `env` is empty or has an ="
        );
        for (name, argument) in &self.args {
            let used = |template: &String| template.contains(&placeholder(name));
            ensure!(
                Name::exact(name).is_some(),
                "the argument {} must be named in a-z, 0-9, _ and -",
                quoted(name)
            );
            ensure!(
                self.run
                    .iter()
                    .chain(self.env.values().map(|value| &value.0))
                    .any(used),
                "nothing in `run` or `env` uses {}",
                placeholder(name)
            );
            ensure!(
                argument.is_closed() || !used(program),
                "only an argument with `one_of` can choose the program"
            );
            argument.flaw().map_or(Ok(()), |flaw| {
                Err(anyhow::anyhow!("in args.{name}: {flaw}"))
            })?;
        }
        let undeclared = |entry: &&String| {
            let name = entry
                .strip_prefix('{')
                .and_then(|rest| rest.strip_suffix('}'));
            name.is_some_and(|name| Name::exact(name).is_some() && !self.args.contains_key(name))
        };
        match self.run.iter().find(undeclared) {
            Some(entry) => bail!(
                "`run` has {entry}, which is not in `args`; if it is meant as it stands, put a space inside the braces"
            ),
            None => Ok(()),
        }
    }

    pub(crate) fn ttl(&self) -> Option<Duration> {
        self.ttl.map(|ttl| ttl.0)
    }

    pub(crate) fn describe(&self) -> ActionInfo {
        ActionInfo {
            description: self.description.clone(),
            args: self.args.clone(),
            timeout_s: self.timeout.0.as_secs_f64().ceil() as u64,
            ttl_s: self.ttl.map(|ttl| ttl.0.as_secs() as u32),
            repeatable: self.repeatable,
            parallel: self.parallel,
            reboots: self.reboots,
            stdin: self.stdin,
        }
    }

    /// Whether the argument lands inside the script of `sh -c` or the like. As the whole script it is meant to be code.
    fn is_spliced_into_shell(&self, name: &str) -> bool {
        let shell = self
            .run
            .iter()
            .position(|entry| SHELLS.contains(&entry.rsplit('/').next().unwrap_or_default()));
        let mut after_flag = self.run[shell.unwrap_or(self.run.len())..]
            .iter()
            .skip_while(|entry| {
                !(entry.starts_with('-') && !entry.starts_with("--") && entry.contains('c'))
            });
        let script = after_flag.find(|entry| !entry.starts_with('-'));
        script.is_some_and(|script| {
            script.contains(&placeholder(name)) && *script != placeholder(name)
        })
    }

    /// The error is the reason for a refusal.
    pub(crate) fn invoke(&self, given: &Args) -> Result<Invocation, String> {
        let (given, _) = roost_proto::errand::split_stdin(given, self.stdin)?;
        let values = roost_proto::bind(&self.args, &given)?;
        let is_plain = |c: char| c.is_alphanumeric() || " _-./:=@,+%".contains(c);
        for (&name, value) in &values {
            if !self.args[name].is_closed()
                && !value.chars().all(is_plain)
                && self.is_spliced_into_shell(name)
            {
                return Err(format!(
                    "`{name}` cannot be {}: the action puts it into a shell script, which would run it as code",
                    quoted(value)
                ));
            }
        }
        let argv = self.run.iter().map(|entry| fill(entry, &values)).collect();
        let env = self
            .env
            .iter()
            .map(|(key, value)| (key.clone(), fill(&value.0, &values)))
            .collect();
        Ok(Invocation {
            action: self.clone(),
            argv,
            env,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;

    fn load(body: &str) -> Result<Action, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("[actions.a]\n{body}")).unwrap();
        Config::load(Some(file.path()))
            .map(|config| config.actions["a"].clone())
            .map_err(|error| format!("{error:#}"))
    }

    fn argv(body: &str, args: &[(&str, &str)]) -> Result<Vec<String>, String> {
        let args = Args(
            args.iter()
                .map(|&(key, value)| (key.into(), value.into()))
                .collect(),
        );
        load(body)
            .unwrap()
            .invoke(&args)
            .map(|invocation| invocation.argv)
    }

    #[test]
    fn any_value_is_one_literal_argv_entry_or_is_refused() {
        let action = load(
            "run = ['echo', '{x}', '<{y}|{x}>', '{{.Names}} ${HOME} {']\nargs = { x = {}, y = {} }",
        )
        .unwrap();
        let mut rng = fastrand::Rng::with_seed(6);
        let pieces = [
            "{x}", "{y}", "{", "}", "; rm x", "$(id)", " ", "-", "\0", "é", "\n",
        ];
        for _ in 0..2_000 {
            let [x, y] = [(); 2].map(|()| {
                (0..rng.usize(..4))
                    .map(|_| pieces[rng.usize(..pieces.len())])
                    .collect::<String>()
            });
            let expected = [
                "echo".into(),
                x.clone(),
                format!("<{y}|{x}>"),
                "{{.Names}} ${HOME} {".into(),
            ];
            let refused = [&x, &y]
                .iter()
                .any(|value| value.starts_with('-') || value.contains('\0'));
            let argv = action
                .invoke(&Args([("x".into(), x), ("y".into(), y)].into()))
                .map(|invocation| invocation.argv);
            assert_eq!(argv.ok(), (!refused).then_some(expected.to_vec()));
        }
    }

    #[test]
    fn typed_arguments_take_their_own_values_only() {
        for (rule, good, bad) in [
            (
                "one_of = ['nginx', 5, '-v']",
                ["nginx", "5", "-v"],
                ["ngin", "", "NGINX"],
            ),
            (
                "pattern = 'a|[b-d-]+'",
                ["a", "b-c", "d"],
                ["ax", "-b", "b\n"],
            ),
            (
                "pattern = '[a-]+', dash = true",
                ["-a", "--", "a"],
                ["-b", "", "a\n"],
            ),
            (
                "type = 'integer', max = 10",
                ["0", "7", "10"],
                ["-1", "11", "07"],
            ),
            (
                "type = 'integer', min = -5",
                ["-5", "0", "99"],
                ["-6", "1.0", "+1"],
            ),
        ] {
            let body = format!("run = ['echo', '{{x}}']\nargs.x = {{ {rule} }}");
            for value in good {
                assert_eq!(argv(&body, &[("x", value)]).unwrap(), ["echo", value]);
            }
            for value in bad {
                assert!(
                    argv(&body, &[("x", value)])
                        .unwrap_err()
                        .contains("it takes"),
                    "{value}"
                )
            }
        }
        let body = "run = ['echo', '{x}']\nargs.x = { type = 'boolean', default = true }";
        assert_eq!(argv(body, &[]).unwrap(), ["echo", "true"]);
        assert!(
            argv(body, &[("y", "1")])
                .unwrap_err()
                .contains("no argument `y`; it has x")
        );
    }

    #[test]
    fn a_value_inside_a_shell_script_cannot_become_code() {
        let spliced = "run = ['sudo', '/bin/sh', '-ec', 'echo {x} >log']\nargs.x.pattern = '.*'";
        assert!(argv(spliced, &[("x", "a b")]).is_ok());
        assert!(
            argv(spliced, &[("x", "a; rm x")])
                .unwrap_err()
                .contains("shell script")
        );
        for safe_or_meant in [
            "['sh', '-c', 'echo \"$1\"', 'sh', '{x}']",
            "['sh', '-c', '{x}']",
        ] {
            assert!(
                argv(
                    &format!("run = {safe_or_meant}\nargs.x = {{}}"),
                    &[("x", "a; rm x")]
                )
                .is_ok()
            );
        }
    }

    #[test]
    fn a_config_that_would_not_do_what_it_says_is_refused() {
        for (body, why) in [
            ("run = []", "must list the program"),
            ("run = ['a']\ntimout = '1s'", "`timeout`"),
            ("run = ['a']\ntimeout = 60", "not a duration"),
            ("run = ['a', '{unti}']\nargs.unit = {}", "uses {unit}"),
            ("run = ['a', '{unit}']", "not in `args`"),
            ("run = ['{x}']\nargs.x = {}", "choose the program"),
            (
                "run = ['a', '{x}']\nargs.x.pattern = 'a)|(b'",
                "not a regular expression",
            ),
            (
                "run = ['a', '{x}']\nargs.x = { one_of = ['a'], default = 'b' }",
                "its default",
            ),
            ("run = ['a', '{x}']\nargs.x.one_of = [1.10]", "in quotes"),
            (
                "run = ['a']\nreboots = true\nrepeatable = true",
                "could loop",
            ),
        ] {
            let error = load(body).unwrap_err();
            assert!(error.contains(why), "{body}: {error}");
        }
    }
}
