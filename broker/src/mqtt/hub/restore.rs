//! Filling the parts from the store, at the start.

use anyhow::Result;
use foldhash::HashMap;

use super::{lifecycle, parts::Parts};
use crate::mqtt::{
    delivery::Lost,
    ids::SessionId,
    message::RetainedMessage,
    policy::Loss,
    session::{Addressing, InFlight, Session, Stage, Waiting},
    store::{Reader, RowSummary, SessionKey},
};

pub(super) fn restore(
    parts: &mut Parts,
    reader: &Reader,
    retained: Vec<RetainedMessage>,
) -> Result<()> {
    let stored = reader.restore()?;
    parts.gate.edit(|directory| {
        directory.logins.extend(stored.logins);
        directory.former_names.extend(stored.former_names);
        Ok(())
    })?;
    for will in stored.wills {
        parts.wills.restore(will, parts.clock.now());
    }
    let mut by_key = HashMap::default();
    for record in stored.sessions {
        let key = record.key;
        let mut session = Session::restored(&parts.shares.account(&record.login), record);
        session.start_expiry(&mut parts.store, parts.clock.now());
        by_key.insert(key, lifecycle::register(parts, session));
    }
    for (key, filter, options) in stored.subscriptions {
        if let Some(&id) = by_key.get(&key) {
            parts.sessions[id].note_subscription(&filter);
            parts
                .subscriptions
                .insert(id, parts.sessions[id].account(), filter, options);
        }
    }
    for (key, packet_id) in stored.received {
        if let Some(&id) = by_key.get(&key) {
            parts.sessions[id].restore_received(packet_id);
        }
    }
    for retained in retained {
        parts.retained.load(retained, &mut parts.shares);
    }
    restore_queues(parts, reader, &by_key)?;
    parts.update_figures();
    Ok(())
}

/// Addressed messages whose deadlines the clock cannot judge.
#[derive(Default)]
struct Doubts {
    waiting: usize,
    untimed: usize,
}

fn restore_queues(
    parts: &mut Parts,
    reader: &Reader,
    by_key: &HashMap<SessionKey, SessionId>,
) -> Result<()> {
    let mut doubts = Doubts::default();
    let mut rows = reader.scan(None)?;
    while let Some(last) = rows.last().map(|row| row.id) {
        for row in rows {
            match by_key.get(&row.session) {
                Some(&id) => restore_row(parts, id, &row, &mut doubts),
                None => remove_orphan(parts, &row),
            }
        }
        rows = reader.scan(Some(last))?;
    }
    let Doubts { waiting, untimed } = doubts;
    if waiting > 0 {
        tracing::warn!(
            "{waiting} messages from before this boot wait until the clock tells how long the machine was off"
        );
    }
    if untimed > 0 {
        tracing::warn!(
            "{untimed} messages were queued before this machine ever knew the date; the time that it was off does not count against their deadlines"
        );
    }
    Ok(())
}

fn restore_row(parts: &mut Parts, id: SessionId, row: &RowSummary, doubts: &mut Doubts) {
    let now = parts.clock.now();
    let session = &mut parts.sessions[id];
    let envelope = parts
        .policy
        .envelope(&row.topic)
        .filter(|it| it.addressee == *session.login());
    if envelope.is_some() {
        session.guard();
        doubts.waiting += usize::from(row.expires.is_in_doubt(now));
        let is_untimed = row
            .expires
            .stamp()
            .is_some_and(|stamp| now.has_lost_track_of(stamp));
        doubts.untimed += usize::from(is_untimed);
    }
    if let Some(packet_id) = row.packet_id {
        let mut sent = InFlight::new(packet_id, row.qos, Some(row.id), row.size, row.expires);
        if row.is_released {
            sent.stage = Stage::PubComp;
        }
        return session.queue_mut().restore_in_flight(sent);
    }
    let addressing = Addressing::new(envelope.is_some(), row.is_spare);
    let author = envelope.filter(|_| session.is_main());
    let author = author.map(|envelope| parts.shares.account(&envelope.author));
    let waiting = Waiting::stored(row.id, row.size, addressing, row.expires);
    session.queue_mut().push(waiting, author.as_ref(), now);
}

/// Its session had ended, and the broker stopped before its loss was reported.
fn remove_orphan(parts: &mut Parts, row: &RowSummary) {
    let is_only_copy = row.packet_id.is_none() && !row.is_spare;
    match parts.policy.envelope(&row.topic).filter(|_| is_only_copy) {
        Some(envelope) => parts.losses.push(Lost {
            row: row.id,
            size: row.size,
            why: Loss::Revoked,
            addressee: envelope.addressee,
        }),
        None => parts.store.remove(row.id),
    }
}
