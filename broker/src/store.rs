//! What the broker keeps on disk, and when it may say that it has.
//!
//! Writes gather in one numbered batch while the store's thread commits the one before. Whoever needs a write to be
//! durable gets the number of its commit, and waits for that.

mod batch;
mod restore;

use std::{
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
};

use anyhow::{Context, Result};
use roost_store::{
    clock::Clock,
    db::{self, Cached, Format},
};
use rusqlite::{Connection, ErrorCode};
use tokio::sync::Notify;

use self::batch::Batch;
use crate::{
    message::{Manner, Message, Parcel},
    wire::{Code, Fault},
};

pub(crate) use self::{
    batch::{Change, Row, SessionRecord, SubscriptionRecord, Unstored},
    restore::{RowSummary, stored_logins},
};

pub(crate) const FILE: &str = "broker.db";

const FORMAT: Format = Format {
    application: *b"RstB",
    migrations: &[include_str!("store/1.sql"), include_str!("store/2.sql")],
    page_bytes: 4_096,
    recovery: "put back broker.db from a backup (docs/operations.md); or move it away, to start without its logins and queues",
};

/// Past this, publishers that wait for a commit are not read from until the batch is handed over.
const MAX_BATCH_BYTES: usize = 16 << 20;

/// How many backlog messages one commit releases.
const MAX_SENT_MARKS: usize = 16_384;

/// More keys than one run uses: a million a second for 19 hours, or a hundred a second for 20 years.
const KEYS_PER_RUN: i64 = 1 << 36;

/// The number of a commit. 0 is always done.
pub(crate) type Commit = u64;
/// The key of a queued message. Keys only grow, even across restarts.
pub(crate) type RowId = i64;
/// The key of a stored session.
pub(crate) type SessionKey = i64;

/// Why a queued message cannot be had.
#[derive(Debug)]
pub(crate) enum ReadError {
    /// It is not what was stored.
    Damaged,
    Failed(anyhow::Error),
}

/// How a commit ended.
pub(crate) struct Outcome {
    pub(crate) commit: Commit,
    pub(crate) failure: Option<(Fault, Unstored)>,
}

pub(crate) struct Store {
    open: Batch,
    /// Somebody waits for the open batch.
    urgent: bool,
    /// The emptied batch that will be the next open one. `None` while the thread has it.
    spare: Option<Batch>,
    /// The last commit that has ended, well or not.
    settled: Commit,
    /// The last commit that has ended well. It holds every change made before it.
    succeeded: Commit,
    /// The size of all queued messages.
    pub(crate) queued_bytes: u64,
    path: PathBuf,
    next_row: RowId,
    /// Rows below this are on disk.
    readable_below: RowId,
    /// Why the last commit failed.
    failing: Option<Fault>,
    reader: Connection,
    to_thread: mpsc::Sender<Batch>,
    from_thread: mpsc::Receiver<(Batch, Result<()>)>,
}

impl Store {
    /// `finished` is notified whenever a commit has ended.
    pub(crate) fn open(data: &Path, finished: std::sync::Arc<Notify>) -> Result<(Self, Clock)> {
        let path = data.join(FILE);
        let writer = db::open(&path, FORMAT)?;
        let reader = db::connect(&path)?;
        reader.execute_batch("PRAGMA cache_size = -512; PRAGMA query_only = ON")?;
        let last_row = reader.first(
            "SELECT max(key, (SELECT ifnull(max(id), 0) FROM message), (SELECT ifnull(max(key), 0) FROM session))
             FROM key_floor",
            [],
            |row| row.get::<_, RowId>(0),
        );
        let last_row = last_row.map_err(|error| explain(&path, error.into()))?;
        // A row's key also names one copy of a command in the job history, so neither an emptied table nor a restored
        // backup may use one again.
        let next_row = last_row.unwrap_or(0) + fastrand::i64(1..KEYS_PER_RUN);
        let clock = db::load_clock(&reader).map_err(|error| explain(&path, error.into()))?;
        let (to_thread, batches) = mpsc::channel::<Batch>();
        let (done, from_thread) = mpsc::channel();
        let commit_each = move || {
            for mut batch in batches {
                let outcome = db::transact(&writer, |db| Ok(batch.write(db)?));
                _ = done.send((batch, outcome));
                finished.notify_one();
            }
        };
        thread::Builder::new().name("store".into()).spawn(commit_each).context("cannot start a thread")?;
        let mut open = Batch::default();
        open.change(Change::Boot(clock.now().boot().clone()));
        open.change(Change::KeyFloor(next_row + KEYS_PER_RUN));
        let readable_below = next_row;
        let store = Self {
            open,
            urgent: false,
            spare: Some(Batch::default()),
            settled: 0,
            succeeded: 0,
            queued_bytes: 0,
            path,
            next_row,
            readable_below,
            failing: None,
            reader,
            to_thread,
            from_thread,
        };
        Ok((store, clock))
    }

    /// The commit that will hold all that has been written so far. Asking makes it urgent.
    pub(crate) fn barrier(&mut self) -> Commit {
        self.urgent = !self.open.is_empty();
        self.settled + u64::from(self.spare.is_none()) + u64::from(self.urgent)
    }

    /// The commit that will hold the next write.
    pub(crate) fn next_commit(&self) -> Commit {
        self.settled + u64::from(self.spare.is_none()) + 1
    }

    /// The commit to wait for until the changes up to `commit` are on disk, whatever became of that one.
    pub(crate) fn until_saved(&mut self, commit: Commit) -> Commit {
        if self.is_saved(commit) { 0 } else { self.barrier() }
    }

    pub(crate) fn is_saved(&self, commit: Commit) -> bool {
        commit <= self.succeeded
    }

    /// Whether the open batch should go to the thread for its size alone.
    pub(crate) fn is_crowded(&self) -> bool {
        self.open.bytes() > MAX_BATCH_BYTES / 16
    }

    /// Whether all that has been written is on disk.
    pub(crate) fn is_idle(&self) -> bool {
        self.open.is_empty() && self.spare.is_some()
    }

    pub(crate) fn settled(&self) -> Commit {
        self.settled
    }

    pub(crate) fn failing(&self) -> Option<&Fault> {
        self.failing.as_ref()
    }

    pub(crate) fn unwritten_bytes(&self) -> usize {
        self.open.bytes()
    }

    pub(crate) fn is_backed_up(&self) -> bool {
        self.open.bytes() > MAX_BATCH_BYTES && self.spare.is_none()
    }

    /// A key that no session or row has had.
    pub(crate) fn new_key(&mut self) -> i64 {
        self.next_row += 1;
        self.next_row - 1
    }

    pub(crate) fn insert(&mut self, row: Row, message: &Message, manner: &Manner) -> RowId {
        let id = self.new_key();
        self.queued_bytes += message.size() as u64;
        self.open.insert(id, row, message, manner);
        id
    }

    /// A change, other than to a retained message, is tried again until it is stored. Nobody waits for it unless they ask for a [`Store::barrier`].
    pub(crate) fn change(&mut self, change: Change) {
        self.open.change(change);
    }

    pub(crate) fn remove(&mut self, row: RowId, size: u32) {
        self.queued_bytes -= u64::from(size);
        self.open.removed.push(row);
    }

    /// Makes the open batch go to the thread even though nobody waits for it.
    pub(crate) fn hurry(&mut self) {
        self.barrier();
    }

    pub(crate) fn is_due(&self) -> bool {
        self.urgent && self.spare.is_some()
    }

    /// Hands the open batch to the thread if it is due.
    pub(crate) fn submit(&mut self) {
        if let Some(spare) = self.spare.take_if(|_| self.urgent) {
            self.urgent = false;
            self.open.next_row = self.next_row;
            _ = self.to_thread.send(std::mem::replace(&mut self.open, spare));
        }
    }

    /// The outcome of the commit that the thread has, if it has ended or if `wait` is set.
    pub(crate) fn collect(&mut self, wait: bool) -> Option<Outcome> {
        let wait = wait && self.spare.is_none();
        let (mut batch, outcome) =
            if wait { self.from_thread.recv().ok() } else { self.from_thread.try_recv().ok() }?;
        self.end_read();
        self.settled += 1;
        let failure = match outcome {
            Ok(()) => {
                if self.failing.take().is_some() {
                    tracing::info!("the store can be written again");
                }
                (self.succeeded, self.readable_below) = (self.settled, batch.next_row);
                None
            }
            Err(error) => {
                let fault = write_fault(&error);
                if self.failing.replace(fault.clone()).is_none() {
                    tracing::error!("{}; what needs storing is refused until that is mended", fault.reason);
                }
                Some((fault, self.open.take_over(&mut batch)))
            }
        };
        batch.clear();
        self.spare = Some(batch);
        Some(Outcome { commit: self.settled, failure })
    }

    /// Not while commits fail, nor once one has enough to do: many sessions draining at once would fill the memory.
    pub(crate) fn can_record_sending(&self) -> bool {
        self.failing.is_none() && self.open.changes() < MAX_SENT_MARKS
    }

    pub(crate) fn is_readable(&self, row: RowId) -> bool {
        row < self.readable_below
    }

    /// Reads share one transaction until [`Store::end_read`].
    pub(crate) fn read(&self, row: RowId) -> Result<Parcel, ReadError> {
        let sql = "SELECT topic, properties, payload, expires, checksum, flags, subscription_ids FROM message WHERE id = ?1";
        let read = || {
            if self.reader.is_autocommit() {
                self.reader.run("BEGIN", [])?;
            }
            let parcel = self.reader.first(sql, [row], |row| {
                let manner = batch::manner(row.get(5)?, row.get_ref(6)?.as_blob()?);
                Ok(restore::message(row).map(|message| Parcel { message, manner }))
            });
            parcel?.with_context(|| format!("queued message {row} is missing"))
        };
        read().map_err(ReadError::Failed)?.ok_or(ReadError::Damaged)
    }

    pub(crate) fn end_read(&self) {
        if !self.reader.is_autocommit() {
            _ = self.reader.run("COMMIT", []);
        }
    }
}

fn explain(path: &Path, error: anyhow::Error) -> anyhow::Error {
    db::explain(error, FORMAT).context(format!("cannot read {}", path.display()))
}

/// A full disk certainly stored nothing. After any other error the write may yet turn up, so that is not a clear refusal.
fn write_fault(error: &anyhow::Error) -> Fault {
    let full = error.downcast_ref::<rusqlite::Error>().and_then(rusqlite::Error::sqlite_error_code)
        == Some(ErrorCode::DiskFull);
    Fault::new(
        if full { Code::QuotaExceeded } else { Code::Unspecified },
        format!("the broker cannot write its store: {error}"),
    )
    .hint("check that the broker's disk is writable and has space")
}
