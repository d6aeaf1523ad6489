//! Taking back the memory and the disk that a login holds beyond its share.
//!
//! Many devices may use one login, so it is that login's longest queues and its stuck connections that pay.

use std::{cmp::Reverse, ops::Bound};

use roost_acl::WhenFull;
use roost_text::quoted;

use super::{close, lifecycle, parts::Parts};
use crate::mqtt::{
    ids::SessionId,
    session::CROWD,
    shares::{Account, Rank, Resource, SMALL_PACKET_BYTES},
};

/// Longer than the pauses of a slow link, or of a few retransmissions.
const STUCK_S: u8 = 5;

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
    for id in heaviest_first(parts, account, resource) {
        let may_drop = parts.sessions[id].when_full() == WhenFull::DropOldest;
        let mut sender = parts.sender();
        while resource == Resource::Backlog && has_too_much() && sender.drop_oldest_live(id) {}
        while may_drop && has_too_much() && sender.drop_oldest(id) {}
        if !has_too_much() {
            break;
        }
        if parts.sessions[id].is_dispensable() {
            give_up(parts, id);
        }
    }
    account.note_hit(resource);
    if account.is_over(resource) {
        account.note_past_relief();
    }
}

fn heaviest_first(parts: &Parts, account: &Account, resource: Resource) -> Vec<SessionId> {
    let weight = |id: &SessionId| parts.sessions[*id].queue().weight(resource);
    let mut ids = parts.sessions.ids_of(account.login());
    ids.retain(|id| weight(id) > 0);
    ids.sort_by_cached_key(|id| Reverse(weight(id)));
    ids
}

/// Ends the absent sessions beyond a crowd's size, of each login whose crowd keeps costing the disk.
pub(super) fn thin_out_crowds(parts: &mut Parts) {
    let accounts = parts.shares.accounts(Bound::Unbounded);
    let crowded: Vec<_> = accounts
        .filter(|it| it.keeps_hitting(Resource::Copies))
        .cloned()
        .collect();
    for account in crowded {
        let mut absent = heaviest_first(parts, &account, Resource::Store);
        absent.retain(|&id| parts.sessions[id].is_dispensable());
        for &id in &absent[..absent.len().saturating_sub(CROWD)] {
            give_up(parts, id);
        }
    }
}

/// An absent session whose queue has to go would only fill it again, at the cost of the disk.
fn give_up(parts: &mut Parts, id: SessionId) {
    while parts.sender().drop_oldest(id) {}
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
        // What waits for a commit is not the client's doing.
        let outbox = connection.outbox();
        let ahead = if outbox.is_holding() {
            0
        } else {
            parts.sessions[session].ahead().bytes()
        };
        let held = [
            (Resource::Input, connection.input_bytes()),
            (Resource::Output, outbox.unwritten().len() as u64 + ahead),
        ];
        let mut large = held
            .into_iter()
            .filter(|(_, bytes)| *bytes > SMALL_PACKET_BYTES as u64)
            .peekable();
        let account = connection.account().clone();
        let stuck_s = parts.connections[id].count_stuck(large.peek().is_some());
        if stuck_s > STUCK_S
            && account.rank() != Rank::Unlimited
            && let Some((resource, _)) = large.find(|(resource, _)| account.is_short_of(*resource))
        {
            close::close(parts, id, Some(account.refusal(resource)));
            if resource == Resource::Output {
                parts.connections[id].outbox_mut().free_buffers();
            }
        }
    }
}
