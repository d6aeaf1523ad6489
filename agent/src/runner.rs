//! A runner holds one action's process, pipes and time limit, so that the agent can stop, crash or be replaced meanwhile.
//!
//! The agent hands it two things. Its listening socket accepts for exactly as long as the runner lives, so it is both the
//! lock and the way back for the next agent. Its record is the file that has the output and the ending once it has gone.

pub(crate) mod authority;
mod output;
mod process;
pub(crate) mod record;
mod sense;
mod spool;
mod supervise;
mod talk;
pub(crate) mod wire;

use std::{
    fs::File,
    os::{fd::AsFd, unix::fs::MetadataExt},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use roost_program::service::Signals;
use tokio::{
    net::{UnixListener, UnixStream},
    sync::watch,
    time::sleep,
};

use self::{
    authority::Authority,
    record::Writer,
    supervise::{Progress, supervise},
    talk::Talk,
    wire::{Channel, Handover, Launch},
};
pub(crate) use self::{
    process::{as_user, inherited_env},
    supervise::cancelled,
};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// The life of `roost-agent --runner`, whose standard input is a socket from the agent.
pub async fn run_as_program(authority: Authority) -> Result<()> {
    // A signal to the agent's group, as from its terminal, is not for its actions.
    _ = rustix::process::setsid();
    let mut signals = Signals::listen()?;
    let stop = signals.until_stop();
    let socket = std::io::stdin().as_fd().try_clone_to_owned()?;
    run(socket.into(), authority, stop).await
}

/// `stop` ends the action early.
pub(crate) async fn run(
    socket: std::os::unix::net::UnixStream,
    authority: Authority,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    // The agent sends it before it does anything else.
    let (wanted, mut fds) = wire::receive_first_byte(&socket)?;
    match (wanted, authority) {
        (wire::ACTION, _) => {}
        (wire::SENSOR, _) => return sense::sense(Channel::of(socket)?, authority).await,
        (wire::TASK, Authority::SystemConfig) => {
            return crate::privileged::answer(&socket, fds.pop().map(Into::into));
        }
        _ => bail!("the agent speaks another format"),
    }
    let (
        mut channel,
        Handover {
            listener,
            record,
            input,
        },
    ) = Channel::accept(socket, fds)?;
    let launch: Launch = channel.receive().await.context("the agent has gone")?;
    let progress = watch::Sender::new(Progress::new(launch.awaits_reader));
    let program = authority
        .program_for(launch, input.is_some(), channel.peers_uid()?)
        .map(|program| (program, input));
    let cancel = watch::Sender::new(false);
    let mut stop = std::pin::pin!(stop);
    let mut is_stopped = false;
    let mut writer = Writer::new(record.try_clone()?);

    let listener = UnixListener::try_from(listener)?;
    let leftovers = {
        let stopped = async {
            tokio::select! {
                () = &mut stop => is_stopped = true,
                () = until_removed(&record) => {}
            }
        };
        let supervised = supervise(program, &mut writer, &progress, cancel.subscribe(), stopped);
        let served = serve(channel, &listener, &progress, &cancel, &record);
        tokio::join!(supervised, served).0
    };
    drop(listener);
    if !is_removed(&record) {
        writer.sync().await;
    }
    if let Some(mut process) = leftovers.filter(|_| !is_stopped) {
        // A daemon that it has left behind would die of a closed pipe.
        tokio::select! {
            () = process.discard_output() => {}
            () = stop => {}
        }
    }
    Ok(())
}

/// The agent removes a record once its journal has the result, or has no such command.
fn is_removed(record: &File) -> bool {
    record.metadata().is_ok_and(|file| file.nlink() == 0)
}

async fn until_removed(record: &File) {
    while !is_removed(record) {
        sleep(LOOK_INTERVAL).await;
    }
}

/// Answers one agent after another, until the ending is safe without this process.
async fn serve(
    mut channel: Channel,
    listener: &UnixListener,
    progress: &watch::Sender<Progress>,
    cancel: &watch::Sender<bool>,
    record: &File,
) {
    loop {
        Talk::new(progress, cancel).run(channel).await;
        let mut watched = progress.subscribe();
        let stored = async { watched.wait_for(|it| it.is_ending_stored).await.is_ok() };
        channel = tokio::select! {
            biased;
            _ = stored => return,
            () = until_removed(record) => return,
            socket = next_agent(listener) => Channel::new(socket),
        };
    }
}

async fn next_agent(listener: &UnixListener) -> UnixStream {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => return socket,
            Err(_) => sleep(LOOK_INTERVAL).await,
        }
    }
}
