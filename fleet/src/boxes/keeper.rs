//! Keeps the roster in step with the logins, the store and the broker.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use anyhow::Result;
use roost_acl::Directory;
use roost_proto::{Heartbeat, Info, Name};
use roost_store::db::{self, Cached, Columns};
use tokio::sync::watch;

use super::roster::{Heard, Roster, Unsaved};
use crate::{
    link::Link,
    store::{self, Store, Tx},
};

const SAVE_INTERVAL: Duration = Duration::from_millis(200);

pub(crate) struct Boxes {
    link: Link,
    store: Store,
    roster: Mutex<Roster>,
    /// Tells whether the roster has seen the present logins.
    logins: Mutex<watch::Receiver<Directory>>,
}

impl Boxes {
    pub(crate) async fn load(link: Link, store: Store) -> Result<Self> {
        let read = |tx: Tx<'_>| {
            Ok(tx.db.rows("SELECT name, record FROM box", [], |row| {
                Ok((row.parsed(0)?, row.cbor(1)?))
            })?)
        };
        let roster = Roster::restored(store.read(read).await?, Instant::now());
        if let Some(broker) = link.own_broker() {
            for (name, member) in roster.iter() {
                broker.set_deadlines(name.clone(), member.deadlines());
            }
        }
        let mut logins = link.watch_directory();
        logins.mark_changed();
        Ok(Self {
            link,
            store,
            roster: Mutex::new(roster),
            logins: Mutex::new(logins),
        })
    }

    /// The boxes, brought up to date with the logins.
    pub(crate) fn roster(&self) -> MutexGuard<'_, Roster> {
        let mut roster = self.roster.lock().expect("not poisoned");
        let mut logins = self.logins.lock().expect("not poisoned");
        if logins.has_changed().unwrap_or(false) {
            let has_all_logins = self.link.own_broker().is_some();
            roster.follow_logins(
                &logins.borrow_and_update(),
                has_all_logins,
                self.store.now().stamp(),
            );
        }
        roster
    }

    pub(crate) fn hear(&self, name: &Name, beat: Heartbeat) -> Option<Heard> {
        self.roster()
            .hear(name, beat, Instant::now(), &self.store.now())
    }

    /// The journal that a box last told of.
    pub(crate) fn journal_of(&self, name: &Name) -> Option<String> {
        Some(self.roster().get(name)?.info()?.journal.clone())
    }

    pub(crate) fn set_info(&self, name: &Name, info: Info) {
        let mut roster = self.roster();
        roster.set_info(name, info);
        if let Some((broker, member)) = self.link.own_broker().zip(roster.get(name)) {
            broker.set_deadlines(name.clone(), member.deadlines());
        }
    }

    /// Stores the records that have changed. Those of a failed save are tried again with the next.
    pub(crate) async fn save(&self) -> Result<()> {
        let unsaved = self.roster().take_unsaved();
        if unsaved.records.is_empty() {
            // It still waits its turn, behind another caller's save of the same records.
            return self.store.read(|_| Ok(())).await;
        }
        let Unsaved { records, renames } = unsaved.clone();
        let write = move |Tx { db, .. }: Tx<'_>| {
            for (old, new) in &renames {
                store::rename_box(db, old, new)?;
            }
            for (name, record) in &records {
                match record {
                    Some(record) => db.run(
                        "REPLACE INTO box VALUES (?1, ?2)",
                        (&**name, db::cbor(record)),
                    )?,
                    None => db.run("DELETE FROM box WHERE name = ?1", [&**name])?,
                };
            }
            Ok(())
        };
        self.store
            .commit(write)
            .await
            .inspect_err(|_| self.roster().note_unsaved(unsaved))
    }

    /// In a task of its own, so that a slow disk delays no announcement.
    pub(crate) async fn keep_saving(self: Arc<Self>) {
        loop {
            _ = self.save().await;
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    }
}
