//! Getting a message to one session: at once if nothing is in its way, or else through the session's queue.

use std::rc::Rc;

use rmqtt_codec::{types::QoS, v5};
use roost_acl::WhenFull;
use roost_proto::{Dropped, Topic, text::quoted, topic};

use super::{
    ConnectionId, Hub, SessionId,
    outbox::Held,
    publish::Origin,
    queue::{Body, InFlight, Stage, Waiting},
};
use crate::{
    deadline::Deadline,
    message::{Manner, Message, Parcel},
    store::{Change, Row, RowId},
    wire::{Fault, Numbered},
};

const PACKET_ID_NOT_FOUND: u8 = 0x92;

/// One message on its way to its receivers.
pub(super) struct Delivery<'a> {
    message: &'a Message,
    origin: Origin,
    pub(super) vouched: bool,
    /// The copy that all receivers who must wait in memory share.
    detached: Option<Message>,
}

impl<'a> Delivery<'a> {
    pub(super) fn new(message: &'a Message, origin: Origin) -> Self {
        Self { message, origin, vouched: false, detached: None }
    }

    /// A retained message for a new subscription. It is already in a buffer of its own, and no limit stops it.
    pub(super) fn of_retained(message: &'a Message) -> Self {
        Self { detached: Some(message.clone()), ..Self::new(message, Origin::Notice) }
    }

    fn parcel(&mut self, manner: &Manner) -> Rc<Parcel> {
        let message = self.detached.get_or_insert_with(|| self.message.detached()).clone();
        Rc::new(Parcel { message, manner: manner.clone() })
    }
}

impl Hub {
    /// Gives the row in which the message is stored, if it is.
    #[inline]
    pub(super) fn deliver(
        &mut self,
        id: SessionId,
        manner: &Manner,
        delivery: &mut Delivery<'_>,
    ) -> Option<RowId> {
        if manner.qos != QoS::AtMostOnce {
            return self.enqueue(id, manner, delivery);
        }
        let (session, message) = (&mut self.sessions[id], delivery.message);
        let connection = &mut self.connections[session.connection?];
        let dialect = connection.dialect;
        if !session.queue.has_live() && !connection.outbox.is_congested() && dialect.fits(message, manner) {
            connection.outbox.send(|out| dialect.publish(out, message, manner, 0, false, self.now));
            self.counts.delivered += 1;
            return None;
        }
        while delivery.origin != Origin::Notice
            && session.queue.is_live_full(&self.limits)
            && session.queue.pop_live().is_some()
        {
            session.dropped += 1;
        }
        session.queue.push_live(delivery.parcel(manner));
        self.pump(id);
        None
    }

    fn enqueue(&mut self, id: SessionId, manner: &Manner, delivery: &mut Delivery<'_>) -> Option<RowId> {
        let (message, refusable, vouched) =
            (delivery.message, delivery.origin.is_refusable(), delivery.vouched);
        let (size, expires) = (message.size() as u32, message.expires);
        if self.sessions[id].role.when_full == WhenFull::DropOldest
            && delivery.origin != Origin::Notice
            && !self.make_room(id, size)
        {
            return None;
        }
        let session = &mut self.sessions[id];
        // A stored message can leave with its commit only if a failure of that commit takes it back.
        let direct = session.connection.filter(|&connection| {
            let connection = &self.connections[connection];
            (refusable || session.key.is_none())
                && session.queue.is_clear()
                && session.queue.on_wire < connection.window
                && !connection.outbox.is_congested()
                && connection.dialect.fits(message, manner)
        });
        let packet_id = if direct.is_some() { session.queue.next_packet_id() } else { 0 };
        let row = session.key.map(|key| {
            self.store.insert(Row { session: key, packet_id, refusable, vouched }, message, manner, self.now)
        });
        let commit = if row.is_some() { self.store.barrier() } else { 0 };
        if let Some(connection) = direct {
            session.queue.launch(InFlight { packet_id, stage: Stage::first(manner.qos), row, size, expires });
            self.transmit(connection, commit, Held::Message, message, manner, packet_id, false);
        } else {
            let body = row.map_or_else(|| Body::Held(delivery.parcel(manner)), Body::Stored);
            let is_command = row.is_some() && session.is_addressee_of(&message.topic);
            session.queue.push(Waiting { body, size, is_command, expires }, self.now);
            self.pump(id);
        }
        row
    }

    /// Drops the oldest messages until a new one fits. False if the new one has to go instead.
    fn make_room(&mut self, id: SessionId, size: u32) -> bool {
        loop {
            let store_full = self.is_store_full(&self.sessions[id], size as usize);
            let session = &mut self.sessions[id];
            if !store_full && !session.queue.is_full(size as usize, &self.limits) {
                return true;
            }
            let oldest = session.queue.pop();
            session.dropped += u64::from(oldest.is_some() || store_full);
            match oldest {
                Some(oldest) => self.discard(&oldest, Dropped::Refused),
                // All that it has is in flight. One message may wait behind that.
                None => return !store_full,
            }
        }
    }

    #[expect(clippy::too_many_arguments, reason = "they are the parts of one PUBLISH")]
    fn transmit(
        &mut self,
        id: ConnectionId,
        commit: u64,
        held: Held,
        message: &Message,
        manner: &Manner,
        packet_id: u16,
        dup: bool,
    ) {
        let (now, connection) = (self.now, &mut self.connections[id]);
        let dialect = connection.dialect;
        self.counts.delivered += 1;
        if connection.session.is_some_and(|session| self.sessions[session].key.is_none()) {
            connection.outbox.send(|out| dialect.publish(out, message, manner, packet_id, dup, now));
        } else {
            self.send_after(id, commit, held, |_, out| {
                dialect.publish(out, message, manner, packet_id, dup, now)
            });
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
                if !parcel.message.expires.has_passed(self.now) && self.fits(id, connection, &parcel) {
                    let connection = &mut self.connections[connection];
                    let dialect = connection.dialect;
                    connection.outbox.send(|out| {
                        dialect.publish(out, &parcel.message, &parcel.manner, 0, false, self.now)
                    });
                    self.counts.delivered += 1;
                }
            } else if queue.on_wire >= self.connections[connection].window || queue.is_clear() {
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

    /// `None` if it cannot be had yet. Nothing stored is sent while the store cannot record that it was.
    fn load(&mut self, row: RowId, expires: Deadline) -> Option<Parcel> {
        let ready = self.store.is_readable(row) && self.store.failing().is_none();
        ready
            .then(|| self.store.read(row, expires))?
            .map_err(|error| self.complain(format_args!("cannot read the store: {error:#}")))
            .ok()
    }

    /// False if the message cannot be had yet.
    fn send_next(&mut self, id: SessionId, connection: ConnectionId) -> bool {
        let (parcel, row) = match self.sessions[id].queue.front() {
            Some(Waiting { body: Body::Held(parcel), .. }) => (Some(parcel.clone()), None),
            Some(&Waiting { body: Body::Stored(row), expires, .. }) => {
                (self.load(row, expires).map(Rc::new), Some(row))
            }
            None => (None, None),
        };
        let Some(parcel) = parcel else { return false };
        let Some(waiting) = self.sessions[id].queue.pop() else { return false };
        if waiting.expires.has_passed(self.now) {
            self.discard(&waiting, Dropped::Expired);
        } else if !self.fits(id, connection, &parcel) {
            self.discard(&waiting, Dropped::Refused);
        } else {
            let queue = &mut self.sessions[id].queue;
            let (packet_id, stage) = (queue.next_packet_id(), Stage::first(parcel.manner.qos));
            queue.launch(InFlight { packet_id, stage, row, size: waiting.size, expires: waiting.expires });
            // The store must know that it may have been sent before it is.
            let commit = row.map_or(0, |row| self.mark_sent(id, row, packet_id, false));
            self.transmit(
                connection,
                commit,
                Held::Promise,
                &parcel.message,
                &parcel.manner,
                packet_id,
                false,
            );
        }
        true
    }

    fn mark_sent(&mut self, id: SessionId, row: RowId, packet_id: u16, released: bool) -> u64 {
        self.save(id, |_| Change::Sent { row, packet_id, released });
        self.sessions[id].saved_by
    }

    /// Repeats what an earlier connection left unconfirmed, expired or not: only the receiver knows whether it arrived.
    fn send_again(&mut self, id: SessionId, connection: ConnectionId, sent: InFlight) -> bool {
        let Some(parcel) = sent.row.and_then(|row| self.load(row, sent.expires)) else { return false };
        self.sessions[id].queue.on_wire += 1;
        let commit = self.store.until_saved(self.sessions[id].saved_by);
        if sent.stage == Stage::PubComp {
            self.send_after(connection, commit, Held::Promise, |dialect, out| {
                dialect.numbered(out, Numbered::PubRel, sent.packet_id, 0)
            });
        } else if self.fits(id, connection, &parcel) {
            self.transmit(
                connection,
                commit,
                Held::Promise,
                &parcel.message,
                &parcel.manner,
                sent.packet_id,
                true,
            );
        } else {
            self.finish(id, |other| other.packet_id == sent.packet_id);
        }
        true
    }

    /// Removes a message in flight. False if there was none to pick.
    fn finish(&mut self, id: SessionId, pick: impl Fn(&InFlight) -> bool) -> bool {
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

    /// Forgets a message that was never sent. If it is a command, the fleet service is told that it will never run.
    pub(super) fn discard(&mut self, waiting: &Waiting, why: Dropped) {
        let Body::Stored(row) = waiting.body else { return };
        if waiting.is_command
            && let Ok(Parcel { message, .. }) = self.store.read(row, waiting.expires)
            && let Some(Topic::Command(route)) = Topic::parse(&message.topic)
        {
            self.notify(
                why,
                route,
                &message.with_user_property(topic::COPY_PROPERTY, &row.to_string()),
                Origin::Notice,
            );
        }
        self.store.remove(row, waiting.size);
    }

    /// Removes the messages that the two tests pick, from those that wait and those in flight. Gives how many.
    pub(super) fn drop_queued(
        &mut self,
        id: SessionId,
        why: Dropped,
        waiting: impl FnMut(&Waiting) -> bool,
        in_flight: impl Fn(&InFlight) -> bool,
    ) -> usize {
        let dropped = self.sessions[id].queue.extract(waiting);
        dropped.iter().for_each(|waiting| self.discard(waiting, why));
        dropped.len() + std::iter::from_fn(|| self.finish(id, &in_flight).then_some(())).count()
    }
}
