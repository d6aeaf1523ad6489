//! SUBSCRIBE and UNSUBSCRIBE.

use bytestring::ByteString;
use rmqtt_codec::{
    types::QoS,
    v5::{self, RetainHandling, UnsubscribeAckReason},
};
use roost_proto::filter::{self, is_clean_text};
use roost_text::quoted;

use super::{lifecycle, parts::Parts, relieve};
use crate::mqtt::{
    delivery::{Held, Offer},
    ids::{Peer, SessionId},
    message::{RetainedMessage, SendOptions},
    session::{self, Session},
    store::SubscriptionOptions,
    wire::{Code, Fault},
};

pub(super) fn on_subscribe(
    parts: &mut Parts,
    peer: Peer,
    packet: &v5::Subscribe,
) -> Result<(), Fault> {
    // A protocol error in any filter voids the whole packet.
    for (text, asked) in &packet.topic_filters {
        match filter::split_shared(text).filter(|_| is_clean_text(text)) {
            None => {
                return Err(Fault::malformed(format!(
                    "{} is not a topic filter",
                    quoted(text)
                )));
            }
            Some((Some(_), _)) if asked.no_local => {
                return Err(Fault::protocol(
                    "a shared subscription cannot have No Local",
                ));
            }
            Some(_) => {}
        }
    }
    let mut outcomes = Vec::new();
    let mut replays = Vec::new();
    let mut withheld = None;
    for (text, asked) in &packet.topic_filters {
        let is_new = parts.subscriptions.options(peer.session, text).is_none();
        if let Err(fault) = admit(parts, peer.session, text, is_new) {
            outcomes.push(Err(fault));
            continue;
        }
        let options = SubscriptionOptions {
            qos: asked.qos,
            no_local: asked.no_local,
            retain_as_published: asked.retain_as_published,
            id: packet.id,
        };
        lifecycle::subscribe(parts, peer.session, ByteString::from(&**text), options);
        outcomes.push(Ok(asked.qos));
        withheld = withheld.or_else(|| withholding(&parts.sessions[peer.session], text));
        let wants_retained = asked.retain_handling == RetainHandling::AtSubscribe
            || (is_new && asked.retain_handling == RetainHandling::AtSubscribeNew);
        if wants_retained && !text.starts_with("$share/") {
            replays.push((text, options));
        }
    }
    let commit = parts.sessions[peer.session].until_saved(&mut parts.store);
    parts
        .connections
        .send_after(peer.connection, commit, Held::Promise, |dialect, out| {
            dialect.sub_ack(out, packet.packet_id, &outcomes, withheld);
        });
    parts.connections[peer.connection].outbox_mut().fence();
    let mut stored_so_far = 0;
    for (filter, options) in replays {
        replay_retained(parts, peer.session, filter, options, &mut stored_so_far)?;
        relieve::relieve_if_pressed(parts);
    }
    Ok(())
}

fn withholding(session: &Session, text: &str) -> Option<String> {
    let (_, inner) = filter::split_shared(text)?;
    session.role().withholding(session.login(), inner)
}

fn admit(parts: &mut Parts, id: SessionId, text: &str, is_new: bool) -> Result<(), Fault> {
    let session = &parts.sessions[id];
    let now = parts.clock.now();
    let mut outcome = parts
        .gate
        .authorize_subscribe(session.login(), session.role(), text, now);
    if outcome.is_ok() && is_new {
        let of_session = parts.subscriptions.count_of(id);
        outcome = session::check_subscription(session.account(), text, of_session, &parts.limits);
    }
    // A denial has its own line.
    if let Err(fault) = &outcome
        && fault.code != Code::NotAuthorized
    {
        let login = session.login();
        parts.log.complain(
            now,
            format_args!(
                "refused login {login} the subscription {}: {}",
                quoted(text),
                fault.reason
            ),
        );
    }
    outcome
}

/// Sends a new subscription all that is retained under it.
fn replay_retained(
    parts: &mut Parts,
    id: SessionId,
    filter: &str,
    subscription: SubscriptionOptions,
    stored_so_far: &mut u64,
) -> Result<(), Fault> {
    let mut found = parts
        .retained
        .search(filter, &parts.limits, parts.clock.now())?;
    let figures = parts.figures.matching(filter).into_iter();
    found.extend(figures.map(|message| RetainedMessage {
        message,
        qos: QoS::AtMostOnce,
        login: None,
    }));
    found.retain(|retained| parts.sessions[id].may_read(&retained.message.topic));
    if found.is_empty() {
        return Ok(());
    }
    let sizes = found
        .iter()
        .map(|it| (subscription.qos.min(it.qos), it.message.size()));
    session::check_room_for_retained(&parts.sessions[id], sizes, stored_so_far, &parts.limits)?;
    let mut sender = parts.sender();
    for retained in found {
        let options = SendOptions {
            retain: true,
            ..subscription.for_message(retained.qos, true)
        };
        Offer::of_retained(&retained.message).deliver(&mut sender, id, &options);
    }
    Ok(())
}

pub(super) fn on_unsubscribe(parts: &mut Parts, peer: Peer, packet: &v5::Unsubscribe) {
    let mut codes = Vec::new();
    for text in &packet.topic_filters {
        codes.push(if lifecycle::unsubscribe(parts, peer.session, text) {
            UnsubscribeAckReason::Success
        } else if filter::split_shared(text).is_some() {
            UnsubscribeAckReason::NoSubscriptionExisted
        } else {
            UnsubscribeAckReason::TopicFilterInvalid
        });
    }
    let commit = parts.sessions[peer.session].until_saved(&mut parts.store);
    parts
        .connections
        .send_after(peer.connection, commit, Held::Promise, |dialect, out| {
            dialect.unsub_ack(out, packet.packet_id, codes);
        });
}
