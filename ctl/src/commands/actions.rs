//! `ctl actions`.

use std::time::Duration;

use anyhow::Result;
use roost_client::{AskError, Caller};
use roost_proto::{ActionInfo, Name, Term, builtin, verbs};
use roost_text::{listed, printable, time::Span};
use serde::Serialize;

use crate::{
    output::terminal::{self, DIM},
    session::Session,
};

/// With the boxes on which it is just so.
#[derive(Serialize)]
struct Listed {
    name: Name,
    #[serde(flatten)]
    action: ActionInfo,
    agents: Vec<Name>,
}

pub(crate) async fn list(session: &Session, target: String) -> Result<()> {
    let mut caller = session.connect().await?;
    let agents = boxes_of(&mut caller, target).await?;
    let mut actions = Vec::<Listed>::new();
    for agent in &agents {
        let request = verbs::Actions {
            agent: agent.clone(),
        };
        let info = match caller.try_ask(&request).await {
            Err(untold) if agents.len() > 1 && matches!(untold.kind, AskError::Declined(_)) => {
                terminal::note(format!(
                    "note: {}",
                    roost_host::report::line(&untold.into())
                ));
                continue;
            }
            answer => answer?,
        };
        for (name, action) in info.actions {
            match actions
                .iter_mut()
                .find(|it| it.name == name && it.action == action)
            {
                Some(same) => same.agents.push(agent.clone()),
                None => actions.push(Listed {
                    name,
                    action,
                    agents: vec![agent.clone()],
                }),
            }
        }
    }
    actions.sort_by(|one, other| one.name.cmp(&other.name));
    if session.json {
        terminal::json_lines(actions);
        return Ok(());
    }
    for action in &actions {
        print(action, agents.len());
    }
    terminal::say(format!("{DIM}ping, info and cancel are built in{DIM:#}"));
    Ok(())
}

async fn boxes_of(caller: &mut Caller, target: String) -> Result<Vec<Name>> {
    if let [Term::Name(name)] = &Term::list(&target)?[..] {
        return Ok(vec![name.clone()]);
    }
    let request = verbs::Resolve {
        target,
        action: Name::known(builtin::INFO),
        check: None,
    };
    let boxes = caller.ask(&request).await?;
    Ok(boxes.into_iter().map(|addressee| addressee.name).collect())
}

fn print(
    Listed {
        name,
        action,
        agents,
    }: &Listed,
    boxes_asked: usize,
) {
    let duration = |seconds: u64| Span(Duration::from_secs(seconds));
    let flags = [
        (action.repeatable, "repeatable"),
        (action.parallel, "parallel"),
        (action.reboots, "reboots"),
        (action.stdin, "takes --stdin"),
    ];
    let mut traits = vec![format!("timeout {}", duration(action.timeout_s))];
    traits.extend(
        action
            .ttl_s
            .map(|ttl| format!("ttl {}", duration(ttl.into()))),
    );
    traits.extend(
        flags
            .into_iter()
            .filter(|(set, _)| *set)
            .map(|(_, word)| word.into()),
    );
    let description = action
        .description
        .as_deref()
        .map(|text| format!(": {}", printable(text)));
    let description = description.unwrap_or_default();
    terminal::say(format!(
        "{name}{description} {DIM}({}){DIM:#}",
        listed(traits)
    ));
    if agents.len() < boxes_asked {
        terminal::say(format!(
            "    only on {}",
            listed(agents.iter().map(|agent| &**agent))
        ));
    }
    for (key, argument) in &action.args {
        let default = argument
            .default()
            .map(|default| format!("; by default {default}"));
        let line = format!("{key}: {}{}", argument.takes(), default.unwrap_or_default());
        terminal::say(format!("    {}", printable(&line)));
    }
}
