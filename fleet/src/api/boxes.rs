//! The verbs about boxes.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use roost_acl::Operation;
use roost_host::report::Hinted;
use roost_proto::{
    Args, Info, Name, Route, Topic, builtin, errand,
    verbs::{self, Addressee, Agent, Page, State},
};

use super::paging::page_by_size;
use crate::{
    boxes::{self, Among, Member},
    parts::Parts,
};

const MAX_TAGS: usize = 64;

pub(super) async fn agents(
    parts: &Parts,
    _sender: &Name,
    asked: verbs::Agents,
) -> Result<Page<Agent, Name>> {
    let answer = describe(parts, asked);
    when_saved(parts, answer).await
}

fn describe(
    parts: &Parts,
    verbs::Agents { target, after }: verbs::Agents,
) -> Result<Page<Agent, Name>> {
    let roster = parts.boxes.roster();
    let now = Instant::now();
    let time = parts.store.now();
    let chosen = target
        .map(|target| boxes::resolve(&roster, &target, Among::AllBoxes))
        .transpose()?;
    let members = roster.after(after).filter(|(name, _)| {
        chosen
            .as_ref()
            .is_none_or(|chosen| chosen.contains_key(*name))
    });
    // With all its texts, a value takes half a KiB.
    let kib = |agent: &Agent| {
        1 + agent
            .heartbeat
            .as_ref()
            .map_or(0, |beat| beat.sensors.0.len().div_ceil(2).min(8))
    };
    Ok(page_by_size(
        members.map(|(name, member)| member.describe(name, now, &time)),
        |agent| agent.name.clone(),
        kib,
    ))
}

pub(super) async fn actions(
    parts: &Parts,
    _sender: &Name,
    verbs::Actions { agent }: verbs::Actions,
) -> Result<Info> {
    let info = boxes::resolve(&parts.boxes.roster(), &agent, Among::Agents)?[&agent]
        .info()
        .cloned();
    let answer = info
        .with_context(|| format!("`{agent}` has not told its actions yet"))
        .hint("it does so when it first connects");
    when_saved(parts, answer).await
}

/// Gives an answer about the boxes once a crash can no longer take it back. A failing disk does not withhold it.
async fn when_saved<T>(parts: &Parts, answer: T) -> T {
    _ = parts.boxes.save().await;
    answer
}

pub(super) async fn resolve(
    parts: &Parts,
    sender: &Name,
    asked: verbs::Resolve,
) -> Result<Vec<Addressee>> {
    let verbs::Resolve {
        target,
        action,
        check,
    } = asked;
    let roster = parts.boxes.roster();
    let now = Instant::now();
    let addressee = |(name, member): (Name, &Member)| {
        // Another broker would acknowledge the command, for this service's sake, and keep it for nobody.
        if parts.link.own_broker().is_none() && member.state(now) == State::Never {
            let error = anyhow!(
                "`{name}` has never connected, and only Roost's own broker can queue for such a box"
            );
            return Err(error.hint("start its agent once"));
        }
        let route = Route {
            agent: name.clone(),
            action: action.clone(),
            sender: sender.clone(),
        };
        let known = member.info().and_then(|info| info.actions.get(&action));
        Ok(Addressee {
            name,
            patience_ms: member.presence().patience(now).as_millis() as u64,
            ttl_s: known.and_then(|action| action.ttl_s),
            reboot_s: known
                .filter(|action| action.reboots)
                .map(|action| action.timeout_s),
            objection: check
                .as_ref()
                .and_then(|args| judge(parts, route, args, member.info()).err()),
        })
    };
    boxes::resolve(&roster, &target, Among::Agents)?
        .into_iter()
        .map(addressee)
        .collect()
}

/// Judges a command as the broker and the box would, as far as the rules and the box's actions are known.
fn judge(parts: &Parts, route: Route, args: &Args, info: Option<&Info>) -> Result<(), String> {
    let topic = Topic::Command(route.clone()).to_string();
    if let Some(role) = parts.link.directory().role_of(&route.sender)
        && let Some(refusal) = role.refusal(Operation::Publish, &route.sender, &topic)
    {
        return Err(refusal.cause);
    }
    if let Some(info) = info.filter(|_| !builtin::ALL.contains(&&*route.action)) {
        if errand::needs_spool(args) && !info.system.contains_key(Info::BUILD) {
            return Err(errand::TOO_OLD.into());
        }
        if errand::Errand::of(&route.action, args).is_none() {
            let action = roost_proto::find_action(&info.actions, &route.action)?;
            let (args, _) = errand::split_stdin(args, action.stdin)?;
            roost_proto::bind(&action.args, &args)?;
        }
    }
    Ok(())
}

pub(super) async fn tag(parts: &Parts, _sender: &Name, asked: verbs::Tag) -> Result<Vec<Name>> {
    let names = edit_tags(parts, asked)?;
    parts.boxes.save().await?;
    Ok(names)
}

fn edit_tags(
    parts: &Parts,
    verbs::Tag {
        target,
        add,
        remove,
    }: verbs::Tag,
) -> Result<Vec<Name>> {
    add.iter().try_for_each(Name::check_unreserved)?;
    let mut roster = parts.boxes.roster();
    let chosen = boxes::resolve(&roster, &target, Among::AllBoxes)?;
    let has_room = |member: &&Member| {
        let others = member.record().tags.iter().filter(|tag| !add.contains(tag));
        others.count() + add.len() <= MAX_TAGS
    };
    ensure!(
        add.is_empty() || chosen.values().all(has_room),
        "a box has at most {MAX_TAGS} tags"
    );
    let names: Vec<_> = chosen.into_keys().collect();
    for name in &names {
        roster.edit_record(name, |record| {
            record.tags.retain(|tag| !remove.contains(tag));
            record.tags.extend(add.iter().cloned());
        });
    }
    Ok(names)
}
