//! Keeping the job history within its age and size.

use anyhow::Result;
use roost_host::db::{self, Cached, Columns};
use roost_proto::{Name, time::now_ms};
use rusqlite::Connection;

use super::query::JOB_BYTES;
use crate::Retention;

/// Deletes some of the oldest jobs if they are past the age or the store is past its size. Gives the boxes of the open
/// ones among them, which go only when their deadline is that old; `None` if nothing was deleted.
pub(crate) fn prune(db: &Connection, retention: Retention) -> Result<Option<Vec<Name>>> {
    const AT_ONCE: usize = 200;
    let oldest_kept = now_ms() - retention.max_age.0.as_millis() as i64;
    let mut excess = db::used_bytes(db)?.saturating_sub(retention.max_bytes);
    let mut statement =
        db.prepare_cached("SELECT number, sent, deadline, finished, agent, length(args) + ifnull(length(stdout) + length(stderr), 0)
         FROM job ORDER BY number")?;
    let mut rows = statement.query([])?;
    let (mut doomed, mut open) = (Vec::<u64>::new(), Vec::new());
    while doomed.len() < AT_ONCE
        && let Some(row) = rows.next()?
        && (excess > 0 || row.get::<_, i64>(1)? < oldest_kept)
    {
        match row.get::<_, Option<i64>>(3)? {
            Some(finished) if excess > 0 || finished < oldest_kept => {
                doomed.push(row.get(0)?);
                excess = excess.saturating_sub(JOB_BYTES as u64 + row.get::<_, u64>(5)?);
            }
            None if row.get::<_, i64>(2)? < oldest_kept => {
                doomed.push(row.get(0)?);
                open.push(row.parsed(4)?);
            }
            _ => {}
        }
    }
    drop(rows);
    if !doomed.is_empty() {
        db::transact(db, |db| {
            Ok(doomed
                .iter()
                .try_for_each(|number| db.run("DELETE FROM job WHERE number = ?1", [number]).map(drop))?)
        })?;
    }
    Ok((!doomed.is_empty()).then_some(open))
}
