//! Which wills are on disk, so that they outlive a crash.
//!
//! A will is *armed* while somebody holds its record: a connection, a session that delays it, or this part, for one
//! that the last run has left. The same will is the same record however often its client reconnects.

mod budget;
mod timing;

use std::rc::{Rc, Weak};

use bytestring::ByteString;
use foldhash::HashMap;
use roost_proto::{Digest, LoginName};
use roost_store::clock::Now;

use self::{
    budget::{Budgets, Occasion},
    timing::Timing,
};
use super::{
    retained::Retained,
    store::{Change, Store, WillRecord},
};

/// Of a will that is neither armed nor stored, only the timing is kept: for so long, and of so many.
const REMEMBERED_MS: i64 = 3_600_000;
const MAX_REMEMBERED: usize = 10_000;

struct Entry {
    login: LoginName,
    record: Weak<WillRecord>,
    timing: Timing,
    is_stored: bool,
    /// While a will with the retain flag is stored.
    retained_topic: Option<ByteString>,
}

/// A will of the last run, whose client has not come back yet.
struct Orphan {
    record: Rc<WillRecord>,
    /// An uptime.
    due: i64,
}

pub(super) struct Wills {
    entries: HashMap<Digest, Entry>,
    orphans: HashMap<LoginName, Vec<Orphan>>,
    budgets: Budgets,
}

impl Entry {
    fn new(record: &Rc<WillRecord>, now: &Now) -> Self {
        Self {
            login: record.login.clone(),
            record: Rc::downgrade(record),
            timing: Timing::armed(now.uptime()),
            is_stored: false,
            retained_topic: None,
        }
    }

    fn is_armed(&self) -> bool {
        self.record.strong_count() > 0
    }

    /// Whether a change has settled, and its login has paid for writing it.
    fn claim_write(&self, budgets: &mut Budgets, occasion: Occasion, now: &Now) -> bool {
        if self.is_stored == self.is_armed() || !self.timing.is_settled(now.uptime()) {
            return false;
        }
        let bytes = self
            .record
            .upgrade()
            .map_or(0, |record| record.message.size());
        budgets.pay(&self.login, occasion, bytes, now)
    }

    fn note_stored(&mut self, record: &WillRecord) {
        self.is_stored = true;
        self.retained_topic = record.retain.then(|| (*record.message.topic).into());
    }

    /// Has the store agree with the memory.
    fn save(&mut self, key: &Digest, store: &mut Store, retained: &mut Retained) {
        match self.record.upgrade() {
            Some(record) if !self.is_stored => {
                store.change(Change::Will(WillRecord::clone(&record).into()));
                self.note_stored(&record);
            }
            None if self.is_stored => {
                // Or else a crash could lose both the will and what it has retained.
                if let Some(topic) = self.retained_topic.take() {
                    retained.save_if_unsaved(&topic, store);
                }
                store.change(Change::EndWill(key.clone()));
                self.is_stored = false;
            }
            _ => return,
        }
        store.hurry();
    }
}

impl Wills {
    pub(super) fn new() -> Self {
        Self {
            entries: HashMap::default(),
            orphans: HashMap::default(),
            budgets: Budgets::default(),
        }
    }

    pub(super) fn restore(&mut self, record: WillRecord, now: &Now) {
        let record = Rc::new(record);
        let mut entry = Entry::new(&record, now);
        entry.note_stored(&record);
        self.entries.insert(record.key.clone(), entry);
        let due = now.uptime() + 1_000 * i64::from(record.wait_s);
        let of_login = self.orphans.entry(record.login.clone()).or_default();
        of_login.push(Orphan { record, due });
    }

    /// It is armed until what this gives is dropped. Nobody waits for its commit.
    pub(super) fn arm(
        &mut self,
        will: WillRecord,
        store: &mut Store,
        retained: &mut Retained,
        now: &Now,
    ) -> Rc<WillRecord> {
        let known = self
            .entries
            .get(&will.key)
            .and_then(|entry| entry.record.upgrade());
        let record = known.unwrap_or_else(|| will.into());
        let entry = self.entries.entry(record.key.clone());
        let entry = entry.or_insert_with(|| Entry::new(&record, now));
        entry.record = Rc::downgrade(&record);
        entry.timing.observe(true, now.uptime());
        if entry.claim_write(&mut self.budgets, Occasion::Connect, now) {
            entry.save(&record.key, store, retained);
        }
        record
    }

    /// A client has connected. One that makes up its id is known by its will, or by the state that this sets.
    pub(super) fn note_return(
        &mut self,
        login: &LoginName,
        client_id: &str,
        will: Option<&WillRecord>,
    ) {
        let is_its_own = |old: &WillRecord| {
            let is_like = |new: &WillRecord| {
                new.key == old.key || (old.retain && new.message.topic == old.message.topic)
            };
            old.client_id == client_id || will.is_some_and(is_like)
        };
        if let Some(orphans) = self.orphans.get_mut(login) {
            orphans.retain(|orphan| !is_its_own(&orphan.record));
        }
    }

    pub(super) fn forget_login(&mut self, login: &LoginName) {
        self.orphans.remove(login);
        self.budgets.forget(login);
    }

    /// Those of the last run whose clients have had their time.
    pub(super) fn take_overdue(&mut self, now: &Now) -> Vec<Rc<WillRecord>> {
        let mut overdue = Vec::new();
        self.orphans.retain(|_, orphans| {
            let due = orphans.extract_if(.., |orphan| orphan.due <= now.uptime());
            overdue.extend(due.map(|orphan| orphan.record));
            !orphans.is_empty()
        });
        overdue
    }

    /// Saves what has settled. Each will that has been given up must have been published by now.
    pub(super) fn tend(&mut self, store: &mut Store, retained: &mut Retained, now: &Now) {
        let mut remembered = 0;
        self.entries.retain(|key, entry| {
            entry.timing.observe(entry.is_armed(), now.uptime());
            if entry.claim_write(&mut self.budgets, Occasion::Tick, now) {
                entry.save(key, store, retained);
            }
            if entry.is_stored || entry.is_armed() {
                return true;
            }
            entry.record = Weak::new();
            remembered += 1;
            remembered <= MAX_REMEMBERED && entry.timing.age_ms(now.uptime()) < REMEMBERED_MS
        });
        self.entries.shrink_to(4 * self.entries.len());
    }

    pub(super) fn save_all(&mut self, store: &mut Store, retained: &mut Retained) {
        for (key, entry) in &mut self.entries {
            entry.save(key, store, retained);
        }
    }
}
