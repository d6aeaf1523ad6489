//! The journal, which makes a command take effect once.
//!
//! All changes happen in a [`Step`]: one transaction that stores results, takes in commands and marks what starts. Only
//! after its fsync does the dispatcher acknowledge, spawn or reply.

mod admission;
mod builtin;
mod drive;
mod login;
mod recovery;
mod rows;
mod share;
mod step;
mod stored_reply;
#[cfg(test)]
mod tests;

use std::{fs, path::Path};

use anyhow::Result;
use roost_courier::PackedCommand;
use roost_host::files;
use roost_proto::{Digest, Reply};
use roost_store::db::{self, Cached, Columns, Db, Format};

use crate::{reply::address::ReplyTo, run::runs::Runs};

pub(crate) use self::{
    admission::{Admission, Login},
    rows::Seq,
    step::{Effects, Start, Step, Work},
};

const FORMAT: Format = Format {
    application: *b"RstA",
    migrations: &[
        include_str!("journal/1.sql"),
        include_str!("journal/2.sql"),
        include_str!("journal/3.sql"),
        include_str!("journal/4.sql"),
    ],
    page_bytes: 1_024,
    recovery: "move journal.db away and start again; the fleet service then reports its open commands as `interrupted`. \
               Never put back an older copy: it could run commands again",
};

const FILE: &str = "journal.db";

/// Only while no agent runs. The copy appears whole or not at all.
pub(crate) fn copy(data: &Path, copy: &Path) -> Result<()> {
    let draft = copy.with_added_extension("part");
    for old in [copy, &draft] {
        _ = fs::remove_file(old);
    }
    db::back_up(&data.join(FILE), &draft).inspect_err(|_| _ = fs::remove_file(&draft))?;
    fs::rename(draft, copy)?;
    Ok(files::sync_parent(copy)?)
}

/// Only if no command has been taken since the copy was made. Safe to repeat.
pub(crate) fn put_back(data: &Path, copy: &Path) -> Result<()> {
    if !copy.try_exists()? {
        return Ok(());
    }
    for log in ["wal", "shm"].map(|suffix| data.join(format!("{FILE}-{suffix}"))) {
        if log.try_exists()? {
            files::remove(&log)?;
        }
    }
    fs::rename(copy, data.join(FILE))?;
    Ok(files::sync_parent(copy)?)
}

#[derive(Clone, Debug)]
pub(crate) struct Journal {
    db: Db,
    pub(crate) id: String,
    pub(crate) runs: Runs,
    /// The journal's age when this process started.
    age: i64,
}

impl Journal {
    pub(crate) async fn open(data: &Path) -> Result<Self> {
        let db = Db::open(&data.join(FILE), FORMAT)?;
        let read = |db: &mut rusqlite::Connection| {
            db.execute_batch("PRAGMA cache_size = -256")?;
            Ok(db.query_row("SELECT id, age FROM journal", [], |row| row.try_into())?)
        };
        let (id, age): (String, i64) = db.call(read).await?;
        let runs = Runs::open(data, &id)?;
        Ok(Self { db, id, runs, age })
    }

    pub(crate) async fn step(&self, step: Step) -> Result<Effects> {
        let id = self.id.clone();
        let age = self.age + step.now.running;
        let runs = self.runs.clone();
        let run = move |db: &rusqlite::Connection| {
            let effects = step.run(db, &id, age)?;
            for start in &effects.starts {
                if let Work::Launch(_) = start.work {
                    runs.reserve(start.seq)?;
                }
            }
            Ok(effects)
        };
        self.db.commit(run).await
    }

    /// The replies after a key that the broker has still to take, oldest first.
    pub(crate) async fn due(&self, after: i64, limit: usize) -> Result<Vec<(i64, ReplyTo, Reply)>> {
        let read = move |db: &mut rusqlite::Connection| {
            let sql = "SELECT key, seq, caller FROM outbox WHERE key > ?1 ORDER BY key LIMIT ?2";
            let due = db.rows(sql, (after, limit), |row| {
                Ok((row.get(0)?, row.get(1)?, row.cbor(2)?))
            })?;
            due.into_iter()
                .map(|(key, seq, caller)| Ok((key, caller, rows::reply(db, seq)?)))
                .collect()
        };
        self.db.call(read).await
    }

    /// If a power cut undoes this, the same replies are sent again.
    pub(crate) async fn delivered(&self, keys: Vec<i64>) -> Result<()> {
        self.db
            .commit_unsynced(move |db| rows::delivered(db, &keys))
            .await
    }

    pub(crate) async fn submit(&self, commands: Vec<PackedCommand>) -> Result<()> {
        let insert = move |db: &rusqlite::Connection| {
            Ok(commands.iter().try_for_each(|command| {
                db.run(
                    "INSERT INTO inbox (command) VALUES (?1)",
                    [db::cbor(command)],
                )
                .map(drop)
            })?)
        };
        self.db.commit(insert).await
    }

    pub(crate) async fn has_submissions(&self) -> bool {
        self.db
            .call(|db| Ok(db.first("SELECT 1 FROM inbox", [], |_| Ok(()))?.is_some()))
            .await
            .unwrap_or(false)
    }

    /// The final reply to a command, once there is one.
    pub(crate) async fn result(&self, command: PackedCommand) -> Result<Option<Reply>> {
        let PackedCommand {
            sender,
            incarnation,
            id,
            action,
            args,
            ..
        } = command;
        let digest = Digest::of_command(&action, &args);
        let read = move |db: &mut rusqlite::Connection| match rows::known(
            db,
            &sender,
            incarnation.as_ref(),
            &id,
        )? {
            Some(known) if known.digest != digest => {
                Ok(Some(step::id_taken().about(Some(&id), &action, &digest)))
            }
            Some(known) if known.finished => rows::reply(db, known.seq).map(Some),
            _ => Ok(None),
        };
        self.db.call(read).await
    }
}
