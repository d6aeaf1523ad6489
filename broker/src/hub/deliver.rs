//! Getting a message to one session: at once if nothing is in its way, or else through the session's queue.

use std::rc::Rc;

use rmqtt_codec::types::QoS;
use roost_acl::WhenFull;
use roost_proto::{Dropped, Name, Route, Topic, property};

use super::{
    Hub, SessionId,
    outbox::Held,
    publish::Origin,
    queue::{Body, InFlight, Stage, Waiting},
};
use crate::{
    deadline::Deadline,
    message::{Manner, Message, Parcel},
    store::{ReadError, Row, RowId},
};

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
        if !session.queue.has_live() && connection.outbox.takes_news() && dialect.fits(message, manner) {
            connection.outbox.send(|out| dialect.publish(out, message, manner, 0, false, self.clock.now()));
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
        if self.sessions[id].when_full() == WhenFull::DropOldest
            && delivery.origin != Origin::Notice
            && !self.make_room(id, size)
        {
            return None;
        }
        let session = &mut self.sessions[id];
        let is_command = session.key.is_some() && session.is_addressee_of(&message.topic);
        session.is_guarded |= is_command;
        // A stored message can leave with its commit only if a failure of that commit takes it back.
        let direct = session.connection.filter(|&connection| {
            let connection = &self.connections[connection];
            (refusable || session.key.is_none())
                && session.queue.is_clear()
                && session.queue.on_wire < connection.window
                && connection.outbox.takes_news()
                && connection.dialect.fits(message, manner)
        });
        let packet_id = if direct.is_some() { session.queue.next_packet_id() } else { 0 };
        let row = session.key.map(|key| {
            self.store.insert(Row { session: key, packet_id, refusable, vouched }, message, manner)
        });
        let commit = if row.is_some() { self.store.barrier() } else { 0 };
        if let Some(connection) = direct {
            session.queue.launch(InFlight {
                packet_id,
                stage: Stage::first(manner.qos),
                row,
                size,
                expires,
                resends: 0,
            });
            self.transmit(connection, (commit, Held::Message), (message, manner), packet_id, false);
        } else {
            let body = match row {
                Some(row) => Body::Stored { row, size, is_command },
                None => Body::Held(delivery.parcel(manner)),
            };
            session.queue.push(Waiting { body, expires }, self.clock.now());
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
                Some(oldest) => self.discard(id, &oldest, Dropped::Refused),
                // All that it has is in flight. One message may wait behind that.
                None => return !store_full,
            }
        }
    }

    /// Forgets a message that was never sent. If it is a command, the fleet service is told that it will never run.
    pub(super) fn discard(&mut self, id: SessionId, waiting: &Waiting, why: Dropped) {
        let Body::Stored { row, size, is_command } = waiting.body else { return };
        if is_command && let Some((why, route, command)) = self.dropped_command(id, row, why) {
            let command = command.with_user_properties(&[(property::COPY, &row.to_string())]);
            self.notify(why, route, &command, Origin::Notice);
        }
        self.store.remove(row, size);
    }

    /// What can be told of a stored command. With nothing, its job stays open until its box has been asked.
    fn dropped_command(&self, id: SessionId, row: RowId, why: Dropped) -> Option<(Dropped, Route, Message)> {
        match self.store.read(row) {
            Ok(Parcel { message, .. }) => match Topic::parse(&message.topic)? {
                Topic::Command(route) => Some((why, route, message)),
                _ => None,
            },
            Err(ReadError::Damaged) => {
                let unknown = Name::known("unknown");
                let route = Route {
                    agent: self.sessions[id].login.clone(),
                    action: unknown.clone(),
                    sender: unknown,
                };
                Some((Dropped::Damaged, route, Message::from_parts("", b"", b"", Deadline::NEVER)))
            }
            Err(ReadError::Failed(_)) => None,
        }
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
        dropped.iter().for_each(|waiting| self.discard(id, waiting, why));
        dropped.len() + std::iter::from_fn(|| self.finish(id, &in_flight).then_some(())).count()
    }
}
