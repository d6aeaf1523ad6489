//! All connections, and which of them wait for a commit.

use std::ops::{Index, IndexMut};

use roost_store::clock::Now;
use slab::Slab;

use super::{connection::Connection, outbox::Held};
use crate::mqtt::{
    ids::ConnectionId,
    store::Commit,
    wire::{Dialect, Fault},
};

/// A longer gap between two ticks could use up the grace of the shortest keep-alive.
const HELD_UP_MS: i64 = 500;

struct Entry {
    connection: Connection,
    /// Whether it is in `waiting`.
    is_listed: bool,
}

pub(crate) struct Connections {
    slab: Slab<Entry>,
    /// Those to be told when the next commit ends.
    waiting: Vec<ConnectionId>,
    /// The last commit that has ended.
    settled: Option<Commit>,
    last_tick: i64,
}

impl Connections {
    pub(crate) fn new(now: &Now) -> Self {
        Self {
            slab: Slab::new(),
            waiting: Vec::new(),
            settled: None,
            last_tick: now.uptime(),
        }
    }

    pub(crate) fn insert(&mut self, connection: Connection) -> ConnectionId {
        ConnectionId(self.slab.insert(Entry {
            connection,
            is_listed: false,
        }))
    }

    pub(crate) fn remove(&mut self, id: ConnectionId) {
        self.slab.remove(id.0);
    }

    pub(crate) fn ids(&self) -> Vec<ConnectionId> {
        self.slab.iter().map(|(id, _)| ConnectionId(id)).collect()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (ConnectionId, &mut Connection)> {
        let entries = self.slab.iter_mut();
        entries.map(|(id, entry)| (ConnectionId(id), &mut entry.connection))
    }

    pub(crate) fn shrink(&mut self) {
        self.slab.shrink_to_fit();
    }

    pub(crate) fn has_unwritten(&self) -> bool {
        self.slab
            .iter()
            .any(|(_, entry)| !entry.connection.outbox().unwritten().is_empty())
    }

    /// Writes a packet that leaves in its turn.
    #[inline]
    pub(crate) fn send_in_turn(
        &mut self,
        id: ConnectionId,
        write: impl FnOnce(Dialect, &mut Vec<u8>),
    ) {
        self.send_after(id, None, Held::InTurn, write);
    }

    /// Writes a packet that leaves in its turn, and not before the commit has ended.
    #[inline]
    pub(crate) fn send_after(
        &mut self,
        id: ConnectionId,
        commit: Option<Commit>,
        held: Held,
        write: impl FnOnce(Dialect, &mut Vec<u8>),
    ) {
        let pending = commit.filter(|_| commit > self.settled);
        if pending.is_some() {
            self.wake_after_commit(id);
        }
        let dialect = self[id].dialect();
        self[id]
            .outbox_mut()
            .send_in_turn(pending, held, |out| write(dialect, out));
    }

    pub(crate) fn wake_after_commit(&mut self, id: ConnectionId) {
        if !std::mem::replace(&mut self.slab[id.0].is_listed, true) {
            self.waiting.push(id);
        }
    }

    /// Lets go of what waited for a commit, or takes it back if that has failed. Gives the connections that must end.
    pub(crate) fn settle(&mut self, commit: Commit, failure: Option<&Fault>) -> Vec<ConnectionId> {
        self.settled = Some(commit);
        let mut broken = Vec::new();
        self.waiting.retain(|&id| {
            let Some(entry) = self.slab.get_mut(id.0) else {
                return false;
            };
            let dialect = entry.connection.dialect();
            if failure.is_some() {
                entry.connection.doubt_aliases();
            }
            let outbox = entry.connection.outbox_mut();
            if failure.is_some_and(|fault| !outbox.retract(commit, fault, dialect)) {
                broken.push(id);
            }
            outbox.release(commit);
            entry.is_listed = outbox.is_holding();
            entry.is_listed
        });
        broken
    }

    /// Gives those whose keep-alive has run out.
    pub(crate) fn tick(&mut self, now: &Now) -> Vec<ConnectionId> {
        // While the broker was held up, by a slow disk or a paused VM, it was not the clients who were silent.
        let gap = now.uptime() - std::mem::replace(&mut self.last_tick, now.uptime());
        let deaf_ms = if gap > HELD_UP_MS { gap } else { 0 };
        let mut silent = Vec::new();
        for (id, entry) in &mut self.slab {
            if entry.connection.tick(now, deaf_ms) {
                silent.push(ConnectionId(id));
            }
        }
        silent
    }
}

impl Index<ConnectionId> for Connections {
    type Output = Connection;

    #[inline]
    fn index(&self, id: ConnectionId) -> &Connection {
        &self.slab[id.0].connection
    }
}

impl IndexMut<ConnectionId> for Connections {
    #[inline]
    fn index_mut(&mut self, id: ConnectionId) -> &mut Connection {
        &mut self.slab[id.0].connection
    }
}
