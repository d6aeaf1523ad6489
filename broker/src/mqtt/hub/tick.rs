//! What happens because time has passed.

use std::time::Duration;

use rmqtt_codec::types::QoS;
use roost_store::clock::Reading;

use super::{close, lifecycle, parts::Parts, relieve};
use crate::mqtt::{
    policy::Loss,
    publication::{Origin, Publication},
    store::Change,
    will::Will,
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
    // Before this tick gives up any will: those are published only after it.
    parts
        .wills
        .tend(&mut parts.store, &mut parts.retained, parts.clock.now());
    publish_overdue_wills(parts);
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
    parts.retained.tend(&mut parts.store, parts.clock.now());
    if count.is_multiple_of(TICKS_PER_SECOND) {
        close_second(parts);
    }
    if count.is_multiple_of(10 * TICKS_PER_SECOND) {
        parts.retained.expire(parts.clock.now(), &mut parts.store);
        publish_figures(parts);
        parts.sessions.shrink();
        parts.subscriptions.shrink();
        parts.connections.shrink();
    }
    parts.shares.wake_slowed();
    parts.sender().resume_stalled();
}

/// The rules may have changed since they were stored.
fn publish_overdue_wills(parts: &mut Parts) {
    for will in parts.wills.take_overdue(parts.clock.now()) {
        let role = parts.gate.role_of(&will.login).unwrap_or_default();
        if role.for_client(&will.client_id).allows_publish(
            &will.login,
            &will.message.topic,
            will.retain,
        ) {
            let payer = parts.shares.account(&will.login);
            parts
                .own_publications
                .push(Will::overdue(&will, payer, parts.clock.now()));
        }
    }
}

fn publish_figures(parts: &mut Parts) {
    let payer = parts
        .shares
        .account(&"$SYS".parse().expect("a login's name"));
    for message in parts.figures.all() {
        let notice = Publication::notice(message, Origin::Broker, payer.clone());
        parts.own_publications.push(Publication {
            qos: QoS::AtMostOnce,
            ..notice
        });
    }
}

fn close_second(parts: &mut Parts) {
    parts.update_figures();
    // A share also shrinks when others take more.
    relieve::relieve(parts);
    relieve::thin_out_crowds(parts);
    relieve::close_stuck(parts);
    let now = parts.clock.now();
    parts.shares.close_second(now);
    for (_, session) in parts.sessions.iter_mut() {
        session.log_drops_if_due(now);
    }
    for (_, connection) in parts.connections.iter_mut() {
        connection.close_second();
    }
    // Nobody waits for an acknowledged message to be deleted, so that rides with the next commit that somebody does wait
    // for. This bounds how long it takes when there is none.
    parts.store.hurry();
}

/// Delayed wills, queued messages and sessions.
fn expire(parts: &mut Parts) {
    let now = parts.clock.now();
    let mut messages = Vec::new();
    let mut sessions = Vec::new();
    for (id, session) in parts.sessions.iter_mut() {
        parts
            .own_publications
            .extend(session.take_will_if(|due, _| due.has_passed(now)));
        session.tick(now);
        if !session.is_witness() {
            let expired = session.queue_mut().extract_expired(now);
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
