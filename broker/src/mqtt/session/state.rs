//! One session.

use std::sync::Arc;

use bytestring::ByteString;
use foldhash::HashMap;
use roost_acl::{Access, Operation, Role, WhenFull};
use roost_proto::{LoginName, filter};
use roost_store::clock::Now;
use roost_text::quoted;

use super::{ahead::Ahead, queue::Queue, unread::Unread};
use crate::mqtt::{
    deadline::Deadline,
    ids::ConnectionId,
    log::QUIET_MS,
    policy::Treatment,
    publication::Publication,
    shares::{Account, Charge, Rank, Resource},
    store::{Change, Commit, RowId, SessionKey, SessionRecord, Store},
    will::Will,
    wire::Fault,
};

/// MQTT's Session Expiry Interval for that.
const NEVER_EXPIRES: u32 = u32::MAX;

/// The memory that one takes, beside its client id and what it holds.
const SESSION_BYTES: u64 = 1_024;
const PACKET_ID_BYTES: u64 = 32;
/// So many QoS 2 packet ids count as part of the session.
const USUAL_PACKET_IDS: usize = 32;

pub(crate) struct Session {
    /// On its login's account.
    memory: Charge,
    _counted: Charge,
    client_id: ByteString,
    role: Arc<Role>,
    /// One of its filters matches topics that its role may not read.
    is_screened: bool,
    /// It holds addressed messages, or is a witness's. Whatever its role says, it is kept and drops nothing.
    is_guarded: bool,
    is_witness: bool,
    /// `None` for a session that ends with its connection.
    key: Option<SessionKey>,
    /// The commit that holds its last change.
    saved_by: Option<Commit>,
    expiry_s: u32,
    ends: Deadline,
    /// Made for a login that has not connected yet.
    is_unclaimed: bool,
    connection: Option<ConnectionId>,
    queue: Queue,
    ahead: Ahead,
    /// Only of a main session that has been sent something.
    unread: Option<Box<Unread>>,
    /// QoS 2 packet ids that the client has not released, each with the commit that stores its message.
    received: HashMap<u16, Option<Commit>>,
    delayed_will: Option<(Deadline, Box<Will>)>,
    /// Messages dropped from its full queue since that was last logged.
    unlogged_drops: u64,
    /// The uptime before which further drops are only counted.
    quiet_until: i64,
}

impl Session {
    pub(crate) fn new(
        account: &Account,
        client_id: ByteString,
        key: Option<SessionKey>,
        expiry_s: u32,
    ) -> Self {
        Self {
            memory: account.charge(Resource::State, SESSION_BYTES + client_id.len() as u64),
            _counted: account.charge(Resource::Sessions, key.is_some().into()),
            client_id,
            role: Arc::default(),
            is_screened: false,
            is_guarded: false,
            is_witness: false,
            key,
            saved_by: None,
            expiry_s,
            ends: Deadline::NEVER,
            is_unclaimed: false,
            connection: None,
            queue: Queue::new(account),
            ahead: Ahead::new(account),
            unread: None,
            received: HashMap::default(),
            delayed_will: None,
            unlogged_drops: 0,
            quiet_until: 0,
        }
    }

    /// One that waits for its login's first connection.
    pub(crate) fn unclaimed(account: &Account, key: SessionKey) -> Self {
        Self {
            is_unclaimed: true,
            ..Self::new(
                account,
                (**account.login()).into(),
                Some(key),
                NEVER_EXPIRES,
            )
        }
    }

    pub(crate) fn restored(account: &Account, record: SessionRecord) -> Self {
        Self {
            ends: Deadline::from_stamp(record.ends),
            is_unclaimed: record.is_unclaimed,
            ..Self::new(account, record.client_id, Some(record.key), record.expiry_s)
        }
    }

    fn recount_memory(&mut self) {
        let will = self
            .delayed_will
            .as_ref()
            .map_or(0, |will| will.1.publication().message.size());
        let packet_ids = self.received.len().saturating_sub(USUAL_PACKET_IDS) as u64;
        self.memory.set(
            SESSION_BYTES + (self.client_id.len() + will) as u64 + packet_ids * PACKET_ID_BYTES,
        );
    }

    #[inline]
    pub(crate) fn account(&self) -> &Account {
        self.memory.account()
    }

    #[inline]
    pub(crate) fn login(&self) -> &LoginName {
        self.account().login()
    }

    pub(crate) fn client_id(&self) -> &ByteString {
        &self.client_id
    }

    pub(crate) fn role(&self) -> &Arc<Role> {
        &self.role
    }

    pub(crate) fn key(&self) -> Option<SessionKey> {
        self.key
    }

    pub(crate) fn is_stored(&self) -> bool {
        self.key.is_some()
    }

    pub(crate) fn connection(&self) -> Option<ConnectionId> {
        self.connection
    }

    pub(crate) fn attach(&mut self, connection: ConnectionId) {
        self.connection = Some(connection);
    }

    pub(crate) fn detach(&mut self) {
        self.connection = None;
        self.queue.rewind();
        self.ahead.clear();
        self.unread = None;
    }

    pub(crate) fn ahead(&self) -> &Ahead {
        &self.ahead
    }

    /// With the queue that it reads ahead in.
    pub(crate) fn ahead_mut(&mut self) -> (&mut Ahead, &Queue) {
        (&mut self.ahead, &self.queue)
    }

    /// Has a message count against its publisher until this session has taken it, if everybody needs this session.
    pub(crate) fn note_unread(
        &mut self,
        payer: &Account,
        row: Option<RowId>,
        size: usize,
        now: &Now,
    ) {
        if self.is_main() && self.connection.is_some() && payer.rank() != Rank::Unlimited {
            let unread = self.unread.get_or_insert_default();
            unread.add(payer, row, size, self.is_witness, now.uptime());
        }
    }

    pub(crate) fn note_taken(&mut self, row: RowId) {
        if let Some(unread) = &mut self.unread {
            unread.note_taken(row);
        }
    }

    pub(crate) fn tick(&mut self, now: &Now) {
        if let Some(unread) = &mut self.unread {
            unread.tick(now.uptime());
        }
        self.queue.shrink();
        if self.ahead.bytes() > 0 && self.queue.is_clear() {
            self.ahead.clear();
        }
    }

    pub(crate) fn queue(&self) -> &Queue {
        &self.queue
    }

    pub(crate) fn queue_mut(&mut self) -> &mut Queue {
        &mut self.queue
    }

    /// Each of its subscriptions must then be [noted](Self::note_subscription) again.
    pub(crate) fn set_role(&mut self, role: Arc<Role>, treatment: &Treatment) {
        self.role = role.for_client(&self.client_id);
        self.is_screened = false;
        self.is_witness |= *treatment == Treatment::Witness;
        self.is_guarded |= *treatment != Treatment::Ordinary;
    }

    pub(crate) fn note_subscription(&mut self, text: &str) {
        let inner = filter::split_shared(text).map_or(text, |(_, inner)| inner);
        self.is_screened |=
            !self.is_witness && self.role.access_to(self.login(), inner) != Access::Whole;
    }

    /// For a topic that one of its subscriptions matches.
    #[inline]
    pub(crate) fn may_read(&self, topic: &str) -> bool {
        !self.is_screened || self.role.allows(Operation::Subscribe, self.login(), topic)
    }

    /// Its login has been removed, so it may do and keep nothing.
    pub(crate) fn disown(&mut self) {
        self.role = Arc::default();
        self.is_guarded = false;
    }

    pub(crate) fn guard(&mut self) {
        self.is_guarded = true;
    }

    pub(crate) fn is_guarded(&self) -> bool {
        self.is_guarded
    }

    /// Whether it is the one that an addressee or a witness has under its own name.
    #[inline]
    pub(crate) fn is_main(&self) -> bool {
        self.is_guarded && *self.client_id == **self.login()
    }

    pub(crate) fn is_witness(&self) -> bool {
        self.is_witness
    }

    pub(crate) fn may_persist(&self) -> bool {
        self.role.persistent || self.is_guarded
    }

    pub(crate) fn when_full(&self) -> WhenFull {
        if self.is_guarded {
            WhenFull::Refuse
        } else {
            self.role.when_full
        }
    }

    /// Whether it may be ended to make room.
    pub(crate) fn is_dispensable(&self) -> bool {
        self.connection.is_none() && self.when_full() == WhenFull::DropOldest
    }

    /// Whether a message with this expiry is too late for it.
    pub(crate) fn is_too_late(&self, expires: Deadline, now: &Now) -> bool {
        !self.is_witness && expires.has_passed(now)
    }

    /// Whether such a message must wait until the clock can tell that.
    pub(crate) fn may_be_too_late(&self, expires: Deadline, now: &Now) -> bool {
        self.is_guarded && !self.is_witness && expires.is_in_doubt(now)
    }

    /// Writes a change, if it is a stored session.
    pub(crate) fn save(&mut self, store: &mut Store, change: impl FnOnce(SessionKey) -> Change) {
        if let Some(key) = self.key {
            store.change(change(key));
            self.saved_by = store.barrier();
        }
    }

    pub(crate) fn save_record(&mut self, store: &mut Store) {
        let Some(key) = self.key else { return };
        let record = SessionRecord {
            key,
            login: self.login().clone(),
            client_id: self.client_id.clone(),
            expiry_s: self.expiry_s,
            ends: self.ends.stamp(),
            is_unclaimed: self.is_unclaimed,
        };
        self.save(store, |_| Change::Session(record));
    }

    /// The commit to wait for until all its changes are on disk.
    pub(crate) fn until_saved(&self, store: &mut Store) -> Option<Commit> {
        store.until_saved(self.saved_by)
    }

    pub(crate) fn expiry_s(&self) -> u32 {
        self.expiry_s
    }

    pub(crate) fn set_expiry(&mut self, expiry_s: u32, store: &mut Store) {
        self.expiry_s = expiry_s;
        self.save_record(store);
    }

    /// Starts the time for which it outlasts its connection.
    pub(crate) fn start_expiry(&mut self, store: &mut Store, now: &Now) {
        if self.expiry_s != NEVER_EXPIRES && self.ends == Deadline::NEVER {
            self.ends = Deadline::after(now, Some(self.expiry_s));
            self.save_record(store);
        }
    }

    pub(crate) fn has_expired(&self, now: &Now) -> bool {
        self.ends.has_passed(now)
    }

    /// For a client that has come back. Gives whether it has had this session before.
    pub(crate) fn resume(&mut self, expiry_s: u32, store: &mut Store) -> bool {
        let was_present = !std::mem::take(&mut self.is_unclaimed);
        // A client that comes and goes changes nothing on disk.
        let is_unchanged = was_present && self.expiry_s == expiry_s && self.ends == Deadline::NEVER;
        self.ends = Deadline::NEVER;
        self.delayed_will = None;
        self.recount_memory();
        if !is_unchanged {
            self.set_expiry(expiry_s, store);
        }
        was_present
    }

    /// For a QoS 2 packet id that is in use: the commit that its PUBREC waits for.
    pub(crate) fn received(&self, packet_id: u16) -> Option<Option<Commit>> {
        self.received.get(&packet_id).copied()
    }

    pub(crate) fn check_room_for_packet_id(&self) -> Result<(), Fault> {
        if self.received.len() < USUAL_PACKET_IDS {
            return Ok(());
        }
        self.account().check(Resource::State, PACKET_ID_BYTES)
    }

    /// Remembers a QoS 2 packet id, in the same commit as its message. Gives what its PUBREC must wait for.
    pub(crate) fn note_received(
        &mut self,
        packet_id: u16,
        mut commit: Option<Commit>,
        store: &mut Store,
    ) -> Option<Commit> {
        if let Some(session) = self.key {
            store.change(Change::Received {
                session,
                packet_id,
                held: true,
            });
            commit = store.barrier();
        }
        self.received.insert(packet_id, commit);
        self.recount_memory();
        commit
    }

    pub(crate) fn restore_received(&mut self, packet_id: u16) {
        self.received.insert(packet_id, None);
        self.recount_memory();
    }

    /// False if the packet id was not in use.
    pub(crate) fn release(&mut self, packet_id: u16, store: &mut Store) -> bool {
        let was_known = self.received.remove(&packet_id).is_some();
        if was_known {
            self.received
                .shrink_to(USUAL_PACKET_IDS + 4 * self.received.len());
            self.recount_memory();
            self.save(store, |session| Change::Received {
                session,
                packet_id,
                held: false,
            });
        }
        was_known
    }

    /// Frees the packet ids whose messages a failed commit has not stored. Gives how many.
    pub(crate) fn forget_received(&mut self, failed: Commit, store: &mut Store) -> usize {
        let mut count = 0;
        for (packet_id, _) in self
            .received
            .extract_if(|_, stored_by| *stored_by == Some(failed))
        {
            count += 1;
            if let Some(session) = self.key {
                store.change(Change::Received {
                    session,
                    packet_id,
                    held: false,
                });
            }
        }
        self.recount_memory();
        count
    }

    pub(crate) fn delay_will(&mut self, due: Deadline, will: Box<Will>) {
        self.delayed_will = Some((due, will));
        self.recount_memory();
    }

    pub(crate) fn take_will_if(
        &mut self,
        test: impl FnOnce(Deadline, &Publication) -> bool,
    ) -> Option<Publication> {
        let (_, will) = self
            .delayed_will
            .take_if(|(due, will)| test(*due, will.publication()))?;
        self.recount_memory();
        Some(will.into_publication())
    }

    pub(crate) fn note_drop(&mut self) {
        self.unlogged_drops += 1;
    }

    /// Logs its drops, unless that was done lately.
    pub(crate) fn log_drops_if_due(&mut self, now: &Now) {
        if self.quiet_until <= now.uptime() {
            self.log_drops(now);
        }
    }

    /// Not paced like a complaint: no stranger's noise may hide a loss.
    pub(crate) fn log_drops(&mut self, now: &Now) {
        let dropped = std::mem::take(&mut self.unlogged_drops);
        if dropped > 0 {
            self.quiet_until = now.uptime() + QUIET_MS;
            tracing::warn!(
                "the queue of login {}, client {}, is full: dropped its {dropped} oldest messages",
                self.login(),
                quoted(&self.client_id)
            );
        }
    }
}
