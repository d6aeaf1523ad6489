//! What follows when a commit ends.

use super::{close, fetch, parts::Parts, review, route};
use crate::mqtt::{
    delivery::Offer,
    publication::Origin,
    store::{Commit, Outcome, Unstored},
    wire::Fault,
};

/// Acts on what has been read and on a commit that has ended, and hands over the next.
pub(super) fn tend_store(parts: &mut Parts) {
    if let Some(outcome) = parts.store.collect() {
        settle(parts, outcome);
        parts.sender().resume_stalled();
        // Also if there is no batch to hand over: they may be for deliveries that have only waited for this commit.
        parts.batch_charges.clear();
    }
    fetch::collect(parts);
    submit(parts);
}

fn submit(parts: &mut Parts) {
    // A notice belongs in the commit that removes its message.
    route::publish_own(parts);
    if parts.store.submit() {
        parts.batch_charges.clear();
    }
}

/// Blocks until all that has been written is on disk. Only for when nobody is served any more.
pub(super) fn flush(parts: &mut Parts) -> Result<(), Fault> {
    for _in_flight_then_open in 0..2 {
        route::publish_own(parts);
        parts.wills.save_all(&mut parts.store, &mut parts.retained);
        parts.retained.save_all(&mut parts.store);
        parts.store.hurry();
        submit(parts);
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
    let has_failed = failure.is_some();
    parts
        .retained
        .settle(commit, has_failed, &mut parts.store, &mut parts.shares);
    let broken = parts.connections.settle(commit, fault);
    for connection in broken {
        close::close(parts, connection, fault.cloned());
    }
    release_postponed(parts, commit, has_failed);
    review::on_commit(parts, commit);
    parts.waiters.settle(commit, fault);
}

fn release_postponed(parts: &mut Parts, ended: Commit, has_failed: bool) {
    while let Some(entry) = parts.postponed.pop(ended) {
        if has_failed && entry.commit == Some(ended) {
            continue;
        }
        let mut offer = Offer::new(&entry.message, Origin::Broker, Some(&entry.payer));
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
        let refused = session
            .queue_mut()
            .extract(|waiting| unstored.has(waiting.row()));
        for row in refused.iter().filter_map(|waiting| waiting.row()) {
            parts.store.remove(row);
        }
        let freed = session.forget_received(failed, &mut parts.store);
        if let Some(connection) = session.connection() {
            parts.connections[connection].note_released(freed);
        }
    }
}
