//! The steps of an errand that may need root: opening listed files, and taking what the owner has signed.
//!
//! Under the package the agent asks a runner for each, which judges it by root's own files. Otherwise the agent does the
//! same itself. Each step is safe to repeat, and keeps nothing in memory for the next.

mod files;
mod signed;

use std::{
    fs::File,
    io::{Read, Write},
    net::Shutdown,
    os::{fd::AsFd, unix::net::UnixStream},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, Result};
use roost_host::report;
use roost_proto::{
    Encoding, Name,
    errand::{Errand, Put},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Config, Runners,
    config::sources::Sources,
    owner,
    runner::{authority, wire},
};

const MAX_MESSAGE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Task {
    /// Gives the file.
    Open(String),
    /// Gives [`Done::Unchanged`] if the file has that content.
    Compare(Put),
    /// The same, or else the draft to fill.
    Begin(Put),
    Commit(Put),
    Discard(Put),
    /// Only judges the warrant.
    Check(Signed),
    /// Takes the errand's content as a file. A config is then in force, and an agent is ready for its trial.
    Take(Signed),
    /// Starts to install the agent that has passed its trial, or clears it away.
    Install,
    Abandon,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Signed {
    pub(crate) errand: Errand,
    /// Counts only if nothing that root keeps has the box's name.
    pub(crate) joined_as: Name,
    pub(crate) is_resumed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Done {
    Ok,
    Unchanged,
    PushedConfig(Option<String>),
    Candidate(PathBuf),
    /// A config is in force, but for these actions, which the box has of its own.
    Pushed(Vec<Name>),
}

/// By what a task is judged, and as whom it is done.
struct Scope {
    config: Arc<Config>,
    /// `Some` for a runner that is root: the user that asks.
    agents_uid: Option<u32>,
}

impl Scope {
    /// As they are on disk now.
    fn sources(&self) -> Result<Sources> {
        match self.agents_uid {
            Some(_) => authority::system_sources(),
            None => Sources::read(&self.config.places, |_| Ok(())),
        }
    }

    fn perform(&self, task: Task, file: Option<File>) -> Result<(Done, Option<File>)> {
        let done = |()| (Done::Ok, None);
        // Runners work side by side, and one must not change what another has just checked.
        let changes_owners_files = matches!(task, Task::Take(_) | Task::Install | Task::Abandon);
        let _lock = changes_owners_files
            .then(|| owner::lock(signed::owners_dir(self)?))
            .transpose()?;
        match task {
            Task::Open(path) => Ok((Done::Ok, Some(files::open(self, &path)?))),
            Task::Compare(put) => files::begin(self, &put, false),
            Task::Begin(put) => files::begin(self, &put, true),
            Task::Commit(put) => files::commit(self, &put).map(done),
            Task::Discard(put) => files::discard(self, &put).map(done),
            Task::Check(signed) => Ok((signed::check(self, &signed)?, None)),
            Task::Take(signed) => Ok((
                signed::take(self, &signed, file.context("it has no content")?)?,
                None,
            )),
            Task::Install => signed::install(self).map(done),
            Task::Abandon => signed::abandon(self).map(done),
        }
    }
}

pub(crate) async fn perform(
    config: &Arc<Config>,
    task: Task,
    file: Option<File>,
) -> Result<(Done, Option<File>)> {
    let scope = Scope {
        config: config.clone(),
        agents_uid: None,
    };
    roost_transfer::blocking(move || match scope.config.runners {
        Runners::Systemd => ask_runner(&task, file),
        Runners::Tasks | Runners::Processes => scope.perform(task, file),
    })
    .await
}

fn ask_runner(task: &Task, file: Option<File>) -> Result<(Done, Option<File>)> {
    let socket = Runners::connect()?;
    let exchange = || {
        send(&socket, task, file)?;
        let (_, mut fds) = wire::receive_first_byte(&socket)?;
        anyhow::Ok((
            receive::<Result<Done, String>>(&socket)?,
            fds.pop().map(File::from),
        ))
    };
    let (done, file) = exchange().context("its runner has gone without an answer")?;
    Ok((done.map_err(anyhow::Error::msg)?, file))
}

/// The runner's side, after the first byte.
pub(crate) fn answer(socket: &UnixStream, file: Option<File>) -> Result<()> {
    let task = receive(socket)?;
    let perform = || {
        let scope = Scope {
            config: authority::system_config()?.into(),
            agents_uid: Some(rustix::net::sockopt::socket_peercred(socket)?.uid.as_raw()),
        };
        scope.perform(task, file)
    };
    let (done, file) = match perform() {
        Ok((done, file)) => (Ok(done), file),
        Err(error) => (Err(report::line(&error)), None),
    };
    send(socket, &done, file)
}

fn send(mut socket: &UnixStream, message: &impl Serialize, file: Option<File>) -> Result<()> {
    let fds: Vec<_> = file.iter().map(AsFd::as_fd).collect();
    wire::send_first_byte(socket, wire::TASK, &fds)?;
    socket.write_all(&Encoding::Cbor.encode(message))?;
    Ok(socket.shutdown(Shutdown::Write)?)
}

fn receive<T: DeserializeOwned>(socket: &UnixStream) -> Result<T> {
    let mut bytes = Vec::new();
    socket.take(MAX_MESSAGE_BYTES).read_to_end(&mut bytes)?;
    Ok(Encoding::Cbor.decode(&bytes)?)
}
