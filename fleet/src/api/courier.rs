//! Sealing open commands for a drive, and opening the results that come back. The keys never leave this service.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use roost_acl::Operation;
use roost_courier::{Key, PackedCommand, PackedResult, Queue, Slot};
use roost_host::report::Hinted;
use roost_proto::{
    Blob, Digest, JobNumber, Name, Reply, Route, Topic, errand,
    verbs::{self, Job, Page, Parcel, State},
};

use crate::{jobs::Report, parts::Parts};

pub(super) async fn pack(
    parts: &Parts,
    _sender: &Name,
    verbs::CourierPack { after }: verbs::CourierPack,
) -> Result<Page<Parcel, JobNumber>> {
    // A box holds the deadlines on a drive against its own clock.
    let date = (parts.store.now().date())
        .context("this machine's clock has not been set, so the commands' deadlines have no date")
        .hint("set the clock; after a boot, it counts as set within five minutes")?;
    if after.is_none() {
        parts.jobs.catch_up().await?;
    }
    // One past its deadline goes too: if it was packed before, only the box can say whether it ran.
    let Page { items, next } = parts.jobs.queued_after(after.unwrap_or_default()).await?;
    let mut parcels = Vec::new();
    let mut to_seal = Vec::new();
    for job in items {
        let Some(agent) = job
            .reply
            .agent
            .clone()
            .filter(|agent| is_down(parts, agent))
        else {
            continue;
        };
        let number = job.number;
        match packable(parts, &agent, job, date) {
            Ok((key, command)) => to_seal.push((number, agent, key, command)),
            Err(why) => parcels.push(Parcel {
                agent,
                job: number,
                file: Err(why.to_string()),
            }),
        }
    }
    let marks = parts
        .jobs
        .mark_packed(to_seal.iter().map(|(number, ..)| *number).collect())
        .await?;
    for ((job, agent, key, command), marked) in to_seal.into_iter().zip(marks) {
        // One that the broker has dropped meanwhile has been reported as never run, and so must not leave.
        let Some(marked) = marked else { continue };
        let command = PackedCommand {
            cancelled: marked.is_cancel_asked,
            incarnation: marked.incarnation,
            ..command
        };
        let agent = name_on_drive(parts, agent);
        let file = key.seal(
            Slot {
                agent: &agent,
                queue: Queue::Commands,
                job,
            },
            &command,
        )?;
        parcels.push(Parcel {
            agent,
            job,
            file: Ok(Blob(file)),
        });
    }
    parcels.sort_by_key(|parcel| parcel.job);
    Ok(Page {
        items: parcels,
        next,
    })
}

pub(super) async fn unpack(
    parts: &Parts,
    _sender: &Name,
    asked: verbs::CourierUnpack,
) -> Result<Reply> {
    let verbs::CourierUnpack { agent, job, file } = asked;
    let slot = Slot {
        agent: &agent,
        queue: Queue::Results,
        job,
    };
    let (agent, result) = open_result(parts, slot, &file.0)?;
    let PackedResult {
        sender,
        reply,
        incarnation,
    } = result;
    parts
        .jobs
        .record_carried(Report {
            sender,
            incarnation,
            agent: agent.clone(),
            reply: reply.clone(),
        })
        .await?;
    Ok(Reply {
        agent: Some(agent),
        ..reply
    })
}

/// A box that has no network cannot learn that it has been renamed.
fn name_on_drive(parts: &Parts, agent: Name) -> Name {
    let roster = parts.boxes.roster();
    let known_as = roster
        .get(&agent)
        .and_then(|member| member.record().known_as.clone());
    known_as.unwrap_or(agent)
}

/// With the present name of the box that has sealed it.
fn open_result(parts: &Parts, slot: Slot<'_>, file: &[u8]) -> Result<(Name, PackedResult)> {
    let open = |agent: Name| {
        let result = key_of(parts, &agent)?.open(slot, file)?;
        Ok((agent, result))
    };
    let renamed: Vec<Name> = parts
        .link
        .directory()
        .renamed_from(&slot.agent.clone().into())
        .filter_map(|login| login.as_name())
        .collect();
    open(slot.agent.clone()).or_else(|error| {
        renamed
            .into_iter()
            .find_map(|agent| open(agent).ok())
            .ok_or(error)
    })
}

fn is_down(parts: &Parts, agent: &Name) -> bool {
    parts
        .boxes
        .roster()
        .get(agent)
        .is_some_and(|member| member.state(Instant::now()) != State::Up)
}

fn key_of(parts: &Parts, agent: &Name) -> Result<Key> {
    let roster = parts.boxes.roster();
    let courier = roster
        .get(agent)
        .and_then(|member| member.record().courier.as_ref());
    let courier = courier.with_context(|| {
        format!("`{agent}` has no courier key: a box gets one when it joins with a token")
    })?;
    Ok(courier.key.clone())
}

fn packable(
    parts: &Parts,
    agent: &Name,
    job: Job,
    packed: Timestamp,
) -> Result<(Key, PackedCommand)> {
    let Job {
        sender,
        args,
        sent,
        deadline,
        reply,
        ..
    } = job;
    let (id, action) = reply
        .id
        .zip(reply.action)
        .context("it has no id, so it could run twice")?;
    ensure!(
        reply.digest == Some(Digest::of_command(&action, &args)),
        "its payload is not a valid command"
    );
    ensure!(!errand::needs_spool(&args), "a file cannot go by courier");
    let topic = Topic::Command(Route {
        agent: agent.clone(),
        action: action.clone(),
        sender: sender.clone(),
    });
    ensure!(
        parts
            .link
            .allows(&sender, Operation::Publish, &topic.to_string()),
        "`{sender}` may no longer send it"
    );
    let command = PackedCommand {
        sender,
        action,
        id,
        args,
        deadline,
        packed,
        cancelled: false,
        incarnation: None,
        sent: Some(sent),
    };
    Ok((key_of(parts, agent)?, command))
}
