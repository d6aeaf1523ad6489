//! A PUBLISH: through the gate, on to routing, and what its publisher is told.

use rmqtt_codec::{
    types::{Publish, QoS},
    v5::Packet,
};
use roost_acl::WhenRefused;
use roost_proto::filter;
use roost_text::quoted;

use super::{
    parts::Parts,
    route::{self, Routed},
};
use crate::mqtt::{
    delivery::Held,
    ids::{Peer, SessionId},
    message::Message,
    publication::{Origin, Publication, read_message},
    wire::{AckKind, Code, Fault, NO_MATCHING_SUBSCRIBERS, PACKET_ID_NOT_FOUND},
};

/// How many of the publishes that follow in the same read are put to the router together with one that it has not seen.
const LOOK_AHEAD: usize = 32;

/// The acknowledgement that a publisher waits for.
#[derive(Clone, Copy)]
struct Answer {
    kind: AckKind,
    packet_id: u16,
}

pub(super) fn on_publish(
    parts: &mut Parts,
    peer: Peer,
    publish: Publish,
    following: &[Packet],
) -> Result<(), Fault> {
    let Publish {
        dup,
        retain,
        qos,
        topic,
        packet_id,
        payload,
        properties,
    } = publish;
    let properties = properties.unwrap_or_default();
    if (dup && packet_id.is_none()) || !properties.subscription_ids.is_empty() {
        return Err(Fault::protocol(
            "a PUBLISH has DUP at QoS 0, or a subscription identifier",
        ));
    }
    let connection = &mut parts.connections[peer.connection];
    connection.count_published();
    let topic =
        connection.resolve_alias(topic, properties.topic_alias, parts.limits.topic_bytes)?;
    let message = read_message(topic, &properties, payload, parts.clock.now())?;
    let origin = Origin::Client {
        session: peer.session,
        is_answered: packet_id.is_some(),
    };
    let mut publication = Publication {
        message,
        qos,
        retain,
        origin,
        payer: connection.account().clone(),
    };
    parts.log.count_received();

    let kind = if qos == QoS::ExactlyOnce {
        AckKind::PubRec
    } else {
        AckKind::PubAck
    };
    let answer = packet_id.map(|packet_id| Answer {
        kind,
        packet_id: packet_id.get(),
    });
    if let Some(answer) = answer {
        if kind == AckKind::PubRec
            && let Some(commit) = parts.sessions[peer.session].received(answer.packet_id)
        {
            succeed(
                parts,
                peer,
                answer,
                Routed {
                    is_matched: true,
                    commit,
                },
            );
            return Ok(());
        }
        connection.check_receive_maximum()?;
    }
    let mut routed = match admit(parts, peer.session, &mut publication, following) {
        Ok(routed) => routed,
        Err(fault) => return refuse(parts, peer, &publication.message, answer, fault),
    };
    let Some(answer) = answer else { return Ok(()) };
    if kind == AckKind::PubRec {
        routed.commit = parts.sessions[peer.session].note_received(
            answer.packet_id,
            routed.commit,
            &mut parts.store,
        );
        parts.connections[peer.connection].note_unreleased();
    }
    succeed(parts, peer, answer, routed);
    Ok(())
}

fn admit(
    parts: &mut Parts,
    session: SessionId,
    publication: &mut Publication,
    following: &[Packet],
) -> Result<Routed, Fault> {
    if publication.qos == QoS::ExactlyOnce {
        parts.sessions[session].check_room_for_packet_id()?;
    }
    let login = parts.sessions[session].login();
    let role = parts.sessions[session].role();
    let topic = &*publication.message.topic;
    if !parts
        .gate
        .allows_publish(login, role, topic, publication.retain)
    {
        parts
            .gate
            .authorize_publish(login, role, publication, parts.clock.now())?;
    }
    if !following.is_empty() && !parts.subscriptions.knows(topic) {
        let is_allowed = |topic: &&str| {
            filter::is_topic(topic) && parts.gate.allows_publish(login, role, topic, false)
        };
        let topics: Vec<_> = coming_topics(following)
            .filter(is_allowed)
            .chain([topic])
            .collect();
        parts.subscriptions.learn(&topics);
    }
    route::route(parts, publication)
}

/// Up to the next SUBSCRIBE, whose filters could void the router's answers.
fn coming_topics(following: &[Packet]) -> impl Iterator<Item = &str> {
    let near = following.iter().take(LOOK_AHEAD);
    near.take_while(|packet| !matches!(packet, Packet::Subscribe(_)))
        .filter_map(|packet| match packet {
            Packet::Publish(publish) => Some(&*publish.topic),
            _ => None,
        })
}

fn succeed(parts: &mut Parts, peer: Peer, Answer { kind, packet_id }: Answer, routed: Routed) {
    let code = if routed.is_matched {
        0
    } else {
        NO_MATCHING_SUBSCRIBERS
    };
    parts.connections.send_after(
        peer.connection,
        routed.commit,
        Held::Success(kind, packet_id),
        |dialect, out| {
            dialect.ack(out, kind, packet_id, code);
        },
    );
}

/// Tells the publisher, as far as its protocol can. An error ends the connection.
fn refuse(
    parts: &mut Parts,
    peer: Peer,
    message: &Message,
    answer: Option<Answer>,
    fault: Fault,
) -> Result<(), Fault> {
    let account = parts.sessions[peer.session].account().clone();
    let login = account.login().clone();
    if let Some(notice) = parts
        .policy
        .on_refused(&login, message, &fault.reason, parts.clock.now())
    {
        parts
            .own_publications
            .push(Publication::notice(notice, Origin::Broker, account));
    }
    // A denial has its own line.
    if fault.code != Code::NotAuthorized {
        parts.complain(format_args!(
            "refused login {login} on {}: {}",
            quoted(&message.topic),
            fault.reason
        ));
    }
    match answer {
        Some(Answer { kind, packet_id }) if parts.connections[peer.connection].dialect().v5 => {
            parts
                .connections
                .send_in_turn(peer.connection, |dialect, out| {
                    dialect.refusal(out, kind, packet_id, &fault)
                });
        }
        _ if parts.sessions[peer.session].role().when_refused == WhenRefused::Disconnect => {
            return Err(fault);
        }
        // 3.1.1 can only acknowledge. That stops a client from repeating what will never be allowed, but a full
        // queue passes, so the client must keep its message.
        Some(_) if fault.code == Code::QuotaExceeded => return Err(fault),
        Some(answer) => succeed(
            parts,
            peer,
            answer,
            Routed {
                is_matched: true,
                commit: None,
            },
        ),
        None => {}
    }
    Ok(())
}

pub(super) fn on_release(parts: &mut Parts, peer: Peer, packet_id: u16) {
    let session = &mut parts.sessions[peer.session];
    let mut code = PACKET_ID_NOT_FOUND;
    if session.release(packet_id, &mut parts.store) {
        parts.connections[peer.connection].note_released(1);
        code = 0;
    }
    // Once told, the client may use the id for a new message, which must not be taken for a duplicate after a crash.
    let commit = session.until_saved(&mut parts.store);
    parts
        .connections
        .send_after(peer.connection, commit, Held::Promise, |dialect, out| {
            dialect.ack(out, AckKind::PubComp, packet_id, code);
        });
}
