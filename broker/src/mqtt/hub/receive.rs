//! The packets of one read, each to the file that knows its kind.

use std::vec::Drain;

use rmqtt_codec::v5::Packet;

use super::{close, pacing, parts::Parts, publish, relieve, subscribe};
use crate::mqtt::{
    ids::{ConnectionId, Peer},
    session::Stage,
    wire::Fault,
};

/// Whether the time is up is asked after the first packet, then after twice as many each time, up to this many.
const LONGEST_STRIDE: usize = 32;

/// It leaves packets if its time is up, or its login has met a share.
pub(super) fn receive(
    parts: &mut Parts,
    connection: ConnectionId,
    packets: &mut Drain<'_, Packet>,
    is_time_up: impl Fn() -> bool,
) {
    let now = parts.clock.now();
    parts.connections[connection].hear(now);
    parts.connections[connection]
        .account()
        .note_activity(now.uptime());
    parts.retained.begin_read();
    let mut count: usize = 0;
    while receive_one(parts, connection, packets) {
        count += 1;
        let is_time_to_look = count.is_power_of_two() || count.is_multiple_of(LONGEST_STRIDE);
        if is_time_to_look && packets.len() > 0 && is_time_up() {
            break;
        }
    }
    if count > 0 {
        parts.connections[connection].note_served();
    }
    refill(parts, connection);
}

/// False if there was none to act on now.
#[inline]
fn receive_one(
    parts: &mut Parts,
    connection: ConnectionId,
    packets: &mut Drain<'_, Packet>,
) -> bool {
    let Some((session, next)) = parts.connections[connection]
        .session()
        .zip(packets.as_slice().first())
    else {
        return false;
    };
    if pacing::wait_to_act(parts, connection, next).is_some() {
        return false;
    }
    let packet = packets.next().expect("just looked at");
    let before = pacing::bytes_awaiting_commit(parts);
    if let Err(fault) = on_packet(
        parts,
        Peer {
            connection,
            session,
        },
        packet,
        packets.as_slice(),
    ) {
        close::close(parts, connection, Some(fault));
    }
    if let added @ 1.. = pacing::bytes_awaiting_commit(parts).saturating_sub(before) {
        pacing::charge_commit(parts, connection, added);
    }
    relieve::relieve_if_pressed(parts);
    true
}

#[inline]
fn on_packet(
    parts: &mut Parts,
    peer: Peer,
    packet: Packet,
    following: &[Packet],
) -> Result<(), Fault> {
    let Peer {
        connection,
        session,
    } = peer;
    match packet {
        Packet::Publish(packet) => publish::on_publish(parts, peer, *packet, following)?,
        Packet::PublishRelease(release) => {
            publish::on_release(parts, peer, release.packet_id.get())
        }
        Packet::PublishAck(ack) => {
            parts
                .sender()
                .on_ack(session, ack.packet_id.get(), Stage::PubAck)?
        }
        Packet::PublishReceived(refusal) if u8::from(refusal.reason_code) >= 0x80 => {
            parts
                .sender()
                .on_ack(session, refusal.packet_id.get(), Stage::PubRec)?;
        }
        Packet::PublishReceived(ack) => {
            parts
                .sender()
                .on_received(session, connection, ack.packet_id.get())?
        }
        Packet::PublishComplete(ack) => {
            parts
                .sender()
                .on_ack(session, ack.packet_id.get(), Stage::PubComp)?
        }
        Packet::Subscribe(packet) => subscribe::on_subscribe(parts, peer, &packet)?,
        Packet::Unsubscribe(packet) => subscribe::on_unsubscribe(parts, peer, &packet),
        Packet::PingRequest => {
            parts.connections[connection].send(|dialect, out| dialect.ping_response(out))
        }
        Packet::Disconnect(packet) => close::on_disconnect(parts, peer, &packet)?,
        Packet::Auth(_) => {
            return Err(Fault::protocol(
                "this connection has no enhanced authentication",
            ));
        }
        _ => return Err(Fault::protocol("a client may not send this packet now")),
    }
    Ok(())
}

/// Sends more to a connection that has read or acknowledged some.
pub(super) fn refill(parts: &mut Parts, connection: ConnectionId) {
    if let Some(session) = parts.connections[connection].session() {
        parts.sender().pump(session);
    }
}
