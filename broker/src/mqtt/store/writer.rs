//! The open batch, the thread that commits, and how far that has got.

use std::{
    path::Path,
    sync::{Arc, mpsc},
    thread,
};

use anyhow::{Context, Result};
use bytestring::ByteString;
use roost_store::{clock::Clock, db};
use rusqlite::ErrorCode;
use tokio::sync::Notify;

use super::{
    batch::{Batch, Unstored},
    change::Change,
    ids::{Commit, RowId, SessionKey},
    reader::{FILE, FORMAT, Reader},
    retained,
    row::NewRow,
};
use crate::mqtt::{
    message::{Message, RetainedMessage, SendOptions},
    wire::{Code, Fault},
};

/// Past this, all who add to the batch wait until it is handed over. One login meets its own share long before.
const MAX_BATCH_BYTES: usize = 16 << 20;

/// How many backlog messages one commit releases.
const MAX_SENT_MARKS: usize = 16_384;

/// More keys than one run uses: a million a second for 19 hours, or a hundred a second for 20 years.
const KEYS_PER_RUN: i64 = 1 << 36;

/// How a commit ended.
pub(crate) struct Outcome {
    pub(crate) commit: Commit,
    pub(crate) failure: Option<(Fault, Unstored)>,
}

/// A store that has just been opened, and what it takes to read it back.
pub(crate) struct Opened {
    pub(crate) store: Store,
    pub(crate) clock: Clock,
    pub(crate) reader: Reader,
    pub(crate) retained: Vec<RetainedMessage>,
}

pub(crate) struct Store {
    open: Batch,
    /// Somebody waits for the open batch.
    is_urgent: bool,
    /// The emptied batch that will be the next open one. `None` while the thread has it.
    spare: Option<Batch>,
    /// The last commit that the thread has been given, and the first key that was unused then.
    submitted: Option<(Commit, i64)>,
    /// The last commit that has ended well. It holds every change made before it.
    succeeded: Option<Commit>,
    next_key: i64,
    /// Rows below this are on disk.
    readable_below: RowId,
    /// Why the last commit failed.
    failing: Option<Fault>,
    to_thread: mpsc::Sender<Batch>,
    from_thread: mpsc::Receiver<(Batch, Result<()>)>,
}

impl Store {
    /// `finished` is notified whenever a commit has ended.
    pub(crate) fn open(data: &Path, finished: Arc<Notify>) -> Result<Opened> {
        let path = data.join(FILE);
        let writer = db::open(&path, FORMAT)?;
        let reader = Reader::connect(&path)?;
        // A policy may record a row's key, so neither an emptied table nor a restored backup may use one again.
        let next_key = reader.last_key()? + fastrand::i64(1..KEYS_PER_RUN);
        let clock = reader.clock()?;
        let (retained_db, retained) = retained::open(data, &writer)?;
        let (to_thread, batches) = mpsc::channel::<Batch>();
        let (done, from_thread) = mpsc::channel();
        let commit_each = move || {
            db::serve(
                [writer, retained_db],
                batches,
                |[queues, retained], mut batch| {
                    let outcome = batch.commit(queues, retained);
                    _ = done.send((batch, outcome));
                    finished.notify_one();
                },
            );
        };
        thread::Builder::new()
            .name("store".into())
            .spawn(commit_each)
            .context("cannot start a thread")?;
        let mut open = Batch::default();
        open.change(Change::Boot(clock.now().boot().clone()));
        open.change(Change::KeyFloor(next_key + KEYS_PER_RUN));
        let store = Self {
            open,
            is_urgent: false,
            spare: Some(Batch::default()),
            submitted: None,
            succeeded: None,
            next_key,
            readable_below: RowId(next_key),
            failing: None,
            to_thread,
            from_thread,
        };
        Ok(Opened {
            store,
            clock,
            reader,
            retained,
        })
    }

    fn last_submitted(&self) -> Option<Commit> {
        self.submitted.map(|(commit, _)| commit)
    }

    /// The commit that will hold all that has been written so far, unless that has ended. Asking makes it urgent.
    pub(crate) fn barrier(&mut self) -> Option<Commit> {
        self.hurry();
        if self.is_urgent {
            return Some(self.next_commit());
        }
        self.last_submitted().filter(|_| self.spare.is_none())
    }

    /// The commit that will hold the next write.
    pub(crate) fn next_commit(&self) -> Commit {
        Commit::after(self.last_submitted())
    }

    /// The commit to wait for until the changes up to `commit` are on disk, whatever became of that one.
    pub(crate) fn until_saved(&mut self, commit: Option<Commit>) -> Option<Commit> {
        if self.is_saved(commit) {
            None
        } else {
            self.barrier()
        }
    }

    pub(crate) fn is_saved(&self, commit: Option<Commit>) -> bool {
        commit <= self.succeeded
    }

    /// Whether the open batch should go to the thread for its size alone.
    pub(crate) fn is_crowded(&self) -> bool {
        self.open.bytes() > MAX_BATCH_BYTES / 16
    }

    pub(crate) fn commits_ended(&self) -> u64 {
        self.last_submitted().map_or(0, Commit::number) - u64::from(self.spare.is_none())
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

    fn new_key(&mut self) -> i64 {
        self.next_key += 1;
        self.next_key - 1
    }

    pub(crate) fn new_session_key(&mut self) -> SessionKey {
        SessionKey(self.new_key())
    }

    pub(crate) fn insert(
        &mut self,
        row: NewRow,
        message: &Message,
        options: &SendOptions,
    ) -> RowId {
        let id = RowId(self.new_key());
        self.open.insert(id, row, message, options);
        id
    }

    /// It is tried again until it is stored. Nobody waits for it unless they ask for a [`Store::barrier`].
    pub(crate) fn change(&mut self, change: Change) {
        self.open.change(change);
    }

    /// Unlike a change, this is not tried again.
    pub(crate) fn retain(&mut self, topic: ByteString, retained: Option<RetainedMessage>) {
        self.open.retain((topic, retained));
    }

    pub(crate) fn remove(&mut self, row: RowId) {
        self.open.remove(row);
    }

    /// Makes the open batch go to the thread even though nobody waits for it.
    pub(crate) fn hurry(&mut self) {
        self.is_urgent = !self.open.is_empty();
    }

    pub(crate) fn is_due(&self) -> bool {
        self.is_urgent && self.spare.is_some()
    }

    /// Hands the open batch to the thread if it is due. False if not.
    pub(crate) fn submit(&mut self) -> bool {
        let Some(spare) = self.spare.take_if(|_| self.is_urgent) else {
            return false;
        };
        self.is_urgent = false;
        self.submitted = Some((self.next_commit(), self.next_key));
        _ = self
            .to_thread
            .send(std::mem::replace(&mut self.open, spare));
        true
    }

    /// The outcome of the commit that the thread has, if that has ended.
    pub(crate) fn collect(&mut self) -> Option<Outcome> {
        let (batch, written) = self.from_thread.try_recv().ok()?;
        self.conclude(batch, written)
    }

    /// The same, but it blocks until then.
    pub(crate) fn await_outcome(&mut self) -> Option<Outcome> {
        if self.spare.is_some() {
            return None;
        }
        let (batch, written) = self.from_thread.recv().ok()?;
        self.conclude(batch, written)
    }

    fn conclude(&mut self, mut batch: Batch, written: Result<()>) -> Option<Outcome> {
        let (commit, next_key) = self.submitted?;
        let mut failure = None;
        match written {
            Ok(()) => {
                if self.failing.take().is_some() {
                    tracing::info!("the store can be written again");
                }
                self.succeeded = Some(commit);
                self.readable_below = RowId(next_key);
            }
            Err(error) => {
                let fault = write_fault(&error);
                if self.failing.replace(fault.clone()).is_none() {
                    tracing::error!(
                        "{}; what needs storing is refused until that is mended",
                        fault.reason
                    );
                }
                failure = Some((fault, self.open.take_over(&mut batch)));
            }
        }
        batch.clear();
        self.spare = Some(batch);
        Some(Outcome { commit, failure })
    }

    /// Not while commits fail, nor once one has enough to do: many sessions draining at once would fill the memory.
    pub(crate) fn can_record_sending(&self) -> bool {
        self.failing.is_none() && self.open.changes() < MAX_SENT_MARKS
    }

    pub(crate) fn is_readable(&self, row: RowId) -> bool {
        row < self.readable_below
    }

    /// No row that exists now comes after this one.
    pub(crate) fn newest_row(&self) -> RowId {
        RowId(self.next_key - 1)
    }
}

/// A full disk certainly stored nothing. After any other error the write may yet turn up, so that is not a clear refusal.
fn write_fault(error: &anyhow::Error) -> Fault {
    let code = match db::error_code(error) {
        Some(ErrorCode::DiskFull) => Code::QuotaExceeded,
        _ => Code::Unspecified,
    };
    Fault::new(code, format!("the broker cannot write its store: {error}"))
        .hint("check that the broker's disk is writable and has space")
}
