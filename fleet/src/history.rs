//! The job history: how commands, replies and the broker's notices change it.
//!
//! A job is one command to one box. A retry is another copy of the same job. The history says that a job never ran only
//! when the broker has given up every copy unsent.

mod prune;
mod query;

use anyhow::Result;
use roost_host::db::{self, Cached, Columns};
use roost_proto::{
    Blob, CommandId, Digest, Dropped, Name, Reply, Request, Route, Status, time::now_ms, verbs::Job,
};
use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};

pub(crate) use self::{
    prune::prune,
    query::{Search, by_number, last_number, open_after, open_counts, resolve_id, search},
};

/// Stands for a copy whose fate the broker will never tell: one on a drive, or in another broker's queue.
const UNTRACKED: &str = "untracked";
const CANCELLED: &str = "cancelled";
/// Past this many tracked copies, further ones are untracked.
const MAX_COPIES: usize = 64;
const OPEN: &str = "status != 'ok' AND status IN ('queued', 'running')";

/// How the sender of a job is answered.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Caller {
    pub(crate) cbor: bool,
    pub(crate) correlation: Option<Blob>,
}

/// A command as the fleet service saw it pass.
#[derive(Clone, Debug)]
pub(crate) struct Sighting {
    pub(crate) route: Route,
    pub(crate) request: Request,
    pub(crate) deadline: i64,
    pub(crate) copy: Option<String>,
    pub(crate) caller: Caller,
}

#[derive(Clone, Debug)]
pub(crate) enum Entry {
    Command(Sighting),
    Dropped(Sighting, Dropped, Option<String>),
    Reply { sender: Name, agent: Name, reply: Reply },
}

/// What an entry did to one box's jobs.
#[derive(Debug)]
pub(crate) struct Change {
    pub(crate) agent: Name,
    pub(crate) opened: i64,
    pub(crate) finished: Option<Job>,
    /// Set if the sender can learn the outcome only from the fleet service.
    pub(crate) tell: Option<Caller>,
}

/// The columns that decide what an entry does to a job.
struct Standing {
    number: u64,
    status: Status,
    from_agent: bool,
    copies: Vec<String>,
}

/// The job that a message is about. Commands without an id are told apart by their copy, or else by their order.
fn find(
    db: &Connection,
    sender: &Name,
    agent: &Name,
    id: Option<&CommandId>,
    digest: Option<&Digest>,
    copy: Option<&str>,
) -> Result<Option<Standing>> {
    const SELECT: &str = "SELECT number, status, from_agent, copies FROM job";
    // A removed sender's job that is still open can still get its result.
    const SAME: &str =
        "agent = ?2 AND sender = ?3 AND (orphaned = 0 OR finished IS NULL) AND (?4 IS NULL OR digest = ?4)";
    let params = params![id.map(|id| &**id), &**agent, &**sender, digest.map(|digest| &digest.0)];
    let read = |row: &rusqlite::Row<'_>| {
        Ok(Standing {
            number: row.get(0)?,
            status: row.parsed(1)?,
            from_agent: row.get(2)?,
            copies: row.cbor(3)?,
        })
    };
    if id.is_some() {
        return Ok(db.first(
            &format!("{SELECT} INDEXED BY job_by_id WHERE id = ?1 AND {SAME}"),
            params,
            read,
        )?);
    }
    let mut statement = db.prepare_cached(&format!(
        "{SELECT} INDEXED BY job_not_ok WHERE {OPEN} AND id IS ?1 AND {SAME} ORDER BY number"
    ))?;
    let wanted = |job: &Standing| copy.is_none_or(|copy| job.copies.iter().any(|known| known == copy));
    Ok(statement.query_map(params, read)?.find(|job| job.as_ref().map_or(true, wanted)).transpose()?)
}

impl Sighting {
    fn find(&self, db: &Connection) -> Result<Option<Standing>> {
        let Self { route, request, copy, .. } = self;
        match (&request.id, copy) {
            (None, None) => Ok(None),
            (id, _) => {
                find(db, &route.sender, &route.agent, id.as_ref(), Some(&request.digest), copy.as_deref())
            }
        }
    }

    fn insert(&self, db: &Connection, copies: &[&str]) -> Result<u64> {
        let Self { route: Route { agent, action, sender }, request, deadline, caller, .. } = self;
        let args = db::cbor(&request.args.clone().unwrap_or_default());
        db.run(
            "INSERT INTO job (id, sender, agent, action, digest, sent, deadline, status, copies, caller, args)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, 'queued', ?8, ?9, ?10)",
            params![request.id.as_deref(), &**sender, &**agent, &**action, request.digest.0, now_ms(), deadline, db::cbor(&copies), db::cbor(caller), args],
        )?;
        Ok(db.last_insert_rowid() as u64)
    }
}

pub(crate) fn record(db: &Connection, entry: &Entry) -> Result<Option<Change>> {
    match entry {
        Entry::Command(sighting) => on_command(db, sighting),
        Entry::Dropped(sighting, why, reason) => on_dropped(db, sighting, *why, reason.as_deref()),
        Entry::Reply { sender, agent, reply } => on_reply(db, sender, agent, reply),
    }
}

fn on_command(db: &Connection, sighting: &Sighting) -> Result<Option<Change>> {
    let opened = Some(Change { agent: sighting.route.agent.clone(), opened: 1, finished: None, tell: None });
    let copy = sighting.copy.as_deref().unwrap_or(UNTRACKED);
    let Some(Standing { number, status, from_agent, mut copies }) = sighting.find(db)? else {
        return sighting.insert(db, &[copy]).map(|_| opened);
    };
    if from_agent {
        return Ok(None);
    }
    // What only the fleet service had closed is open again: this copy can still run.
    let copy = if copies.len() < MAX_COPIES { copy } else { UNTRACKED };
    if !copies.iter().any(|known| known == copy) {
        copies.push(copy.into());
    }
    db.run(
        "UPDATE job SET copies = ?2, caller = ?3, deadline = max(deadline, ?4), status = ?5, finished = NULL, outcome = NULL WHERE number = ?1",
        params![number, db::cbor(&copies), db::cbor(&sighting.caller), sighting.deadline, if status.is_final() { Status::Queued } else { status }.as_str()],
    )?;
    Ok(opened.filter(|_| status.is_final()))
}

fn on_dropped(
    db: &Connection,
    sighting: &Sighting,
    why: Dropped,
    reason: Option<&str>,
) -> Result<Option<Change>> {
    let reply = match why {
        Dropped::Expired => {
            Reply::because(Status::Expired, "its deadline passed while it waited in the broker's queue")
        }
        Dropped::Withdrawn => Reply::withdrawn("it was withdrawn from the broker's queue before it started"),
        Dropped::Revoked => {
            Reply::withdrawn("its box's session, its sender or its grant was removed before it was sent")
        }
        Dropped::Refused => {
            Reply::because(Status::Refused, reason.unwrap_or("it did not fit the box's queue or packet size"))
        }
    };
    // The broker adds its reason last, and only to a command that it never queued. A copy there is the sender's invention.
    if reason.is_some() && why == Dropped::Refused {
        if sighting.request.id.is_some() && sighting.find(db)?.is_some() {
            return Ok(None);
        }
        let number = sighting.insert(db, &[])?;
        return finish(db, number, &reply, false)
            .map(|change| Some(Change { opened: 0, tell: None, ..change }));
    }
    let Some(Standing { number, status, mut copies, .. }) = sighting.find(db)? else { return Ok(None) };
    copies.retain(|copy| Some(copy) != sighting.copy.as_ref());
    set_copies(db, number, &copies)?;
    (copies.is_empty() && status == Status::Queued).then(|| finish(db, number, &reply, false)).transpose()
}

fn set_copies(db: &Connection, number: u64, copies: &[impl Serialize]) -> Result<()> {
    Ok(db
        .run("UPDATE job SET copies = ?2 WHERE number = ?1", params![number, db::cbor(&copies)])
        .map(drop)?)
}

/// Something that leaves a job's outcome to its box alone. It is kept among the copies, as one that is never given up.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Mark {
    /// It may reach its box by drive.
    Packed,
    /// It could not be withdrawn, and its box has been asked to cancel it.
    Cancelled,
}

/// Adds a mark, and says whether the job has been marked as cancelled.
pub(crate) fn mark(db: &Connection, number: u64, mark: Mark) -> Result<bool> {
    let copies =
        db.first("SELECT copies FROM job WHERE number = ?1", [number], |row| row.cbor::<Vec<String>>(0))?;
    let cancelled = matches!(mark, Mark::Cancelled) || copies.iter().flatten().any(|copy| copy == CANCELLED);
    set_copies(db, number, &[if cancelled { CANCELLED } else { UNTRACKED }]).map(|()| cancelled)
}

fn on_reply(db: &Connection, sender: &Name, agent: &Name, reply: &Reply) -> Result<Option<Change>> {
    let Some(job) = find(db, sender, agent, reply.id.as_ref(), reply.digest.as_ref(), None)?
        .filter(|job| !job.from_agent)
    else {
        return Ok(None);
    };
    // Only a box that has lost its journal says that it never started what it may have run.
    if reply.never_started() && matches!(job.status, Status::Running | Status::Interrupted) {
        let unknown =
            Reply::because(Status::Interrupted, "it had started, and the box no longer knows of that");
        return (job.status == Status::Running).then(|| finish(db, job.number, &unknown, false)).transpose();
    } else if reply.status.is_final() {
        let opened = if job.status.is_final() { 0 } else { -1 };
        return finish(db, job.number, reply, true).map(|change| Some(Change { opened, ..change }));
    }
    if (job.status, reply.status) == (Status::Queued, Status::Running) {
        db.run("UPDATE job SET status = 'running' WHERE number = ?1", [job.number])?;
    }
    Ok(None)
}

/// A result that came by drive. Its sender is told, since the agent could not.
pub(crate) fn record_carried(
    db: &Connection,
    sender: &Name,
    agent: &Name,
    reply: &Reply,
) -> Result<Option<Change>> {
    let Some(change) = on_reply(db, sender, agent, reply)? else { return Ok(None) };
    let tell = change.finished.as_ref().map(|job| caller(db, job.number)).transpose()?;
    let finished = change
        .finished
        .map(|job| Job { reply: Reply { agent: Some(agent.clone()), ..reply.clone() }, ..job });
    Ok(Some(Change { tell, finished, ..change }))
}

fn caller(db: &Connection, number: u64) -> Result<Caller> {
    Ok(db.first("SELECT caller FROM job WHERE number = ?1", [number], |row| row.cbor(0))?.unwrap_or_default())
}

fn finish(db: &Connection, number: u64, reply: &Reply, from_agent: bool) -> Result<Change> {
    let Reply { status, exit_code, truncated, duration_ms, started, stdout, stderr, .. } = reply;
    let reason = reply.reason.as_deref().map(|reason| roost_proto::text::clipped(reason, 500));
    // An agent of ours sends no more. Any other must not make a job too large to be listed.
    let [stdout_kept, stderr_kept] =
        [stdout, stderr].map(|output| &output.0[..output.0.len().min(query::MAX_OUTPUT_BYTES)]);
    let truncated = *truncated || stdout_kept.len() + stderr_kept.len() < stdout.0.len() + stderr.0.len();
    db.run(
        "UPDATE job SET status = ?2, finished = ?3, from_agent = ?4, outcome = ?5, stdout = ?6, stderr = ?7 WHERE number = ?1",
        params![number, status.as_str(), now_ms(), from_agent, db::cbor(&(exit_code, truncated, duration_ms, reason, started)), stdout_kept, stderr_kept],
    )?;
    let (agent, job) = by_number(db, number)?;
    Ok(Change {
        agent,
        opened: -1,
        finished: Some(job),
        tell: (!from_agent).then(|| caller(db, number)).transpose()?,
    })
}

/// Closes a box's open jobs up to a number, but for those that it says it holds. A late result still corrects them.
pub(crate) fn interrupt(
    db: &Connection,
    agent: &Name,
    up_to: u64,
    held: &[(Name, Option<CommandId>)],
    reason: &str,
) -> Result<Vec<Change>> {
    let sql = format!(
        "SELECT number, sender, id FROM job INDEXED BY job_not_ok WHERE {OPEN} AND agent = ?1 AND number <= ?2"
    );
    let open = db.rows(&sql, params![&**agent, up_to], |row| {
        Ok((row.get(0)?, (row.parsed(1)?, row.parsed_or_null(2)?)))
    })?;
    let lost = open.into_iter().filter(|(_, key)| !held.contains(key));
    lost.map(|(number, _)| finish(db, number, &Reply::because(Status::Interrupted, reason), false)).collect()
}

/// Keeps a removed login's jobs from a later login of the same name.
pub(crate) fn orphan(db: &Connection, name: &Name) -> Result<()> {
    db.run("UPDATE job SET orphaned = orphaned | 1 WHERE sender = ?1", [&**name])?;
    Ok(db.run("UPDATE job SET orphaned = orphaned | 2 WHERE agent = ?1", [&**name]).map(drop)?)
}
