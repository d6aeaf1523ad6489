//! How much of a store's file is in use, and giving the rest back.

use std::time::{Duration, Instant};

use rusqlite::Connection;

/// This much stays free in any file, beside a quarter of what is used, so that it does not shrink and grow by turns.
const SLACK_BYTES: u64 = 4 << 20;
/// What one step gives back. Commits wait for it.
const STEP_BYTES: u64 = 2 << 20;
/// A file from before incremental vacuuming must be rewritten once, in memory. That waits until it holds no more.
const MAX_REWRITTEN_BYTES: u64 = 16 << 20;
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// The value of `PRAGMA auto_vacuum`.
const INCREMENTAL: u64 = 2;

fn pragma(db: &Connection, sql: &str) -> rusqlite::Result<u64> {
    db.prepare_cached(sql)?.query_row([], |row| row.get(0))
}

fn free_bytes(db: &Connection) -> rusqlite::Result<u64> {
    Ok(pragma(db, "PRAGMA freelist_count")? * pragma(db, "PRAGMA page_size")?)
}

/// The bytes that a store's rows take up.
pub fn used_bytes(db: &Connection) -> rusqlite::Result<u64> {
    let pages = pragma(db, "PRAGMA page_count")? - pragma(db, "PRAGMA freelist_count")?;
    Ok(pages * pragma(db, "PRAGMA page_size")?)
}

/// Shrinks a file in small steps, between the commits of its thread.
#[derive(Debug)]
pub(super) struct Shrinker {
    due: Instant,
    /// What was free after the last look.
    was_free: u64,
}

impl Default for Shrinker {
    fn default() -> Self {
        Self {
            due: Instant::now() + LOOK_EVERY,
            was_free: 0,
        }
    }
}

impl Shrinker {
    /// How long its thread may wait for other work.
    pub(super) fn patience(&self) -> Duration {
        self.due.saturating_duration_since(Instant::now())
    }

    /// Takes a step if one is due. A file that cannot shrink now is tried again later.
    pub(super) fn tend(&mut self, db: &Connection) {
        let started = Instant::now();
        if started < self.due {
            return;
        }
        let has_shrunk = self.step(db).unwrap_or(false);
        let pause = if has_shrunk {
            started.elapsed()
        } else {
            LOOK_EVERY
        };
        self.due = Instant::now() + pause;
    }

    fn step(&mut self, db: &Connection) -> rusqlite::Result<bool> {
        let free = free_bytes(db)?;
        let used = used_bytes(db)?;
        // While a backlog drains, shrinking would move the very pages that go next.
        let is_steady = std::mem::replace(&mut self.was_free, free).abs_diff(free) < STEP_BYTES;
        if !is_steady || free <= SLACK_BYTES + used / 4 {
            return Ok(false);
        }
        if pragma(db, "PRAGMA auto_vacuum")? == INCREMENTAL {
            let pages = STEP_BYTES / pragma(db, "PRAGMA page_size")?;
            let mut vacuum = db.prepare(&format!("PRAGMA incremental_vacuum({pages})"))?;
            // It frees one page for each row.
            vacuum.query_map([], |_| Ok(()))?.try_for_each(|row| row)?;
        } else if used <= MAX_REWRITTEN_BYTES {
            db.execute_batch("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")?;
        } else {
            return Ok(false);
        }
        self.was_free = free_bytes(db)?;
        if self.was_free <= SLACK_BYTES + used / 4 {
            empty_log(db)?;
        }
        Ok(true)
    }
}

/// Only this cuts the file and its log short. It gives way to a backup that is reading.
fn empty_log(db: &Connection) -> rusqlite::Result<()> {
    db.busy_timeout(Duration::from_millis(100))?;
    let outcome = db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()));
    db.busy_timeout(super::file::BUSY_PATIENCE)?;
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::db::{Format, open};

    #[test]
    fn a_file_of_any_age_gives_back_what_has_been_deleted_and_keeps_the_rest() {
        let format = Format {
            application: *b"Test",
            migrations: &["CREATE TABLE a (n INTEGER PRIMARY KEY, content)"],
            page_bytes: 4_096,
            recovery: "",
        };
        for make_old in ["", "PRAGMA auto_vacuum = NONE; VACUUM"] {
            let dir = tempfile::tempdir().unwrap();
            let db = open(&dir.path().join("a.db"), format).unwrap();
            db.execute_batch(make_old).unwrap();
            db.execute_batch(
                "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c LIMIT 300)
                 INSERT INTO a SELECT n, zeroblob(100000) FROM c;
                 DELETE FROM a WHERE n <= 290",
            )
            .unwrap();
            let mut shrinker = Shrinker::default();
            assert!(!shrinker.step(&db).unwrap(), "it waits until that is over");
            while shrinker.step(&db).unwrap() {}
            let files = dir.path().read_dir().unwrap();
            let bytes: u64 = files.map(|it| it.unwrap().metadata().unwrap().len()).sum();
            assert!(bytes < 6 << 20, "{bytes}");
            assert_eq!(
                pragma(&db, "SELECT sum(length(content)) FROM a"),
                Ok(1_000_000)
            );
        }
    }
}
