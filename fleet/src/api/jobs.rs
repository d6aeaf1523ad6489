//! The verbs about jobs.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::future::try_join_all;
use roost_acl::Operation;
use roost_proto::{
    CommandId, Heartbeat, ID_MEMORY, JobNumber, Name, Route, Status, Topic,
    builtin::cancel_arg,
    errand::Errand,
    verbs::{self, Job, Note, Page},
};

use crate::{
    jobs::{Marked, Search, peek, runs},
    parts::Parts,
};

pub(super) async fn list(
    parts: &Parts,
    login: &Name,
    filter: verbs::Jobs,
) -> Result<Page<Job, JobNumber>> {
    let caught_up = if filter.after.is_none() {
        parts.jobs.catch_up().await
    } else {
        Ok(())
    };
    // A list may lag. An answer on which a sender decides may not, nor may "there is no such job".
    if filter.own {
        caught_up?;
    }
    let sender = view(parts, login, filter.own);
    let wants_peek = filter.peek;
    let search = Search { sender, filter };
    let found = parts.jobs.search(search.clone()).await;
    if found.is_err() {
        caught_up?;
    }
    let mut page = found?;
    for job in &mut page.items {
        if job.reply.status == Status::Queued && job.reply.reason.is_none() {
            job.reply.reason = why_withheld(parts, job);
        }
    }
    let is_running = |job: &&mut Job| job.reply.status == Status::Running;
    if let Some(job) = page
        .items
        .iter_mut()
        .find(is_running)
        .filter(|_| wants_peek)
    {
        // A box does not answer for a job that has just ended.
        let number = job.number;
        tokio::select! {
            added = add_output_so_far(parts, job) => added?,
            newer = once_over(parts, search, number) => return newer,
        }
    }
    Ok(page)
}

/// What the search finds once this job is no longer running.
async fn once_over(
    parts: &Parts,
    search: Search,
    number: JobNumber,
) -> Result<Page<Job, JobNumber>> {
    loop {
        tokio::time::sleep(Duration::from_millis(100)).await;
        let page = parts.jobs.search(search.clone()).await?;
        if !page
            .items
            .iter()
            .any(|job| job.number == number && job.reply.status == Status::Running)
        {
            return Ok(page);
        }
    }
}

/// Or else the reason why it cannot be had.
async fn add_output_so_far(
    parts: &Parts,
    Job {
        number,
        sender,
        args,
        reply,
        ..
    }: &mut Job,
) -> Result<()> {
    let Some((agent, id)) = reply.agent.clone().zip(reply.id.clone()) else {
        return Ok(());
    };
    let live = parts
        .boxes
        .roster()
        .get(&agent)
        .and_then(|it| it.has_live_feature(Heartbeat::LIVE, Instant::now()));
    let errand = reply
        .action
        .as_ref()
        .and_then(|action| Errand::of(action, args));
    let why_not = match live {
        None if matches!(errand, Some(Ok(Errand::Upgrade(..)))) => {
            "the box is away while it tries the new agent, and then reports"
        }
        _ if errand.is_some() => return Ok(()),
        None => "its box is down, and has its output",
        Some(false) => "its box's agent is too old to show output before the end",
        Some(true) => {
            let login = parts.jobs.login_of_sender(*number).await?;
            if let Some(printed) = peek(&parts.awaited, &agent, (sender, login), id).await {
                reply.stdout = printed.stdout;
                reply.stderr = printed.stderr;
                reply.truncated = printed.truncated;
                reply.reason = printed.reason;
                return Ok(());
            }
            "its box has not said in time what it has printed"
        }
    };
    reply.reason = Some(why_not.into());
    Ok(())
}

/// The sender whose jobs a request is about. `None` for everybody's.
fn view(parts: &Parts, login: &Name, only_own: bool) -> Option<Name> {
    parts
        .link
        .view_of(login)
        .or(only_own.then(|| login.clone()))
}

fn why_withheld(parts: &Parts, Job { sender, reply, .. }: &Job) -> Option<String> {
    parts.link.own_broker()?;
    let route = Route {
        agent: reply.agent.clone()?,
        action: reply.action.clone()?,
        sender: sender.clone(),
    };
    let topic = Topic::Command(route.clone()).to_string();
    let is_lacking = |(login, operation): &(&Name, Operation)| {
        let exists = parts.link.directory().login(login).is_some();
        exists && !parts.link.allows(login, *operation, &topic)
    };
    let (login, operation) = [
        (sender, Operation::Publish),
        (&route.agent, Operation::Subscribe),
    ]
    .into_iter()
    .find(is_lacking)?;
    Some(format!(
        "unless it has reached its box, it waits on {topic} until the rules allow `{login}` to {operation} there"
    ))
}

pub(super) async fn cancel(
    parts: &Parts,
    login: &Name,
    verbs::Cancel { id, agent, own }: verbs::Cancel,
) -> Result<CommandId> {
    parts.jobs.catch_up().await?;
    let sender = view(parts, login, own);
    let id = parts.jobs.resolve_id(sender.clone(), id).await?;
    let filter = verbs::Jobs {
        id: Some(id.to_string()),
        agent,
        without_output: true,
        ..Default::default()
    };
    let search = Search { sender, filter };
    for job in open_jobs(parts, search.clone()).await? {
        parts.jobs.withdraw(&job).await;
    }
    // What is still open may have reached its agent, and only that can say what became of it.
    parts.jobs.catch_up().await?;
    let open = open_jobs(parts, search).await?;
    let marks = parts
        .jobs
        .mark_cancel_asked(open.iter().map(|job| job.number).collect())
        .await?;
    let still_open = open
        .iter()
        .zip(marks)
        .filter_map(|(job, marked)| Some((job, marked?)));
    try_join_all(still_open.map(|(job, marked)| ask_box_to_cancel(parts, job, marked))).await?;
    Ok(id)
}

async fn ask_box_to_cancel(parts: &Parts, job: &Job, marked: Marked) -> Result<()> {
    if parts.jobs.recent_cancels().has(job.number, Instant::now()) {
        return Ok(());
    }
    let journal = journal_that_knows(parts, job).map(|journal| (cancel_arg::JOURNAL, journal));
    parts
        .jobs
        .send_cancel(CommandId::random(), job, marked.incarnation, journal)
        .await?;
    parts.jobs.recent_cancels().note(job.number, Instant::now());
    Ok(())
}

/// A box that may have forgotten the id must not answer for it, as little as one with another journal.
fn journal_that_knows(parts: &Parts, job: &Job) -> Option<String> {
    let now = parts.store.now();
    let age = now.show(now.stamp()).duration_since(job.sent);
    if age.as_secs() > ID_MEMORY.as_secs() as i64 {
        return Some(String::new());
    }
    parts.boxes.journal_of(job.reply.agent.as_ref()?)
}

async fn open_jobs(parts: &Parts, mut search: Search) -> Result<Vec<Job>> {
    let mut open = Vec::new();
    loop {
        let Page { items, next } = parts.jobs.search(search.clone()).await?;
        open.extend(items.into_iter().filter(|job| job.finished.is_none()));
        if next.is_none() {
            return Ok(open);
        }
        search.filter.after = next;
    }
}

pub(super) async fn run(
    parts: &Parts,
    sender: &Name,
    run: verbs::Run,
) -> Result<BTreeMap<Name, Note>> {
    let sender = sender.clone();
    parts
        .store
        .commit(move |tx| runs::update(tx, &sender, run))
        .await
}
