//! Asking a box for its `info`, and closing the jobs that it has lost with its journal.
//!
//! The question goes through the box's queue, behind every job that the history has. So a job up to the number in its
//! id that a new journal neither holds nor has answered was taken by the old one.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Result;
use roost_proto::{Args, CommandId, Encoding, Info, JobNumber, Name, Reply, builtin};

use super::{ledger::Jobs, record, rows::Found, standing::Copy};
use crate::{
    boxes::{Boxes, INFO_PATIENCE, InfoQuery},
    link::{Link, own_command},
};

/// An id for one of this service's own commands, which carries a job's number to the answer.
pub(super) fn numbered_id(number: JobNumber) -> CommandId {
    format!("{number}-{}", roost_proto::random_id())
        .parse()
        .expect("short and printable")
}

pub(super) fn number_in(answer: &Reply) -> Option<JobNumber> {
    let (number, _) = answer.id.as_ref()?.split_once('-')?;
    number.parse().ok()
}

pub(crate) async fn ask_for_info(
    link: Link,
    jobs: Arc<Jobs>,
    agent: Name,
    query: InfoQuery,
) -> Result<()> {
    let mut args = Args::default();
    let mut last_job = JobNumber::default();
    if query == InfoQuery::NewJournal {
        jobs.catch_up().await?;
        last_job = jobs.last_number().await?;
        args.0.insert(builtin::INFO_OPEN.into(), "true".into());
    }
    link.client()
        .publish(own_command(
            agent,
            builtin::INFO,
            numbered_id(last_job),
            args,
            INFO_PATIENCE,
        ))
        .await?;
    Ok(())
}

pub(super) async fn on_info(
    link: &Link,
    boxes: &Boxes,
    jobs: &Jobs,
    agent: &Name,
    answer: &Reply,
) -> Result<()> {
    let mut info: Info = Encoding::Json.decode(&answer.stdout.0)?;
    if boxes
        .journal_of(agent)
        .is_some_and(|old| old != info.journal)
    {
        // Without the list, the box is asked again with a later heartbeat.
        let Some(held) = info.open.take() else {
            return Ok(());
        };
        let last_job = number_in(answer).unwrap_or_default();
        // What the rules hold back in the broker has not reached any journal.
        let mut unsent = BTreeSet::new();
        if let Some(broker) = link.own_broker() {
            unsent.extend(broker.unsent_copies(agent.clone()).await?);
        }
        let is_lost = move |job: &Found| {
            let is_held = held
                .iter()
                .any(|(sender, id)| *sender == job.sender && *id == job.id);
            let is_unsent = |copy: &Copy| matches!(copy, Copy::Queued(key) if unsent.contains(key));
            job.number <= last_job && !is_held && !job.standing.copies().iter().all(is_unsent)
        };
        let agent = agent.clone();
        let reason = "the box took it and then lost its journal; was its card flashed anew?";
        jobs.change(move |tx| record::interrupt(tx, &agent, reason, is_lost))
            .await?;
    }
    boxes.set_info(agent, info);
    Ok(())
}
