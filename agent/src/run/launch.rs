//! Starting a runner.

use std::{
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use crate::runner::{
    self,
    authority::Authority,
    wire::{self, Channel, Handover, Program},
};

/// It is still this release after an upgrade has replaced the file.
pub(crate) const OWN_PROGRAM: &str = "/proc/self/exe";

/// Where the runners of an agent live.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Runners {
    /// On the agent's own runtime. An action then ends with the program.
    #[default]
    Tasks,
    /// Each is this program again, with the argument `--runner`, for which it must call [`run_as_program`](crate::run_as_program).
    Processes,
    /// systemd starts each as root, outside the agent's service, when [`Runners::SOCKET`] is opened.
    Systemd,
}

impl Runners {
    pub const SOCKET: &str = "/run/roost-runner.socket";

    /// Has systemd start one.
    pub(crate) fn connect() -> Result<UnixStream> {
        UnixStream::connect(Self::SOCKET).context("roost-runner.socket is not active")
    }

    pub(super) fn launch(self, program: &Program, handover: Handover) -> Result<Channel> {
        ensure!(
            self != Self::Tasks || program.argv[0] != OWN_PROGRAM,
            "this action needs the program roost-agent, and the agent is part of another"
        );
        self.start(|socket| Channel::offer(socket, handover))
    }

    /// One for a sensor.
    pub(crate) fn sense(self) -> Result<Channel> {
        self.start(|socket| {
            wire::send_first_byte(&socket, wire::SENSOR, &[])?;
            Channel::of(socket)
        })
    }

    /// `greet` sends the first byte.
    fn start(self, greet: impl FnOnce(UnixStream) -> Result<Channel>) -> Result<Channel> {
        if self == Self::Systemd {
            return greet(Self::connect()?);
        }
        let (ours, theirs) = UnixStream::pair()?;
        let channel = greet(ours)?;
        if self == Self::Processes {
            match spawn_process(theirs.try_clone()?) {
                Ok(()) => return Ok(channel),
                // As under an emulator, which cannot start its own guest.
                Err(error) => tracing::warn!(
                    "this action will not outlive the agent, which cannot start a runner: {error}"
                ),
            }
        }
        tokio::spawn(runner::run(
            theirs,
            Authority::Agent,
            std::future::pending(),
        ));
        Ok(channel)
    }
}

fn spawn_process(socket: UnixStream) -> std::io::Result<()> {
    let mut command = Command::new(OWN_PROGRAM);
    command.arg0("roost-agent").arg("--runner").current_dir("/");
    command.env_clear().envs(runner::inherited_env());
    command
        .stdin(OwnedFd::from(socket))
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let mut child = command.spawn()?;
    tokio::spawn(async move { child.wait().await });
    Ok(())
}
