//! Taking back the memory and the disk that a login holds beyond its share.
//!
//! Many devices may use one login, so it is that login's longest queues and its stuck connections that pay.

use std::cmp::Reverse;

use roost_acl::WhenFull;
use roost_text::quoted;

use super::{close, lifecycle, parts::Parts};
use crate::mqtt::{
    ids::SessionId,
    shares::{Account, Resource, SMALL_PACKET_BYTES},
};

/// Longer than the pauses of a slow link, or of a few retransmissions.
const STUCK_MS: i64 = 5_000;

#[inline]
pub(super) fn relieve_if_pressed(parts: &mut Parts) {
    if parts.shares.take_pressure() {
        relieve(parts);
    }
}

pub(super) fn relieve(parts: &mut Parts) {
    for resource in [Resource::Store, Resource::Backlog] {
        // What the largest gives up may be enough for the others.
        for account in parts.shares.over(resource) {
            if account.is_over(resource) {
                cut_back(parts, &account, resource);
            }
        }
    }
}

/// To seven eighths of the share, so that it is not needed again for each message.
fn cut_back(parts: &mut Parts, account: &Account, resource: Resource) {
    let has_too_much = || account.used(resource) > account.share(resource) / 8 * 7;
    let mut ids = parts.sessions.ids_of(account.login());
    ids.retain(|&id| parts.sessions[id].queue().weight(resource) > 0);
    ids.sort_by_cached_key(|&id| Reverse(parts.sessions[id].queue().weight(resource)));
    for id in ids {
        let may_drop = parts.sessions[id].when_full() == WhenFull::DropOldest;
        let mut sender = parts.sender();
        while resource == Resource::Backlog && has_too_much() && sender.drop_oldest_live(id) {}
        while may_drop && has_too_much() && sender.drop_oldest(id) {}
        if !has_too_much() {
            break;
        }
        if may_drop && parts.sessions[id].connection().is_none() {
            give_up(parts, id);
        }
    }
    account.note_hit(resource);
    if account.is_over(resource) {
        account.note_past_relief();
    }
}

/// An absent session that has lost its whole queue would only fill it again, at the cost of the disk.
fn give_up(parts: &mut Parts, id: SessionId) {
    let session = &parts.sessions[id];
    let login = session.login().clone();
    let client = quoted(session.client_id());
    parts.complain(format_args!(
        "ended the session of login {login}, client {client}: it is away, and the login is over its share"
    ));
    lifecycle::expire(parts, id);
}

/// Closes the connections that hold memory which is wanted, and have stopped moving.
pub(super) fn close_stuck(parts: &mut Parts) {
    for id in parts.connections.ids() {
        let connection = &parts.connections[id];
        let Some(session) = connection.session() else {
            continue;
        };
        if connection.still_for_ms(parts.clock.now()) < STUCK_MS {
            continue;
        }
        let account = connection.account().clone();
        let output = connection.outbox().len() as u64 + parts.sessions[session].ahead().bytes();
        let held = [
            (Resource::Input, connection.input_bytes()),
            (Resource::Output, output),
        ];
        let is_wanted = |&(resource, bytes): &(Resource, u64)| {
            bytes > SMALL_PACKET_BYTES as u64 && account.is_short_of(resource)
        };
        if let Some((resource, _)) = held.into_iter().find(is_wanted) {
            close::close(parts, id, Some(account.refusal(resource)));
            if resource == Resource::Output {
                parts.connections[id].outbox_mut().abandon();
            }
        }
    }
}
