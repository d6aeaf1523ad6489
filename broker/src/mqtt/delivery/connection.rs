//! One connection whose CONNECT has been accepted.

use std::{net::SocketAddr, num::NonZeroU16, task::Waker};

use bytestring::ByteString;
use foldhash::HashMap;
use rmqtt_codec::v5;
use roost_proto::usage::Rates;
use roost_store::clock::{Now, Stamp};

use super::{aliases::Aliases, meter::Meter, outbox::Outbox};
use crate::mqtt::{
    ids::SessionId,
    message::{Message, SendOptions},
    publication::Publication,
    shares::{Account, Charge, Resource, SMALL_PACKET_BYTES, Ticket},
    store::Commit,
    will::Will,
    wire::{Code, Dialect, Fault, TopicForm},
};

/// How many publishes a client may have unanswered. With a 50 ms fsync that is 20,000 a second.
pub(crate) const RECEIVE_MAXIMUM: u16 = 1_024;
/// How many messages a client that states no Receive Maximum is sent before it acknowledges one.
const DEFAULT_WINDOW: u16 = 128;
pub(crate) const TOPIC_ALIAS_MAXIMUM: u16 = 256;

/// The memory that one takes while it is idle, between that of plain TCP and that of TLS.
const CONNECTION_BYTES: u64 = 5 << 10;
const ALIAS_BYTES: u64 = 64;

pub(crate) struct Connection {
    memory: Charge,
    counted: Charge,
    /// For a packet that has been read in part, or is about to be.
    input: Charge,
    outbox: Outbox,
    dialect: Dialect,
    /// `None` once the connection is closing. It stays until its task has written the rest.
    session: Option<SessionId>,
    address: SocketAddr,
    window: usize,
    /// One and a half keep-alives.
    patience_ms: Option<i64>,
    last_heard: i64,
    /// The client's own, and those that it is sent.
    aliases: HashMap<u16, ByteString>,
    sent_aliases: Option<Box<Aliases>>,
    /// QoS 2 publishes of this connection that it has not released.
    unreleased: usize,
    will: Option<Box<Will>>,
    /// Its place among those of its login that are slowed.
    ticket: Option<Ticket>,
    since: Stamp,
    /// For how many seconds in a row it has held much memory while nothing crossed its socket.
    stuck_s: u8,
    published: Meter,
    delivered: Meter,
    /// The commit that its CONNACK waits for.
    accepted_by: Option<Commit>,
}

impl Connection {
    /// The memory that a new one takes.
    pub(crate) fn memory_with(will: Option<&Will>) -> u64 {
        CONNECTION_BYTES + will.map_or(0, |will| will.publication().message.size() as u64)
    }

    pub(crate) fn new(
        account: &Account,
        address: SocketAddr,
        dialect: Dialect,
        connect: &v5::Connect,
        will: Option<Will>,
        now: &Now,
    ) -> Self {
        let window = connect.receive_max.map_or(DEFAULT_WINDOW, NonZeroU16::get);
        Self {
            memory: account.charge(Resource::State, Self::memory_with(will.as_ref())),
            counted: account.charge(Resource::Connections, 1),
            input: account.charge(Resource::Input, 0),
            outbox: Outbox::new(account),
            dialect,
            session: None,
            address,
            window: window.min(RECEIVE_MAXIMUM).into(),
            patience_ms: (connect.keep_alive > 0).then(|| 1_500 * i64::from(connect.keep_alive)),
            last_heard: now.uptime(),
            aliases: HashMap::default(),
            sent_aliases: Aliases::new(connect.topic_alias_max),
            unreleased: 0,
            will: will.map(Box::new),
            ticket: None,
            since: now.stamp(),
            stuck_s: 0,
            published: Meter::default(),
            delivered: Meter::default(),
            accepted_by: None,
        }
    }

    pub(crate) fn open(&mut self, session: SessionId, accepted_by: Option<Commit>) {
        self.session = Some(session);
        self.accepted_by = accepted_by;
    }

    /// Gives its session and its will, unless it was closing already.
    pub(crate) fn close(&mut self) -> Option<(SessionId, Option<Box<Will>>)> {
        let session = self.session.take()?;
        self.counted.set(0);
        self.input.set(0);
        self.outbox.wake();
        Some((session, self.will.take()))
    }

    #[inline]
    pub(crate) fn account(&self) -> &Account {
        self.memory.account()
    }

    pub(crate) fn memory(&self) -> u64 {
        self.memory.amount()
    }

    pub(crate) fn grow(&mut self, bytes: u64) -> Result<(), Fault> {
        self.account().check(Resource::State, bytes)?;
        self.memory.add(bytes);
        Ok(())
    }

    pub(crate) fn since(&self) -> Stamp {
        self.since
    }

    pub(crate) fn session(&self) -> Option<SessionId> {
        self.session
    }

    pub(crate) fn accepted_by(&self) -> Option<Commit> {
        self.accepted_by
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) fn dialect(&self) -> Dialect {
        self.dialect
    }

    /// How many messages it may have in flight.
    pub(super) fn window(&self) -> usize {
        self.window
    }

    pub(crate) fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    pub(crate) fn outbox_mut(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    /// Writes a packet that may overtake held ones.
    #[inline]
    pub(crate) fn send(&mut self, write: impl FnOnce(Dialect, &mut Vec<u8>)) {
        let dialect = self.dialect;
        self.outbox.send(|out| write(dialect, out));
    }

    /// Whether a new message can go straight into its outbox.
    #[inline]
    pub(super) fn takes(&self, message: &Message, options: &SendOptions) -> bool {
        self.outbox.takes_news(message.size()) && self.dialect.fits(message, options)
    }

    /// How the next PUBLISH names its topic. `is_in_turn` if it may be held back, and so be overtaken.
    #[inline]
    pub(super) fn topic_form(
        &mut self,
        message: &Message,
        options: &SendOptions,
        is_in_turn: bool,
    ) -> TopicForm {
        let Some(aliases) = &mut self.sent_aliases else {
            return TopicForm::Whole;
        };
        if !self.dialect.fits_with_alias(message, options) {
            return TopicForm::Whole;
        }
        let topic = &*message.topic;
        let memory = ALIAS_BYTES + topic.len() as u64;
        // A new subscription's retained messages would use them all up.
        if !options.retain
            && aliases.could_add(topic)
            && self.memory.account().has_room(Resource::State, memory)
        {
            aliases.add(topic);
            self.memory.add(memory);
        }
        let (released, next_held) = self.outbox.progress();
        aliases.form(
            topic,
            released,
            if is_in_turn { next_held } else { released },
        )
    }

    pub(super) fn doubt_aliases(&mut self) {
        if let Some(aliases) = &mut self.sent_aliases {
            aliases.doubt_all();
        }
    }

    pub(crate) fn cancel_will_if(&mut self, test: impl FnOnce(&Publication) -> bool) {
        self.will.take_if(|will| test(will.publication()));
    }

    pub(crate) fn hear(&mut self, now: &Now) {
        self.last_heard = now.uptime();
    }

    /// True if its keep-alive has run out. `deaf_ms` is how long the broker itself has just been held up.
    pub(super) fn tick(&mut self, now: &Now, deaf_ms: i64) -> bool {
        self.outbox.shrink();
        self.last_heard = now.uptime().min(self.last_heard + deaf_ms);
        self.patience_ms
            .is_some_and(|patience_ms| now.uptime() - self.last_heard > patience_ms)
    }

    pub(crate) fn input_bytes(&self) -> u64 {
        self.input.amount()
    }

    pub(crate) fn set_input_bytes(&mut self, bytes: usize) {
        let is_counted = bytes > SMALL_PACKET_BYTES && self.session.is_some();
        self.input.set(if is_counted { bytes as u64 } else { 0 });
    }

    pub(crate) fn note_movement(&mut self) {
        self.stuck_s = 0;
    }

    /// Once a second. Gives for how many it has been stuck.
    pub(crate) fn count_stuck(&mut self, holds_much: bool) -> u8 {
        self.stuck_s = if holds_much {
            self.stuck_s.saturating_add(1)
        } else {
            0
        };
        self.stuck_s
    }

    pub(crate) fn slow_down(&mut self, resource: Resource, waker: &Waker) {
        self.memory
            .account()
            .slow_down(resource, &mut self.ticket, waker);
    }

    /// If it is slowed again, it goes to the back of the line.
    pub(crate) fn note_served(&mut self) {
        self.ticket = None;
    }

    #[inline]
    pub(crate) fn count_published(&mut self) {
        self.published.count();
    }

    #[inline]
    pub(super) fn count_delivered(&mut self) {
        self.delivered.count();
    }

    pub(crate) fn close_second(&mut self) {
        self.published.close_second();
        self.delivered.close_second();
    }

    pub(crate) fn rates(&self) -> Rates {
        Rates {
            published_per_s: self.published.per_second(),
            delivered_per_s: self.delivered.per_second(),
        }
    }

    pub(crate) fn note_unreleased(&mut self) {
        self.unreleased += 1;
    }

    pub(crate) fn note_released(&mut self, count: usize) {
        self.unreleased = self.unreleased.saturating_sub(count);
    }

    /// For one more publish at QoS 1 or 2.
    pub(crate) fn check_receive_maximum(&self) -> Result<(), Fault> {
        let unanswered = self.outbox.unanswered().max(self.unreleased);
        if self.dialect.v5 && unanswered >= RECEIVE_MAXIMUM.into() {
            let reason = "more publishes are unanswered than Receive Maximum allows";
            return Err(Fault::new(Code::ReceiveMaximumExceeded, reason));
        }
        Ok(())
    }

    pub(crate) fn resolve_alias(
        &mut self,
        topic: ByteString,
        alias: Option<NonZeroU16>,
        max_topic_bytes: usize,
    ) -> Result<ByteString, Fault> {
        match alias.map(u16::from) {
            None if topic.is_empty() => Err(Fault::protocol(
                "a PUBLISH has neither a topic nor an alias",
            )),
            None => Ok(topic),
            Some(alias) if alias > TOPIC_ALIAS_MAXIMUM => Err(Fault::new(
                Code::BadAlias,
                "a topic alias is above the maximum",
            )),
            Some(alias) if topic.is_empty() => self
                .aliases
                .get(&alias)
                .cloned()
                .ok_or(Fault::protocol("a topic alias has not been set")),
            Some(alias) => {
                // A topic that is past the limit is refused, and so is each use of its alias: a byte more shows that.
                let kept = &topic[..topic.ceil_char_boundary(max_topic_bytes + 1)];
                let memory_of = |topic: &str| ALIAS_BYTES + topic.len() as u64;
                if let Some(old) = self.aliases.remove(&alias) {
                    self.memory.subtract(memory_of(&old));
                }
                self.grow(memory_of(kept))?;
                self.aliases.insert(alias, kept.into());
                Ok(topic)
            }
        }
    }
}
