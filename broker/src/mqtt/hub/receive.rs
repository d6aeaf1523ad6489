//! The packets of one read, each to the file that knows its kind.

use rmqtt_codec::v5::Packet;

use super::{close, parts::Parts, publish, subscribe};
use crate::mqtt::{
    ids::{ConnectionId, Peer},
    session::Stage,
    wire::Fault,
};

pub(super) fn receive(parts: &mut Parts, connection: ConnectionId, packets: &mut Vec<Packet>) {
    parts.connections[connection].hear(parts.clock.now());
    parts.retained.begin_read();
    let awaiting_before = bytes_awaiting_commit(parts);
    let mut packets = packets.drain(..);
    while let Some(session) = parts.connections[connection].session()
        && let Some(packet) = packets.next()
    {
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
    }
    let feeds_store = bytes_awaiting_commit(parts) > awaiting_before;
    parts.connections[connection].set_feeds_store(feeds_store);
    refill(parts, connection);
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

fn bytes_awaiting_commit(parts: &Parts) -> usize {
    parts.store.unwritten_bytes() + parts.postponed.bytes()
}

/// Sends more to a connection that has read or acknowledged some.
pub(super) fn refill(parts: &mut Parts, connection: ConnectionId) {
    if let Some(session) = parts.connections[connection].session() {
        parts.sender().pump(session);
    }
}

/// Whether to read on. Not from a client that does not read its acknowledgements, nor from one that outruns the disk.
pub(super) fn wants_input(parts: &mut Parts, id: ConnectionId) -> bool {
    let connection = &mut parts.connections[id];
    if connection.feeds_store() && (parts.store.is_backed_up() || parts.postponed.is_full()) {
        connection.hear(parts.clock.now());
        parts.connections.wake_after_commit(id);
        return false;
    }
    connection.outbox().len() < 2 * parts.limits.packet_bytes as usize + (1 << 20)
}
