//! Sending what waits in a session's queue, and taking the client's acknowledgements.

use std::rc::Rc;

use rmqtt_codec::v5;
use roost_proto::Dropped;
use roost_text::quoted;

use super::{
    ConnectionId, Hub, SessionId,
    outbox::Held,
    queue::{Body, InFlight, Stage, Waiting},
};
use crate::{
    deadline::Deadline,
    message::{Manner, Message, Parcel},
    store::{Change, ReadError, RowId},
    wire::{Fault, Numbered, PACKET_ID_NOT_FOUND},
};

/// An expired message that has ended this many connections in a row is given up. It may be too large for its link.
const MAX_RESENDS: u8 = 3;

/// Why a stored message is not sent.
enum Unsendable {
    NotYet,
    Damaged,
}

impl Hub {
    /// Writes a PUBLISH at QoS 1 or 2, which leaves once the commit has ended.
    pub(super) fn transmit(
        &mut self,
        id: ConnectionId,
        (commit, held): (u64, Held),
        (message, manner): (&Message, &Manner),
        packet_id: u16,
        dup: bool,
    ) {
        self.counts.delivered += 1;
        let session = self.connections[id].session;
        let is_clean = session.is_some_and(|session| self.sessions[session].key.is_none());
        let commit = if is_clean { 0 } else { self.await_commit(id, commit) };
        let connection = &mut self.connections[id];
        let (dialect, now) = (connection.dialect, self.clock.now());
        let write = |out: &mut Vec<u8>| dialect.publish(out, message, manner, packet_id, dup, now);
        if is_clean {
            connection.outbox.send(write);
        } else {
            connection.outbox.send_in_turn(commit, held, write);
        }
    }

    pub(crate) fn has_backlog(&self, id: ConnectionId) -> bool {
        self.connections[id]
            .session
            .map(|session| &self.sessions[session].queue)
            .is_some_and(|queue| queue.has_live() || !queue.is_clear())
    }

    /// Sends more to a connection that has read or acknowledged some.
    pub(crate) fn refill(&mut self, id: ConnectionId) {
        self.connections[id].session.into_iter().for_each(|session| self.pump(session));
    }

    /// Sends what waits, as far as the socket and the client's Receive Maximum allow.
    pub(super) fn pump(&mut self, id: SessionId) {
        let Some(connection) = self.sessions[id].connection else { return };
        while !self.connections[connection].outbox.is_congested() {
            let queue = &mut self.sessions[id].queue;
            if let Some(parcel) = queue.pop_live() {
                if !parcel.message.expires.has_passed(self.clock.now()) && self.fits(id, connection, &parcel)
                {
                    let connection = &mut self.connections[connection];
                    let dialect = connection.dialect;
                    connection.outbox.send(|out| {
                        dialect.publish(out, &parcel.message, &parcel.manner, 0, false, self.clock.now())
                    });
                    self.counts.delivered += 1;
                }
            } else if queue.on_wire >= self.connections[connection].window
                || queue.is_clear()
                || queue.is_paused()
            {
                return;
            } else if let Some(sent) = queue.unconfirmed() {
                if !self.send_again(id, connection, sent) {
                    return self.stall(id);
                }
            } else if !self.send_next(id, connection) {
                return self.stall(id);
            }
        }
    }

    fn fits(&mut self, id: SessionId, connection: ConnectionId, Parcel { message, manner }: &Parcel) -> bool {
        let fits = self.connections[connection].dialect.fits(message, manner);
        if !fits {
            let (login, topic) = (self.sessions[id].login.clone(), quoted(&message.topic));
            self.counts.dropped += 1;
            self.complain(format_args!(
                "skipped a message on {topic} for login {login}: it is larger than its Maximum Packet Size"
            ));
        }
        fits
    }

    /// Nothing stored is sent while the store cannot record that it was, nor a command that may be past its deadline.
    fn load(&mut self, id: SessionId, row: RowId, expires: Deadline) -> Result<Parcel, Unsendable> {
        let session = &self.sessions[id];
        let may_be_late =
            session.is_guarded && session.heeds_expiry() && expires.is_in_doubt(self.clock.now());
        if may_be_late || !self.store.is_readable(row) || !self.store.can_record_sending() {
            return Err(Unsendable::NotYet);
        }
        self.store.read(row).map_err(|error| match error {
            ReadError::Damaged => {
                self.counts.dropped += 1;
                tracing::error!(
                    "a message for login {} is damaged on disk, and is dropped",
                    self.sessions[id].login
                );
                Unsendable::Damaged
            }
            ReadError::Failed(error) => {
                self.complain(format_args!("cannot read the store: {error:#}"));
                Unsendable::NotYet
            }
        })
    }

    /// False if the message cannot be had yet.
    fn send_next(&mut self, id: SessionId, connection: ConnectionId) -> bool {
        let parcel = match self.sessions[id].queue.front() {
            Some(Waiting { body: Body::Held(parcel), .. }) => Ok(parcel.clone()),
            Some(&Waiting { body: Body::Stored { row, .. }, expires }) => {
                self.load(id, row, expires).map(Rc::new)
            }
            None => Err(Unsendable::NotYet),
        };
        if matches!(parcel, Err(Unsendable::NotYet)) {
            return false;
        }
        let Some(waiting) = self.sessions[id].queue.pop() else { return false };
        let Ok(parcel) = parcel else {
            self.discard(id, &waiting, Dropped::Damaged);
            return true;
        };
        let row = waiting.row();
        if self.sessions[id].heeds_expiry() && waiting.expires.has_passed(self.clock.now()) {
            self.discard(id, &waiting, Dropped::Expired);
        } else if !self.fits(id, connection, &parcel) {
            self.discard(id, &waiting, Dropped::Refused);
        } else {
            let queue = &mut self.sessions[id].queue;
            let (packet_id, stage) = (queue.next_packet_id(), Stage::first(parcel.manner.qos));
            queue.launch(InFlight {
                packet_id,
                stage,
                row,
                size: waiting.size(),
                expires: waiting.expires,
                resends: 0,
            });
            // The store must know that it may have been sent before it is.
            let commit = row.map_or(0, |row| self.mark_sent(id, row, packet_id, false));
            self.transmit(connection, (commit, Held::Promise), parcel.parts(), packet_id, false);
        }
        true
    }

    fn mark_sent(&mut self, id: SessionId, row: RowId, packet_id: u16, released: bool) -> u64 {
        self.save(id, |_| Change::Sent { row, packet_id, released });
        self.sessions[id].saved_by
    }

    /// Repeats what an earlier connection left unconfirmed, expired or not: only the receiver knows whether it arrived.
    fn send_again(&mut self, id: SessionId, connection: ConnectionId, sent: InFlight) -> bool {
        let is_hopeless = sent.stage == Stage::PubAck
            && sent.resends >= MAX_RESENDS
            && self.sessions[id].heeds_expiry()
            && sent.expires.has_passed(self.clock.now());
        let parcel = match sent.row.map_or(Err(Unsendable::NotYet), |row| self.load(id, row, sent.expires)) {
            Ok(parcel) if !is_hopeless => parcel,
            Err(Unsendable::NotYet) => return false,
            Ok(_) | Err(Unsendable::Damaged) => {
                return self.finish(id, |other| other.packet_id == sent.packet_id);
            }
        };
        self.sessions[id].queue.resend();
        let commit = self.store.until_saved(self.sessions[id].saved_by);
        if sent.stage == Stage::PubComp {
            self.send_after(connection, commit, Held::Promise, |dialect, out| {
                dialect.numbered(out, Numbered::PubRel, sent.packet_id, 0)
            });
        } else if self.fits(id, connection, &parcel) {
            self.transmit(connection, (commit, Held::Promise), parcel.parts(), sent.packet_id, true);
        } else {
            self.finish(id, |other| other.packet_id == sent.packet_id);
        }
        true
    }

    /// Removes a message in flight. False if there was none to pick.
    pub(super) fn finish(&mut self, id: SessionId, pick: impl Fn(&InFlight) -> bool) -> bool {
        let sent = self.sessions[id].queue.land(pick);
        if let Some(InFlight { row: Some(row), size, .. }) = sent {
            self.store.remove(row, size);
        }
        sent.is_some()
    }

    /// An unknown packet id is no fault: its message may have been revoked meanwhile.
    pub(super) fn on_ack(&mut self, id: SessionId, packet_id: u16, stage: Stage) -> Result<(), Fault> {
        if self.finish(id, |sent| sent.packet_id == packet_id && sent.stage == stage)
            || stage == Stage::PubComp
        {
            return Ok(());
        }
        match self.sessions[id].queue.in_flight(packet_id) {
            Some(_) => Err(Fault::protocol("an acknowledgement is of the wrong kind for its QoS")),
            None => Ok(()),
        }
    }

    pub(super) fn on_received(
        &mut self,
        connection: ConnectionId,
        id: SessionId,
        ack: &v5::PublishAck,
    ) -> Result<(), Fault> {
        let packet_id = ack.packet_id.get();
        if u8::from(ack.reason_code) >= 0x80 {
            return self.on_ack(id, packet_id, Stage::PubRec);
        }
        let (code, row) = match self.sessions[id].queue.in_flight(packet_id) {
            Some(InFlight { stage: Stage::PubAck, .. }) => {
                return Err(Fault::protocol("a PUBREC answers a message of QoS 1"));
            }
            Some(sent) => {
                sent.stage = Stage::PubComp;
                (0, sent.row)
            }
            None => (PACKET_ID_NOT_FOUND, None),
        };
        // After PUBREL the client forgets the id, so the PUBLISH must never be sent again.
        let commit = row.map_or(0, |row| self.mark_sent(id, row, packet_id, true));
        self.send_after(connection, commit, Held::Promise, |dialect, out| {
            dialect.numbered(out, Numbered::PubRel, packet_id, code)
        });
        Ok(())
    }
}
