//! Following heartbeats, and telling dashboards and boxes what follows from them.

mod announce;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use roost_client::Message;
use roost_proto::{
    Args, Clock, Command, CommandId, Digest, Encoding, Heartbeat, Info, Name, Reply, Route, Topic, builtin,
};
use roost_store::{
    clock::EARLIEST_DATE_MS,
    db::{self, Cached},
};

use crate::{
    history::{self, Copy, History},
    roster::Member,
    service::Service,
};

const TICK: Duration = Duration::from_millis(200);
/// 2,500 boxes a second, so that a large fleet's start does not crowd out commands.
const ANNOUNCED_PER_TICK: usize = 500;
const CLOCK_INTERVAL: Duration = Duration::from_secs(30);
/// A box that has just come up wants the time. Every box gets it, so it is not sent more often than this.
const CLOCK_PAUSE: Duration = Duration::from_secs(1);
const INFO_PATIENCE: Duration = Duration::from_secs(30);

/// The facts under `roost/status/<name>/`.
pub(crate) mod fact {
    /// `ON` with each heartbeat, never retained. `OFF`, retained, while the box is down.
    pub(crate) const ONLINE: &str = "online";
    pub(crate) const BOOT: &str = "boot";
    pub(crate) const QUEUED: &str = "queued";
    pub(crate) const LAST: &str = "last";
}

pub(crate) fn status_topic(name: &Name, fact: &'static str) -> String {
    Topic::Status { name: name.clone(), fact: Name::known(fact) }.to_string()
}

/// A built-in command under the fleet service's own name.
pub(crate) fn command(
    agent: Name,
    action: &'static str,
    id: CommandId,
    args: Args,
    ttl: Duration,
) -> Message {
    let topic = Topic::Command(Route { agent, action: Name::known(action), sender: Name::fleet() });
    let command = Command { id: Some(id), args, progress: false };
    Message { expiry: Some(ttl), ..Message::encoded(topic, Encoding::Cbor, &command) }
}

impl Service {
    pub(crate) fn on_heartbeat(self: &Arc<Self>, name: &Name, message: &Message) {
        let Some(beat) = Heartbeat::decode(&message.payload).filter(|_| !message.retain) else { return };
        let (now, mut roster) = (Instant::now(), self.roster());
        let Some((was_up, is_up)) = roster.hear(name, beat, now, &self.now()) else { return };
        if was_up != is_up {
            self.retain(name, fact::ONLINE, if is_up { "" } else { "OFF" });
        }
        let Some(member) = roster.members.get_mut(name).filter(|_| is_up) else { return };
        self.client.announce(Message::new(status_topic(name, fact::ONLINE), "ON"));

        let Some(Heartbeat { journal: Some(journal), actions, version, problem, .. }) = &member.beat else {
            return;
        };
        // A box that cannot read its config does not know its actions, and those that it told last are kept.
        if actions.is_none() && problem.is_some() {
            return;
        }
        let known = member.record.info.as_ref();
        let new_journal = known.is_some_and(|info| info.journal != *journal);
        let changed = new_journal
            || member.record.actions != *actions
            || known.map(|info| &info.version) != version.as_ref();
        if changed
            && member.takes_commands
            && member.asked_for_info.is_none_or(|asked| now > asked + INFO_PATIENCE)
        {
            member.asked_for_info = Some(now);
            tokio::spawn(self.clone().ask_for_info(name.clone(), new_journal));
        }
    }

    /// The command goes through the box's queue, behind every job that the history has. So a job up to the number in its
    /// id that a new journal neither holds nor has answered was taken by the old one.
    async fn ask_for_info(self: Arc<Self>, agent: Name, new_journal: bool) -> Result<()> {
        let (mut args, mut last_job) = (Args::default(), 0);
        if new_journal {
            self.sync().await?;
            last_job = self.db.call(|db| history::last_number(db)).await?;
            args.0.insert("open".into(), "true".into());
        }
        let id = format!("{last_job}-{}", roost_proto::random_id()).parse()?;
        self.client.publish(command(agent, builtin::INFO, id, args, INFO_PATIENCE)).await?;
        Ok(())
    }

    pub(crate) async fn on_info(&self, agent: &Name, reply: &Reply) -> Result<()> {
        let mut info: Info = Encoding::Json.decode(&reply.stdout.0)?;
        let old_journal = self
            .roster()
            .members
            .get(agent)
            .and_then(|member| Some(member.record.info.as_ref()?.journal.clone()));
        if old_journal.is_some_and(|old| old != info.journal) {
            // Without the list, the box is asked again with a later heartbeat.
            let Some(open) = info.open.take() else { return Ok(()) };
            let last_job = reply.id.as_ref().and_then(|id| id.split('-').next()?.parse().ok()).unwrap_or(0);
            let (name, reason) =
                (agent.clone(), "the box took it and then lost its journal; was its card flashed anew?");
            // What the rules hold back in the broker has not reached any journal.
            let unsent = match &self.broker {
                Some(broker) => broker.unsent_copies(agent.clone()).await?,
                None => Vec::new(),
            };
            let unsent: BTreeSet<String> = unsent.into_iter().collect();
            let is_unsent = move |copy: &Copy| matches!(copy, Copy::Queued(key) if unsent.contains(key));
            let is_lost = move |number, command: &_, copies: &[Copy]| {
                number <= last_job && !open.contains(command) && !copies.iter().all(&is_unsent)
            };
            self.apply(self.commit(move |history| history.interrupt(&name, reason, is_lost)).await?);
        }
        self.roster().edit(agent, |member| {
            member.asked_for_info = None;
            (member.record.actions, member.record.info) =
                (Some(Digest::of(&info.actions)), Some(Info { open: None, ..info }));
        });
        self.share_deadlines(Some(agent)).await
    }

    /// Tells the broker the actions' own default deadlines, of one box or of all.
    pub(crate) async fn share_deadlines(&self, of: Option<&Name>) -> Result<()> {
        let Some(broker) = &self.broker else { return Ok(()) };
        let deadlines = |(name, member): (&Name, &Member)| {
            let actions = member.record.info.iter().flat_map(|info| &info.actions);
            (
                name.clone(),
                actions
                    .filter_map(|(action, info)| Some((action.clone(), info.ttl_s?)))
                    .collect::<BTreeMap<_, _>>(),
            )
        };
        let boxes: Vec<_> = match of {
            Some(name) => self.roster().members.get_key_value(name).map(deadlines).into_iter().collect(),
            None => self
                .roster()
                .members
                .iter()
                .map(deadlines)
                .filter(|(_, seconds)| !seconds.is_empty())
                .collect(),
        };
        for (name, seconds) in boxes {
            broker.set_deadlines(name, seconds).await?;
        }
        Ok(())
    }

    pub(crate) async fn watch_boxes(self: Arc<Self>) {
        let mut clock_sent: Option<Instant> = None;
        let mut was_unsure = false;
        let watch = async {
            loop {
                self.tend_clock();
                let now = Instant::now();
                // Also without a connection, or the status page would stay lit.
                self.roster().expire(now);
                if self.client.is_connected() {
                    let mut roster = self.roster();
                    let pause = if roster.clock_wanted { CLOCK_PAUSE } else { CLOCK_INTERVAL };
                    let time = self.now();
                    let clock = Clock { time: time.show(time.stamp()), unsure: time.date().is_none() };
                    let is_due =
                        clock_sent.is_none_or(|sent| now >= sent + pause) || (was_unsure && !clock.unsure);
                    if is_due && clock.time.as_millisecond() >= EARLIEST_DATE_MS {
                        (clock_sent, roster.clock_wanted, was_unsure) = (Some(now), false, clock.unsure);
                        let clock = Message::encoded(Topic::Clock, Encoding::Json, &clock);
                        self.client.announce(Message { expiry: Some(CLOCK_PAUSE), ..clock });
                    }
                    for _ in 0..ANNOUNCED_PER_TICK {
                        let Some((name, due)) = roster.due.pop_first() else { break };
                        self.announce(&mut roster, &name, due, now);
                    }
                }
                tokio::time::sleep(TICK).await;
            }
        };
        // Apart from the loop above, so that a slow disk delays no announcement. A failed save is tried again.
        let save = async {
            loop {
                _ = self.save_boxes().await;
                tokio::time::sleep(TICK).await;
            }
        };
        tokio::join!(watch, save);
    }

    /// Stores the records that have changed.
    pub(crate) async fn save_boxes(&self) -> Result<()> {
        let records: Vec<_> = {
            let mut roster = self.roster();
            let unsaved = std::mem::take(&mut roster.unsaved);
            let record = |name| {
                roster
                    .members
                    .get(name)
                    .map(|member| &member.record)
                    .or(roster.removed.get(name))
                    .map(db::cbor)
            };
            unsaved.iter().map(|name| (name.clone(), record(name))).collect()
        };
        let names: Vec<_> = records.iter().map(|(name, _)| name.clone()).collect();
        let store = move |History { db, .. }: History<'_>| {
            for (name, record) in &records {
                match record {
                    Some(record) => db.run("REPLACE INTO box VALUES (?1, ?2)", (&**name, record))?,
                    None => db.run("DELETE FROM box WHERE name = ?1", [&**name])?,
                };
            }
            Ok(())
        };
        // Even with nothing to store it waits its turn, behind another caller's save of the same records.
        let saved = if names.is_empty() { self.db.call(|_| Ok(())).await } else { self.commit(store).await };
        saved.inspect_err(|_| self.roster().unsaved.extend(names))
    }
}
