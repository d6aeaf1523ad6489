//! Reading the job history.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use roost_host::report::Hinted;
use roost_proto::{
    Blob, CommandId, Digest, ID_MEMORY, Incarnation, JobNumber, Name, Reply, Status,
    verbs::{Job, Jobs, Page},
};
use roost_store::{
    clock::{Now, Stamp},
    db::{Cached, Columns},
};
use roost_text::{listed, quoted};
use rusqlite::{Connection, Row, ToSql};

use super::rows::{self, OPEN, StoredOutcome};
use crate::store::Tx;
/// With one more job of the largest size, a page still fits a packet.
const PAGE_BYTES: usize = 768 * 1024;
/// About what a job takes beside its arguments and output.
const JOB_BYTES: usize = 400;
const COLUMNS: &str = "number, id, sender, agent, action, digest, sent, deadline, status, finished, args, outcome, pruned";
/// The broker's notice of an expiry has come by then.
const OVERDUE_AFTER: Duration = Duration::from_secs(2);
/// A command without an id cannot be asked about. It is given up this long after its deadline.
const NAMELESS_PATIENCE: Duration = Duration::from_secs(86_400);

/// Jobs that the history has closed, or may have to, and of which their box has not been told.
const UNTOLD: &str =
    "status != 'ok' AND status IN ('queued', 'running', 'cancelled', 'expired', 'interrupted')
                      AND NOT from_agent AND NOT box_told AND orphaned & 2 = 0";

/// Reads [`COLUMNS`], and the output if that follows.
fn read(row: &Row<'_>, now: &Now) -> rusqlite::Result<Job> {
    let outcome: Option<StoredOutcome> = row.cbor(11)?;
    let StoredOutcome(exit_code, truncated, duration_ms, reason, started) =
        outcome.unwrap_or_default();
    let output = |index: usize| {
        let bytes = row
            .get_ref(index)
            .ok()
            .and_then(|value| value.as_blob().ok());
        Blob(bytes.unwrap_or_default().into())
    };
    let mut reply = Reply {
        exit_code,
        truncated,
        duration_ms,
        reason,
        started,
        stdout: output(13),
        stderr: output(14),
        agent: Some(row.parsed(3)?),
        ..Reply::new(row.parsed(8)?)
    };
    let deadline: Stamp = row.get(7)?;
    let finished: Option<Stamp> = row.get(9)?;
    let is_pruned: bool = row.get(12)?;
    if reply.status == Status::Queued {
        reply.reason = why_overdue(deadline, now).map(Into::into);
    } else if is_pruned && !reply.never_started() {
        let gone = "the history no longer has its arguments and output";
        reply.truncated = true;
        reply.reason = Some(
            reply
                .reason
                .map_or(gone.into(), |reason| format!("{reason}; {gone}")),
        );
    }
    Ok(Job {
        number: JobNumber(row.get(0)?),
        sender: row.parsed(2)?,
        args: row.cbor(10)?,
        sent: now.show(row.get(6)?),
        deadline: now.show(deadline),
        finished: finished.map(|finished| now.show(finished)),
        reply: reply.about(
            row.parsed_or_null(1)?.as_ref(),
            &row.parsed(4)?,
            &Digest(row.get(5)?),
        ),
    })
}

fn why_overdue(deadline: Stamp, now: &Now) -> Option<&'static str> {
    if now.until(deadline) < 0 {
        Some("its deadline has passed, but it may have reached the box before that")
    } else if now.is_unsure_of(deadline) {
        Some(
            "it waits until the broker's clock is set, which tells whether its deadline has passed",
        )
    } else {
        None
    }
}

/// A job without its output.
pub(super) fn by_number(Tx { db, now }: Tx<'_>, number: JobNumber) -> Result<Job> {
    let job = db.first(
        &format!("SELECT {COLUMNS} FROM job WHERE number = ?1"),
        [number.0],
        |row| read(row, now),
    )?;
    job.with_context(|| format!("the history has no job number {number}"))
}

pub(super) fn last_number(tx: Tx<'_>) -> Result<JobNumber> {
    let sql = "SELECT ifnull(max(number), 0) FROM job";
    Ok(JobNumber(tx.db.query_row(sql, [], |row| row.get(0))?))
}

/// How many jobs each box has that are open, and that are running.
pub(super) fn open_counts(tx: Tx<'_>) -> Result<Vec<(Name, u64, u64)>> {
    let sql = format!(
        "SELECT agent, count(*), sum(status = 'running') FROM job INDEXED BY job_not_ok WHERE {OPEN} GROUP BY agent"
    );
    Ok(tx.db.rows(&sql, [], |row| {
        Ok((row.parsed(0)?, row.get(1)?, row.get(2)?))
    })?)
}

/// Each with how long ago it was closed.
pub(super) fn closed_and_untold(Tx { db, now }: Tx<'_>) -> Result<Vec<(Job, Duration)>> {
    let sql = format!(
        "SELECT {COLUMNS} FROM job INDEXED BY job_not_ok WHERE {UNTOLD} AND finished IS NOT NULL AND orphaned = 0"
    );
    let with_age = |row: &Row<'_>| {
        Ok((
            Job {
                args: Default::default(),
                ..read(row, now)?
            },
            now.since(row.get(9)?),
        ))
    };
    Ok(db.rows(&sql, [], with_age)?)
}

/// A job that is overdue, or that was closed without its box, and of which that box has not been told.
pub(crate) struct Untold {
    pub(crate) job: Job,
    pub(crate) incarnation: Option<Incarnation>,
    /// It is so old that its box may have forgotten it.
    pub(crate) is_ancient: bool,
}

/// Some of those that pass a test of their box and their number.
pub(super) fn untold(
    tx: Tx<'_>,
    mut is_wanted: impl FnMut(&str, JobNumber) -> bool,
    limit: usize,
) -> Result<Vec<Untold>> {
    let mut statement = tx.db.prepare_cached(&format!(
        "SELECT number, agent, sent, deadline, finished IS NOT NULL, id IS NULL FROM job INDEXED BY job_not_ok
         WHERE {UNTOLD} AND (id IS NOT NULL OR status = 'queued')"
    ))?;
    let mut candidates = statement.query([])?;
    let mut untold = Vec::new();
    while untold.len() < limit
        && let Some(row) = candidates.next()?
    {
        let number = JobNumber(row.get(0)?);
        let is_closed: bool = row.get(4)?;
        let patience = if row.get(5)? {
            NAMELESS_PATIENCE
        } else {
            OVERDUE_AFTER
        };
        let is_due = is_closed || tx.now.since(row.get(3)?) > patience;
        if is_due && is_wanted(row.get_ref(1)?.as_str()?, number) {
            let (_, incarnation) = rows::sender_of(tx.db, number)?;
            let is_ancient = tx.now.since(row.get(2)?) > ID_MEMORY;
            untold.push(Untold {
                job: by_number(tx, number)?,
                incarnation,
                is_ancient,
            });
        }
    }
    Ok(untold)
}

/// Oldest first.
pub(super) fn queued_after(tx: Tx<'_>, number: JobNumber) -> Result<Page<Job, JobNumber>> {
    let sql = format!(
        "SELECT {COLUMNS} FROM job INDEXED BY job_not_ok WHERE status != 'ok' AND status = 'queued' AND number > ?1 ORDER BY number"
    );
    page(tx, &sql, &[&number.0], usize::MAX, Duration::MAX)
}

/// A search by somebody who sees only the jobs of `sender`, or all.
#[derive(Clone, Debug, Default)]
pub(crate) struct Search {
    pub(crate) sender: Option<Name>,
    pub(crate) filter: Jobs,
}

/// All text that starts with the prefix sorts below this.
fn end_of(prefix: &str) -> String {
    format!("{prefix}{}", char::MAX)
}

/// The one id that is, or starts with, what was typed.
pub(crate) fn resolve_id(db: &Connection, sender: Option<&Name>, typed: &str) -> Result<CommandId> {
    let sql = "SELECT DISTINCT id FROM job INDEXED BY job_by_id
               WHERE id >= ?1 AND id < ?2 AND (?3 IS NULL OR sender = ?3 AND orphaned & 1 = 0) ORDER BY id LIMIT 4";
    let ids: Vec<CommandId> = db.rows(
        sql,
        (typed, end_of(typed), sender.map(|sender| &**sender)),
        |row| row.parsed(0),
    )?;
    match &ids[..] {
        [] => Err(anyhow!(
            "no job that this login can see has an id that starts with {}",
            quoted(typed)
        )
        .hint("`ctl jobs` lists them")),
        [first, ..] if ids.len() == 1 || &**first == typed => Ok(first.clone()),
        _ => bail!(
            "{} is the start of several ids, such as {}",
            quoted(typed),
            listed(ids.iter().map(|id| &**id))
        ),
    }
}

/// Newest first.
pub(crate) fn search(
    tx: Tx<'_>,
    Search { sender, filter }: &Search,
) -> Result<Page<Job, JobNumber>> {
    let id = filter
        .id
        .as_deref()
        .map(|typed| resolve_id(tx.db, sender.as_ref(), typed))
        .transpose()?;
    let run = filter.run.as_ref().map(|run| format!("{run}."));
    let run_end = run.as_deref().map(end_of);
    let trouble = filter
        .status
        .filter(|status| *status != Status::Ok)
        .map(Status::as_str);
    let ok = filter
        .status
        .filter(|_| trouble.is_none())
        .map(Status::as_str);
    // From the narrowest to the widest: the first that applies names the index.
    let conditions = [
        (id.as_deref(), "id = ?", "INDEXED BY job_by_id"),
        (run.as_deref(), "id >= ?", "INDEXED BY job_by_id"),
        (run_end.as_deref(), "id < ?", ""),
        (
            filter.agent.as_deref(),
            "agent = ?",
            "INDEXED BY job_by_agent",
        ),
        (
            trouble,
            "status != 'ok' AND status = ?",
            "INDEXED BY job_not_ok",
        ),
        (
            sender.as_deref(),
            "orphaned & 1 = 0 AND sender = ?",
            "INDEXED BY job_by_sender",
        ),
        (ok, "status = ?", "NOT INDEXED"),
    ];
    let applying: Vec<_> = conditions
        .iter()
        .filter(|(value, ..)| value.is_some())
        .collect();
    let before = filter.after.map_or(i64::MAX, |after| after.0 as i64);
    let params: Vec<&dyn ToSql> = applying
        .iter()
        .map(|(value, ..)| value as &dyn ToSql)
        .chain([&before as &dyn ToSql])
        .collect();
    let tests = applying
        .iter()
        .map(|(_, test, _)| *test)
        .chain(filter.own.then_some("orphaned = 0"));
    let tests = tests.chain(id.is_none().then_some("NOT pruned"));
    let tests: String = tests.map(|test| format!("{test} AND ")).collect();
    let index = applying.first().map_or("", |(.., index)| index);
    let output = if filter.without_output {
        ""
    } else {
        ", stdout, stderr"
    };
    // The inner query sorts numbers only, never outputs.
    let numbers = format!(
        "SELECT number FROM job {index} WHERE {tests} number < ? ORDER BY number DESC LIMIT {}",
        PAGE_BYTES / JOB_BYTES + 2
    );
    let sql = format!(
        "SELECT {COLUMNS}{output} FROM job WHERE number IN ({numbers}) ORDER BY number DESC"
    );
    let max_age = filter.since_s.map_or(Duration::MAX, Duration::from_secs);
    page(
        tx,
        &sql,
        &params,
        filter.limit.unwrap_or(usize::MAX),
        max_age,
    )
}

fn page(
    Tx { db, now }: Tx<'_>,
    sql: &str,
    params: &[&dyn ToSql],
    limit: usize,
    max_age: Duration,
) -> Result<Page<Job, JobNumber>> {
    let mut page = Page {
        items: Vec::<Job>::new(),
        next: None,
    };
    let mut bytes = 0;
    for job in db
        .prepare_cached(sql)?
        .query_map(params, |row| Ok((read(row, now)?, now.since(row.get(6)?))))?
    {
        let (job, age) = job?;
        if age > max_age {
            break;
        } else if page.items.len() >= limit || bytes > PAGE_BYTES {
            page.next = page.items.last().map(|job| job.number);
            break;
        }
        let args: usize = job
            .args
            .iter()
            .map(|(key, value)| key.len() + value.len())
            .sum();
        bytes += JOB_BYTES + args + job.reply.stdout.0.len() + job.reply.stderr.0.len();
        page.items.push(job);
    }
    Ok(page)
}
