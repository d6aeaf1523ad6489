//! The sockets that no login is charged for: those in their handshake, and those that are being closed.
//!
//! If there are too many, the oldest gives way. Turning the newest away would let idle sockets lock everybody out.

use std::{collections::BTreeSet, net::SocketAddr, time::Instant};

use foldhash::HashMap;
use tokio::task::{AbortHandle, Id};

use crate::mqtt::limits::Limits;

/// The memory that a TLS handshake takes.
const HANDSHAKE_BYTES: u64 = 32 << 10;
/// One that has sent more can hold a few hundred kilobytes, so there is room for only a few of those.
pub(super) const LARGE_BYTES: u64 = 16 << 10;
const MAX_LARGE: usize = 32;

/// A socket's task, and its peer.
struct Visitor {
    task: AbortHandle,
    peer: SocketAddr,
    /// `None` while it is a login's connection.
    since: Option<Instant>,
}

/// Oldest first.
type Line = BTreeSet<(Instant, Id)>;

pub(super) struct Lobby {
    max_sockets: usize,
    max_waiting: usize,
    sockets: HashMap<Id, Visitor>,
    waiting: Line,
    large: Line,
}

impl Lobby {
    pub(super) fn new(limits: &Limits, max_sockets: usize) -> Self {
        let fit_in_memory = (limits.memory() / HANDSHAKE_BYTES) as usize;
        Self {
            max_sockets,
            max_waiting: limits.connections.min(fit_in_memory).max(1_024),
            sockets: HashMap::default(),
            waiting: Line::new(),
            large: Line::new(),
        }
    }

    /// Gives the peer of a socket that has had to make way.
    pub(super) fn arrive(&mut self, task: AbortHandle, peer: SocketAddr) -> Option<SocketAddr> {
        let id = task.id();
        self.sockets.insert(
            id,
            Visitor {
                task,
                peer,
                since: None,
            },
        );
        self.enter(id);
        let is_full =
            self.waiting.len() > self.max_waiting || self.sockets.len() > self.max_sockets;
        let (_, oldest) = self.waiting.first().filter(|_| is_full)?;
        self.turn_out(*oldest)
    }

    /// The same for one whose handshake has grown large.
    pub(super) fn note_large(&mut self, id: Id) -> Option<SocketAddr> {
        self.large.insert((self.sockets.get(&id)?.since?, id));
        let (_, oldest) = self
            .large
            .first()
            .filter(|_| self.large.len() > MAX_LARGE)?;
        self.turn_out(*oldest)
    }

    fn turn_out(&mut self, id: Id) -> Option<SocketAddr> {
        let visitor = self.remove(id)?;
        visitor.task.abort();
        Some(visitor.peer)
    }

    /// It is no login's connection, or no longer.
    pub(super) fn enter(&mut self, id: Id) {
        if let Some(visitor) = self.sockets.get_mut(&id) {
            self.waiting
                .insert((*visitor.since.insert(Instant::now()), id));
        }
    }

    /// It has logged in.
    pub(super) fn leave(&mut self, id: Id) {
        if let Some(since) = self.sockets.get_mut(&id).and_then(|it| it.since.take()) {
            self.waiting.remove(&(since, id));
            self.large.remove(&(since, id));
        }
    }

    /// Its socket is closed.
    pub(super) fn forget(&mut self, id: Id) {
        self.remove(id);
        self.sockets.shrink_to(4 * self.sockets.len() + 64);
    }

    fn remove(&mut self, id: Id) -> Option<Visitor> {
        self.leave(id);
        self.sockets.remove(&id)
    }
}
