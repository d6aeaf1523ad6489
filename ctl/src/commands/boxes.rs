//! `ctl agents`, `ctl tag` and `ctl rename`.

use std::time::Duration;

use anyhow::{Context, Result};
use roost_proto::{
    Name,
    verbs::{self, Agent, State},
};
use roost_text::time::Span;

use crate::{
    cli::TagTask,
    output::{
        table::{self, Cell},
        terminal::{self, BAD, DIM, GOOD, OPEN},
    },
    session::{Session, all_pages},
};

pub(crate) const HEADS: [&str; 11] = [
    "NAME", "STATE", "HEARD", "LOAD", "MEM", "DISK", "RUNNING", "QUEUED", "VERSION", "TAGS", "NOTE",
];
/// Less is the network's delay, and the heartbeat's rounding.
const NOTABLE_SKEW_S: u64 = 5;

pub(crate) fn state_cell(state: State) -> Cell {
    let style = match state {
        State::Up => GOOD,
        State::Down => BAD,
        State::Never => DIM,
    };
    Cell::styled(state.as_str(), style)
}

pub(crate) fn row(agent: &Agent) -> [Cell; 11] {
    let beat = agent.heartbeat.clone().unwrap_or_default();
    let percent = |value: Option<f64>| Cell::or_empty(value.map(|value| format!("{value:.0}%")));
    let count = |jobs: u64| Cell::or_empty((jobs > 0).then_some(jobs));
    let skew = agent
        .skew_s
        .filter(|skew| skew.unsigned_abs() >= NOTABLE_SKEW_S)
        .map(|skew| {
            format!(
                "its clock is {} {}",
                Span(Duration::from_secs(skew.unsigned_abs())),
                if skew > 0 { "ahead" } else { "behind" }
            )
        });
    let notes: Vec<_> = agent
        .warning
        .clone()
        .into_iter()
        .chain(beat.sensors.troubles())
        .chain(skew)
        .collect();
    [
        Cell::from(&agent.name),
        state_cell(agent.state),
        Cell::or_empty(agent.last_heard.map(terminal::ago)),
        Cell::or_empty(beat.load1.map(|load| format!("{load:.2}"))),
        percent(beat.mem_used_pct),
        percent(beat.disk_used_pct),
        count(agent.running),
        count(agent.queued.saturating_sub(agent.running)),
        Cell::or_empty(beat.version),
        agent
            .tags
            .iter()
            .map(|tag| &**tag)
            .collect::<Vec<_>>()
            .join(",")
            .into(),
        Cell::styled(notes.join("; "), OPEN),
    ]
}

pub(crate) async fn agents(session: &Session, target: Option<String>) -> Result<()> {
    let agents = all_pages(&mut session.connect().await?, |after| verbs::Agents {
        target: target.clone(),
        after,
    })
    .await?;
    table::print(
        session.json,
        &agents,
        "there are no boxes yet; add one with `ctl enroll NAME`",
        HEADS,
        row,
    );
    Ok(())
}

/// A tag may be typed with the `@` that a target needs.
pub(crate) fn parse_tags<T: FromIterator<Name>>(typed: &[String]) -> Result<T> {
    Ok(typed
        .iter()
        .flat_map(|list| list.split(','))
        .map(|tag| tag.trim().trim_start_matches('@').parse())
        .collect::<Result<_, _>>()?)
}

pub(crate) async fn tag(session: &Session, task: TagTask) -> Result<()> {
    let request = match task {
        TagTask::Add { target, tags } => verbs::Tag {
            target,
            add: parse_tags(&tags)?,
            remove: Vec::new(),
        },
        TagTask::Remove { target, tags } => verbs::Tag {
            target,
            add: Vec::new(),
            remove: parse_tags(&tags)?,
        },
    };
    let changed = session.ask(&request).await?;
    agents(
        session,
        Some(
            changed
                .iter()
                .map(|name| &**name)
                .collect::<Vec<_>>()
                .join(","),
        ),
    )
    .await
}

pub(crate) async fn rename(session: &Session, old: Name, new: Name) -> Result<()> {
    let request = verbs::Rename {
        old: old.clone(),
        new: new.clone(),
    };
    let roles = session
        .ask(&request)
        .await
        .with_context(|| format!("cannot rename `{old}`"))?;
    for role in &roles {
        terminal::note(format!(
            "warning: the rules of role `{role}` still name `{old}`; edit them, then run `ctl acl reload`"
        ));
    }
    session.confirm(
        serde_json::json!({ "old": old, "new": new, "roles_to_edit": roles }),
        format!("`{old}` is now `{new}`. roost-agent follows when it next connects; give any other program the new name"),
    );
    Ok(())
}
