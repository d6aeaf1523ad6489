//! How commands, replies and the broker's notices change the history, within one transaction.

use anyhow::Result;
use roost_proto::{Dropped, Incarnation, JobNumber, Name, Reply, Status, verbs::Job};

use super::{
    entry::{Entry, ReplyFormat, Report, Sighting},
    gap, query,
    rows::{self, Found, Key},
    standing::{Copy, Effect, Event, Standing},
};
use crate::store::Tx;

/// What has happened to one of a box's jobs.
#[derive(Debug)]
pub(super) struct Change {
    pub(super) agent: Name,
    /// `None` for a new job.
    pub(super) before: Option<Status>,
    pub(super) after: Status,
    pub(super) news: News,
    /// Set if the sender can learn the outcome only from the fleet service.
    pub(super) tell: Option<(ReplyFormat, Option<Incarnation>)>,
}

#[derive(Debug)]
pub(super) enum News {
    StillOpen,
    /// Its box has given it this outcome.
    Reported(Job),
    /// The history has given it this outcome, without its box.
    Closed(Job),
    /// A copy has come too late for this outcome, and may wait in the broker's queue.
    LateCopy(Job),
}

impl News {
    pub(super) fn job(&self) -> Option<&Job> {
        match self {
            Self::StillOpen => None,
            Self::Reported(job) | Self::Closed(job) | Self::LateCopy(job) => Some(job),
        }
    }
}

impl Change {
    fn of_open(agent: &Name, before: Option<Status>, after: Status) -> Self {
        Self {
            agent: agent.clone(),
            before,
            after,
            news: News::StillOpen,
            tell: None,
        }
    }
}

pub(super) fn record(tx: Tx<'_>, entry: &Entry) -> Result<Option<Change>> {
    match entry {
        Entry::Command(sighting) => on_command(tx, sighting),
        Entry::Refusal(sighting, reason) => on_refusal(tx, sighting, reason),
        Entry::Dropped(sighting, why) => on_dropped(tx, sighting, *why),
        Entry::Reply(report) => on_reply(tx, report),
    }
}

fn find_sighted(tx: Tx<'_>, sighting: &Sighting) -> Result<Option<Found>> {
    let Sighting {
        route,
        incarnation,
        request,
        copy,
        ..
    } = sighting;
    if request.id.is_none() && *copy == Copy::Untracked {
        return Ok(None);
    }
    let key = Key {
        sender: &route.sender,
        incarnation: incarnation.as_ref(),
        agent: &route.agent,
        id: request.id.as_ref(),
        digest: Some(&request.digest),
        copy: Some(copy),
    };
    rows::find(tx.db, key)
}

fn on_command(tx: Tx<'_>, sighting: &Sighting) -> Result<Option<Change>> {
    let agent = &sighting.route.agent;
    let sent = Event::Sent(sighting.copy);
    match find_sighted(tx, sighting)? {
        Some(job) if job.standing.is_from_agent() => Ok(None),
        Some(job) => {
            rows::note_repeat(tx.db, job.number, sighting)?;
            advance(tx, agent, job, sent, None)
        }
        None => {
            let mut standing = Standing::new();
            standing.apply(sent);
            if sighting.request.id.is_some() && !sighting.is_fresh && gap::is_open(tx)? {
                standing.apply(Event::Untracked);
            }
            rows::insert(tx, sighting, standing)?;
            Ok(Some(Change::of_open(agent, None, Status::Queued)))
        }
    }
}

/// The refusal of a repeat says nothing about the copy before it. The sender has been told by the broker.
fn on_refusal(tx: Tx<'_>, sighting: &Sighting, reason: &str) -> Result<Option<Change>> {
    if sighting.request.id.is_some() && find_sighted(tx, sighting)?.is_some() {
        return Ok(None);
    }
    let job = rows::insert(tx, sighting, Standing::new())?;
    let refused = Event::Dropped(sighting.copy, Status::Refused);
    let change = advance(
        tx,
        &sighting.route.agent,
        job,
        refused,
        Some(&Reply::because(Status::Refused, reason)),
    )?;
    Ok(change.map(|change| Change {
        before: None,
        tell: None,
        ..change
    }))
}

fn on_dropped(tx: Tx<'_>, sighting: &Sighting, why: Dropped) -> Result<Option<Change>> {
    let agent = &sighting.route.agent;
    let job = match why {
        Dropped::Damaged => rows::find_by_copy(tx.db, agent, &sighting.copy)?,
        _ => find_sighted(tx, sighting)?,
    };
    let Some(job) = job else { return Ok(None) };
    let reply = match why {
        Dropped::Expired => Reply::because(
            Status::Expired,
            "its deadline passed while it waited in the broker's queue",
        ),
        Dropped::Withdrawn => {
            Reply::withdrawn("it was withdrawn from the broker's queue before it started")
        }
        Dropped::Revoked => {
            Reply::withdrawn("its box's session or its sender was removed before it was sent")
        }
        Dropped::Refused => Reply::because(
            Status::Refused,
            "it did not fit the box's queue or packet size",
        ),
        Dropped::Damaged => Reply::because(
            Status::Refused,
            "it was damaged on the broker's disk; check that, and send it again",
        ),
    };
    advance(
        tx,
        agent,
        job,
        Event::Dropped(sighting.copy, reply.status),
        Some(&reply),
    )
}

fn on_reply(
    tx: Tx<'_>,
    Report {
        sender,
        incarnation,
        agent,
        reply,
    }: &Report,
) -> Result<Option<Change>> {
    let key = Key {
        sender,
        incarnation: incarnation.as_ref(),
        agent,
        id: reply.id.as_ref(),
        digest: reply.digest.as_ref(),
        copy: None,
    };
    let Some(job) = rows::find(tx.db, key)? else {
        return Ok(None);
    };
    let said = Event::Said {
        status: reply.status,
        never_started: reply.never_started(),
    };
    advance(tx, agent, job, said, Some(reply))
}

/// A result that came by drive. Its sender is told, since the agent could not.
pub(super) fn record_carried(tx: Tx<'_>, report: &Report) -> Result<Option<Change>> {
    let Some(mut change) = on_reply(tx, report)? else {
        return Ok(None);
    };
    if let News::Reported(job) = &mut change.news {
        job.reply = Reply {
            agent: Some(report.agent.clone()),
            ..report.reply.clone()
        };
        change.tell = Some(rows::sender_of(tx.db, job.number)?);
    }
    Ok(Some(change))
}

/// Notes a way to its box that leaves an open job's outcome to that box alone. `None` if the job is not open.
pub(super) fn mark(tx: Tx<'_>, number: JobNumber, event: Event) -> Result<Option<Standing>> {
    let open = rows::find_by_number(tx.db, number)?.filter(|job| !job.standing.status().is_final());
    let Some(Found { mut standing, .. }) = open else {
        return Ok(None);
    };
    standing.apply(event);
    rows::save_open(tx.db, number, &standing)?;
    Ok(Some(standing))
}

/// Closes the open jobs of a box that the test picks. A late result still corrects them.
pub(super) fn interrupt(
    tx: Tx<'_>,
    agent: &Name,
    reason: &str,
    is_lost: impl Fn(&Found) -> bool,
) -> Result<Vec<Change>> {
    let reply = Reply::because(Status::Interrupted, reason);
    let mut changes = Vec::new();
    for job in rows::find_open(tx.db, agent)?.into_iter().filter(is_lost) {
        changes.extend(advance(tx, agent, job, Event::Lost, Some(&reply))?);
    }
    Ok(changes)
}

/// Applies an event, whose own account of the outcome is `account`, and stores what follows.
fn advance(
    tx: Tx<'_>,
    agent: &Name,
    job: Found,
    event: Event,
    account: Option<&Reply>,
) -> Result<Option<Change>> {
    let Found {
        number,
        standing: before,
        ..
    } = job;
    let mut standing = before.clone();
    let effect = standing.apply(event);
    let mut change = Change::of_open(agent, Some(before.status()), standing.status());
    match (effect, account) {
        (Effect::Finished, Some(reply)) => rows::save_finished(tx, number, &standing, reply)?,
        (Effect::Contradicted, _) => {
            let unknown = Reply::because(
                standing.status(),
                "it had started, and the box no longer knows of that",
            );
            rows::save_finished(tx, number, &standing, &unknown)?;
        }
        (Effect::TooLate, _) => {}
        _ if standing == before || standing.status().is_final() => return Ok(None),
        _ => {
            rows::save_open(tx.db, number, &standing)?;
            return Ok(Some(change));
        }
    }
    let job = query::by_number(tx, number)?;
    if standing.is_from_agent() {
        change.news = News::Reported(job);
    } else {
        change.news = if effect == Effect::TooLate {
            News::LateCopy(job)
        } else {
            News::Closed(job)
        };
        change.tell = Some(rows::sender_of(tx.db, number)?);
    }
    Ok(Some(change))
}
