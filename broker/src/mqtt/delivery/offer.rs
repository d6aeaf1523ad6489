//! Getting a new message to one session: at once if nothing is in its way, or else through the session's queue.

use std::rc::Rc;

use rmqtt_codec::types::QoS;
use roost_acl::WhenFull;
use roost_proto::LoginName;
use smallvec::SmallVec;

use super::{
    outbox::Held,
    sender::{Sender, Transmission},
};
use crate::mqtt::{
    ids::{ConnectionId, SessionId},
    message::{Message, Outbound, SendOptions},
    publication::Origin,
    session::{Addressing, Body, Content, HELD_BYTES, HeldMessage, InFlight, Session, Waiting},
    shares::{Account, Resource},
    store::{NewRow, RowId, bytes_on_disk},
};

/// Whom a message is addressed to.
#[derive(Clone, Copy)]
pub(crate) struct Address<'a> {
    pub(crate) addressee: &'a LoginName,
    /// Its author has published it.
    pub(crate) is_vouched: bool,
    /// Several sessions of the addressee get it.
    pub(crate) is_spare: bool,
}

/// One message on its way to its receivers.
pub(crate) struct Offer<'a> {
    message: &'a Message,
    origin: Origin,
    payer: Option<&'a Account>,
    address: Option<Address<'a>>,
    /// Whether the message is in a buffer of its own already.
    is_detached: bool,
    is_bulk: bool,
    /// For each login that has had to hold it in memory: its first. All share one copy.
    holders: SmallVec<[Rc<HeldMessage>; 2]>,
}

impl<'a> Offer<'a> {
    /// `payer` is slowed if a witness or an addressee falls behind with its messages.
    pub(crate) fn new(message: &'a Message, origin: Origin, payer: Option<&'a Account>) -> Self {
        Self {
            message,
            origin,
            payer,
            address: None,
            is_detached: false,
            is_bulk: false,
            holders: SmallVec::new(),
        }
    }

    pub(crate) fn addressed(self, address: Address<'a>) -> Self {
        Self {
            address: Some(address),
            ..self
        }
    }

    /// See [`Routing::Bulk`](crate::mqtt::Routing::Bulk).
    pub(crate) fn bulk(self) -> Self {
        Self {
            is_bulk: true,
            ..self
        }
    }

    /// A retained message for a new subscription.
    pub(crate) fn of_retained(message: &'a Message) -> Self {
        Self {
            is_detached: true,
            ..Self::new(message, Origin::Unlimited, None)
        }
    }

    /// Gives the row in which the message is stored, if it is.
    #[inline(always)]
    pub(crate) fn deliver(
        &mut self,
        sender: &mut Sender<'_>,
        id: SessionId,
        options: &SendOptions,
    ) -> Option<RowId> {
        let row = if options.qos == QoS::AtMostOnce {
            self.deliver_live(sender, id, options);
            None
        } else {
            self.enqueue(sender, id, options)
        };
        if let Some(payer) = self.payer.filter(|_| sender.sessions[id].is_guarded()) {
            let session = &mut sender.sessions[id];
            let has_left = self.is_bulk && row.is_none() && !session.queue().has_live();
            let size = if has_left { 0 } else { self.message.size() };
            session.note_unread(payer, row, size, sender.now);
        }
        row
    }

    #[inline(always)]
    fn deliver_live(&mut self, sender: &mut Sender<'_>, id: SessionId, options: &SendOptions) {
        let session = &sender.sessions[id];
        let Some(connection) = session.connection() else {
            return;
        };
        if !session.queue().has_live()
            && sender.connections[connection].takes(self.message, options)
        {
            return sender.send_live(connection, self.message, options);
        }
        self.enqueue_live(sender, id, options);
    }

    fn enqueue_live(&mut self, sender: &mut Sender<'_>, id: SessionId, options: &SendOptions) {
        let is_full = |session: &Session| session.queue().is_live_full(sender.limits);
        let cost = (Resource::Backlog, self.memory_in(&sender.sessions[id]));
        if self.make_room(sender, id, is_full, cost, Sender::drop_oldest_live) {
            let held = self.held(sender.sessions[id].account(), options);
            sender.sessions[id].queue_mut().push_live(held);
            sender.pump(id);
        }
    }

    /// The connection that it can be sent on at once.
    #[inline]
    fn open_way(
        &self,
        sender: &Sender<'_>,
        id: SessionId,
        options: &SendOptions,
    ) -> Option<ConnectionId> {
        let session = &sender.sessions[id];
        session.connection().filter(|&connection| {
            let connection = &sender.connections[connection];
            // A stored message can leave with its commit only if a failure of that commit takes it back.
            (self.origin.is_refusable() || !session.is_stored())
                && session.queue().is_clear()
                && session.queue().on_wire() < connection.window()
                && connection.takes(self.message, options)
        })
    }

    fn enqueue(
        &mut self,
        sender: &mut Sender<'_>,
        id: SessionId,
        options: &SendOptions,
    ) -> Option<RowId> {
        let message = self.message;
        let size = message.size() as u32;
        let open_way = self.open_way(sender, id, options);
        let session = &mut sender.sessions[id];
        let address = self
            .address
            .filter(|it| session.is_stored() && it.addressee == session.login());
        if address.is_some() {
            session.guard();
        }
        let takes_room = open_way.is_none() || session.is_stored();
        if takes_room
            && session.when_full() == WhenFull::DropOldest
            && !self.make_room_in_queue(sender, id)
        {
            return None;
        }

        let session = &mut sender.sessions[id];
        let packet_id = open_way.map(|_| session.queue_mut().next_packet_id());
        let row = session.key().map(|session| {
            let row = NewRow {
                session,
                packet_id,
                is_refusable: self.origin.is_refusable(),
                is_vouched: self.address.is_some_and(|it| it.is_vouched),
                is_spare: address.is_some_and(|it| it.is_spare),
            };
            sender.store.insert(row, message, options)
        });
        let commit = row.and_then(|_| sender.store.barrier());
        if let Some((connection, packet_id)) = open_way.zip(packet_id) {
            let sent = InFlight::new(packet_id, options.qos, row, size, message.expires);
            session.queue_mut().launch(sent);
            let transmission = Transmission {
                message,
                options,
                packet_id,
                dup: false,
            };
            sender.transmit(id, connection, (commit, Held::Message), transmission);
            return row;
        }
        let addressing = Addressing::new(address.is_some(), address.is_some_and(|it| it.is_spare));
        let waiting = match row {
            Some(row) => Waiting::stored(row, size, addressing, message.expires),
            None => Waiting {
                body: Body::Held(self.held(session.account(), options)),
                expires: message.expires,
            },
        };
        let author = self
            .payer
            .filter(|_| address.is_some() && session.is_main());
        session.queue_mut().push(waiting, author, sender.now);
        sender.pump(id);
        row
    }

    fn make_room_in_queue(&self, sender: &mut Sender<'_>, id: SessionId) -> bool {
        let size = self.message.size();
        let is_full = |session: &Session| session.queue().is_full(size, sender.limits);
        let session = &sender.sessions[id];
        if !session.is_stored() {
            let cost = (Resource::Backlog, self.memory_in(session));
            return self.make_room(sender, id, is_full, cost, Sender::drop_oldest);
        }
        let costs = [
            (Resource::Store, bytes_on_disk(size as u32)),
            (Resource::Backlog, 0),
        ];
        costs
            .into_iter()
            .all(|cost| self.make_room(sender, id, is_full, cost, Sender::drop_oldest))
    }

    /// Drops a session's oldest messages until the new one fits it, and its login's share. False if the new one has to
    /// go instead.
    #[inline]
    fn make_room<'s>(
        &self,
        sender: &mut Sender<'s>,
        id: SessionId,
        is_full: impl Fn(&Session) -> bool,
        (resource, amount): (Resource, u64),
        drop_oldest: impl Fn(&mut Sender<'s>, SessionId) -> bool,
    ) -> bool {
        // If all that it has is in flight, one message may wait behind that.
        while self.origin != Origin::Unlimited
            && is_full(&sender.sessions[id])
            && drop_oldest(sender, id)
        {
            sender.sessions[id].account().note_hit(Resource::Queue);
        }
        // Retained messages have been judged together, and a notice takes the room of its message.
        while !sender.sessions[id].account().stretches_to(resource, amount)
            && self.origin != Origin::Unlimited
        {
            if !drop_oldest(sender, id) {
                sender.note_drop(id);
                return false;
            }
        }
        true
    }

    /// It looks at the last few only. A login that it misses is charged twice.
    fn holder_for(&self, account: &Account) -> Option<&Rc<HeldMessage>> {
        let mut latest = self.holders.iter().rev().take(8);
        latest.find(|held| held.is_charged_to(account))
    }

    /// What waiting in memory for a session would add.
    fn memory_in(&self, session: &Session) -> u64 {
        let is_charged = self.holder_for(session.account()).is_some();
        HELD_BYTES
            + if is_charged {
                0
            } else {
                self.message.size() as u64
            }
    }

    fn held(&mut self, account: &Account, options: &SendOptions) -> Rc<HeldMessage> {
        let message = match self.holders.first() {
            Some(first) => first.outbound.message.clone(),
            None if self.is_detached => self.message.clone(),
            None => self.message.detached(),
        };
        let content = match self.holder_for(account) {
            Some(holder) => Content::SharedWith(holder.clone()),
            None => Content::Charged(account.charge(Resource::Backlog, message.size() as u64)),
        };
        let options = options.clone();
        let held = Rc::new(HeldMessage {
            outbound: Outbound { message, options },
            content,
        });
        if held.is_charged_to(account) {
            self.holders.push(held.clone());
        }
        held
    }
}
