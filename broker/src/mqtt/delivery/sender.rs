//! Sending what waits in a session's queue, and taking messages out of it.

use roost_store::clock::Now;
use roost_text::quoted;

use super::{
    connections::Connections,
    fetched::Fetched,
    losses::{Losses, Lost},
    outbox::Held,
};
use crate::mqtt::{
    deadline::Deadline,
    ids::{ConnectionId, SessionId},
    limits::Limits,
    log::Log,
    message::{Message, Outbound, SendOptions},
    policy::Loss,
    session::{Addressing, Body, InFlight, Sessions, Stage, Waiting},
    store::{Change, Commit, Fetcher, ReadError, RowId, Store},
    wire::{AckKind, Dialect, Fault, Header, PACKET_ID_NOT_FOUND},
};

/// An expired message that has ended this many connections in a row is given up. It may be too large for its link.
const MAX_RESENDS: u8 = 3;

/// Why a stored message is not sent.
enum Unsendable {
    NotYet,
    Damaged,
}

/// The next message of a queue cannot be had yet.
struct Stalled;

/// A PUBLISH at QoS 1 or 2.
pub(super) struct Transmission<'a> {
    pub(super) message: &'a Message,
    pub(super) options: &'a SendOptions,
    pub(super) packet_id: u16,
    pub(super) dup: bool,
}

impl<'a> Transmission<'a> {
    fn of(Outbound { message, options }: &'a Outbound, packet_id: u16, dup: bool) -> Self {
        Self {
            message,
            options,
            packet_id,
            dup,
        }
    }
}

/// The parts that sending takes, borrowed for a moment.
pub(crate) struct Sender<'a> {
    pub(crate) sessions: &'a mut Sessions,
    pub(crate) connections: &'a mut Connections,
    pub(crate) store: &'a mut Store,
    pub(crate) log: &'a mut Log,
    pub(crate) fetcher: &'a Fetcher<Fetched>,
    pub(crate) losses: &'a mut Losses,
    pub(crate) limits: &'a Limits,
    pub(crate) now: &'a Now,
}

impl Sender<'_> {
    /// Sends what waits, as far as the socket and the client's Receive Maximum allow.
    pub(crate) fn pump(&mut self, id: SessionId) {
        let Some(connection) = self.sessions[id].connection() else {
            return;
        };
        while !self.connections[connection].outbox().is_congested() {
            let queue = self.sessions[id].queue_mut();
            let outbox = self.connections[connection].outbox();
            if queue
                .front_live()
                .is_some_and(|next| !outbox.affords(next.message.size()))
            {
                return self.sessions.stall(id);
            }
            if let Some(held) = queue.pop_live() {
                let outbound = &held.outbound;
                if !outbound.message.expires.has_passed(self.now)
                    && self.fits(id, connection, outbound)
                {
                    self.send_live(connection, &outbound.message, &outbound.options);
                }
                continue;
            }
            if queue.on_wire() >= self.connections[connection].window()
                || queue.is_clear()
                || queue.is_paused()
            {
                return;
            }
            let sent = match queue.unconfirmed() {
                Some(unconfirmed) => self.send_again(id, connection, unconfirmed),
                None => self.send_next(id, connection),
            };
            if sent.is_err() {
                return self.sessions.stall(id);
            }
        }
    }

    /// After a commit, or when time has passed.
    pub(crate) fn resume_stalled(&mut self) {
        for id in self.sessions.take_stalled() {
            self.pump(id);
        }
    }

    #[inline(always)]
    pub(super) fn send_live(
        &mut self,
        connection: ConnectionId,
        message: &Message,
        options: &SendOptions,
    ) {
        self.log.count_delivered();
        let connection = &mut self.connections[connection];
        connection.count_delivered();
        let header = Header {
            packet_id: 0,
            dup: false,
            topic: connection.topic_form(message, options, false),
        };
        connection.send(|dialect, out| dialect.publish(out, message, options, header, self.now));
    }

    /// For a stored session, it leaves once the commit has ended.
    #[inline]
    pub(super) fn transmit(
        &mut self,
        id: SessionId,
        connection: ConnectionId,
        (commit, held): (Option<Commit>, Held),
        Transmission {
            message,
            options,
            packet_id,
            dup,
        }: Transmission<'_>,
    ) {
        self.log.count_delivered();
        self.connections[connection].count_delivered();
        let is_stored = self.sessions[id].is_stored();
        let topic = self.connections[connection].topic_form(message, options, is_stored);
        let write = |dialect: Dialect, out: &mut Vec<u8>| {
            dialect.publish(
                out,
                message,
                options,
                Header {
                    packet_id,
                    dup,
                    topic,
                },
                self.now,
            );
        };
        if is_stored {
            self.connections.send_after(connection, commit, held, write);
        } else {
            self.connections[connection].send(write);
        }
    }

    fn fits(
        &mut self,
        id: SessionId,
        connection: ConnectionId,
        Outbound { message, options }: &Outbound,
    ) -> bool {
        let fits = self.connections[connection]
            .dialect()
            .fits(message, options);
        if !fits {
            let login = self.sessions[id].login();
            let topic = quoted(&message.topic);
            self.log.count_dropped();
            self.log.complain(
                self.now,
                format_args!("skipped a message on {topic} for login {login}: it is larger than its Maximum Packet Size"),
            );
        }
        fits
    }

    /// Nothing stored is sent while the store cannot record that it was, nor what may be past its deadline.
    fn load(
        &mut self,
        id: SessionId,
        connection: ConnectionId,
        row: RowId,
        expires: Deadline,
    ) -> Result<Outbound, Unsendable> {
        let session = &self.sessions[id];
        if session.may_be_too_late(expires, self.now)
            || !self.store.is_readable(row)
            || !self.store.can_record_sending()
        {
            return Err(Unsendable::NotYet);
        }
        let (ahead, _) = self.sessions[id].ahead_mut();
        let Some(fetched) = ahead.take(row) else {
            self.fetch_ahead(id, connection);
            return Err(Unsendable::NotYet);
        };
        fetched.map_err(|error| match error {
            ReadError::Damaged => {
                self.log.count_dropped();
                tracing::error!(
                    "a message for login {} is damaged on disk, and is dropped",
                    self.sessions[id].login()
                );
                Unsendable::Damaged
            }
            ReadError::Failed(error) => {
                self.log
                    .complain(self.now, format_args!("cannot read the store: {error:#}"));
                Unsendable::NotYet
            }
        })
    }

    /// Has the next stored messages read, unless that is under way or its login lacks the memory.
    fn fetch_ahead(&mut self, id: SessionId, connection: ConnectionId) {
        let reference = self.sessions.refer_to(id);
        let (ahead, queue) = self.sessions[id].ahead_mut();
        let mut next = queue
            .rows_to_send()
            .take_while(|(row, _)| self.store.is_readable(*row))
            .peekable();
        let outbox = self.connections[connection].outbox();
        if !ahead.is_fetching()
            && next
                .peek()
                .is_some_and(|(_, size)| outbox.affords(*size as usize))
        {
            let rows = ahead.begin(next);
            self.fetcher
                .fetch(move |reader| Some(Fetched::Ahead(reference, reader.messages(rows))));
        }
    }

    fn send_next(&mut self, id: SessionId, connection: ConnectionId) -> Result<(), Stalled> {
        let next = self.sessions[id].queue().front().ok_or(Stalled)?;
        let expires = next.expires;
        let outbox = self.connections[connection].outbox();
        let fetched = match next.body {
            Body::Held(_) if !outbox.affords(next.size() as usize) => return Err(Stalled),
            Body::Held(_) => None,
            Body::Stored { row, .. } => match self.load(id, connection, row, expires) {
                Ok(outbound) => Some(outbound),
                Err(Unsendable::Damaged) => None,
                Err(Unsendable::NotYet) => return Err(Stalled),
            },
        };
        let waiting = self.sessions[id].queue_mut().pop().ok_or(Stalled)?;
        let loaded = match &waiting.body {
            Body::Held(held) => Some(&held.outbound),
            Body::Stored { .. } => fetched.as_ref(),
        };
        match loaded {
            None => self.discard(id, &waiting, Loss::Damaged),
            Some(_) if self.sessions[id].is_too_late(waiting.expires, self.now) => {
                self.discard(id, &waiting, Loss::Expired)
            }
            Some(outbound) if !self.fits(id, connection, outbound) => {
                self.discard(id, &waiting, Loss::Unfit)
            }
            Some(outbound) => {
                let queue = self.sessions[id].queue_mut();
                let packet_id = queue.next_packet_id();
                queue.launch(InFlight::new(
                    packet_id,
                    outbound.options.qos,
                    waiting.row(),
                    waiting.size(),
                    waiting.expires,
                ));
                // The store must know that it may have been sent before it is.
                let commit = waiting
                    .row()
                    .and_then(|row| self.mark_sent(id, row, packet_id, false));
                self.transmit(
                    id,
                    connection,
                    (commit, Held::Promise),
                    Transmission::of(outbound, packet_id, false),
                );
            }
        }
        Ok(())
    }

    fn mark_sent(
        &mut self,
        id: SessionId,
        row: RowId,
        packet_id: u16,
        released: bool,
    ) -> Option<Commit> {
        let session = &mut self.sessions[id];
        session.save(self.store, |_| Change::Sent {
            row,
            packet_id,
            released,
        });
        session.until_saved(self.store)
    }

    /// Repeats what an earlier connection left unconfirmed, expired or not: only the receiver knows whether it arrived.
    fn send_again(
        &mut self,
        id: SessionId,
        connection: ConnectionId,
        sent: InFlight,
    ) -> Result<(), Stalled> {
        let InFlight {
            packet_id,
            stage,
            expires,
            ..
        } = sent;
        let is_this = |other: &InFlight| other.packet_id == packet_id;
        let is_hopeless = stage == Stage::PubAck
            && sent.resends >= MAX_RESENDS
            && self.sessions[id].is_too_late(expires, self.now);
        let outbound = match self.load(id, connection, sent.row.ok_or(Stalled)?, expires) {
            Ok(outbound) if !is_hopeless => outbound,
            Err(Unsendable::NotYet) => return Err(Stalled),
            Ok(_) | Err(Unsendable::Damaged) => {
                self.finish(id, is_this);
                return Ok(());
            }
        };
        self.sessions[id].queue_mut().resend();
        let commit = self.sessions[id].until_saved(self.store);
        if stage == Stage::PubComp {
            self.send_release(connection, commit, packet_id, 0);
        } else if self.fits(id, connection, &outbound) {
            self.transmit(
                id,
                connection,
                (commit, Held::Promise),
                Transmission::of(&outbound, packet_id, true),
            );
        } else {
            self.finish(id, is_this);
        }
        Ok(())
    }

    fn send_release(
        &mut self,
        connection: ConnectionId,
        commit: Option<Commit>,
        packet_id: u16,
        code: u8,
    ) {
        self.connections
            .send_after(connection, commit, Held::Promise, |dialect, out| {
                dialect.ack(out, AckKind::PubRel, packet_id, code);
            });
    }

    /// The last acknowledgement of a message. An unknown packet id is no fault: its message may have been revoked.
    pub(crate) fn on_ack(
        &mut self,
        id: SessionId,
        packet_id: u16,
        stage: Stage,
    ) -> Result<(), Fault> {
        let was_awaited = self.finish(id, |sent| {
            sent.packet_id == packet_id && sent.stage == stage
        });
        if !was_awaited
            && stage != Stage::PubComp
            && self.sessions[id].queue_mut().in_flight(packet_id).is_some()
        {
            return Err(Fault::protocol(
                "an acknowledgement is of the wrong kind for its QoS",
            ));
        }
        Ok(())
    }

    /// A PUBREC that says success.
    pub(crate) fn on_received(
        &mut self,
        id: SessionId,
        connection: ConnectionId,
        packet_id: u16,
    ) -> Result<(), Fault> {
        let Some(sent) = self.sessions[id].queue_mut().in_flight(packet_id) else {
            self.send_release(connection, None, packet_id, PACKET_ID_NOT_FOUND);
            return Ok(());
        };
        if sent.stage == Stage::PubAck {
            return Err(Fault::protocol("a PUBREC answers a message of QoS 1"));
        }
        sent.stage = Stage::PubComp;
        // After PUBREL the client forgets the id, so the PUBLISH must never be sent again.
        let commit = sent
            .row
            .and_then(|row| self.mark_sent(id, row, packet_id, true));
        self.send_release(connection, commit, packet_id, 0);
        Ok(())
    }

    /// Removes a message in flight. False if there was none to pick.
    fn finish(&mut self, id: SessionId, pick: impl Fn(&InFlight) -> bool) -> bool {
        let Some(sent) = self.sessions[id].queue_mut().land(pick) else {
            return false;
        };
        if let Some(row) = sent.row {
            self.store.remove(row);
            self.sessions[id].note_taken(row);
        }
        true
    }

    /// Removes each message in flight that the test picks. Gives how many.
    pub(crate) fn finish_all(&mut self, id: SessionId, pick: impl Fn(&InFlight) -> bool) -> usize {
        let mut count = 0;
        while self.finish(id, &pick) {
            count += 1;
        }
        count
    }

    /// Removes each unsent message that the test picks. Gives how many.
    pub(crate) fn discard_all(
        &mut self,
        id: SessionId,
        why: Loss,
        pick: impl FnMut(&Waiting) -> bool,
    ) -> usize {
        let dropped = self.sessions[id].queue_mut().extract(pick);
        for waiting in &dropped {
            self.discard(id, waiting, why);
        }
        dropped.len()
    }

    /// Forgets a message that has left its queue unsent.
    pub(crate) fn discard(&mut self, id: SessionId, waiting: &Waiting, why: Loss) {
        let Some(row) = waiting.row() else { return };
        if waiting.addressing() != Addressing::OnlyCopy {
            return self.store.remove(row);
        }
        self.losses.push(Lost {
            row,
            size: waiting.size(),
            why,
            addressee: self.sessions[id].login().clone(),
        });
    }

    /// To make room. False if nothing waits.
    pub(crate) fn drop_oldest(&mut self, id: SessionId) -> bool {
        let Some(oldest) = self.sessions[id].queue_mut().pop() else {
            return false;
        };
        self.note_drop(id);
        self.discard(id, &oldest, Loss::Unfit);
        true
    }

    /// The same at QoS 0.
    pub(crate) fn drop_oldest_live(&mut self, id: SessionId) -> bool {
        let has_dropped = self.sessions[id].queue_mut().pop_live().is_some();
        if has_dropped {
            self.note_drop(id);
        }
        has_dropped
    }

    pub(crate) fn note_drop(&mut self, id: SessionId) {
        self.sessions[id].note_drop();
        self.log.count_dropped();
    }
}
