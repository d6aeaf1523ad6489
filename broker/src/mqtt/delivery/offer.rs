//! Getting a new message to one session: at once if nothing is in its way, or else through the session's queue.

use std::rc::Rc;

use rmqtt_codec::types::QoS;
use roost_acl::WhenFull;
use roost_proto::Name;

use super::{
    outbox::Held,
    sender::{Sender, Transmission},
};
use crate::mqtt::{
    ids::SessionId,
    message::{Message, Outbound, SendOptions},
    policy::Loss,
    publication::Origin,
    session::{Body, InFlight, Room, Waiting},
    store::{NewRow, RowId},
};

/// One message on its way to its receivers.
pub(crate) struct Offer<'a> {
    message: &'a Message,
    origin: Origin,
    addressee: Option<&'a Name>,
    /// It is addressed, and its author has published it.
    is_vouched: bool,
    /// The copy that all receivers who must wait in memory share.
    detached: Option<Message>,
}

impl<'a> Offer<'a> {
    pub(crate) fn new(message: &'a Message, origin: Origin) -> Self {
        Self {
            message,
            origin,
            addressee: None,
            is_vouched: false,
            detached: None,
        }
    }

    pub(crate) fn addressed(self, addressee: &'a Name, is_vouched: bool) -> Self {
        Self {
            addressee: Some(addressee),
            is_vouched,
            ..self
        }
    }

    /// A retained message for a new subscription. It is already in a buffer of its own.
    pub(crate) fn of_retained(message: &'a Message) -> Self {
        Self {
            detached: Some(message.clone()),
            ..Self::new(message, Origin::Unlimited)
        }
    }

    /// Gives the row in which the message is stored, if it is.
    #[inline]
    pub(crate) fn deliver(
        &mut self,
        sender: &mut Sender<'_>,
        id: SessionId,
        options: &SendOptions,
    ) -> Option<RowId> {
        if options.qos == QoS::AtMostOnce {
            self.deliver_live(sender, id, options);
            return None;
        }
        let must_make_room = sender.sessions[id].when_full() == WhenFull::DropOldest
            && self.origin != Origin::Unlimited;
        if must_make_room && !make_room(sender, id, self.message.size()) {
            return None;
        }
        self.enqueue(sender, id, options)
    }

    #[inline]
    fn deliver_live(&mut self, sender: &mut Sender<'_>, id: SessionId, options: &SendOptions) {
        let session = &mut sender.sessions[id];
        let Some(connection) = session.connection() else {
            return;
        };
        if !session.queue().has_live()
            && sender.connections[connection].takes(self.message, options)
        {
            return sender.send_live(connection, self.message, options);
        }
        while self.origin != Origin::Unlimited
            && session.queue().is_live_full(sender.limits)
            && session.queue_mut().pop_live().is_some()
        {
            session.note_drop();
            sender.log.count_dropped();
        }
        session.queue_mut().push_live(self.outbound(options));
        sender.pump(id);
    }

    fn enqueue(
        &mut self,
        sender: &mut Sender<'_>,
        id: SessionId,
        options: &SendOptions,
    ) -> Option<RowId> {
        let message = self.message;
        let size = message.size() as u32;
        let session = &mut sender.sessions[id];
        let is_addressed = session.is_stored() && self.addressee == Some(session.login());
        if is_addressed {
            session.guard();
        }
        let is_refusable = self.origin.is_refusable();
        // A stored message can leave with its commit only if a failure of that commit takes it back.
        let open_way = session.connection().filter(|&connection| {
            let connection = &sender.connections[connection];
            (is_refusable || !session.is_stored())
                && session.queue().is_clear()
                && session.queue().on_wire() < connection.window()
                && connection.takes(message, options)
        });
        let packet_id = open_way.map(|_| session.queue_mut().next_packet_id());
        let row = session.key().map(|session| {
            let row = NewRow {
                session,
                packet_id,
                is_refusable,
                is_vouched: self.is_vouched,
            };
            sender.store.insert(row, message, options)
        });
        let commit = row.and_then(|_| sender.store.barrier());
        if let Some((connection, packet_id)) = open_way.zip(packet_id) {
            session.queue_mut().launch(InFlight::new(
                packet_id,
                options.qos,
                row,
                size,
                message.expires,
            ));
            sender.transmit(
                id,
                connection,
                (commit, Held::Message),
                Transmission {
                    message,
                    options,
                    packet_id,
                    dup: false,
                },
            );
        } else {
            let body = match row {
                Some(row) => Body::Stored {
                    row,
                    size,
                    is_addressed,
                },
                None => Body::Held(self.outbound(options)),
            };
            session.queue_mut().push(
                Waiting {
                    body,
                    expires: message.expires,
                },
                sender.now,
            );
            sender.pump(id);
        }
        row
    }

    fn outbound(&mut self, options: &SendOptions) -> Rc<Outbound> {
        let message = self
            .detached
            .get_or_insert_with(|| self.message.detached())
            .clone();
        Rc::new(Outbound {
            message,
            options: options.clone(),
        })
    }
}

/// Drops the oldest messages until a new one fits. False if the new one has to go instead.
fn make_room(sender: &mut Sender<'_>, id: SessionId, size: usize) -> bool {
    loop {
        let room = Room {
            limits: sender.limits,
            stored_bytes: sender.store.queued_bytes(),
        };
        let session = &mut sender.sessions[id];
        let is_store_full = room.is_store_full(session, size);
        if !is_store_full && !session.queue().is_full(size, sender.limits) {
            return true;
        }
        let oldest = session.queue_mut().pop();
        // All that it has is in flight. One message may wait behind that.
        if oldest.is_none() && !is_store_full {
            return true;
        }
        session.note_drop();
        sender.log.count_dropped();
        match oldest {
            Some(oldest) => sender.discard(id, &oldest, Loss::Unfit),
            None => return false,
        }
    }
}
