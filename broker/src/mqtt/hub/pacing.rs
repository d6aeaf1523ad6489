//! Slowing a login by not reading from its sockets. Only those of its connections wait that add to the trouble.

use std::task::Waker;

use super::parts::Parts;
use crate::mqtt::{
    delivery::Connection,
    ids::ConnectionId,
    shares::{Resource, SMALL_PACKET_BYTES},
};

/// The shares that a read draws on as it goes.
const PACED: [Resource; 2] = [Resource::Commit, Resource::Unread];

/// While a login has company, what it gives the store counts this many times. A commit then takes a millisecond or two.
const COMPANY_WEIGHT: u64 = 12;

/// What one read has taken so far.
pub(super) struct Reading {
    connection: ConnectionId,
    awaiting_commit: usize,
    /// Of each of [`PACED`], what the login held before it.
    held: [u64; 2],
}

fn bytes_awaiting_commit(parts: &Parts) -> usize {
    parts.store.unwritten_bytes() + parts.postponed.bytes()
}

impl Reading {
    pub(super) fn begin(parts: &Parts, connection: ConnectionId) -> Self {
        let account = parts.connections[connection].account();
        Self {
            connection,
            awaiting_commit: bytes_awaiting_commit(parts),
            held: PACED.map(|resource| account.used(resource)),
        }
    }

    /// Charges for what has gone to the store since the last call. True if the connection must wait.
    #[inline]
    pub(super) fn charge(&mut self, parts: &mut Parts) -> bool {
        let before = std::mem::replace(&mut self.awaiting_commit, bytes_awaiting_commit(parts));
        let connection = &mut parts.connections[self.connection];
        let account = connection.account();
        if self.awaiting_commit > before {
            let has_company = account.has_company(parts.clock.now().uptime());
            let weight = if has_company { COMPANY_WEIGHT } else { 1 };
            let bytes = (self.awaiting_commit - before) as u64 * weight;
            match parts
                .batch_charges
                .last_mut()
                .filter(|it| it.account() == account)
            {
                Some(charge) => charge.add(bytes),
                None => parts
                    .batch_charges
                    .push(account.charge(Resource::Commit, bytes)),
            }
        }
        let drawn = PACED
            .into_iter()
            .zip(self.held)
            .filter(|&(resource, held)| account.used(resource) > held);
        connection.set_draws_on(drawn.map(|(resource, _)| resource).collect());
        if connection.account().is_over(Resource::Commit) {
            parts.store.hurry();
        }
        overdrawn(connection).is_some()
    }
}

#[inline]
fn overdrawn(connection: &Connection) -> Option<Resource> {
    let mut resources = connection.draws_on().iter().copied();
    resources.find(|&resource| connection.account().is_over(resource))
}

/// Whether to read on, where that takes so much memory. If not, it is woken when that may have changed.
pub(super) fn wants_input(
    parts: &mut Parts,
    id: ConnectionId,
    input_bytes: usize,
    waker: &Waker,
) -> bool {
    let connection = &mut parts.connections[id];
    // A client that does not read its acknowledgements is woken when it does.
    let outbox = connection.outbox();
    if outbox.len() > 2 * parts.limits.packet_bytes as usize + (1 << 20) || outbox.is_overdrawn() {
        return false;
    }
    let more_input = match input_bytes {
        ..=SMALL_PACKET_BYTES => 0,
        bytes => (bytes as u64).saturating_sub(connection.input_bytes()),
    };
    let lacks_memory =
        more_input > 0 && !connection.account().has_room(Resource::Input, more_input);
    let is_disk_behind = connection.draws_on().contains(&Resource::Commit)
        && (parts.store.is_backed_up() || parts.postponed.is_full());
    let lacking = overdrawn(connection).or(lacks_memory.then_some(Resource::Input));
    if lacking.is_none() && !is_disk_behind {
        if more_input > 0 {
            connection.set_input_bytes(input_bytes);
            connection.note_movement(parts.clock.now());
        }
        return true;
    }
    connection.hear(parts.clock.now());
    connection.note_movement(parts.clock.now());
    match lacking {
        Some(resource) => connection.account().slow_down(resource, id, waker),
        None => parts.connections.wake_after_commit(id),
    }
    false
}
