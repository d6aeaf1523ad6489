//! How a connection ends.

use rmqtt_codec::v5::{self, DisconnectReasonCode};
use roost_text::quoted;

use super::{lifecycle, parts::Parts};
use crate::mqtt::{
    deadline::Deadline,
    ids::{ConnectionId, Peer},
    wire::{Code, Fault},
};

pub(super) fn on_disconnect(
    parts: &mut Parts,
    peer: Peer,
    packet: &v5::Disconnect,
) -> Result<(), Fault> {
    let session = &mut parts.sessions[peer.session];
    match packet.session_expiry_interval_secs {
        Some(expiry_s) if session.expiry_s() > 0 => session.set_expiry(expiry_s, &mut parts.store),
        Some(1..) if session.role().persistent => {
            return Err(Fault::protocol(
                "a session that began with no expiry interval cannot be given one",
            ));
        }
        _ => {}
    }
    if packet.reason_code == DisconnectReasonCode::NormalDisconnection {
        parts.connections[peer.connection].cancel_will_if(|_| true);
    }
    close(parts, peer.connection, None);
    Ok(())
}

/// Parts a connection from its session, telling the client why if the broker is the one that ends it.
pub(super) fn close(parts: &mut Parts, connection: ConnectionId, fault: Option<Fault>) {
    let Some((session, will)) = parts.connections[connection].close() else {
        return;
    };
    parts.sessions[session].detach();
    let expiry_s = parts.sessions[session].expiry_s();
    let now = parts.clock.now();
    if let Some(mut will) = will {
        match will.trigger(expiry_s, now) {
            0 => parts.own_publications.push(will.into_publication()),
            delay_s => {
                parts.sessions[session].delay_will(Deadline::after(now, Some(delay_s)), will)
            }
        }
    }
    if let Some(fault) = fault {
        say_why(
            parts,
            Peer {
                connection,
                session,
            },
            fault,
        );
    }
    if expiry_s == 0 {
        lifecycle::expire(parts, session);
    } else {
        parts.sessions[session].start_expiry(&mut parts.store, parts.clock.now());
    }
}

fn say_why(parts: &mut Parts, peer: Peer, fault: Fault) {
    let connection = &parts.connections[peer.connection];
    // A denial has its own line.
    if !matches!(fault.code, Code::ShuttingDown | Code::NotAuthorized) {
        let session = &parts.sessions[peer.session];
        parts.log.complain(
            parts.clock.now(),
            format_args!(
                "closed login {}, client {}, from {}: {}",
                session.login(),
                quoted(session.client_id()),
                connection.address(),
                fault.reason
            ),
        );
    }
    // A CONNACK that was taken back leaves the CONNECT unanswered.
    let is_unanswered =
        !parts.store.is_saved(connection.accepted_by()) && !connection.outbox().is_holding();
    parts
        .connections
        .send_in_turn(peer.connection, |dialect, out| {
            if is_unanswered {
                dialect.reject(
                    out,
                    &Fault {
                        code: Code::Unavailable,
                        ..fault
                    },
                );
            } else {
                dialect.disconnect(out, &fault);
            }
        });
}
