//! An agent in a directory of its own.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use roost_client::Profile;
use rustix::process::{Pid, Signal, kill_process};

use crate::{Process, eventually, lab::program};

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

    /// The processes of its running actions' runners, each of which holds its record open.
    pub fn runners(&self) -> Vec<Pid> {
        let runs = self.dir.canonicalize().unwrap().join("runs");
        let is_runner = |process: &Path| {
            let arguments = fs::read(process.join("cmdline")).unwrap_or_default();
            let mut files = process
                .join("fd")
                .read_dir()
                .into_iter()
                .flatten()
                .flatten();
            arguments.ends_with(b"--runner\0")
                && files.any(|file| {
                    file.path()
                        .read_link()
                        .is_ok_and(|it| it.starts_with(&runs))
                })
        };
        let processes = fs::read_dir("/proc").unwrap().flatten();
        let runners = processes.filter(|process| is_runner(&process.path()));
        runners
            .filter_map(|it| Pid::from_raw(it.file_name().to_str()?.parse().ok()?))
            .collect()
    }

    /// Waits until they have gone, and gives how many there were.
    pub fn end_runners(&self, signal: Signal) -> usize {
        let runners = self.runners();
        for &runner in &runners {
            _ = kill_process(runner, signal);
        }
        eventually("the runners have gone", || {
            self.runners()
                .iter()
                .all(|it| !runners.contains(it))
                .then_some(())
        });
        runners.len()
    }

    pub fn kill_with_runners(&mut self) {
        self.kill();
        self.end_runners(Signal::KILL);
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
