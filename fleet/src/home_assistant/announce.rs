//! Publishing a box's discovery config and status topics.
//!
//! They go at QoS 0, which keeps them in order, and are sent again with each new connection.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use roost_client::Message;
use roost_proto::{Name, Reply};
use roost_text::time::from_ms;
use serde_json::json;

use super::{
    discovery::{self, Device, Entities},
    fact::Fact,
};
use crate::{
    boxes::{Boxes, Due, Heard, Roster},
    link::Link,
    store::Store,
};

const TICK: Duration = Duration::from_millis(200);
/// 2,500 boxes a second, so that a large fleet's start does not crowd out commands.
const BOXES_PER_TICK: usize = 500;
/// A Home Assistant that stays away for longer keeps a removed box.
const REMOVED_KEPT: Duration = Duration::from_secs(90 * 86_400);

pub(crate) struct Announcer {
    link: Link,
    store: Store,
    boxes: Arc<Boxes>,
}

impl Announcer {
    pub(crate) fn new(link: Link, store: Store, boxes: Arc<Boxes>) -> Self {
        Self { link, store, boxes }
    }

    pub(crate) async fn run(self: Arc<Self>) {
        loop {
            if self.link.client().is_connected() {
                self.announce_some(&mut self.boxes.roster());
            }
            tokio::time::sleep(TICK).await;
        }
    }

    pub(crate) fn on_heard(&self, name: &Name, Heard { was_up, is_up, .. }: Heard) {
        if was_up != is_up {
            self.retain(name, Fact::Online, if is_up { "" } else { "OFF" });
        }
        if is_up {
            self.link
                .client()
                .announce(Message::new(Fact::Online.topic(name), "ON"));
        }
    }

    pub(crate) fn on_home_assistant_started(&self) {
        let mut roster = self.boxes.roster();
        // On RabbitMQ, a subscription with a wildcard gets no retained message.
        if self.link.own_broker().is_none() {
            roster.announce_all();
        }
        roster.announce_retirements();
    }

    fn announce_some(&self, roster: &mut Roster) {
        for name in roster.take_vacated() {
            for fact in [
                Fact::Online,
                Fact::Boot,
                Fact::Queued,
                Fact::Problem,
                Fact::Last,
            ] {
                self.retain(&name, fact, "");
            }
        }
        for _ in 0..BOXES_PER_TICK {
            let Some((name, due)) = roster.take_due() else {
                return;
            };
            if due >= Due::Everything {
                self.announce_removal(roster, &name, due);
                self.announce_box(roster, &name, due);
            }
            self.announce_jobs(roster, &name);
        }
    }

    fn announce_box(&self, roster: &mut Roster, name: &Name, due: Due) {
        let Some(member) = roster.get(name) else {
            return;
        };
        let presser = roster
            .home_assistant()
            .and_then(|login| Some((login, self.link.directory().role_of(login)?.clone())));
        let entities = discovery::entities(
            name,
            member,
            presser.as_ref().map(|(login, role)| (*login, &**role)),
        );
        let record = member.record();
        let device = Device::of(name, record);
        let keys = entities.keys().cloned().collect();
        let mut retired = &(&record.retired | &record.entities) - &keys;
        if due == Due::Retirements {
            self.show_retired(&device, entities.clone(), &retired);
        }
        let config = discovery::config(&device, entities, &retired);
        self.link
            .client()
            .announce(retained(device.topic(), config));
        if let Some(boot) = record.boot {
            self.retain(name, Fact::Boot, from_ms(boot / 1_000 * 1_000).to_string());
        }
        // A box that is only expected back may have a retained OFF or none; neither is changed until it is known.
        if member.presence().patience(Instant::now()).is_zero() {
            self.retain(name, Fact::Online, "OFF");
        }
        if due == Due::Retirements {
            retired.clear();
        }
        roster.note_announced(name, keys, retired);
    }

    fn announce_jobs(&self, roster: &mut Roster, name: &Name) {
        if let Some(member) = roster.get(name).filter(|member| member.takes_commands()) {
            self.retain(name, Fact::Queued, member.open_jobs().to_string());
        }
        if let Some(problems) = roster
            .get(name)
            .and_then(|member| member.problems(Instant::now()))
        {
            self.retain(
                name,
                Fact::Problem,
                json!({ "problems": problems }).to_string(),
            );
        }
        if let Some(job) = roster.take_last_job(name) {
            let Reply {
                id,
                action,
                status,
                reason,
                ..
            } = job.reply;
            let last = json!({ "id": id, "action": action, "status": status, "reason": reason, "finished": job.finished });
            self.retain(name, Fact::Last, last.to_string());
        }
    }

    fn announce_removal(&self, roster: &mut Roster, name: &Name, due: Due) {
        let Some(record) = roster.removed(name) else {
            return;
        };
        let device = Device::of(name, record);
        if !record.cleared {
            self.clear(&device);
        }
        if due == Due::Retirements && !record.retired.is_empty() {
            // Not an empty config, which misses the entities whose platform Home Assistant is still loading.
            self.show_retired(&device, Entities::new(), &record.retired);
            let config = discovery::config(&device, Entities::new(), &record.retired);
            self.link
                .client()
                .announce(Message::new(device.topic(), config));
        }
        let is_too_old = record
            .removed
            .is_some_and(|removed| removed < self.store.now().certainly_ago(REMOVED_KEPT));
        if record.cleared && (due == Due::Retirements || is_too_old) {
            roster.forget_removed(name);
        }
    }

    /// Has Home Assistant discover the retired entities once more, so that it can remove them.
    fn show_retired(&self, device: &Device, mut entities: Entities, retired: &BTreeSet<String>) {
        entities.extend(discovery::stand_ins(&device.name, retired));
        let config = discovery::config(device, entities, &BTreeSet::new());
        self.link
            .client()
            .announce(Message::new(device.topic(), config));
    }

    /// Home Assistant warns of an empty config for a device that it does not have, so this is not repeated once the
    /// broker has acknowledged the last of these messages.
    fn clear(&self, device: &Device) {
        let name = &device.name;
        self.link.client().announce(retained(device.topic(), ""));
        for fact in [Fact::Online, Fact::Boot, Fact::Queued, Fact::Problem] {
            self.retain(name, fact, "");
        }
        let stored = self
            .link
            .client()
            .publish(retained(Fact::Last.topic(name), ""));
        let boxes = self.boxes.clone();
        let name = name.clone();
        tokio::spawn(async move {
            if stored.await.is_ok() {
                boxes.roster().note_cleared(&name);
            }
        });
    }

    fn retain(&self, name: &Name, fact: Fact, payload: impl Into<Bytes>) {
        self.link
            .client()
            .announce(retained(fact.topic(name), payload));
    }
}

fn retained(topic: impl ToString, payload: impl Into<Bytes>) -> Message {
    Message {
        retain: true,
        ..Message::new(topic, payload)
    }
}
