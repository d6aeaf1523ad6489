//! Removing or withholding the stored messages that may no longer be delivered, and releasing those that may be again.
//!
//! The rows are read on another thread. Meanwhile the queues in question send nothing stored, and all else goes on.

use anyhow::Result;
use foldhash::HashMap;
use roost_host::report;
use roost_proto::LoginName;

use super::parts::Parts;
use crate::mqtt::{
    delivery::Fetched,
    gate::{Forbidden, Review},
    policy::Loss,
    session::Session,
    store::{Commit, RowId, RowSummary},
};

/// For the sessions that the test picks. One that is under way starts again, with those too.
pub(super) fn begin(parts: &mut Parts, may_be_affected: impl Fn(&Session) -> bool) {
    let mut logins = HashMap::default();
    for (_, session) in parts.sessions.iter_mut() {
        let is_picked =
            !session.is_witness() && session.queue().len() > 0 && may_be_affected(session);
        if let Some(key) = session
            .key()
            .filter(|_| is_picked || session.queue().is_under_review())
        {
            session.queue_mut().begin_review();
            logins.insert(key, (session.login().clone(), session.client_id().clone()));
        }
    }
    if logins.is_empty() {
        return;
    }
    let awaited = parts.store.barrier();
    let review = Review::new(
        parts.review.take(),
        logins,
        awaited,
        parts.store.newest_row(),
    );
    parts.review = Some(review);
    if awaited.is_none() {
        scan(parts, None);
    }
}

pub(super) fn on_commit(parts: &mut Parts, ended: Commit) {
    if parts
        .review
        .as_mut()
        .is_some_and(|review| review.note_commit(ended))
    {
        scan(parts, None);
    }
}

fn scan(parts: &Parts, after: Option<RowId>) {
    if let Some(number) = parts.review.as_ref().map(Review::number) {
        parts
            .fetcher
            .fetch(move |reader| Some(Fetched::Scanned(number, reader.scan(after))));
    }
}

pub(super) fn on_scanned(parts: &mut Parts, number: u64, rows: Result<Vec<RowSummary>>) {
    let Some(mut review) = parts.review.take_if(|review| review.number() == number) else {
        return;
    };
    let next = rows.map(|rows| review.judge(&rows, &parts.gate.directory(), &*parts.policy));
    if let Ok(Some(last)) = next {
        parts.review = Some(review);
        return scan(parts, Some(last));
    }
    apply(parts, &review.into_findings(), next.is_ok());
    let outcome = next.map(drop).map_err(|error| report::line(&error));
    parts.waiters.end_review(&outcome);
}

/// A scan that is not `whole` has not seen all that must stay withheld.
fn apply(parts: &mut Parts, forbidden: &Forbidden, is_whole: bool) {
    let is_doomed = |row: Option<RowId>| row.is_some_and(|row| forbidden.to_remove.contains(&row));
    for id in parts.sessions.ids() {
        if !parts.sessions[id].queue().is_under_review() {
            continue;
        }
        let login = parts.sessions[id].login().clone();
        let mut sender = parts.sender();
        let unsent = sender.discard_all(id, Loss::Revoked, |waiting| is_doomed(waiting.row()));
        let in_flight = sender.finish_all(id, |sent| is_doomed(sent.row));
        log_removed(&login, unsent + in_flight);
        let queue = sender.sessions[id].queue_mut();
        let withheld = queue.withhold(|row| forbidden.to_withhold.contains(&row), is_whole);
        if withheld > 0 {
            tracing::warn!(
                "withholding {withheld} messages for {login} until the rules allow them again"
            );
        }
        sender.pump(id);
    }
}

pub(super) fn log_removed(login: &LoginName, count: usize) {
    if count > 0 {
        tracing::warn!(
            "removed {count} queued messages of login {login}: their grant or their sender is gone"
        );
    }
}
