//! Slowing a login, by letting its packets wait and its sockets go unread. Acknowledgements and pings are not held up.

use std::task::Waker;

use rmqtt_codec::{types::QoS, v5::Packet};

use super::parts::Parts;
use crate::mqtt::{
    ids::ConnectionId,
    shares::{Resource, SMALL_PACKET_BYTES},
};

/// While a login has company, what it gives the store counts this many times. A commit then takes a millisecond or two.
const COMMIT_WEIGHT_IN_COMPANY: u64 = 12;

/// What a connection has to wait for.
#[derive(Clone, Copy)]
pub(super) enum Wait {
    Share(Resource),
    /// All logins together have given the disk too much.
    Commit,
}

/// What a connection would do next.
pub(crate) enum Next<'a> {
    Act(&'a Packet),
    /// Read, which takes so much memory.
    Read(usize),
}

#[inline]
pub(super) fn bytes_awaiting_commit(parts: &Parts) -> usize {
    parts.store.unwritten_bytes() + parts.postponed.bytes()
}

/// For what a packet has given the store.
pub(super) fn charge_commit(parts: &mut Parts, id: ConnectionId, bytes: usize) {
    let account = parts.connections[id].account();
    let has_company = account.has_company(parts.clock.now().uptime());
    let amount = bytes as u64
        * if has_company {
            COMMIT_WEIGHT_IN_COMPANY
        } else {
            1
        };
    match parts
        .batch_charges
        .last_mut()
        .filter(|it| it.account() == account)
    {
        Some(charge) => charge.add(amount),
        None => parts
            .batch_charges
            .push(account.charge(Resource::Commit, amount)),
    }
    if account.is_over(Resource::Commit) {
        parts.store.hurry();
    }
}

/// Why a packet cannot be acted on yet.
#[inline]
pub(super) fn wait_to_act(parts: &Parts, id: ConnectionId, packet: &Packet) -> Option<Wait> {
    let account = parts.connections[id].account();
    let may_need_commit = match packet {
        Packet::Publish(_) if account.is_over(Resource::Unread) => {
            return Some(Wait::Share(Resource::Unread));
        }
        Packet::Publish(it) => {
            it.qos != QoS::AtMostOnce || it.retain || parts.postponed.has(&it.topic)
        }
        Packet::Subscribe(_) | Packet::Unsubscribe(_) => {
            let session = parts.connections[id].session();
            session.is_some_and(|session| parts.sessions[session].is_stored())
        }
        _ => false,
    };
    if !may_need_commit {
        None
    } else if account.is_over(Resource::Commit) {
        Some(Wait::Share(Resource::Commit))
    } else {
        // Whoever has put nothing into this commit yet, as `ctl` has not, is not kept out of it.
        let is_behind = parts.store.is_backed_up() || parts.postponed.is_full();
        (is_behind && account.used(Resource::Commit) > 0).then_some(Wait::Commit)
    }
}

/// Takes the memory for a read, or says that there is none.
fn wait_to_read(parts: &mut Parts, id: ConnectionId, bytes: usize) -> Option<Wait> {
    let connection = &mut parts.connections[id];
    let is_large = bytes > SMALL_PACKET_BYTES;
    let more = if is_large {
        (bytes as u64).saturating_sub(connection.input_bytes())
    } else {
        0
    };
    if is_large && more == 0 {
        return None;
    }
    if !connection.account().has_room(Resource::Input, more) {
        return Some(Wait::Share(Resource::Input));
    }
    if is_large {
        connection.set_input_bytes(bytes);
    }
    None
}

/// If not, it is woken when that may have changed.
pub(super) fn may_go_on(
    parts: &mut Parts,
    id: ConnectionId,
    next: Next<'_>,
    waker: &Waker,
) -> bool {
    // A client that does not read its acknowledgements is woken when it does.
    let outbox = parts.connections[id].outbox();
    if outbox.len() > 2 * parts.limits.packet_bytes as usize + (1 << 20) || outbox.is_overdrawn() {
        return false;
    }
    let wait = match next {
        Next::Act(packet) => wait_to_act(parts, id, packet),
        Next::Read(bytes) => wait_to_read(parts, id, bytes),
    };
    let Some(wait) = wait else { return true };
    let connection = &mut parts.connections[id];
    // It is the broker that is silent, and still.
    connection.hear(parts.clock.now());
    connection.note_movement();
    match wait {
        Wait::Share(resource) => connection.slow_down(resource, waker),
        Wait::Commit => parts.connections.wake_after_commit(id),
    }
    false
}
