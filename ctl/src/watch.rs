//! `ctl watch`. It follows the heartbeats itself, so it also works for a dashboard's login, and without a fleet service.

use std::{collections::BTreeMap, io::IsTerminal, time::Duration};

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use roost_client::{AskError, Caller, Event};
use roost_proto::{
    Heartbeat, Name, Topic, Vital, topic,
    verbs::{self, Agent, State},
};
use tokio::time::{Instant, interval};

use crate::{
    boxes,
    session::{Session, all_pages},
    table,
    terminal::{self, BAD},
};

const TICK: Duration = Duration::from_millis(500);
/// How often a terminal's table gets the queues and tags anew.
const REFRESH: Duration = Duration::from_secs(3);

struct Watch {
    json: bool,
    /// Draws a table, in place of a line for each change.
    draws: bool,
    /// Each with when it goes down.
    boxes: BTreeMap<Name, (Agent, Instant)>,
    trouble: Option<String>,
}

pub(crate) async fn watch(session: &Session) -> Result<()> {
    let mut caller = session.connect().await?;
    if let Some((_, reason)) = caller.connected.refused.iter().find(|(filter, _)| filter == topic::HEARTBEATS)
    {
        return Err(anyhow!("{reason}").context(AskError::Denied));
    }
    let draws = !session.json && std::io::stdout().is_terminal();
    let mut watch = Watch { json: session.json, draws, boxes: BTreeMap::new(), trouble: None };
    let mut refreshed = watch.refresh(&mut caller).await.ok().map(|()| Instant::now());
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
        let agents = all_pages(caller, |after| verbs::Agents { target: None, after }).await?;
        self.boxes.clear();
        for agent in agents {
            let until = Instant::now() + agent.heartbeat.as_ref().map_or(Duration::ZERO, Heartbeat::patience);
            self.tell(&agent, true);
            self.boxes.insert(agent.name.clone(), (agent, until));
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
        let (Some(Topic::Heartbeat(name)), Some(beat), false) =
            (Topic::parse(&message.topic), Heartbeat::decode(&message.payload), message.retain)
        else {
            return;
        };
        let (last_heard, skew_s, tags, warning, heartbeat) = Default::default();
        let unknown = Agent {
            name: name.clone(),
            state: State::Never,
            takes_commands: beat.journal.is_some(),
            last_heard,
            skew_s,
            tags,
            queued: 0,
            running: 0,
            warning,
            heartbeat,
        };
        let mut agent = self.boxes.remove(&name).map_or(unknown, |(agent, _)| agent);
        let (state, until) = (
            if beat.status == Vital::Up { State::Up } else { State::Down },
            Instant::now() + beat.patience(),
        );
        let changed = std::mem::replace(&mut agent.state, state) != state;
        agent.last_heard = if beat.status == Vital::Lost { agent.last_heard } else { Some(Timestamp::now()) };
        agent.heartbeat = Some(beat);
        self.tell(&agent, changed);
        self.boxes.insert(name, (agent, until));
    }

    fn tick(&mut self) {
        let mut fallen = Vec::new();
        for (agent, _) in self
            .boxes
            .values_mut()
            .filter(|(agent, until)| agent.state == State::Up && *until <= Instant::now())
        {
            (agent.state, agent.heartbeat) = (State::Down, None);
            fallen.push(agent.clone());
        }
        fallen.iter().for_each(|agent| self.tell(agent, true));
        if self.draws {
            let (up, room) = (
                self.boxes.values().filter(|(agent, _)| agent.state == State::Up).count(),
                terminal::size().1.saturating_sub(4),
            );
            let lines = table::render(
                boxes::HEADS,
                self.boxes.values().take(room).map(|(agent, _)| boxes::row(agent)),
            );
            let trouble = self
                .trouble
                .as_deref()
                .map(|trouble| format!("; {BAD}{}{BAD:#}", roost_text::printable(trouble)))
                .unwrap_or_default();
            terminal::verbatim("\x1b[H\x1b[J");
            terminal::say(format!("{}\n\n{up} of {} up{trouble}", lines.join("\n"), self.boxes.len()));
        }
    }

    /// JSON has every heartbeat. Text has the changes.
    fn tell(&self, agent: &Agent, changed: bool) {
        if self.json {
            terminal::json_lines([agent]);
        } else if changed && !self.draws {
            terminal::say(format!("{:.0} {} {}", Timestamp::now(), agent.name, agent.state.as_str()));
        }
    }
}
