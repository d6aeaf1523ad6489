//! Keeping the job history within its age and size.
//!
//! A finished job is pruned first: it loses its arguments and output, and leaves the lists. Its id and outcome stay for
//! as long as a retry is safe. An open job is never touched, and only running time makes a job old.

use anyhow::Result;
use roost_proto::{Args, ID_MEMORY};
use roost_store::{
    clock::Stamp,
    db::{self, Cached},
};

use super::{gap, query::JOB_BYTES, runs};
use crate::{config::Retention, store::Tx};

/// In one transaction, so that the history is not held up for long.
const AT_ONCE: usize = 200;
/// Some 300 MB. Past this the oldest go early, which the history then knows for a gap.
const MAX_PRUNED: u64 = 1_000_000;
/// After this many passes, those jobs are looked at again that were open when they were passed.
const PASSES_PER_ROUND: u32 = 720;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pruner {
    retention: Retention,
    /// The jobs up to this number were pruned or open.
    passed: u64,
    passes: u32,
}

impl Pruner {
    pub(crate) fn new(retention: Retention) -> Self {
        Self {
            retention,
            passed: 0,
            passes: 0,
        }
    }

    /// Does some of what is due. False if no job was.
    pub(super) fn pass(&mut self, tx: Tx<'_>) -> Result<bool> {
        let Tx { db, now } = tx;
        let Retention { max_age, max_bytes } = self.retention;
        runs::prune(tx, max_age.0)?;
        self.passes += 1;
        if self.passes.is_multiple_of(PASSES_PER_ROUND) {
            self.passed = 0;
        }
        let pruned: u64 = db.query_row("SELECT count(*) FROM job WHERE pruned", [], |row| {
            row.get(0)
        })?;
        let forgotten_before = if pruned > MAX_PRUNED {
            gap::begin(tx)?;
            Stamp(i64::MAX)
        } else {
            now.certainly_ago(ID_MEMORY)
        };
        let sql = "DELETE FROM job WHERE number IN
                   (SELECT number FROM job WHERE pruned AND finished < ?1 ORDER BY finished LIMIT ?2)";
        if db.run(sql, (forgotten_before, AT_ONCE))? > 0 {
            return Ok(true);
        }
        let excess =
            db::used_bytes(db)?.saturating_sub(max_bytes.saturating_add(pruned * JOB_BYTES as u64));
        let due = self.due(tx, now.certainly_ago(max_age.0), excess)?;
        for number in &due {
            let sql = "UPDATE job SET pruned = 1, args = ?2, stdout = NULL, stderr = NULL WHERE number = ?1";
            db.run(sql, (number, db::cbor(&Args::default())))?;
        }
        Ok(!due.is_empty())
    }

    /// The oldest finished jobs, as far as they are too old or free the excess.
    fn due(&mut self, tx: Tx<'_>, oldest_kept: Stamp, mut excess: u64) -> Result<Vec<u64>> {
        let mut statement = tx.db.prepare_cached(
            "SELECT number, sent, iif(pruned, NULL, finished), length(args) + ifnull(length(stdout) + length(stderr), 0)
             FROM job WHERE number > ?1 ORDER BY number",
        )?;
        let mut rows = statement.query([self.passed])?;
        let mut due = Vec::new();
        let mut is_leading = true;
        while due.len() < AT_ONCE
            && let Some(row) = rows.next()?
        {
            let (number, sent, finished, bytes): (u64, Stamp, Option<Stamp>, u64) =
                row.try_into()?;
            if excess == 0 && sent >= oldest_kept {
                break;
            }
            is_leading &= finished.is_none();
            if is_leading {
                self.passed = number;
            } else if finished.is_some_and(|finished| excess > 0 || finished < oldest_kept) {
                due.push(number);
                excess = excess.saturating_sub(JOB_BYTES as u64 + bytes);
            }
        }
        Ok(due)
    }
}
