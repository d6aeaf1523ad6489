//! `fleet.db`, and the clock that its times refer to.

use std::{
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
};

use anyhow::Result;
use roost_store::{
    clock::{self, Clock, Now, Reading},
    db::{self, Db, Format},
};
use rusqlite::Connection;

/// Its name in the data directory.
pub(crate) const FILE: &str = "fleet.db";

const FORMAT: Format = Format {
    application: *b"RstF",
    migrations: &[
        include_str!("store/1.sql"),
        include_str!("store/2.sql"),
        include_str!("store/3.sql"),
    ],
    page_bytes: 4_096,
    recovery: "put back fleet.db from a backup (docs/operations.md); or move it away, to start without the history, tags, tokens and courier keys",
};

/// Copies the store into another directory. The copy knows that it is one, even if it is later written over the original.
pub fn back_up(data: &Path, into: &Path) -> Result<()> {
    let copy = into.join(FILE);
    db::back_up(&data.join(FILE), &copy)?;
    db::open(&copy, FORMAT)?.execute_batch("UPDATE store SET identity = 'a backup'")?;
    Ok(())
}

/// Moves all that names a box, other than its record. The jobs of a removed box of that name stay.
pub(crate) fn rename_box(db: &Connection, old: &str, new: &str) -> rusqlite::Result<()> {
    db.execute(
        "UPDATE job SET agent = ?2 WHERE agent = ?1 AND orphaned & 2 = 0",
        [old, new],
    )?;
    db.execute(
        "UPDATE OR REPLACE note SET agent = ?2 WHERE agent = ?1",
        [old, new],
    )?;
    db.execute("UPDATE joined SET name = ?2 WHERE name = ?1", [old, new])?;
    Ok(())
}

/// The store on its own thread, at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Tx<'a> {
    pub(crate) db: &'a Connection,
    pub(crate) now: &'a Now,
}

#[derive(Clone, Debug)]
pub(crate) struct Store {
    db: Db,
    clock: Arc<Mutex<Clock>>,
}

impl Store {
    pub(crate) async fn open(data: &Path) -> Result<Self> {
        let path = data.join(FILE);
        let db = tokio::task::spawn_blocking(move || Db::open(&path, FORMAT)).await??;
        let clock = db.call(|db| Ok(db::load_clock(db)?)).await?;
        Ok(Self {
            db,
            clock: Arc::new(Mutex::new(clock)),
        })
    }

    fn clock(&self) -> MutexGuard<'_, Clock> {
        self.clock.lock().expect("not poisoned")
    }

    pub(crate) fn now(&self) -> Now {
        let mut clock = self.clock();
        clock.advance(clock::uptime_ms());
        clock.now().clone()
    }

    /// Weighs the wall clock. The next commit stores what has changed.
    pub(crate) fn tend_clock(&self) {
        self.clock().tend(Reading::take());
    }

    /// Reads and commits run in the order in which they are asked for.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let now = self.now();
        self.db.call(move |db| work(Tx { db, now: &now })).await
    }

    /// One transaction, which also stores the boot that its stamps refer to.
    pub(crate) async fn commit<T: Send + 'static>(
        &self,
        work: impl FnOnce(Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let now = self.now();
        let transaction = move |db: &Connection| {
            db::save_boot(db, now.boot())?;
            work(Tx { db, now: &now })
        };
        self.db.commit(transaction).await
    }
}
