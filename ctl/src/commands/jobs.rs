//! `ctl jobs`, `ctl job` and `ctl cancel`.

use std::{collections::HashMap, time::Duration};

use anyhow::{Result, anyhow};
use roost_client::{AskError, Caller, Event};
use roost_proto::{
    JobNumber, Name, Reply, Status, Topic,
    verbs::{self, Job},
};
use roost_text::{printable, time::Span};
use tokio::time::{Instant, timeout};

use super::run;
use crate::{
    cli::JobFilter,
    exit::Exit,
    follow::CANCEL_PATIENCE,
    outcome::Outcome,
    output::{
        outcome,
        table::{self, Cell},
        terminal::{self, DIM},
    },
    session::{Session, all_pages},
};

const TABLE_ROWS: usize = 50;
/// The replies to another sender's jobs do not come to this login, so the history is asked again this often.
const POLL: Duration = Duration::from_secs(1);
/// After this, no more boxes are asked what they have printed.
const PEEK_PATIENCE: Duration = Duration::from_secs(10);

fn command_line(job: &Job) -> String {
    let args = job
        .args
        .iter()
        .filter_map(|(key, value)| terminal::argument(key, value));
    job.reply
        .action
        .iter()
        .map(Name::to_string)
        .chain(args)
        .collect()
}

pub(crate) async fn list(
    session: &Session,
    JobFilter {
        agent,
        status,
        since,
        run,
        limit,
    }: JobFilter,
) -> Result<()> {
    let mut caller = session.connect().await?;
    let mut left = limit.map_or(
        if session.json { usize::MAX } else { TABLE_ROWS },
        Into::into,
    );
    let since_s = since.map(|since| since.0.as_secs_f64().ceil() as u64);
    let mut request = verbs::Jobs {
        agent,
        status,
        run,
        since_s,
        without_output: !session.json,
        ..Default::default()
    };
    let mut jobs = Vec::new();
    loop {
        request.limit = Some(left);
        let page = caller.ask(&request).await?;
        left -= page.items.len();
        request.after = page.next;
        if session.json {
            terminal::json_lines(page.items)
        } else {
            jobs.extend(page.items)
        }
        if left == 0 || request.after.is_none() {
            break;
        }
    }
    // A run's steps stand together, where its newest step does.
    let mut newest = HashMap::new();
    jobs.sort_by_cached_key(|job: &Job| {
        let run = job
            .reply
            .id
            .as_ref()
            .and_then(run::run_of)
            .map(|run| (job.sender.clone(), run));
        std::cmp::Reverse(run.map_or(job.number, |run| *newest.entry(run).or_insert(job.number)))
    });
    let row = |job: &Job| {
        let reply = &job.reply;
        [
            Cell::or_empty(reply.id.as_ref()),
            Cell::or_empty(reply.agent.as_ref()),
            Cell::styled(reply.status, outcome::style_of(reply.status)),
            command_line(job).into(),
            terminal::ago(job.sent).into(),
            Cell::or_empty(outcome::took(reply)),
            Cell::from(&job.sender),
            Cell::or_empty(outcome::why(reply)),
        ]
    };
    table::print(
        session.json,
        &jobs,
        "no job matches",
        [
            "ID", "BOX", "STATUS", "COMMAND", "SENT", "TOOK", "BY", "WHY",
        ],
        row,
    );
    if request.after.is_some() && limit.is_none() {
        terminal::note(format!(
            "{DIM}older jobs are left out; --limit shows more{DIM:#}"
        ));
    }
    Ok(())
}

/// The jobs with an id, once all have finished or the patience has run out.
async fn settled(
    caller: &mut Caller,
    mut id: String,
    agent: Option<Name>,
    patience: Duration,
) -> Result<Vec<Job>> {
    let started = Instant::now();
    loop {
        let mut jobs = all_pages(caller, |after| verbs::Jobs {
            id: Some(id.clone()),
            agent: agent.clone(),
            after,
            ..Default::default()
        })
        .await?;
        jobs.sort_by(|a, b| (&a.reply.agent, a.number).cmp(&(&b.reply.agent, b.number)));
        // Later jobs must not make the prefix ambiguous.
        id = jobs
            .first()
            .and_then(|job| job.reply.id.as_deref())
            .ok_or(anyhow!(AskError::Declined(
                "that job is not for this box".into()
            )))?
            .into();
        let mut open: Vec<_> = jobs
            .iter()
            .filter(|job| job.finished.is_none())
            .filter_map(|job| job.reply.agent.clone())
            .collect();
        let left = patience.saturating_sub(started.elapsed());
        if open.is_empty() || left.is_zero() {
            return Ok(jobs);
        }
        let last_result = async {
            while !open.is_empty() {
                if let Event::Message(incoming) = caller.next().await
                    && let Some(Topic::Reply { agent, .. }) = Topic::parse(&incoming.message.topic)
                    && let Ok(reply) = incoming
                        .message
                        .encoding()
                        .decode::<Reply>(&incoming.message.payload)
                    && reply.status.is_final()
                    && reply.id.as_deref() == Some(&id)
                {
                    open.retain(|waiting| waiting != reply.agent.as_ref().unwrap_or(&agent));
                }
            }
        };
        _ = timeout(left.min(POLL), last_result).await;
        // Once the patience has run out, a broker that is still away is an error.
        _ = timeout(
            patience.saturating_sub(started.elapsed()),
            caller.client.connected(),
        )
        .await;
    }
}

/// Gives each running job what it has printed so far. One that has finished meanwhile gets its result.
async fn peek(caller: &mut Caller, jobs: &mut [Job]) -> Result<()> {
    let started = Instant::now();
    for job in jobs
        .iter_mut()
        .filter(|job| job.reply.status == Status::Running)
    {
        if started.elapsed() > PEEK_PATIENCE {
            job.reply.reason = Some("--agent shows its output".into());
            continue;
        }
        let request = verbs::Jobs {
            id: job.reply.id.as_deref().map(Into::into),
            agent: job.reply.agent.clone(),
            after: Some(JobNumber(job.number.0 + 1)),
            limit: Some(1),
            peek: true,
            ..Default::default()
        };
        let mut found = caller.ask(&request).await?.items;
        if let Some(newer) = found.pop_if(|it| it.number == job.number) {
            *job = newer;
        }
    }
    Ok(())
}

fn print(session: &Session, jobs: &[Job]) -> Vec<Outcome> {
    let outcomes: Vec<_> = jobs
        .iter()
        .filter_map(|job| Outcome::known(job.reply.clone()))
        .collect();
    if session.json {
        terminal::json_lines(jobs);
    } else {
        let name_width = outcomes
            .iter()
            .map(|outcome| outcome.agent.len())
            .max()
            .unwrap_or(0);
        for outcome in outcomes.iter() {
            terminal::say(outcome.line(name_width));
        }
    }
    outcomes
}

pub(crate) async fn show(
    session: &Session,
    id: String,
    agent: Option<Name>,
    wait: Option<Option<Span>>,
) -> Result<Exit> {
    let patience = wait.map_or(Duration::ZERO, |limit| {
        limit.map_or(Duration::MAX, |limit| limit.0)
    });
    let mut caller = session.connect().await?;
    let mut jobs = settled(&mut caller, id, agent, patience).await?;
    peek(&mut caller, &mut jobs).await?;
    let head = |job: &Job| {
        printable(&format!(
            "job {}: {}, sent {} by {}",
            job.reply.id.as_deref().unwrap_or_default(),
            command_line(job),
            terminal::ago(job.sent),
            job.sender
        ))
        .into_owned()
    };
    match &jobs[..] {
        _ if session.json => _ = print(session, &jobs),
        [job] => {
            let reply = &job.reply;
            let style = outcome::style_of(job.reply.status);
            terminal::note(format!(
                "{} to {}: {style}{}{style:#}",
                head(job),
                reply.agent.as_deref().unwrap_or_default(),
                reply.status
            ));
            terminal::relay(&reply.stdout.0, &reply.stderr.0);
            if let Some(outcome) = Outcome::known(reply.clone()) {
                outcome.explain();
            }
        }
        _ => {
            terminal::note(head(&jobs[0]));
            terminal::note(crate::outcome::summary(&print(session, &jobs)));
        }
    }
    Ok(Exit::worst(
        jobs.iter().map(|job| Exit::of_status(job.reply.status)),
    ))
}

/// Succeeds if something was cancelled and nothing is left open.
pub(crate) async fn cancel(session: &Session, id: String, agent: Option<Name>) -> Result<Exit> {
    let mut caller = session.connect().await?;
    let id = caller
        .ask(&verbs::Cancel {
            id,
            agent: agent.clone(),
            own: false,
        })
        .await?;
    let jobs = settled(&mut caller, id.to_string(), agent, CANCEL_PATIENCE).await?;
    print(session, &jobs);
    if jobs.iter().any(|job| job.finished.is_none()) {
        terminal::note(format!(
            "it may have reached its box, which is asked to cancel it; `ctl job {} --wait` tells what comes of that",
            terminal::shell_word(&id)
        ));
        Ok(Exit::NoResultYet)
    } else if jobs.iter().any(|job| job.reply.status == Status::Cancelled) {
        Ok(Exit::Ok)
    } else {
        terminal::note("error: nothing was cancelled\ncause: the job had already finished");
        Ok(Exit::Failed)
    }
}
