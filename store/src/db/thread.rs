//! Transactions, and a thread to run them on.

use std::{
    path::{Path, PathBuf},
    sync::mpsc::{self, RecvTimeoutError},
};

use anyhow::{Context, Result};
use rusqlite::Connection;
use tokio::sync::oneshot;

use super::{
    file::{Format, explain, open},
    query::Cached,
    space::Shrinker,
};

type Job = Box<dyn FnOnce(&mut Connection) + Send>;

/// A store on a thread of its own, so that no fsync stops the network. Calls run in the order in which they are made.
#[derive(Clone, Debug)]
pub struct Db {
    jobs: mpsc::Sender<Job>,
    path: std::sync::Arc<PathBuf>,
    format: Format,
}

impl Db {
    pub fn open(path: &Path, format: Format) -> Result<Self> {
        let db = open(path, format)?;
        // Every caller waits for its answer, so the callers bound this channel.
        let (jobs, inbox) = mpsc::channel::<Job>();
        std::thread::Builder::new()
            .name("sqlite".into())
            .spawn(move || serve([db], inbox, |[db], job| job(db)))?;
        Ok(Self {
            jobs,
            path: path.to_owned().into(),
            format,
        })
    }

    /// Runs `work` on the store's thread, outside any transaction.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (done, outcome) = oneshot::channel();
        _ = self.jobs.send(Box::new(move |db| _ = done.send(work(db))));
        outcome
            .await
            .context("the store's thread has stopped")?
            .map_err(|error| match error.is::<rusqlite::Error>() {
                true => explain(error, self.format)
                    .context(format!("cannot use {}", self.path.display())),
                false => error,
            })
    }

    /// Runs `work` in one transaction, and returns after the fsync that holds it.
    pub async fn commit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.call(|db| transact(db, work)).await
    }

    /// Like [`Db::commit`] without the fsync, for what a power cut may undo. The next fsync covers it.
    pub async fn commit_unsynced<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.call(|db| {
            db.execute_batch("PRAGMA synchronous = NORMAL")?;
            let outcome = transact(db, work);
            db.execute_batch("PRAGMA synchronous = FULL")?;
            outcome
        })
        .await
    }
}

/// The life of a thread that writes stores: it does each job, and shrinks the files in between.
pub fn serve<J, const N: usize>(
    mut stores: [Connection; N],
    jobs: mpsc::Receiver<J>,
    mut work: impl FnMut(&mut [Connection; N], J),
) {
    let mut shrinkers = [(); N].map(|()| Shrinker::default());
    loop {
        let patience = shrinkers.iter().map(Shrinker::patience).min();
        match jobs.recv_timeout(patience.unwrap_or_default()) {
            Ok(job) => work(&mut stores, job),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        for (shrinker, db) in shrinkers.iter_mut().zip(&stores) {
            shrinker.tend(db);
        }
    }
}

/// Runs `work` in one transaction that holds the write lock from its start.
pub fn transact<T>(db: &Connection, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
    db.run("BEGIN IMMEDIATE", [])?;
    let outcome = work(db).and_then(|value| Ok(db.run("COMMIT", []).map(|_| value)?));
    // After a full disk or an I/O error, SQLite may or may not have rolled back by itself.
    if !db.is_autocommit() {
        db.execute_batch("ROLLBACK")?;
    }
    outcome
}

/// A commit that has failed at its fsync stays in the log, and turns up after a crash, until another is written over
/// it. Putting the old values back does not do that: SQLite sees no change, and writes nothing.
pub fn overwrite_failed_commit(db: &Connection) -> rusqlite::Result<()> {
    let version: i64 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
    db.pragma_update(None, "user_version", version)
}
