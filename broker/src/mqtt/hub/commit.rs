//! What follows when a commit ends.

use super::{close, parts::Parts, route};
use crate::mqtt::{
    delivery::Offer,
    publication::Origin,
    session::Body,
    store::{Commit, Outcome, Unstored},
    wire::Fault,
};

/// Acts on a commit that has ended, and hands over the next.
pub(super) fn tend_store(parts: &mut Parts) {
    if let Some(outcome) = parts.store.collect() {
        settle(parts, outcome);
        parts.sender().resume_stalled();
    }
    // A notice belongs in the commit that removes its message.
    route::publish_own(parts);
    parts.store.submit();
}

/// Blocks until all that has been written is on disk. Only for rare steps that must read every queued message.
pub(super) fn flush(parts: &mut Parts) -> Result<(), Fault> {
    for _in_flight_then_open in 0..2 {
        route::publish_own(parts);
        parts.store.hurry();
        parts.store.submit();
        if let Some(outcome) = parts.store.await_outcome() {
            settle(parts, outcome);
        }
    }
    parts.store.failing().cloned().map_or(Ok(()), Err)
}

fn settle(parts: &mut Parts, Outcome { commit, failure }: Outcome) {
    let fault = failure.as_ref().map(|(fault, _)| fault);
    if let Some((_, unstored)) = &failure {
        undo(parts, commit, unstored);
    }
    let broken = parts.connections.settle(commit, fault);
    for connection in broken {
        close::close(parts, connection, fault.cloned());
    }
    release_postponed(parts, commit, fault.is_some());
    parts.waiters.settle(commit, fault);
}

fn release_postponed(parts: &mut Parts, ended: Commit, has_failed: bool) {
    while let Some(entry) = parts.postponed.pop(ended) {
        if has_failed && entry.commit == Some(ended) {
            continue;
        }
        let mut offer = Offer::new(&entry.message, Origin::Broker);
        for (session, options) in &entry.receivers {
            if let Some(session) = parts.sessions.resolve(*session) {
                offer.deliver(&mut parts.sender(), session, options);
            }
        }
    }
}

/// Takes out of memory what a failed commit did not store.
fn undo(parts: &mut Parts, failed: Commit, unstored: &Unstored) {
    for id in parts.sessions.ids() {
        // The rows are deleted too: a write that failed at its fsync may still turn up after a restart.
        parts.sender().finish_all(id, |sent| unstored.has(sent.row));
        let session = &mut parts.sessions[id];
        for waiting in session
            .queue_mut()
            .extract(|waiting| unstored.has(waiting.row()))
        {
            if let Body::Stored { row, size, .. } = waiting.body {
                parts.store.remove(row, size);
            }
        }
        let freed = session.forget_received(failed, &mut parts.store);
        if let Some(connection) = session.connection() {
            parts.connections[connection].note_released(freed);
        }
    }
    for topic in &unstored.retained {
        if let Ok(on_disk) = parts.store.reader().retained(topic) {
            parts.retained.load(topic, on_disk);
        }
    }
}
