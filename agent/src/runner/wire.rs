//! What an agent and a runner say to each other. After an upgrade they are of different releases, so it only grows.

use std::{
    fs::File,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net,
    },
    path::PathBuf,
};

use anyhow::{Context, Result};
use futures_util::{SinkExt, StreamExt};
use roost_proto::{
    Args, Blob, Encoding, Name,
    live::{Ask, Piece},
};
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::net::UnixStream;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::record::Record;

/// The first byte says what the agent wants, and carries the files for that.
pub(super) const ACTION: u8 = 1;
pub(crate) const TASK: u8 = 2;
pub(crate) const SENSOR: u8 = 3;
const HANDOVER_BYTES: usize = rustix::cmsg_space!(ScmRights(3));

/// A new socket has room for it.
pub(crate) fn send_first_byte(
    socket: impl AsFd,
    byte: u8,
    fds: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); HANDOVER_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(fds));
    }
    sendmsg(
        socket,
        &[IoSlice::new(&[byte])],
        &mut control,
        SendFlags::NOSIGNAL,
    )?;
    Ok(())
}

pub(crate) fn receive_first_byte(socket: impl AsFd) -> io::Result<(u8, Vec<OwnedFd>)> {
    let mut byte = [0];
    let mut space = [MaybeUninit::uninit(); HANDOVER_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    retry_on_intr(|| {
        recvmsg(
            &socket,
            &mut [IoSliceMut::new(&mut byte)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    Ok((byte[0], fds))
}

pub(crate) struct Handover {
    pub(crate) listener: net::UnixListener,
    pub(crate) record: File,
    /// What the action reads.
    pub(crate) input: Option<File>,
}

/// The first message.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Launch {
    pub(crate) action: Name,
    pub(crate) args: Args,
    /// What the agent's config makes of those.
    pub(crate) program: Program,
    /// Its sender will read all output.
    #[serde(default)]
    pub(crate) awaits_reader: bool,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Program {
    pub(crate) argv: Vec<String>,
    pub(crate) env: Vec<(String, String)>,
    pub(crate) dir: PathBuf,
    pub(crate) user: Option<String>,
    pub(crate) limit_ms: u64,
    pub(crate) reboots: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    Cancel,
    /// The heads of stdout and stderr, from these offsets.
    Read([usize; 2]),
    /// With an address, which comes back in the answer.
    Ask(Ask, Blob),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    /// The action has a process. Each agent is told once.
    Started,
    Output([Blob; 2]),
    Piece(Piece, Blob),
    /// Only its output is filled in.
    Printed(Box<Record>, Blob),
    Ended(Box<Record>),
}

/// The answer to a sensor's name and program.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Sensed {
    Exited {
        code: i32,
        stdout: Blob,
        stderr: Blob,
    },
    TimedOut,
    Failed(String),
}

pub(crate) struct Channel(Framed<UnixStream, LengthDelimitedCodec>);

impl Channel {
    pub(crate) fn new(socket: UnixStream) -> Self {
        Self(Framed::new(socket, LengthDelimitedCodec::new()))
    }

    pub(crate) fn of(socket: net::UnixStream) -> Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self::new(socket.try_into()?))
    }

    /// The agent's side of a new socket.
    pub(crate) fn offer(socket: net::UnixStream, handover: Handover) -> Result<Self> {
        let mut fds = vec![handover.listener.as_fd(), handover.record.as_fd()];
        fds.extend(handover.input.as_ref().map(AsFd::as_fd));
        send_first_byte(&socket, ACTION, &fds)?;
        Self::of(socket)
    }

    /// The runner's side, with what the first byte has carried.
    pub(super) fn accept(socket: net::UnixStream, fds: Vec<OwnedFd>) -> Result<(Self, Handover)> {
        let mut fds = fds.into_iter();
        let (listener, record) = fds
            .next()
            .zip(fds.next())
            .context("the agent has handed nothing over")?;
        let handover = Handover {
            listener: listener.into(),
            record: record.into(),
            input: fds.next().map(Into::into),
        };
        handover.listener.set_nonblocking(true)?;
        Ok((Self::of(socket)?, handover))
    }

    pub(super) fn peers_uid(&self) -> Result<u32> {
        Ok(self.0.get_ref().peer_cred()?.uid())
    }

    /// If the other side has gone, the next [`Channel::receive`] says so.
    pub(crate) async fn send(&mut self, message: &impl Serialize) {
        _ = self.0.send(&*Encoding::Cbor.encode(message)).await;
    }

    /// Leaves the sending to [`Channel::receive`]. Only one side may wait in `send`, or each could wait for the other.
    pub(crate) fn post(&mut self, message: &impl Serialize) {
        _ = self.0.start_send_unpin(&*Encoding::Cbor.encode(message));
    }

    /// Whether the other side has stopped reading.
    pub(crate) fn is_backed_up(&self) -> bool {
        self.0.write_buffer().len() > self.0.backpressure_boundary()
    }

    /// `None` once the other side has gone. Safe to cancel.
    pub(crate) async fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        loop {
            let next = std::future::poll_fn(|context| {
                _ = SinkExt::<&[u8]>::poll_flush_unpin(&mut self.0, context);
                self.0.poll_next_unpin(context)
            });
            let frame = next.await?.ok()?;
            // One that does not decode is of a later release.
            if let Ok(message) = Encoding::Cbor.decode(&frame) {
                return Some(message);
            }
        }
    }
}
