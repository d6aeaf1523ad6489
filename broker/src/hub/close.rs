//! How a connection ends.

use rmqtt_codec::v5::{self, DisconnectReasonCode};
use roost_text::quoted;

use super::{ConnectionId, Hub, SessionId, connect::Will, outbox::Held};
use crate::{
    deadline::Deadline,
    wire::{Code, Fault},
};

impl Hub {
    pub(super) fn on_disconnect(
        &mut self,
        id: ConnectionId,
        session: SessionId,
        packet: &v5::Disconnect,
    ) -> Result<(), Fault> {
        if let Some(expiry_s) = packet.session_expiry_interval_secs {
            if self.sessions[session].expiry_s == 0 && expiry_s > 0 && self.sessions[session].role.persistent
            {
                return Err(Fault::protocol(
                    "a session that began with no expiry interval cannot be given one",
                ));
            } else if self.sessions[session].expiry_s > 0 {
                self.sessions[session].expiry_s = expiry_s;
                self.save_session(session);
            }
        }
        if packet.reason_code == DisconnectReasonCode::NormalDisconnection {
            self.connections[id].will = None;
        }
        self.close(id, None);
        Ok(())
    }

    /// Parts a connection from its session, telling the client why if the broker is the one that ends it.
    pub(crate) fn close(&mut self, id: ConnectionId, fault: Option<Fault>) {
        let connection = &mut self.connections[id];
        let Some(session_id) = connection.session.take() else { return };
        let (will, peer, accepted_by) = (connection.will.take(), connection.peer, connection.accepted_by);
        connection.outbox.wake();
        let session = &mut self.sessions[session_id];
        (session.connection, session.queue.on_wire) = (None, 0);
        session.queue.retain_live(|_| false);
        if let Some(will) = will {
            let Will { mut publication, delay_s, expiry_s } = *will;
            let delay_s = delay_s.min(session.expiry_s);
            publication.message.expires =
                Deadline::after(self.clock.now(), expiry_s.map(|expiry_s| expiry_s.saturating_add(delay_s)));
            match delay_s {
                0 => self.own_publications.push(publication),
                _ => {
                    session.delayed_will =
                        Some(Box::new((Deadline::after(self.clock.now(), Some(delay_s)), publication)))
                }
            }
        }
        let (login, client_id, ends_now) =
            (session.login.clone(), session.client_id.clone(), session.expiry_s == 0);
        self.counts.connections -= 1;
        self.count(&login, |usage| usage.connections -= 1);
        if let Some(fault) = fault {
            // A CONNACK that was taken back leaves the CONNECT unanswered.
            let unanswered = !self.store.is_saved(accepted_by) && !self.connections[id].outbox.is_holding();
            self.send_after(id, 0, Held::InTurn, |dialect, out| match unanswered {
                true => dialect.reject(out, &Fault { code: Code::Unavailable, ..fault.clone() }),
                false => dialect.disconnect(out, &fault),
            });
            // A denial has its own line.
            if !matches!(fault.code, Code::ShuttingDown | Code::NotAuthorized) {
                self.complain(format_args!(
                    "closed login {login}, client {}, from {peer}: {}",
                    quoted(&client_id),
                    fault.reason
                ));
            }
        }
        if ends_now { self.expire_session(session_id) } else { self.start_expiry(session_id) }
    }

    /// Forgets a connection whose task has ended.
    pub(crate) fn remove(&mut self, id: ConnectionId) {
        self.close(id, None);
        self.connections.remove(id);
    }
}
