//! Reading the job history.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use roost_host::report::Hinted;
use roost_proto::{
    Blob, CommandId, Digest, ID_MEMORY, Incarnation, Name, Reply, Status,
    verbs::{Job, Jobs, Page},
};
use roost_store::{
    clock::{Now, Stamp},
    db::{Cached, Columns},
};
use roost_text::{listed, quoted};
use rusqlite::{Connection, Row, ToSql};

use super::{History, OPEN};

/// Of each stream.
pub(super) const MAX_OUTPUT_BYTES: usize = 256 * 1024;
/// With one more job of the largest size, a page still fits a packet.
const PAGE_BYTES: usize = 768 * 1024;
/// About what a job takes beside its arguments and output.
pub(super) const JOB_BYTES: usize = 400;
const COLUMNS: &str =
    "number, id, sender, agent, action, digest, sent, deadline, status, finished, args, outcome, pruned";
/// The broker's notice of an expiry has come by then.
const OVERDUE_AFTER: Duration = Duration::from_secs(2);
/// A command without an id cannot be asked about. It is given up this long after its deadline.
const NAMELESS_PATIENCE: Duration = Duration::from_secs(86_400);

/// Reads [`COLUMNS`], and the output if that follows.
fn read(row: &Row<'_>, now: &Now) -> rusqlite::Result<Job> {
    let outcome: Option<(_, _, _, _, _)> = row.cbor(11)?;
    let (exit_code, truncated, duration_ms, reason, started) = outcome.unwrap_or_default();
    let output = |index: usize| {
        Blob(row.get_ref(index).ok().and_then(|it| it.as_blob().ok()).unwrap_or_default().into())
    };
    let mut reply =
        Reply { exit_code, truncated, duration_ms, reason, started, ..Reply::new(row.parsed(8)?) };
    (reply.stdout, reply.stderr, reply.agent) = (output(13), output(14), Some(row.parsed(3)?));
    let (sent, deadline, finished): (Stamp, Stamp, Option<Stamp>) = (row.get(6)?, row.get(7)?, row.get(9)?);
    if reply.status == Status::Queued && now.until(deadline) < 0 {
        reply.reason = Some("its deadline has passed, but it may have reached the box before that".into());
    } else if reply.status == Status::Queued && now.is_unsure_of(deadline) {
        reply.reason = Some(
            "it waits until the broker's clock is set, which tells whether its deadline has passed".into(),
        );
    } else if row.get(12)? && !reply.never_started() {
        reply.truncated = true;
        let gone = "the history no longer has its arguments and output".to_owned();
        reply.reason = Some(reply.reason.map_or(gone.clone(), |reason| format!("{reason}; {gone}")));
    }
    Ok(Job {
        number: row.get(0)?,
        sender: row.parsed(2)?,
        args: row.cbor(10)?,
        sent: now.show(sent),
        deadline: now.show(deadline),
        finished: finished.map(|finished| now.show(finished)),
        reply: reply.about(row.parsed_or_null(1)?.as_ref(), &row.parsed(4)?, &Digest(row.get(5)?)),
    })
}

/// A job without its output.
pub(crate) fn by_number(History { db, now }: History<'_>, number: u64) -> Result<Job> {
    let job =
        db.first(&format!("SELECT {COLUMNS} FROM job WHERE number = ?1"), [number], |row| read(row, now))?;
    job.with_context(|| format!("the history has no job number {number}"))
}

pub(crate) fn last_number(db: &Connection) -> Result<u64> {
    Ok(db.first("SELECT ifnull(max(number), 0) FROM job", [], |row| row.get(0))?.unwrap_or(0))
}

/// Of a job's sender.
pub(crate) fn incarnation_of(db: &Connection, number: u64) -> Result<Option<Incarnation>> {
    Ok(db
        .first("SELECT incarnation FROM job WHERE number = ?1", [number], |row| row.parsed_or_null(0))?
        .flatten())
}

/// How many jobs each box has that are open, and that are running.
pub(crate) fn open_counts(db: &Connection) -> Result<Vec<(Name, u64, u64)>> {
    let sql = format!(
        "SELECT agent, count(*), sum(status = 'running') FROM job INDEXED BY job_not_ok WHERE {OPEN} GROUP BY agent"
    );
    Ok(db.rows(&sql, [], |row| Ok((row.parsed(0)?, row.get(1)?, row.get(2)?)))?)
}

/// A job that is overdue, or that was closed without its box, and of which that box has not been told.
pub(crate) struct Untold {
    pub(crate) job: Job,
    pub(crate) incarnation: Option<Incarnation>,
    /// It is so old that its box may have forgotten it.
    pub(crate) is_ancient: bool,
}

/// Some of them, for the boxes that pass a test.
pub(crate) fn untold(
    history: History<'_>,
    can_be_told: impl Fn(&str) -> bool,
    limit: usize,
) -> Result<Vec<Untold>> {
    let mut statement = history.db.prepare_cached(
        "SELECT number, agent, sent, deadline, finished IS NOT NULL, id IS NULL FROM job INDEXED BY job_not_ok
         WHERE status != 'ok' AND status IN ('queued', 'running', 'cancelled', 'expired', 'interrupted')
         AND NOT from_agent AND NOT box_told AND orphaned & 2 = 0 AND (id IS NOT NULL OR status = 'queued')",
    )?;
    let (mut rows, mut untold) = (statement.query([])?, Vec::new());
    while untold.len() < limit
        && let Some(row) = rows.next()?
    {
        let patience = if row.get(5)? { NAMELESS_PATIENCE } else { OVERDUE_AFTER };
        let is_due = row.get(4)? || history.now.since(row.get(3)?) > patience;
        if is_due && can_be_told(row.get_ref(1)?.as_str()?) {
            let number = row.get(0)?;
            untold.push(Untold {
                job: by_number(history, number)?,
                incarnation: incarnation_of(history.db, number)?,
                is_ancient: history.now.since(row.get(2)?) > ID_MEMORY,
            });
        }
    }
    Ok(untold)
}

/// Queued jobs after a number, oldest first.
pub(crate) fn open_after(history: History<'_>, after: u64) -> Result<Page<Job, u64>> {
    let sql = format!(
        "SELECT {COLUMNS} FROM job INDEXED BY job_not_ok WHERE status != 'ok' AND status = 'queued' AND number > ?1 ORDER BY number"
    );
    page(history, &sql, &[&after], usize::MAX, Duration::MAX)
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
    let ids: Vec<CommandId> =
        db.rows(sql, (typed, end_of(typed), sender.map(|sender| &**sender)), |row| row.parsed(0))?;
    match &ids[..] {
        [] => Err(anyhow!("no job that this login can see has an id that starts with {}", quoted(typed))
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
pub(crate) fn search(history: History<'_>, Search { sender, filter }: &Search) -> Result<Page<Job, u64>> {
    let id = filter.id.as_deref().map(|typed| resolve_id(history.db, sender.as_ref(), typed)).transpose()?;
    let run = filter.run.as_ref().map(|run| format!("{run}."));
    let run_end = run.as_deref().map(end_of);
    let trouble = filter.status.filter(|status| *status != Status::Ok).map(Status::as_str);
    let ok = filter.status.filter(|_| trouble.is_none()).map(Status::as_str);
    // From the narrowest to the widest: the first that applies names the index.
    let conditions = [
        (id.as_deref(), "id = ?", "INDEXED BY job_by_id"),
        (run.as_deref(), "id >= ?", "INDEXED BY job_by_id"),
        (run_end.as_deref(), "id < ?", ""),
        (filter.agent.as_deref(), "agent = ?", "INDEXED BY job_by_agent"),
        (trouble, "status != 'ok' AND status = ?", "INDEXED BY job_not_ok"),
        (sender.as_deref(), "orphaned & 1 = 0 AND sender = ?", "INDEXED BY job_by_sender"),
        (ok, "status = ?", "NOT INDEXED"),
    ];
    let applying: Vec<_> = conditions.iter().filter(|(value, ..)| value.is_some()).collect();
    let before = filter.after.map_or(i64::MAX, |after| after as i64);
    let params: Vec<&dyn ToSql> =
        applying.iter().map(|(value, ..)| value as &dyn ToSql).chain([&before as &dyn ToSql]).collect();
    let tests = applying.iter().map(|(_, test, _)| *test).chain(filter.own.then_some("orphaned = 0"));
    let tests = tests.chain(id.is_none().then_some("NOT pruned"));
    let tests: String = tests.map(|test| format!("{test} AND ")).collect();
    let (index, output) = (
        applying.first().map_or("", |(.., index)| index),
        if filter.without_output { "" } else { ", stdout, stderr" },
    );
    // The inner query sorts numbers only, never outputs.
    let numbers = format!(
        "SELECT number FROM job {index} WHERE {tests} number < ? ORDER BY number DESC LIMIT {}",
        PAGE_BYTES / JOB_BYTES + 2
    );
    let sql = format!("SELECT {COLUMNS}{output} FROM job WHERE number IN ({numbers}) ORDER BY number DESC");
    let max_age = filter.since_s.map_or(Duration::MAX, Duration::from_secs);
    page(history, &sql, &params, filter.limit.unwrap_or(usize::MAX), max_age)
}

fn page(
    History { db, now }: History<'_>,
    sql: &str,
    params: &[&dyn ToSql],
    limit: usize,
    max_age: Duration,
) -> Result<Page<Job, u64>> {
    let (mut page, mut bytes) = (Page { items: Vec::<Job>::new(), next: None }, 0);
    for job in
        db.prepare_cached(sql)?.query_map(params, |row| Ok((read(row, now)?, now.since(row.get(6)?))))?
    {
        let (job, age) = job?;
        if age > max_age {
            break;
        } else if page.items.len() >= limit || bytes > PAGE_BYTES {
            page.next = page.items.last().map(|job| job.number);
            break;
        }
        let args: usize = job.args.iter().map(|(key, value)| key.len() + value.len()).sum();
        bytes += JOB_BYTES + args + job.reply.stdout.0.len() + job.reply.stderr.0.len();
        page.items.push(job);
    }
    Ok(page)
}
