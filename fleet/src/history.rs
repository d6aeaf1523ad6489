//! The job history: how commands, replies and the broker's notices change it.

mod gap;
mod prune;
mod query;
mod standing;

use anyhow::Result;
use roost_proto::{
    Blob, CommandId, Digest, Dropped, Incarnation, Name, Reply, Request, Route, Status, verbs::Job,
};
use roost_store::{
    clock::{Now, Stamp},
    db::{self, Cached, Columns},
};
use rusqlite::{Connection, Row, params};
use serde::{Deserialize, Serialize};

use self::standing::{Effect, Standing};

pub(crate) use self::{
    gap::{identity_of, note_origin},
    prune::Pruner,
    query::{
        Search, Untold, by_number, incarnation_of, last_number, open_after, open_counts, resolve_id, search,
        untold,
    },
    standing::{Copy, Event},
};

const OPEN: &str = "status != 'ok' AND status IN ('queued', 'running')";
const SELECT: &str = "SELECT number, status, from_agent, copies FROM job";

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
    pub(crate) incarnation: Option<Incarnation>,
    pub(crate) request: Request,
    /// Its id was made up for this send.
    pub(crate) is_fresh: bool,
    pub(crate) deadline: Stamp,
    pub(crate) copy: Copy,
    pub(crate) caller: Caller,
}

/// What a box has said of a command.
#[derive(Clone, Debug)]
pub(crate) struct Report {
    pub(crate) sender: Name,
    pub(crate) incarnation: Option<Incarnation>,
    pub(crate) agent: Name,
    pub(crate) reply: Reply,
}

#[derive(Clone, Debug)]
pub(crate) enum Entry {
    Command(Sighting),
    Dropped(Sighting, Dropped, Option<String>),
    Reply(Report),
}

/// What an entry did to one of a box's jobs.
#[derive(Debug)]
pub(crate) struct Change {
    pub(crate) agent: Name,
    /// `None` for a new job.
    pub(crate) before: Option<Status>,
    pub(crate) after: Status,
    /// With a new outcome, or with the one that a copy came too late for.
    pub(crate) finished: Option<Job>,
    /// Set if the sender can learn the outcome only from the fleet service.
    pub(crate) tell: Option<(Caller, Option<Incarnation>)>,
    /// A copy of this job, which is over, waits in the broker's queue.
    pub(crate) withdraw: bool,
}

/// A job's row, as far as it decides what an event does.
struct Found {
    number: u64,
    standing: Standing,
}

fn found(row: &Row<'_>) -> rusqlite::Result<Found> {
    let standing = Standing { status: row.parsed(1)?, from_agent: row.get(2)?, copies: row.cbor(3)? };
    Ok(Found { number: row.get(0)?, standing })
}

/// What a message tells of the job that it is about.
struct Key<'a> {
    sender: &'a Name,
    incarnation: Option<&'a Incarnation>,
    agent: &'a Name,
    id: Option<&'a CommandId>,
    digest: Option<&'a Digest>,
    copy: Option<&'a Copy>,
}

/// The history within one transaction.
#[derive(Clone, Copy)]
pub(crate) struct History<'a> {
    pub(crate) db: &'a Connection,
    pub(crate) now: &'a Now,
}

impl History<'_> {
    pub(crate) fn record(self, entry: &Entry) -> Result<Option<Change>> {
        match entry {
            Entry::Command(sighting) => self.on_command(sighting),
            Entry::Dropped(sighting, why, reason) => self.on_dropped(sighting, *why, reason.as_deref()),
            Entry::Reply(report) => self.on_reply(report),
        }
    }

    /// Commands without an id are told apart by their copy, or else by their order.
    fn find(self, Key { sender, incarnation, agent, id, digest, copy }: Key<'_>) -> Result<Option<Found>> {
        // A removed sender's job that is still open can still get its result.
        const SAME: &str = "agent = ?2 AND sender = ?3 AND (orphaned = 0 OR finished IS NULL) AND (?4 IS NULL OR digest = ?4)
                            AND ifnull(incarnation = ?5, true)";
        let (id, digest) = (id.map(|id| &**id), digest.map(|digest| &digest.0));
        let params = params![id, &**agent, &**sender, digest, incarnation.map(|it| &**it)];
        if id.is_some() {
            return Ok(self.db.first(
                &format!("{SELECT} INDEXED BY job_by_id WHERE id = ?1 AND {SAME}"),
                params,
                found,
            )?);
        }
        let sql =
            format!("{SELECT} INDEXED BY job_not_ok WHERE {OPEN} AND id IS ?1 AND {SAME} ORDER BY number");
        self.first_with(copy, &sql, params)
    }

    fn first_with(
        self,
        copy: Option<&Copy>,
        sql: &str,
        params: impl rusqlite::Params,
    ) -> Result<Option<Found>> {
        for job in self.db.prepare_cached(sql)?.query_map(params, found)? {
            let job = job?;
            if copy.is_none_or(|copy| job.standing.copies.contains(copy)) {
                return Ok(Some(job));
            }
        }
        Ok(None)
    }

    fn find_sighted(
        self,
        Sighting { route, incarnation, request, copy, .. }: &Sighting,
    ) -> Result<Option<Found>> {
        if request.id.is_none() && *copy == Copy::Untracked {
            return Ok(None);
        }
        self.find(Key {
            sender: &route.sender,
            incarnation: incarnation.as_ref(),
            agent: &route.agent,
            id: request.id.as_ref(),
            digest: Some(&request.digest),
            copy: Some(copy),
        })
    }

    fn insert(self, sighting: &Sighting, standing: Standing) -> Result<Found> {
        let Sighting {
            route: Route { agent, action, sender }, incarnation, request, deadline, caller, ..
        } = sighting;
        self.db.run(
            "INSERT INTO job (id, sender, incarnation, agent, action, digest, sent, deadline, status, copies, caller, args)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, 'queued', ?9, ?10, ?11)",
            params![
                request.id.as_deref(),
                &**sender,
                incarnation.as_deref(),
                &**agent,
                &**action,
                request.digest.0,
                self.now.stamp(),
                deadline,
                db::cbor(&standing.copies),
                db::cbor(caller),
                db::cbor(&request.args.clone().unwrap_or_default()),
            ],
        )?;
        Ok(Found { number: self.db.last_insert_rowid() as u64, standing })
    }

    fn on_command(self, sighting: &Sighting) -> Result<Option<Change>> {
        let (agent, sent) = (&sighting.route.agent, Event::Sent(sighting.copy.clone()));
        let Some(job) = self.find_sighted(sighting)? else {
            let mut standing = Standing::new();
            standing.apply(sent);
            if sighting.request.id.is_some() && !sighting.is_fresh && self.has_gap()? {
                standing.apply(Event::Untracked);
            }
            self.insert(sighting, standing)?;
            return Ok(Some(Change::of_status(agent, None, Status::Queued)));
        };
        if job.standing.from_agent {
            return Ok(None);
        }
        let sql = "UPDATE job SET caller = ?2, deadline = max(deadline, ?3), box_told = box_told AND finished IS NOT NULL,
                   args = iif(pruned AND status = 'refused', ?4, args) WHERE number = ?1";
        let args = db::cbor(&sighting.request.args.clone().unwrap_or_default());
        self.db.run(sql, params![job.number, db::cbor(&sighting.caller), sighting.deadline, args])?;
        self.advance(agent, job, sent, None)
    }

    fn on_dropped(self, sighting: &Sighting, why: Dropped, reason: Option<&str>) -> Result<Option<Change>> {
        let reply = match why {
            Dropped::Expired => {
                Reply::because(Status::Expired, "its deadline passed while it waited in the broker's queue")
            }
            Dropped::Withdrawn => {
                Reply::withdrawn("it was withdrawn from the broker's queue before it started")
            }
            Dropped::Revoked => {
                Reply::withdrawn("its box's session or its sender was removed before it was sent")
            }
            Dropped::Refused => Reply::because(
                Status::Refused,
                reason.unwrap_or("it did not fit the box's queue or packet size"),
            ),
            Dropped::Damaged => Reply::because(
                Status::Refused,
                "it was damaged on the broker's disk; check that, and send it again",
            ),
        };
        let (agent, dropped) = (&sighting.route.agent, Event::Dropped(sighting.copy.clone(), reply.status));
        // The broker adds its reason last, and only to a command that it never queued. A copy there is the sender's invention.
        if reason.is_some() && why == Dropped::Refused {
            if sighting.request.id.is_some() && self.find_sighted(sighting)?.is_some() {
                return Ok(None);
            }
            let change =
                self.advance(agent, self.insert(sighting, Standing::new())?, dropped, Some(&reply))?;
            return Ok(change.map(|change| Change { before: None, tell: None, ..change }));
        }
        let job = if why == Dropped::Damaged {
            let sql = format!("{SELECT} INDEXED BY job_not_ok WHERE {OPEN} AND agent = ?1");
            self.first_with(Some(&sighting.copy), &sql, [&**agent])?
        } else {
            self.find_sighted(sighting)?
        };
        job.map_or(Ok(None), |job| self.advance(agent, job, dropped, Some(&reply)))
    }

    fn on_reply(self, Report { sender, incarnation, agent, reply }: &Report) -> Result<Option<Change>> {
        let (id, digest) = (reply.id.as_ref(), reply.digest.as_ref());
        let job =
            self.find(Key { sender, incarnation: incarnation.as_ref(), agent, id, digest, copy: None })?;
        let said = Event::Said { status: reply.status, never_started: reply.never_started() };
        job.map_or(Ok(None), |job| self.advance(agent, job, said, Some(reply)))
    }

    /// A result that came by drive. Its sender is told, since the agent could not.
    pub(crate) fn record_carried(self, report: &Report) -> Result<Option<Change>> {
        let Some(mut change) = self.on_reply(report)? else { return Ok(None) };
        if let Some(job) = change.finished.as_mut().filter(|_| change.tell.is_none()) {
            job.reply = Reply { agent: Some(report.agent.clone()), ..report.reply.clone() };
            change.tell = Some(self.caller(job.number)?);
        }
        Ok(Some(change))
    }

    /// Notes a way to its box that leaves a job's outcome to that box alone. Gives whether it is to be cancelled.
    pub(crate) fn mark(self, number: u64, event: Event) -> Result<bool> {
        let Some(mut job) = self.db.first(&format!("{SELECT} WHERE number = ?1"), [number], found)? else {
            return Ok(false);
        };
        job.standing.apply(event);
        self.db.run(
            "UPDATE job SET copies = ?2 WHERE number = ?1",
            params![number, db::cbor(&job.standing.copies)],
        )?;
        Ok(job.standing.is_cancel_asked())
    }

    /// Closes the open jobs of a box that `is_lost` picks by number, sender, id and copies. A late result still corrects them.
    pub(crate) fn interrupt(
        self,
        agent: &Name,
        reason: &str,
        is_lost: impl Fn(u64, &(Name, Option<CommandId>), &[Copy]) -> bool,
    ) -> Result<Vec<Change>> {
        let sql = format!(
            "SELECT number, status, from_agent, copies, sender, id FROM job INDEXED BY job_not_ok WHERE {OPEN} AND agent = ?1"
        );
        let open = self
            .db
            .rows(&sql, [&**agent], |row| Ok((found(row)?, (row.parsed(4)?, row.parsed_or_null(5)?))))?;
        let (reply, mut changes) = (Reply::because(Status::Interrupted, reason), Vec::new());
        for (job, command) in open {
            if is_lost(job.number, &command, &job.standing.copies) {
                changes.extend(self.advance(agent, job, Event::Lost, Some(&reply))?);
            }
        }
        Ok(changes)
    }

    /// Applies an event, whose own account of the outcome is `account`, and stores what follows.
    fn advance(
        self,
        agent: &Name,
        job: Found,
        event: Event,
        account: Option<&Reply>,
    ) -> Result<Option<Change>> {
        let Found { number, standing: before } = job;
        let mut standing = before.clone();
        let effect = standing.apply(event);
        let mut change = Change::of_status(agent, Some(before.status), standing.status);
        match (effect, account) {
            (Effect::Finished, Some(reply)) => self.finish(number, &standing, reply)?,
            (Effect::Contradicted, _) => {
                let unknown =
                    Reply::because(standing.status, "it had started, and the box no longer knows of that");
                self.finish(number, &standing, &unknown)?;
            }
            (Effect::TooLate, _) => change.withdraw = true,
            _ if standing == before => return Ok(None),
            _ if standing.status.is_final() => return Ok(None),
            _ => {
                let sql = "UPDATE job SET status = ?2, copies = ?3, finished = NULL, outcome = NULL, pruned = 0 WHERE number = ?1";
                self.db.run(sql, params![number, standing.status.as_str(), db::cbor(&standing.copies)])?;
                return Ok(Some(change));
            }
        }
        change.finished = Some(by_number(self, number)?);
        change.tell = (!standing.from_agent).then(|| self.caller(number)).transpose()?;
        Ok(Some(change))
    }

    fn finish(self, number: u64, standing: &Standing, reply: &Reply) -> Result<()> {
        let Reply { exit_code, truncated, duration_ms, started, stdout, stderr, .. } = reply;
        let reason = reply.reason.as_deref().map(|reason| roost_text::clipped(reason, 500));
        // An agent of ours sends no more. Any other must not make a job too large to be listed.
        let [stdout_kept, stderr_kept] =
            [stdout, stderr].map(|output| &output.0[..output.0.len().min(query::MAX_OUTPUT_BYTES)]);
        let truncated = *truncated || stdout_kept.len() + stderr_kept.len() < stdout.0.len() + stderr.0.len();
        self.db.run(
            "UPDATE job SET status = ?2, from_agent = ?3, copies = ?4, finished = ?5, outcome = ?6, stdout = ?7, stderr = ?8,
             box_told = 0, pruned = 0 WHERE number = ?1",
            params![
                number,
                standing.status.as_str(),
                standing.from_agent,
                db::cbor(&standing.copies),
                self.now.stamp(),
                db::cbor(&(exit_code, truncated, duration_ms, reason, started)),
                stdout_kept,
                stderr_kept,
            ],
        )?;
        Ok(())
    }

    fn caller(self, number: u64) -> Result<(Caller, Option<Incarnation>)> {
        let sql = "SELECT caller, incarnation FROM job WHERE number = ?1";
        Ok(self
            .db
            .first(sql, [number], |row| Ok((row.cbor(0)?, row.parsed_or_null(1)?)))?
            .unwrap_or_default())
    }

    pub(crate) fn note_box_told(self, number: u64) -> Result<()> {
        self.db.run("UPDATE job SET box_told = 1 WHERE number = ?1", [number])?;
        Ok(())
    }

    /// Keeps a removed login's jobs from a later login of the same name.
    pub(crate) fn orphan(self, name: &Name) -> Result<()> {
        self.db.run("UPDATE job SET orphaned = orphaned | 1 WHERE sender = ?1", [&**name])?;
        self.db.run("UPDATE job SET orphaned = orphaned | 2 WHERE agent = ?1", [&**name])?;
        Ok(())
    }
}

impl Change {
    fn of_status(agent: &Name, before: Option<Status>, after: Status) -> Self {
        Self { agent: agent.clone(), before, after, finished: None, tell: None, withdraw: false }
    }
}
