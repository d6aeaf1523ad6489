//! The packets of one read, each to the file that knows its kind.

use std::vec::Drain;

use rmqtt_codec::v5::Packet;

use super::{close, pacing, parts::Parts, publish, relieve, subscribe};
use crate::mqtt::{
    ids::{ConnectionId, Peer},
    session::Stage,
    wire::Fault,
};

/// Whether to stop is asked after the first packet, then after twice as many each time, up to this many.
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
    let mut meter = pacing::Reading::begin(parts, connection);
    let mut stride = 1;
    loop {
        receive_some(parts, connection, packets, stride);
        let is_slowed = meter.charge(parts);
        let is_open = parts.connections[connection].session().is_some();
        if packets.len() == 0 || !is_open || is_slowed || is_time_up() {
            break;
        }
        stride = LONGEST_STRIDE.min(2 * stride);
    }
    refill(parts, connection);
}

#[inline]
fn receive_some(
    parts: &mut Parts,
    connection: ConnectionId,
    packets: &mut Drain<'_, Packet>,
    count: usize,
) {
    for _ in 0..count {
        let Some(session) = parts.connections[connection].session() else {
            return;
        };
        let Some(packet) = packets.next() else { return };
        let peer = Peer {
            connection,
            session,
        };
        if let Err(fault) = on_packet(parts, peer, packet, packets.as_slice()) {
            close::close(parts, connection, Some(fault));
        }
        relieve::relieve_if_pressed(parts);
    }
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
