//! What follows when stored messages have been read.

use foldhash::HashSet;
use roost_proto::LoginName;
use tokio::sync::oneshot;

use super::{parts::Parts, review};
use crate::mqtt::{
    delivery::{Fetched, Lost},
    message::Message,
    policy::Loss,
    publication::{Origin, Publication},
    session::Fetch,
    store::{ReadError, RowId},
};

pub(super) fn collect(parts: &mut Parts) {
    while let Some(fetched) = parts.fetcher.collect() {
        match fetched {
            Fetched::Ahead(session, messages) => {
                if let Some(id) = parts.sessions.resolve(session) {
                    let (ahead, _) = parts.sessions[id].ahead_mut();
                    ahead.fill(messages);
                    parts.sender().pump(id);
                }
            }
            Fetched::Lost(messages) => report_losses(parts, messages),
            Fetched::Scanned(number, rows) => review::on_scanned(parts, number, rows),
        }
    }
}

fn report_losses(parts: &mut Parts, messages: Vec<Fetch>) {
    for (Lost { why, addressee, .. }, (row, read)) in
        parts.losses.take_read().into_iter().zip(messages)
    {
        let login = &addressee;
        let payer = parts.losses.account().clone();
        let notice = match read {
            Ok(outbound) => parts
                .policy
                .on_lost(login, row, Some(&outbound.message), why),
            Err(ReadError::Damaged) => parts.policy.on_lost(login, row, None, Loss::Damaged),
            Err(ReadError::Failed(_)) => None,
        };
        let notice = notice.map(|message| Publication::notice(message, Origin::Unlimited, payer));
        parts.own_publications.extend(notice);
        parts.store.remove(row);
    }
}

/// Answers with those of the rows whose messages the test picks.
pub(super) fn pick_among(
    parts: &Parts,
    rows: Vec<RowId>,
    pick: impl Fn(&Message) -> bool + Send + 'static,
) -> oneshot::Receiver<Vec<RowId>> {
    let (answer, answered) = oneshot::channel();
    parts.fetcher.fetch(move |reader| {
        let is_picked = |row: &RowId| reader.message(*row).is_ok_and(|it| pick(&it.message));
        _ = answer.send(rows.into_iter().filter(is_picked).collect());
        None
    });
    answered
}

/// Takes those of the rows out of a login's queues that have still not been sent.
pub(super) fn withdraw(parts: &mut Parts, login: &LoginName, rows: &HashSet<RowId>) {
    for id in parts.sessions.ids_of(login) {
        parts.sender().discard_all(id, Loss::Withdrawn, |waiting| {
            waiting.row().is_some_and(|row| rows.contains(&row))
        });
    }
}
