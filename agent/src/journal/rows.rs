//! The journal's rows, and the bounds on them.

use anyhow::{Context, Result};
use roost_proto::{Args, Blob, CommandId, Digest, ID_MEMORY, Incarnation, Name, Reply};
use roost_store::db::{self, Cached, Columns};
use rusqlite::{Connection, Params, params};
use serde::{Deserialize, Serialize};

use super::stored_reply::StoredReply;
use crate::{intake::deadline::Deadline, reply::address::ReplyTo};

/// How long an id is remembered after its command has finished, in the agent's own running time.
pub(super) const ID_KEPT_MS: i64 = ID_MEMORY.as_millis() as i64;
/// Past this, the oldest delivered outputs go. Their ids and statuses stay.
const OUTPUT_KEPT_BYTES: i64 = 32 << 20;
/// How many callers wait for one command. Past this the oldest is forgotten.
const MAX_CALLERS: usize = 64;

/// A command's place in the journal, which is its order of arrival.
pub(crate) type Seq = i64;

/// What a crash means for a started command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum AfterCrash {
    Interrupted,
    Repeat,
    /// Only without a runner: it has asked for a reboot, so a new boot means that it has succeeded.
    Rebooted,
}

/// What is kept of a command until it has finished.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Pending {
    pub(super) args: Args,
    pub(super) deadline: Deadline,
    pub(super) callers: Vec<ReplyTo>,
    pub(super) starts: u32,
    pub(super) after_crash: AfterCrash,
    /// The boot in which it last started.
    pub(super) boot: Option<String>,
    /// False if it was started before format 3. It then has its process's id and start time instead.
    #[serde(default)]
    pub(super) has_runner: bool,
    pub(super) process: Option<(i32, i64)>,
    /// It was cancelled after it had started.
    #[serde(default)]
    pub(super) is_cancelled: bool,
    /// A courier has brought it, so it does not wait for the broker to let the box in.
    #[serde(default)]
    pub(super) by_drive: bool,
    /// What its result must say about how its deadline was judged.
    #[serde(default)]
    pub(super) caveat: Option<String>,
}

/// A command that has not finished.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) seq: Seq,
    pub(super) sender: Name,
    pub(super) incarnation: Option<Incarnation>,
    pub(super) id: Option<CommandId>,
    pub(super) action: Name,
    pub(super) digest: Digest,
    pub(super) started: bool,
    pub(super) pending: Pending,
}

pub(super) struct Known {
    pub(super) seq: Seq,
    pub(super) digest: Digest,
    pub(super) finished: bool,
    /// In milliseconds since 1970.
    pub(super) finished_on: Option<i64>,
}

/// An incarnation that is not known, on either side, matches any: a command must never run twice for lack of one.
pub(super) fn known(
    db: &Connection,
    sender: &Name,
    incarnation: Option<&Incarnation>,
    id: &CommandId,
) -> Result<Option<Known>> {
    let read = |row: &rusqlite::Row<'_>| {
        Ok(Known {
            seq: row.get(0)?,
            digest: Digest(row.get(1)?),
            finished: row.get(2)?,
            finished_on: row.get(3)?,
        })
    };
    let sql = "SELECT seq, digest, state = 2, finished_on FROM command
               WHERE sender = ?1 AND id = ?2 AND ifnull(incarnation = ?3, true) ORDER BY seq DESC";
    Ok(db.first(sql, (&**sender, &**id, incarnation.map(|it| &**it)), read)?)
}

impl Entry {
    /// The open commands that pass an SQL condition, which may end in a LIMIT.
    pub(super) fn open_where(
        db: &Connection,
        condition: &str,
        params: impl Params,
    ) -> Result<Vec<Self>> {
        let sql = format!(
            "SELECT seq, sender, id, action, digest, state, pending, incarnation FROM command WHERE state < 2 AND {condition}"
        );
        Ok(db.rows(&sql, params, |row| {
            let seq = row.get(0)?;
            let sender = row.parsed(1)?;
            let id = row.parsed_or_null(2)?;
            let action = row.parsed(3)?;
            Ok(Self {
                seq,
                sender,
                id,
                action,
                digest: Digest(row.get(4)?),
                started: row.get(5)?,
                pending: row.cbor(6)?,
                incarnation: row.parsed_or_null(7)?,
            })
        })?)
    }

    pub(super) fn open_by_seq(db: &Connection, seq: Seq) -> Result<Option<Self>> {
        Ok(Self::open_where(db, "seq = ?1", [seq])?.pop())
    }

    /// Gives it its `seq`. With `owns_id` false, its reply names its id but the journal does not remember it by that.
    pub(super) fn insert(&mut self, db: &Connection, owns_id: bool, parallel: bool) -> Result<()> {
        let id = self.id.as_deref().filter(|_| owns_id);
        let sql = "INSERT INTO command (sender, id, action, digest, state, parallel, pending, incarnation)
                   VALUES (?1, ?2, ?3, ?4, 0, ?5, ?6, ?7)";
        db.run(
            sql,
            params![
                &*self.sender,
                id,
                &*self.action,
                self.digest.0,
                parallel,
                db::cbor(&self.pending),
                self.incarnation.as_deref()
            ],
        )?;
        self.seq = db.last_insert_rowid();
        Ok(())
    }

    pub(super) fn save(&self, db: &Connection) -> Result<()> {
        Ok(db
            .run(
                "UPDATE command SET state = ?2, pending = ?3 WHERE seq = ?1",
                params![self.seq, self.started, db::cbor(&self.pending)],
            )
            .map(drop)?)
    }

    pub(super) fn add_caller(&mut self, caller: ReplyTo) {
        let callers = &mut self.pending.callers;
        callers.retain(|known| *known != caller);
        callers.push(caller);
        callers.drain(..callers.len().saturating_sub(MAX_CALLERS));
    }

    /// Names this command in a reply.
    pub(super) fn sign(&self, reply: Reply) -> Reply {
        reply.about(self.id.as_ref(), &self.action, &self.digest)
    }

    /// Stores the final reply, and owes it to every caller.
    pub(super) fn finish(
        &self,
        db: &Connection,
        reply: Reply,
        age: i64,
        date: Option<i64>,
    ) -> Result<()> {
        let (stored, [stdout, stderr]) = StoredReply::split(self.sign(reply));
        let bytes = stdout.len() + stderr.len();
        if bytes > 0 {
            db.run(
                "REPLACE INTO output VALUES (?1, ?2, ?3)",
                (self.seq, stdout, stderr),
            )?;
            db.run(
                "UPDATE journal SET output_bytes = output_bytes + ?1",
                [bytes],
            )?;
        }
        let sql = "UPDATE command SET state = 2, finished_at = ?2, pending = NULL, reply = ?3, finished_on = ?4 WHERE seq = ?1";
        db.run(sql, (self.seq, age, db::cbor(&(stored, bytes > 0)), date))?;
        self.pending
            .callers
            .iter()
            .try_for_each(|caller| owe(db, self.seq, caller))
    }
}

pub(super) fn owe(db: &Connection, seq: Seq, caller: &ReplyTo) -> Result<()> {
    Ok(db
        .run(
            "INSERT INTO outbox (seq, caller) VALUES (?1, ?2)",
            (seq, db::cbor(caller)),
        )
        .map(drop)?)
}

pub(super) fn delivered(db: &Connection, keys: &[i64]) -> Result<()> {
    for key in keys {
        // Nobody can ask again for a command that the journal does not know by its id.
        let sql = "SELECT seq FROM outbox JOIN command USING (seq) WHERE key = ?1 AND id IS NULL";
        let nameless = db.first(sql, [key], |row| row.get::<_, Seq>(0))?;
        db.run("DELETE FROM outbox WHERE key = ?1", [key])?;
        if let Some(seq) = nameless
            && db
                .first("SELECT 1 FROM outbox WHERE seq = ?1", [seq], |_| Ok(()))?
                .is_none()
        {
            forget(db, seq)?;
        }
    }
    Ok(())
}

fn drop_output(db: &Connection, seq: Seq) -> Result<()> {
    let sql = "DELETE FROM output WHERE seq = ?1 RETURNING length(stdout) + length(stderr)";
    if let Some(bytes) = db.first(sql, [seq], |row| row.get::<_, i64>(0))? {
        db.run(
            "UPDATE journal SET output_bytes = output_bytes - ?1",
            [bytes],
        )?;
    }
    Ok(())
}

fn forget(db: &Connection, seq: Seq) -> Result<()> {
    drop_output(db, seq)?;
    db.run("DELETE FROM command WHERE seq = ?1", [seq])?;
    Ok(())
}

/// The final reply of a finished command.
pub(super) fn reply(db: &Connection, seq: Seq) -> Result<Reply> {
    let read = |row: &rusqlite::Row<'_>| {
        let (stored, had_output): (StoredReply, bool) = row.cbor(0)?;
        let mut reply = Reply::from(stored);
        match (row.get(1)?, row.get(2)?) {
            (Some(stdout), Some(stderr)) => {
                reply.stdout = Blob(stdout);
                reply.stderr = Blob(stderr);
            }
            _ => reply.truncated |= had_output,
        }
        Ok(reply)
    };
    let reply = db.first(
        "SELECT reply, stdout, stderr FROM command LEFT JOIN output USING (seq) WHERE seq = ?1",
        [seq],
        read,
    )?;
    reply.context("a finished command is missing from the journal")
}

/// Drops old outputs past their budget, and ids past their time. Nothing goes before the broker has its reply.
pub(super) fn prune(db: &Connection, age: i64) -> Result<()> {
    const DELIVERED: &str = "seq NOT IN (SELECT seq FROM outbox)";
    let first_seq = |sql: String, bound: i64| db.first(&sql, [bound], |row| row.get::<_, Seq>(0));
    while let Some(seq) = first_seq(
        format!("SELECT seq FROM journal, output WHERE output_bytes > ?1 AND {DELIVERED} LIMIT 1"),
        OUTPUT_KEPT_BYTES,
    )? {
        drop_output(db, seq)?;
    }
    // Only the oldest few are looked at, so that a step costs the same in a large journal.
    let oldest = "(SELECT seq, finished_at FROM command ORDER BY seq LIMIT 64)";
    while age > ID_KEPT_MS
        && let Some(seq) = first_seq(
            format!("SELECT seq FROM {oldest} WHERE finished_at < ?1 AND {DELIVERED} LIMIT 1"),
            age - ID_KEPT_MS,
        )?
    {
        forget(db, seq)?;
    }
    Ok(())
}
