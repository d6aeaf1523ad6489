//! The rows of the table `job`: finding the one that a message is about, and writing it.

use anyhow::Result;
use roost_proto::{CommandId, Digest, Incarnation, JobNumber, Name, Reply, Route};
use roost_store::db::{self, Cached, Columns};
use rusqlite::{Connection, Params, Row, params};
use serde::{Deserialize, Serialize};

use super::{
    entry::{ReplyFormat, Sighting},
    standing::{Copy, Standing},
};
use crate::store::Tx;

/// In the form that lets SQLite use the index `job_not_ok`.
pub(super) const OPEN: &str = "status != 'ok' AND status IN ('queued', 'running')";
const SELECT: &str = "SELECT number, status, from_agent, copies, sender, id FROM job";
/// Of each stream. An agent of ours sends no more. Any other must not make a job too large to be listed.
const MAX_OUTPUT_BYTES: usize = 256 * 1024;
const MAX_REASON_CHARS: usize = 500;

/// The column `outcome`: a final reply's exit code, whether its output is cut, its duration in milliseconds, its
/// reason, and whether it had started.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct StoredOutcome(
    pub(super) Option<i32>,
    pub(super) bool,
    pub(super) Option<u64>,
    pub(super) Option<String>,
    pub(super) Option<bool>,
);

/// A job's row, as far as it decides what an event does.
pub(super) struct Found {
    pub(super) number: JobNumber,
    pub(super) standing: Standing,
    pub(super) sender: Name,
    pub(super) id: Option<CommandId>,
}

fn found(row: &Row<'_>) -> rusqlite::Result<Found> {
    let standing = Standing::restored(row.parsed(1)?, row.get(2)?, row.cbor(3)?);
    Ok(Found {
        number: JobNumber(row.get(0)?),
        standing,
        sender: row.parsed(4)?,
        id: row.parsed_or_null(5)?,
    })
}

/// What a message tells of the job that it is about.
pub(super) struct Key<'a> {
    pub(super) sender: &'a Name,
    pub(super) incarnation: Option<&'a Incarnation>,
    pub(super) agent: &'a Name,
    pub(super) id: Option<&'a CommandId>,
    pub(super) digest: Option<&'a Digest>,
    pub(super) copy: Option<&'a Copy>,
}

/// Commands without an id are told apart by their copy, or else by their order.
pub(super) fn find(db: &Connection, key: Key<'_>) -> Result<Option<Found>> {
    // A removed sender's job that is still open can still get its result.
    const SAME: &str =
        "agent = ?2 AND sender = ?3 AND (orphaned = 0 OR finished IS NULL) AND (?4 IS NULL OR digest = ?4)
                        AND ifnull(incarnation = ?5, true)";
    let params = params![
        key.id.map(|id| &**id),
        &**key.agent,
        &**key.sender,
        key.digest.map(|digest| &digest.0),
        key.incarnation.map(|incarnation| &**incarnation)
    ];
    if key.id.is_some() {
        return Ok(db.first(
            &format!("{SELECT} INDEXED BY job_by_id WHERE id = ?1 AND {SAME}"),
            params,
            found,
        )?);
    }
    let sql = format!(
        "{SELECT} INDEXED BY job_not_ok WHERE {OPEN} AND id IS ?1 AND {SAME} ORDER BY number"
    );
    first_with(db, key.copy, &sql, params)
}

/// The open job of a box that has this copy.
pub(super) fn find_by_copy(db: &Connection, agent: &Name, copy: &Copy) -> Result<Option<Found>> {
    first_with(db, Some(copy), &open_of_box(), [&**agent])
}

pub(super) fn find_by_number(db: &Connection, number: JobNumber) -> Result<Option<Found>> {
    Ok(db.first(&format!("{SELECT} WHERE number = ?1"), [number.0], found)?)
}

pub(super) fn find_open(db: &Connection, agent: &Name) -> Result<Vec<Found>> {
    Ok(db.rows(&open_of_box(), [&**agent], found)?)
}

fn open_of_box() -> String {
    format!("{SELECT} INDEXED BY job_not_ok WHERE {OPEN} AND agent = ?1")
}

fn first_with(
    db: &Connection,
    copy: Option<&Copy>,
    sql: &str,
    params: impl Params,
) -> Result<Option<Found>> {
    for job in db.prepare_cached(sql)?.query_map(params, found)? {
        let job = job?;
        if copy.is_none_or(|copy| job.standing.copies().contains(copy)) {
            return Ok(Some(job));
        }
    }
    Ok(None)
}

pub(super) fn insert(
    Tx { db, now }: Tx<'_>,
    sighting: &Sighting,
    standing: Standing,
) -> Result<Found> {
    let Sighting {
        route,
        incarnation,
        request,
        deadline,
        format,
        ..
    } = sighting;
    let Route {
        agent,
        action,
        sender,
    } = route;
    db.run(
        "INSERT INTO job (id, sender, incarnation, agent, action, digest, sent, deadline, status, copies, caller, args)
         VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, 'queued', ?9, ?10, ?11)",
        params![
            request.id.as_deref(),
            &**sender,
            incarnation.as_deref(),
            &**agent,
            &**action,
            request.digest.0,
            now.stamp(),
            deadline,
            db::cbor(&standing.copies()),
            db::cbor(format),
            stored_args(sighting),
        ],
    )?;
    Ok(Found {
        number: JobNumber(db.last_insert_rowid() as u64),
        standing,
        sender: sender.clone(),
        id: request.id.clone(),
    })
}

/// Arguments that cannot be read are stored as none.
fn stored_args(sighting: &Sighting) -> Vec<u8> {
    db::cbor(&sighting.request.args.clone().unwrap_or_default())
}

/// Takes the deadline and the reply's format from a later copy.
pub(super) fn note_repeat(db: &Connection, number: JobNumber, sighting: &Sighting) -> Result<()> {
    let sql = "UPDATE job SET caller = ?2, deadline = max(deadline, ?3), box_told = box_told AND finished IS NOT NULL,
               args = iif(pruned AND status = 'refused', ?4, args) WHERE number = ?1";
    db.run(
        sql,
        params![
            number.0,
            db::cbor(&sighting.format),
            sighting.deadline,
            stored_args(sighting)
        ],
    )?;
    Ok(())
}

pub(super) fn save_open(db: &Connection, number: JobNumber, standing: &Standing) -> Result<()> {
    let sql = "UPDATE job SET status = ?2, copies = ?3, finished = NULL, outcome = NULL, pruned = 0 WHERE number = ?1";
    db.run(
        sql,
        params![
            number.0,
            standing.status().as_str(),
            db::cbor(&standing.copies())
        ],
    )?;
    Ok(())
}

pub(super) fn save_finished(
    Tx { db, now }: Tx<'_>,
    number: JobNumber,
    standing: &Standing,
    reply: &Reply,
) -> Result<()> {
    let outputs = [&reply.stdout.0, &reply.stderr.0];
    let is_cut = reply.truncated || outputs.iter().any(|output| output.len() > MAX_OUTPUT_BYTES);
    let [stdout, stderr] = outputs.map(|output| &output[..output.len().min(MAX_OUTPUT_BYTES)]);
    let reason = reply
        .reason
        .as_deref()
        .map(|reason| roost_text::clipped(reason, MAX_REASON_CHARS).into());
    let outcome = StoredOutcome(
        reply.exit_code,
        is_cut,
        reply.duration_ms,
        reason,
        reply.started,
    );
    db.run(
        "UPDATE job SET status = ?2, from_agent = ?3, copies = ?4, finished = ?5, outcome = ?6, stdout = ?7, stderr = ?8,
         box_told = 0, pruned = 0 WHERE number = ?1",
        params![number.0,
            standing.status().as_str(),
            standing.is_from_agent(),
            db::cbor(&standing.copies()),
            now.stamp(),
            db::cbor(&outcome),
            stdout,
            stderr,
        ],
    )?;
    Ok(())
}

/// How a job's sender is answered, and the incarnation of its login.
pub(super) fn sender_of(
    db: &Connection,
    number: JobNumber,
) -> Result<(ReplyFormat, Option<Incarnation>)> {
    let mut statement =
        db.prepare_cached("SELECT caller, incarnation FROM job WHERE number = ?1")?;
    Ok(statement.query_row([number.0], |row| Ok((row.cbor(0)?, row.parsed_or_null(1)?)))?)
}

/// False if the job is not that box's.
pub(super) fn note_box_told(db: &Connection, number: JobNumber, agent: &Name) -> Result<bool> {
    Ok(db.run(
        "UPDATE job SET box_told = 1 WHERE number = ?1 AND agent = ?2",
        (number.0, &**agent),
    )? > 0)
}

/// Keeps a removed login's jobs from a later login of the same name.
pub(super) fn orphan(db: &Connection, login: &Name) -> Result<()> {
    db.run(
        "UPDATE job SET orphaned = orphaned | 1 WHERE sender = ?1",
        [&**login],
    )?;
    db.run(
        "UPDATE job SET orphaned = orphaned | 2 WHERE agent = ?1",
        [&**login],
    )?;
    Ok(())
}
