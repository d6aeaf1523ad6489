//! What happens because time has passed.

use std::time::Duration;

use roost_store::clock::Reading;

use super::{close, lifecycle, parts::Parts};
use crate::mqtt::{
    policy::Loss,
    session::Waiting,
    store::Change,
    wire::{Code, Fault},
};

/// Keep-alives, wills and expiry are this precise.
pub(crate) const TICK: Duration = Duration::from_millis(200);
const TICKS_PER_SECOND: u64 = 5;

/// `count` is how many ticks there have been.
pub(super) fn tick(parts: &mut Parts, count: u64, clocks: Reading) {
    if parts.clock.tend(clocks) {
        parts
            .store
            .change(Change::Boot(parts.clock.now().boot().clone()));
    }
    for id in parts.connections.tick(parts.clock.now()) {
        close::close(
            parts,
            id,
            Some(Fault::new(
                Code::KeepAliveTimeout,
                "silent for one and a half keep-alives",
            )),
        );
    }
    expire(parts);
    if count.is_multiple_of(10 * TICKS_PER_SECOND) {
        parts.retained.expire(parts.clock.now(), &mut parts.store);
    }
    if count.is_multiple_of(TICKS_PER_SECOND) {
        for (_, session) in parts.sessions.iter_mut() {
            session.queue_mut().shrink();
            session.log_drops_if_due(parts.clock.now());
        }
        // Nobody waits for an acknowledged message to be deleted, or for a retained one at QoS 0, so these ride with the
        // next commit that somebody does wait for. This bounds how long they take when there is none.
        parts.store.hurry();
        parts.sender().resume_stalled();
    }
}

/// Delayed wills, queued messages and sessions.
fn expire(parts: &mut Parts) {
    let now = parts.clock.now();
    let mut messages = Vec::new();
    let mut sessions = Vec::new();
    // A notice is made from its message's row, so that has to be on disk.
    let is_on_disk =
        |waiting: &Waiting| waiting.row().is_none_or(|row| parts.store.is_readable(row));
    for (id, session) in parts.sessions.iter_mut() {
        parts
            .own_publications
            .extend(session.take_will_if(|due, _| due.has_passed(now)));
        if !session.is_witness() {
            let expired = session.queue_mut().extract_expired(now, is_on_disk);
            messages.extend(expired.into_iter().map(|waiting| (id, waiting)));
        }
        if session.has_expired(now) {
            sessions.push(id);
        }
    }
    for (id, waiting) in messages {
        parts.sender().discard(id, &waiting, Loss::Expired);
    }
    for id in sessions {
        lifecycle::expire(parts, id);
    }
}
