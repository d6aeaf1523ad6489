//! Filling the parts from the store, at the start.

use anyhow::Result;
use foldhash::HashMap;

use super::{lifecycle, parts::Parts};
use crate::mqtt::{
    ids::SessionId,
    session::{Body, InFlight, Session, Stage, Waiting},
    store::SessionKey,
};

pub(super) fn restore(parts: &mut Parts) -> Result<()> {
    let stored = parts.store.reader().restore()?;
    parts.gate.extend_logins(stored.logins);
    let mut by_key = HashMap::default();
    for record in stored.sessions {
        let key = record.key;
        let mut session = Session::restored(record);
        session.start_expiry(&mut parts.store, parts.clock.now());
        by_key.insert(key, lifecycle::register(parts, session));
    }
    for (key, filter, options) in stored.subscriptions {
        if let Some(&id) = by_key.get(&key) {
            parts.subscriptions.insert(id, filter, options);
        }
    }
    for (key, packet_id) in stored.received {
        if let Some(&id) = by_key.get(&key) {
            parts.sessions[id].restore_received(packet_id);
        }
    }
    for retained in stored.retained {
        parts
            .retained
            .load(&retained.message.topic.clone(), Some(retained));
    }
    restore_queues(parts, &by_key)
}

fn restore_queues(parts: &mut Parts, by_key: &HashMap<SessionKey, SessionId>) -> Result<()> {
    let now = parts.clock.now();
    let mut bytes = 0;
    let mut in_doubt = 0;
    let mut untimed = 0;
    parts.store.reader().scan(|row| {
        let Some(&id) = by_key.get(&row.session) else {
            return;
        };
        let session = &mut parts.sessions[id];
        bytes += u64::from(row.size);
        let envelope = parts.policy.envelope(row.topic);
        let is_addressed = envelope.is_some_and(|envelope| envelope.addressee == *session.login());
        if is_addressed {
            session.guard();
            in_doubt += usize::from(row.expires.is_in_doubt(now));
            untimed += usize::from(
                row.expires
                    .stamp()
                    .is_some_and(|stamp| now.has_lost_track_of(stamp)),
            );
        }
        let Some(packet_id) = row.packet_id else {
            let body = Body::Stored {
                row: row.id,
                size: row.size,
                is_addressed,
            };
            return session.queue_mut().push(
                Waiting {
                    body,
                    expires: row.expires,
                },
                now,
            );
        };
        let mut sent = InFlight::new(packet_id, row.qos, Some(row.id), row.size, row.expires);
        if row.is_released {
            sent.stage = Stage::PubComp;
        }
        session.queue_mut().restore_in_flight(sent);
    })?;
    parts.store.set_queued_bytes(bytes);
    if in_doubt > 0 {
        tracing::warn!(
            "{in_doubt} messages from before this boot wait until the clock tells how long the machine was off"
        );
    }
    if untimed > 0 {
        tracing::warn!(
            "{untimed} messages were queued before this machine ever knew the date; the time that it was off does not count against their deadlines"
        );
    }
    Ok(())
}
