//! A broker in a directory of its own, and `ctl` as its admin.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
};

use roost_client::Profile;
use rustix::process::Signal;
use serde_json::Value;

use crate::{Agent, Process, Ran, binary, eventually, loopback, run};

/// How a lab differs from a first start with no config.
#[derive(Clone, Copy, Debug, Default)]
pub struct Setup<'a> {
    /// Added to the shipped rules.
    pub roles: &'a str,
    /// The broker's config file.
    pub config: &'a str,
}

#[derive(Debug)]
pub struct Lab {
    pub broker: Process,
    pub plain: SocketAddr,
    pub tls: SocketAddr,
    pub web: SocketAddr,
    dir: tempfile::TempDir,
}

/// One of Roost's programs, cut off from the user's own logins and terminal.
pub(crate) fn program(name: &str, home: &Path) -> Command {
    let mut command = Command::new(binary(name));
    command
        .env_clear()
        .env("HOME", home)
        .env("PATH", std::env::var_os("PATH").unwrap_or_default())
        .current_dir(home);
    command
}

fn broker_command(dir: &Path, [plain, tls, web]: [SocketAddr; 3]) -> Command {
    let mut command = program("roost-broker", dir);
    command.args([
        "--data",
        "broker",
        "--listen",
        &plain.to_string(),
        "--listen-tls",
        &tls.to_string(),
        "--web",
        &web.to_string(),
    ]);
    command
}

/// Splits at spaces, except between single quotes.
fn words(line: &str) -> Vec<String> {
    let mut quoted = false;
    let words = line.split(|c| {
        quoted ^= c == '\'';
        c == ' ' && !quoted
    });
    words
        .filter(|word| !word.is_empty())
        .map(|word| word.replace('\'', ""))
        .collect()
}

impl Lab {
    pub fn start() -> Self {
        Self::with(Setup::default())
    }

    pub fn with(Setup { roles, config }: Setup<'_>) -> Self {
        let dir = tempfile::Builder::new().prefix("roost-").tempdir().unwrap();
        for (file, base, text) in [
            ("rules.toml", roost_acl::SHIPPED, roles),
            ("broker.toml", "", config),
        ] {
            if !text.is_empty() {
                fs::create_dir_all(dir.path().join("broker")).unwrap();
                fs::write(
                    dir.path().join("broker").join(file),
                    format!("{base}\n{text}\n"),
                )
                .unwrap();
            }
        }
        let broker = Process::spawn(&mut broker_command(dir.path(), [(loopback(), 0).into(); 3]));
        let line = broker.wait_for("listening:");
        let address = |key| {
            line.split(' ')
                .find_map(|word| word.strip_prefix(key)?.parse().ok())
                .unwrap()
        };
        Self {
            plain: address("mqtt="),
            tls: address("tls="),
            web: address("web="),
            broker,
            dir,
        }
    }

    /// A path in the lab's directory. The broker's data is in `broker/`.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.dir.path().join(relative)
    }

    /// Writes a file in the lab's directory, which is every program's working directory.
    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap())
            .and_then(|()| fs::write(&path, content))
            .unwrap();
        path
    }

    /// One of Roost's programs with a line of arguments, and no login.
    pub fn command(&self, name: &str, arguments: &str) -> Command {
        let mut command = program(name, self.dir.path());
        command.args(words(arguments));
        command
    }

    /// The command that starts this lab's broker on the addresses that it had.
    pub fn broker_command(&self) -> Command {
        broker_command(self.dir.path(), [self.plain, self.tls, self.web])
    }

    /// Starts the broker again, after it has been ended.
    pub fn start_broker(&mut self) {
        self.broker = Process::spawn(&mut self.broker_command());
        self.broker.wait_for("listening:");
    }

    /// Restarts the broker under an option of `prlimit`, such as `--nofile=1024`.
    pub fn limit_broker(&mut self, limit: &str) {
        self.broker.end(Signal::TERM);
        let plain = self.broker_command();
        let mut limited = Command::new("prlimit");
        limited
            .arg(limit)
            .arg(plain.get_program())
            .args(plain.get_args());
        self.broker = Process::spawn(limited.current_dir(self.dir.path()));
        self.broker.wait_for("listening:");
    }

    /// What one of the broker's stores takes up, with its log.
    pub fn store_bytes(&self, name: &str) -> u64 {
        let size = |suffix| {
            fs::metadata(self.path(&format!("broker/{name}{suffix}"))).map_or(0, |it| it.len())
        };
        size("") + size("-wal")
    }

    pub fn restart_broker(&mut self, signal: Signal) {
        self.broker.end(signal);
        self.start_broker();
    }

    /// Edits the rules, and waits until the broker has reloaded them.
    pub fn edit_rules(&mut self, edit: impl FnOnce(&str) -> String) {
        let old = fs::read_to_string(self.path("broker/rules.toml")).unwrap();
        let reloads = self.broker.log().matches("reloaded ").count();
        let new = edit(&old);
        assert_ne!(old, new, "the edit changed nothing");
        self.write("broker/rules.toml", new);
        self.broker.signal(Signal::HUP);
        self.broker.wait_for_nth("reloaded ", reloads + 1);
    }

    pub fn admin(&self) -> Profile {
        Profile::load(&self.path("broker/admin.toml")).unwrap()
    }

    pub fn ctl_command(&self, login: &Profile, arguments: &str) -> Command {
        let mut command = self.command("ctl", arguments);
        command.env("ROOST_URL", login.url());
        command
    }

    /// Runs `ctl` as the admin.
    #[track_caller]
    pub fn ctl(&self, arguments: &str) -> Ran {
        self.ctl_as(&self.admin(), arguments)
    }

    #[track_caller]
    pub fn ctl_as(&self, login: &Profile, arguments: &str) -> Ran {
        run(&mut self.ctl_command(login, arguments))
    }

    /// Starts `ctl` as the admin.
    pub fn spawn_ctl(&self, arguments: &str) -> Process {
        Process::spawn(&mut self.ctl_command(&self.admin(), arguments))
    }

    /// Adds a login, and gives its profile for the plain listener.
    #[track_caller]
    pub fn login(&self, name: &str, role: &str) -> Profile {
        self.ctl(&format!("--json user add {name} --role {role}"))
            .ok()
            .json()[0]["url"]
            .as_str()
            .unwrap()
            .parse()
            .unwrap()
    }

    /// Adds an agent with this config, starts it, and waits until the fleet service knows it and its actions.
    #[track_caller]
    pub fn agent(&self, name: &str, config: &str) -> Agent {
        let mut agent = Agent::new(self.path(name), Some(self.login(name, "agent")), config);
        agent.start();
        eventually("the box has told its actions", || {
            (self.ctl(&format!("actions {name}")).code == Some(0)).then_some(())
        });
        agent
    }

    /// One box's line of `ctl agents`.
    #[track_caller]
    pub fn describe(&self, name: &str) -> Value {
        self.ctl(&format!("--json agents {name}"))
            .ok()
            .json()
            .remove(0)
    }

    /// Waits until a box is `up`, `down` or `never`.
    #[track_caller]
    pub fn wait_until(&self, name: &str, state: &str) {
        eventually(&format!("{name} is {state}"), || {
            (self.describe(name)["state"] == state).then_some(())
        });
    }

    /// Until the box has answered the fleet service's first question.
    #[track_caller]
    pub fn wait_for_actions(&self, name: &str) {
        eventually(&format!("{name} has told its actions"), || {
            (self.ctl(&format!("actions {name}")).code == Some(0)).then_some(())
        });
    }
}
