//! `ctl watch`. It follows the heartbeats itself, so it also works for a dashboard's login, and without a fleet service.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::IsTerminal,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use roost_client::{AskError, Caller, Event};
use roost_proto::{
    Heartbeat, Name, Presence, Topic, Vital, topic,
    verbs::{self, Agent, State},
};
use tokio::time::interval;

use super::boxes;
use crate::{
    output::{
        table,
        terminal::{self, BAD},
    },
    session::{Session, all_pages},
};

const TICK: Duration = Duration::from_millis(500);
/// How often a terminal's table gets the queues and tags anew.
const REFRESH: Duration = Duration::from_secs(3);

struct Watch {
    json: bool,
    /// Draws a table, in place of a line for each change.
    draws: bool,
    boxes: BTreeMap<Name, (Agent, Presence)>,
    trouble: Option<String>,
}

pub(crate) async fn watch(session: &Session) -> Result<()> {
    let mut caller = session.connect().await?;
    if let Some((_, reason)) = caller
        .connected
        .refused
        .iter()
        .find(|(filter, _)| filter == topic::HEARTBEATS)
    {
        return Err(anyhow!("{reason}").context(AskError::Denied));
    }
    let draws = !session.json && std::io::stdout().is_terminal();
    let mut watch = Watch {
        json: session.json,
        draws,
        boxes: BTreeMap::new(),
        trouble: None,
    };
    let mut refreshed = watch
        .refresh(&mut caller)
        .await
        .ok()
        .map(|()| Instant::now());
    let mut ticks = interval(TICK);
    loop {
        tokio::select! {
            event = caller.next() => watch.on_event(event),
            _ = ticks.tick() => {
                if draws && watch.trouble.is_none() && refreshed.is_some_and(|at| at.elapsed() > REFRESH) {
                    _ = watch.refresh(&mut caller).await;
                    refreshed = Some(Instant::now());
                }
                watch.tick();
            }
        }
    }
}

impl Watch {
    async fn refresh(&mut self, caller: &mut Caller) -> Result<()> {
        let agents = all_pages(caller, |after| verbs::Agents {
            target: None,
            after,
        })
        .await?;
        self.boxes.clear();
        for agent in agents {
            let mut presence = Presence::default();
            if let Some(beat) = &agent.heartbeat {
                presence.hear(beat, Instant::now());
            }
            self.tell(&agent, true);
            self.boxes.insert(agent.name.clone(), (agent, presence));
        }
        Ok(())
    }

    fn on_event(&mut self, event: Event) {
        let message = match event {
            Event::Message(incoming) => incoming.message,
            Event::Connected(_) => return self.trouble = None,
            Event::Disconnected(failure) => {
                let line = format!("no connection to the broker: {failure}");
                if self.trouble.replace(line.clone()).is_none() && !self.draws {
                    terminal::note(line);
                }
                return;
            }
        };
        if let Some(Topic::Heartbeat(name)) = Topic::parse(&message.topic)
            && let Some(beat) = Heartbeat::decode(&message.payload)
            && !message.retain
        {
            self.on_heartbeat(name, beat);
        }
    }

    fn on_heartbeat(&mut self, name: Name, beat: Heartbeat) {
        let first_heard = || (unlisted(name.clone(), &beat), Presence::default());
        let (agent, presence) = self.boxes.entry(name.clone()).or_insert_with(first_heard);
        if !presence.hear(&beat, Instant::now()) {
            return;
        }
        let state = if presence.is_lit() {
            State::Up
        } else {
            State::Down
        };
        let has_changed = std::mem::replace(&mut agent.state, state) != state;
        if beat.status != Vital::Lost {
            agent.last_heard = Some(Timestamp::now());
        }
        agent.heartbeat = Some(beat);
        self.tell(&self.boxes[&name].0, has_changed);
    }

    fn tick(&mut self) {
        let mut fallen = Vec::new();
        for (agent, presence) in self.boxes.values_mut() {
            if presence.lapse(Instant::now()) && agent.state == State::Up {
                agent.state = State::Down;
                agent.heartbeat = None;
                fallen.push(agent.clone());
            }
        }
        for agent in &fallen {
            self.tell(agent, true);
        }
        if self.draws {
            self.draw();
        }
    }

    fn draw(&self) {
        let agents = || self.boxes.values().map(|(agent, _)| agent);
        let up = agents().filter(|agent| agent.state == State::Up).count();
        let room = terminal::height().map_or(usize::MAX, |height| height.saturating_sub(4));
        let lines = table::render(boxes::HEADS, agents().take(room).map(boxes::row));
        let trouble = match &self.trouble {
            Some(trouble) => format!("; {BAD}{}{BAD:#}", roost_text::printable(trouble)),
            None => String::new(),
        };
        terminal::verbatim("\x1b[H\x1b[J");
        terminal::say(format!(
            "{}\n\n{up} of {} up{trouble}",
            lines.join("\n"),
            self.boxes.len()
        ));
    }

    /// JSON has every heartbeat. Text has the changes.
    fn tell(&self, agent: &Agent, changed: bool) {
        if self.json {
            terminal::json_lines([agent]);
        } else if changed && !self.draws {
            terminal::say(format!(
                "{:.0} {} {}",
                Timestamp::now(),
                agent.name,
                agent.state.as_str()
            ));
        }
    }
}

/// A box that the fleet service has not told of.
fn unlisted(name: Name, beat: &Heartbeat) -> Agent {
    Agent {
        name,
        state: State::Never,
        takes_commands: beat.journal.is_some(),
        last_heard: None,
        skew_s: None,
        tags: BTreeSet::new(),
        queued: 0,
        running: 0,
        warning: None,
        heartbeat: None,
    }
}
