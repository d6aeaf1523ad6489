//! Reading the job history.

use anyhow::{Context, Result, anyhow, bail};
use roost_host::{
    db::{Cached, Columns},
    report::Hinted,
};
use roost_proto::{
    Blob, CommandId, Digest, Name, Reply, Status,
    text::{listed, quoted},
    time::{from_ms, now_ms},
    verbs::{Job, Jobs, Page},
};
use rusqlite::{Connection, Row, ToSql};

use super::OPEN;

/// Of each stream.
pub(super) const MAX_OUTPUT_BYTES: usize = 256 * 1024;
/// With one more job of the largest size, a page still fits a packet.
const PAGE_BYTES: usize = 768 * 1024;
/// About what a job takes beside its arguments and output.
pub(super) const JOB_BYTES: usize = 400;
const COLUMNS: &str =
    "number, id, sender, agent, action, digest, sent, deadline, status, finished, args, outcome";

/// Reads [`COLUMNS`], and the output if that follows.
fn read(row: &Row<'_>) -> rusqlite::Result<Job> {
    let outcome: Option<(_, _, _, _, _)> = row.cbor(11)?;
    let (exit_code, truncated, duration_ms, reason, started) = outcome.unwrap_or_default();
    let output = |index: usize| {
        Blob(row.get_ref(index).ok().and_then(|it| it.as_blob().ok()).unwrap_or_default().into())
    };
    let mut reply =
        Reply { exit_code, truncated, duration_ms, reason, started, ..Reply::new(row.parsed(8)?) };
    (reply.stdout, reply.stderr, reply.agent) = (output(12), output(13), Some(row.parsed(3)?));
    let (sent, deadline, finished): (i64, i64, Option<i64>) = (row.get(6)?, row.get(7)?, row.get(9)?);
    if reply.status == Status::Queued && deadline < now_ms() {
        reply.reason = Some("its deadline has passed, but it may have reached the box before that".into());
    }
    Ok(Job {
        number: row.get(0)?,
        sender: row.parsed(2)?,
        args: row.cbor(10)?,
        sent: from_ms(sent),
        deadline: from_ms(deadline),
        finished: finished.map(from_ms),
        reply: reply.about(row.parsed_or_null(1)?.as_ref(), &row.parsed(4)?, &Digest(row.get(5)?)),
    })
}

/// A job without its output, and its box.
pub(crate) fn by_number(db: &Connection, number: u64) -> Result<(Name, Job)> {
    let job = db.first(&format!("SELECT {COLUMNS} FROM job WHERE number = ?1"), [number], |row| {
        Ok((row.parsed(3)?, read(row)?))
    })?;
    job.with_context(|| format!("the history has no job number {number}"))
}

pub(crate) fn last_number(db: &Connection) -> Result<u64> {
    Ok(db.first("SELECT ifnull(max(number), 0) FROM job", [], |row| row.get(0))?.unwrap_or(0))
}

pub(crate) fn open_counts(db: &Connection) -> Result<Vec<(Name, u64)>> {
    let sql = format!("SELECT agent, count(*) FROM job INDEXED BY job_not_ok WHERE {OPEN} GROUP BY agent");
    Ok(db.rows(&sql, [], |row| Ok((row.parsed(0)?, row.get(1)?)))?)
}

/// Queued jobs after a number, oldest first.
pub(crate) fn open_after(db: &Connection, after: u64) -> Result<Page<Job, u64>> {
    let sql = format!(
        "SELECT {COLUMNS} FROM job INDEXED BY job_not_ok WHERE status != 'ok' AND status = 'queued' AND number > ?1 ORDER BY number"
    );
    page(db, &sql, &[&after], usize::MAX, i64::MIN)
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
pub(crate) fn search(db: &Connection, Search { sender, filter }: &Search) -> Result<Page<Job, u64>> {
    let id = filter.id.as_deref().map(|typed| resolve_id(db, sender.as_ref(), typed)).transpose()?;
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
    let since = filter
        .since_s
        .map_or(i64::MIN, |seconds| now_ms().saturating_sub_unsigned(seconds.saturating_mul(1_000)));
    page(db, &sql, &params, filter.limit.unwrap_or(usize::MAX), since)
}

fn page(
    db: &Connection,
    sql: &str,
    params: &[&dyn ToSql],
    limit: usize,
    since: i64,
) -> Result<Page<Job, u64>> {
    let (mut page, mut bytes) = (Page { items: Vec::<Job>::new(), next: None }, 0);
    for job in db.prepare_cached(sql)?.query_map(params, read)? {
        let job = job?;
        if job.sent.as_millisecond() < since {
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
