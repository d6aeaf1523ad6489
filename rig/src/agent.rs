//! An agent in a directory of its own.

use std::{fs, path::PathBuf, process::Command};

use roost_client::Profile;
use rustix::process::Signal;

use crate::{Process, lab::program};

#[derive(Debug)]
pub struct Agent {
    /// Its data directory, which also has its config, `agent.toml`.
    pub dir: PathBuf,
    /// `None` for a box that joins with a token.
    pub login: Option<Profile>,
    process: Option<Process>,
}

impl Agent {
    /// An agent that has not started. `$DIR` in the config stands for its directory.
    pub fn new(dir: PathBuf, login: Option<Profile>, config: &str) -> Self {
        fs::create_dir_all(&dir).unwrap();
        let agent = Self {
            dir,
            login,
            process: None,
        };
        agent.configure(config);
        agent
    }

    pub fn configure(&self, config: &str) {
        fs::write(
            self.dir.join("agent.toml"),
            config.replace("$DIR", self.dir.to_str().unwrap()),
        )
        .unwrap();
    }

    pub fn command(&self) -> Command {
        let mut command = program("roost-agent", &self.dir);
        command
            .arg("--data")
            .arg(&self.dir)
            .envs(self.login.as_ref().map(|login| ("ROOST_URL", login.url())));
        command
    }

    /// Starts it with a command of the caller's, and waits for nothing.
    pub fn spawn(&mut self, mut command: Command) -> &mut Process {
        self.process.insert(Process::spawn(&mut command))
    }

    /// Starts it, and waits until the broker has accepted its heartbeat.
    #[track_caller]
    pub fn start(&mut self) {
        self.spawn(self.command()).wait_for("up as");
    }

    pub fn process(&mut self) -> &mut Process {
        self.process
            .as_mut()
            .expect("an agent that has been started")
    }

    #[track_caller]
    pub fn stop(&mut self) {
        self.process().end(Signal::TERM).ok();
    }

    pub fn kill(&mut self) {
        self.process().end(Signal::KILL);
    }

    /// The lines of a file in its directory. None if there is no such file.
    pub fn lines(&self, file: &str) -> Vec<String> {
        fs::read_to_string(self.dir.join(file))
            .unwrap_or_default()
            .lines()
            .map(Into::into)
            .collect()
    }
}
