//! The verb `files`, from `ctl` and from boxes.

use anyhow::{Context, Result, ensure};
use roost_proto::{
    Blob, Name,
    content::{Step, Stepped},
    verbs::Files,
};
use roost_transfer::blocking;

use crate::{
    files::{Account, Key, OverShare, SPOOL},
    jobs::OpenJob,
    parts::Parts,
};

/// A login reaches only its own files.
pub(super) async fn for_sender(parts: &Parts, sender: &Name, asked: Files) -> Result<Stepped> {
    let account = Account::of(sender, &parts.link.directory());
    let key = match &asked.job {
        Some((agent, id)) => Key::from_box(account, agent, id, asked.content),
        None => Key::for_boxes(account, asked.content),
    };
    let is_write = matches!(asked.step, Step::Write { .. });
    ensure!(
        asked.job.is_none() || !is_write,
        "only a box can send the file of a `get`"
    );
    take_step(parts, sender, key, asked).await
}

/// A box reaches only the file of a job that is open on it.
pub(super) async fn for_box(parts: &Parts, agent: &Name, asked: Files) -> Result<Stepped> {
    let (sender, id) = asked.job.clone().context("the request names no job")?;
    let allows = |job: &OpenJob| match asked.step {
        Step::Read { .. } => job.content == Some(asked.content),
        Step::Write { .. } => job.is_get,
        Step::Release => false,
    };
    let open = || {
        parts
            .jobs
            .open_with_id(agent.clone(), sender.clone(), id.clone())
    };
    if !open().await?.iter().any(allows) {
        parts.jobs.catch_up().await?;
        ensure!(
            open().await?.iter().any(allows),
            "the broker has no open job for this box with that file"
        );
    }
    let account = Account::of(&sender, &parts.link.directory());
    let key = match asked.step {
        Step::Write { .. } => Key::from_box(account, agent, &id, asked.content),
        _ => Key::for_boxes(account, asked.content),
    };
    take_step(parts, &sender, key, asked).await
}

async fn take_step(
    parts: &Parts,
    payer: &Name,
    key: Key,
    Files { job, content, step }: Files,
) -> Result<Stepped> {
    let spool = parts.spool.clone();
    let stepped = blocking(move || {
        let mut stepped = Stepped::default();
        match step {
            Step::Write { offset, data } => stepped.stored = spool.write(&key, offset, &data.0)?,
            Step::Read { offset, max_bytes } => {
                stepped.data = Blob(spool.read(&key, offset, max_bytes)?);
                stepped.stored = content.bytes;
            }
            Step::Release if job.is_some() => spool.remove(&key),
            Step::Release => spool.release(&key),
        }
        anyhow::Ok(stepped)
    });
    stepped.await.inspect_err(|error| {
        if error.is::<OverShare>() {
            parts.link.note_excess(payer, SPOOL, &parts.store.now());
        }
    })
}
