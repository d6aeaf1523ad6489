//! Giving a box a new name. It learns that when it next connects.

use anyhow::{Context, Result, anyhow, bail};
use roost_host::report::Hinted;
use roost_proto::{
    Heartbeat, Name,
    verbs::{self, TokenInfo},
};

use super::names;
use crate::{
    boxes::{Boxes, Roster},
    jobs::{Jobs, Search},
    link::Link,
};

/// Nothing else may change logins or tokens meanwhile.
pub(super) async fn rename(
    link: &Link,
    boxes: &Boxes,
    jobs: &Jobs,
    tokens: &[TokenInfo],
    old: &Name,
    new: &Name,
) -> Result<()> {
    let broker = link.own_broker_for("renaming a box")?;
    jobs.catch_up().await?;
    check_box(&boxes.roster(), old, new)?;
    if let Some(name) = [old, new]
        .into_iter()
        .find(|name| names::is_promised(name, tokens))
    {
        let error = anyhow!("a join token is for the name `{name}`");
        return Err(error.hint("`ctl token list` shows it, and `ctl token revoke` ends it"));
    }
    new.check_unreserved()?;
    if link.directory().login(new).is_some() {
        bail!("the login `{new}` exists");
    }

    let incarnation = link
        .directory()
        .login(old)
        .and_then(|login| login.incarnation.clone());
    boxes
        .roster()
        .edit_record(old, |record| record.incarnation = incarnation);
    boxes.save().await?;
    let deadlines = boxes.roster().get(old).map(|member| member.deadlines());
    broker.set_deadlines(new.clone(), deadlines.unwrap_or_default());
    jobs.bar_under_new_name(old, new).await?;

    let renamed = broker.rename(old.clone(), new.clone()).await;
    let unused = if link.directory().login(new).is_some() {
        old
    } else {
        new
    };
    broker.unbar_login(unused);
    broker.set_deadlines(unused.clone(), Default::default());
    renamed.hint("try again once the box is up and has taken them")?;
    boxes.save().await?;
    announce_last_job(boxes, jobs, new).await
}

fn check_box(roster: &Roster, old: &Name, new: &Name) -> Result<()> {
    let member = roster
        .get(old)
        .with_context(|| format!("there is no box `{old}`"));
    let member = member.hint("`ctl agents` lists the boxes")?;
    if let count @ 1.. = member.open_jobs() {
        let error = anyhow!("{count} of its jobs are still open, and would be lost");
        return Err(error.hint(format!(
            "wait for them, or cancel them; `ctl jobs --agent {old}` lists them"
        )));
    }
    if member.takes_commands() && member.record().cannot_be_renamed {
        let error = anyhow!(
            "its agent lacks the feature `{}`, and would be locked out",
            Heartbeat::RENAME
        );
        return Err(error.hint("upgrade roost-agent on the box first"));
    }
    if roster.removed(new).is_some_and(|record| !record.cleared) {
        return Err(anyhow!("a box `{new}` is still being removed").hint("try again in a moment"));
    }
    Ok(())
}

async fn announce_last_job(boxes: &Boxes, jobs: &Jobs, name: &Name) -> Result<()> {
    let filter = verbs::Jobs {
        agent: Some(name.clone()),
        limit: Some(1),
        without_output: true,
        ..Default::default()
    };
    let last = jobs
        .search(Search {
            sender: None,
            filter,
        })
        .await?
        .items
        .pop();
    if let Some(job) = last.filter(|job| job.reply.status.is_final()) {
        let status = job.reply.status;
        boxes
            .roster()
            .count_job(name, Some(status), status, Some(job));
    }
    Ok(())
}
