//! Keeping the job history within its age and size.
//!
//! A finished job is pruned first: it loses its arguments and output, and leaves the lists. Its id and outcome stay for
//! as long as a retry is safe. An open job is never touched, and only running time makes a job old. Room is made at the
//! cost of the sender who has the most.

use std::{collections::HashMap, ops::RangeInclusive, time::Duration};

use anyhow::Result;
use roost_proto::{Args, ID_MEMORY, JobNumber, Name};
use roost_share::Limit;
use roost_store::{
    clock::Stamp,
    db::{self, Cached, Tally},
};
use rusqlite::{Connection, params_from_iter, types::Value};

use super::{gap, runs};
use crate::{config::Retention, store::Tx};

pub(super) const HISTORY: Limit = Limit {
    resource: "history",
    effect: "its oldest jobs are pruned from the history",
};

/// In one transaction, so that the history is not held up for long.
const AT_ONCE: usize = 200;
/// What is left of pruned jobs may take half of `max_bytes` beside that, within these bounds. Past it some go early,
/// which the history then knows for a gap. The upper holds about a million.
const REMAINS_BYTES: RangeInclusive<u64> = 32_000_000..=400_000_000;
/// After this many passes, those jobs are looked at again that were open when they were passed.
const PASSES_PER_ROUND: u32 = 720;
/// A full history is nothing special. A sender whose jobs do not last this long in it is.
const FLOOD_AGE: Duration = Duration::from_secs(86_400);

/// What a job takes, with its indexes and the slack in their pages.
macro_rules! job_bytes {
    () => {
        "250 + 3 * ifnull(length(CAST(row.id AS BLOB)), 0) + 3 * length(row.sender) + 3 * length(row.agent)
         + 3 * (length(row.action) + length(row.caller) + ifnull(length(row.outcome), 0)) / 2
         + length(row.args) + ifnull(length(row.stdout) + length(row.stderr), 0)"
    };
}
const WHOLE: Tally = Tally {
    name: "whole_by_sender",
    tables: &["job"],
    login: "row.sender",
    amount: concat!("iif(row.pruned, 0, ", job_bytes!(), ")"),
};
const REMAINS: Tally = Tally {
    name: "remains_by_sender",
    amount: concat!("iif(row.pruned, ", job_bytes!(), ", 0)"),
    ..WHOLE
};

fn total(senders: &[(String, u64)]) -> u64 {
    senders.iter().map(|(_, bytes)| bytes).sum()
}

/// What a pass has done.
pub(super) enum Pass {
    Nothing,
    Pruned,
    /// It has pruned young jobs of this sender.
    CutShort(Name),
}

#[derive(Clone, Debug)]
pub(crate) struct Pruner {
    retention: Retention,
    /// The jobs up to this number were pruned or open.
    passed: JobNumber,
    /// The same for each sender that has had to make room.
    passed_by_sender: HashMap<String, JobNumber>,
    passes: u32,
}

impl Pruner {
    pub(crate) fn new(retention: Retention) -> Self {
        Self {
            retention,
            passed: JobNumber::default(),
            passed_by_sender: HashMap::new(),
            passes: 0,
        }
    }

    /// Does some of what is due.
    pub(super) fn pass(&mut self, tx: Tx<'_>) -> Result<Pass> {
        let Retention { max_age, max_bytes } = self.retention;
        runs::prune(tx, max_age.0)?;
        self.passes += 1;
        if self.passes.is_multiple_of(PASSES_PER_ROUND) {
            self.passed = JobNumber::default();
            self.passed_by_sender.clear();
        }
        if forget_old(tx)? || self.prune_old(tx, tx.now.certainly_ago(max_age.0))? {
            return Ok(Pass::Pruned);
        }
        let used = db::used_bytes(tx.db)?;
        // The tallies read the whole history once, which one that has room is spared.
        if used <= max_bytes {
            return Ok(Pass::Nothing);
        }
        let remains = REMAINS.read(tx.db)?;
        if total(&remains) > (max_bytes / 2).clamp(*REMAINS_BYTES.start(), *REMAINS_BYTES.end()) {
            return forget_early(tx, &remains[0].0);
        }
        match used.saturating_sub(max_bytes + total(&remains)) {
            0 => Ok(Pass::Nothing),
            excess => self.make_room(tx, excess),
        }
    }

    /// False if none was too old.
    fn prune_old(&mut self, Tx { db, .. }: Tx<'_>, oldest_kept: Stamp) -> Result<bool> {
        let sql = "SELECT number, sent, iif(pruned, NULL, finished) FROM job WHERE number > ?1 ORDER BY number";
        let mut statement = db.prepare_cached(sql)?;
        let mut rows = statement.query([self.passed.0])?;
        let mut due = Vec::new();
        let mut is_leading = true;
        while due.len() < AT_ONCE
            && let Some(row) = rows.next()?
        {
            let (number, sent, finished): (u64, Stamp, Option<Stamp>) = row.try_into()?;
            if sent >= oldest_kept {
                break;
            }
            is_leading &= finished.is_none();
            if is_leading {
                self.passed = JobNumber(number);
            } else if finished.is_some_and(|finished| finished < oldest_kept) {
                due.push(JobNumber(number));
            }
        }
        drop(rows);
        for &number in &due {
            prune(db, number)?;
        }
        Ok(!due.is_empty())
    }

    /// Nobody pays who has less than the average, or than an equal part of half the history: not while the others' jobs
    /// are still open, nor for what the tallies have missed.
    fn make_room(&mut self, Tx { db, now }: Tx<'_>, mut excess: u64) -> Result<Pass> {
        let senders = WHOLE.read(db)?;
        let spared =
            total(&senders).max(self.retention.max_bytes / 2) / senders.len().max(1) as u64;
        let sql = format!(
            "SELECT number, sent, {} FROM job AS row INDEXED BY job_by_sender
             WHERE sender = ?1 AND number > ?2 AND NOT pruned AND finished IS NOT NULL ORDER BY number LIMIT {AT_ONCE}",
            job_bytes!()
        );
        for (sender, _) in senders.into_iter().filter(|(_, bytes)| *bytes >= spared) {
            // If there is none after it, the next pass starts from the first.
            let passed = self.passed_by_sender.remove(&sender).unwrap_or_default();
            let oldest: Vec<(u64, Stamp, u64)> =
                db.rows(&sql, (&sender, passed.0), |row| row.try_into())?;
            let Some(&(_, sent, _)) = oldest.first() else {
                continue;
            };
            for (number, _, bytes) in oldest {
                prune(db, JobNumber(number))?;
                self.passed_by_sender
                    .insert(sender.clone(), JobNumber(number));
                excess = excess.saturating_sub(bytes);
                if excess == 0 {
                    break;
                }
            }
            let is_flood = now.since(sent) < FLOOD_AGE;
            return Ok(if is_flood {
                Pass::CutShort(sender.parse()?)
            } else {
                Pass::Pruned
            });
        }
        Ok(Pass::Nothing)
    }
}

/// Deletes pruned jobs whose ids need not be remembered any more. False if there were none.
fn forget_old(Tx { db, now }: Tx<'_>) -> Result<bool> {
    let sql = "DELETE FROM job WHERE number IN
               (SELECT number FROM job WHERE pruned AND finished < ?1 ORDER BY finished LIMIT ?2)";
    Ok(db.run(sql, (now.certainly_ago(ID_MEMORY), AT_ONCE))? > 0)
}

fn forget_early(tx: Tx<'_>, sender: &str) -> Result<Pass> {
    gap::begin(tx)?;
    let sql = "DELETE FROM job WHERE number IN
               (SELECT number FROM job INDEXED BY job_by_sender WHERE sender = ?1 AND pruned ORDER BY number LIMIT ?2)";
    tx.db.run(sql, (sender, 5 * AT_ONCE))?;
    Ok(Pass::CutShort(sender.parse()?))
}

fn prune(db: &Connection, number: JobNumber) -> Result<()> {
    let sql =
        "UPDATE job SET pruned = 1, args = ?2, stdout = NULL, stderr = NULL WHERE number = ?1";
    db.run(sql, (number.0, db::cbor(&Args::default())))?;
    // SQLite merges pages only when a row is deleted. One that has merely shrunk would keep a page to itself.
    let columns = |row: &rusqlite::Row<'_>| {
        (0..row.as_ref().column_count())
            .map(|index| row.get(index))
            .collect()
    };
    let row: Option<Vec<Value>> = db.first(
        "DELETE FROM job WHERE number = ?1 RETURNING *",
        [number.0],
        columns,
    )?;
    if let Some(row) = row {
        let places = vec!["?"; row.len()].join(",");
        db.run(
            &format!("INSERT INTO job VALUES ({places})"),
            params_from_iter(row),
        )?;
    }
    Ok(())
}
