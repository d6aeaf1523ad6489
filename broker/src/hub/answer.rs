//! What a publisher is told.

use rmqtt_codec::types::QoS;
use roost_acl::WhenRefused;
use roost_proto::{Dropped, MAX_COMMAND_BYTES, Route, Topic, property};
use roost_text::quoted;

use super::{
    ConnectionId, Hub, SessionId,
    outbox::Held,
    publish::{Origin, Publication},
    route::Routed,
};
use crate::{
    deadline::Deadline,
    message::Message,
    store::Change,
    wire::{Code, Fault, NO_MATCHING_SUBSCRIBERS, Numbered, PACKET_ID_NOT_FOUND},
};

impl Hub {
    /// Remembers a QoS 2 packet id, in the same commit as its message.
    pub(super) fn note_received(
        &mut self,
        id: ConnectionId,
        session: SessionId,
        packet_id: u16,
        mut commit: u64,
    ) -> u64 {
        if let Some(key) = self.sessions[session].key {
            self.store.change(Change::Received { session: key, packet_id, held: true });
            commit = self.store.barrier();
        }
        self.sessions[session].received.insert(packet_id, commit);
        self.connections[id].unreleased += 1;
        commit
    }

    pub(super) fn on_release(&mut self, id: ConnectionId, session: SessionId, packet_id: u16) {
        let known = self.sessions[session].received.remove(&packet_id).is_some();
        if known {
            self.connections[id].unreleased = self.connections[id].unreleased.saturating_sub(1);
            self.save(session, |session| Change::Received { session, packet_id, held: false });
        }
        // Once told, the client may use the id for a new message, which must not be taken for a duplicate after a crash.
        let commit = self.store.until_saved(self.sessions[session].saved_by);
        let code = if known { 0 } else { PACKET_ID_NOT_FOUND };
        self.send_after(id, commit, Held::Promise, |dialect, out| {
            dialect.numbered(out, Numbered::PubComp, packet_id, code)
        });
    }

    pub(super) fn succeed(
        &mut self,
        id: ConnectionId,
        kind: Numbered,
        packet_id: u16,
        Routed { matched, commit }: Routed,
    ) {
        let code = if matched { 0 } else { NO_MATCHING_SUBSCRIBERS };
        self.send_after(id, commit, Held::Success(kind, packet_id), |dialect, out| {
            dialect.numbered(out, kind, packet_id, code)
        });
    }

    /// Tells the publisher, as far as its protocol can. An error ends the connection.
    pub(super) fn refuse(
        &mut self,
        id: ConnectionId,
        session: SessionId,
        publication: &Publication,
        answer: Option<(Numbered, u16)>,
        fault: Fault,
    ) -> Result<(), Fault> {
        let (login, when_refused) =
            (self.sessions[session].login.clone(), self.sessions[session].role.when_refused);
        let message = &publication.message;
        if let Some(Topic::Command(route)) = Topic::parse(&message.topic)
            && route.sender == login
            && message.payload.len() <= MAX_COMMAND_BYTES
            && self.directory.borrow().role_of(&route.agent).is_some_and(|role| role.takes_commands())
            && self.refusal_notices.admit(self.clock.now()).is_some()
        {
            self.notify(
                Dropped::Refused,
                route,
                &message.with_user_properties(&[
                    (property::LOGIN, &self.incarnation_of(&login)),
                    (property::REASON, &fault.reason),
                ]),
                Origin::Broker,
            );
        }
        if fault.code != Code::NotAuthorized {
            self.complain(format_args!(
                "refused login {login} on {}: {}",
                quoted(&message.topic),
                fault.reason
            ));
        }
        match answer {
            Some((kind, packet_id)) if self.connections[id].dialect.v5 => {
                self.send_after(id, 0, Held::InTurn, |dialect, out| {
                    dialect.refusal(out, kind, packet_id, &fault)
                });
            }
            _ if when_refused == WhenRefused::Disconnect => return Err(fault),
            // 3.1.1 can only acknowledge. That stops a client from repeating what will never be allowed, but a full
            // queue passes, so the client must keep its message.
            Some(_) if fault.code == Code::QuotaExceeded => return Err(fault),
            Some((kind, packet_id)) => self.succeed(id, kind, packet_id, Routed { matched: true, commit: 0 }),
            None => {}
        }
        Ok(())
    }

    /// Tells the fleet service of a command that will never run. The notice is stored in the commit that removes it.
    pub(super) fn notify(&mut self, why: Dropped, route: Route, command: &Message, origin: Origin) {
        let topic = Topic::Dropped(why, route).to_string().into();
        let message = Message { topic, expires: Deadline::NEVER, ..command.clone() };
        self.own_publications.push(Publication { message, qos: QoS::AtLeastOnce, retain: false, origin });
    }
}
