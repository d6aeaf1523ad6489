//! Publishing a box's discovery config and status topics.
//!
//! They go at QoS 0, which keeps them in order, and are sent again with each new connection.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use roost_client::Message;
use roost_proto::{Name, Reply, Topic};
use roost_text::time::from_ms;
use serde_json::json;

use super::{fact, status_topic};
use crate::{
    discovery::{self, Entities},
    roster::{Due, Roster},
    service::Service,
};

/// A Home Assistant that stays away for longer keeps a removed box.
const REMOVED_KEPT: Duration = Duration::from_secs(90 * 86_400);

fn retained(topic: impl ToString, payload: impl Into<bytes::Bytes>) -> Message {
    Message { retain: true, ..Message::new(topic, payload) }
}

impl Service {
    pub(super) fn retain(&self, name: &Name, fact: &'static str, payload: impl Into<bytes::Bytes>) {
        self.client.announce(retained(status_topic(name, fact), payload));
    }

    pub(super) fn announce(self: &Arc<Self>, roster: &mut Roster, name: &Name, due: Due, now: Instant) {
        let Some(member) = roster.members.get_mut(name) else {
            return self.announce_removal(roster, name, due);
        };
        if due.everything {
            let entities = {
                let directory = self.directory.borrow();
                let presser = roster.home_assistant.as_ref();
                let presser = presser.and_then(|login| Some((login, &**directory.role_of(login)?)));
                discovery::entities(name, member, presser)
            };
            let (record, keys) = (&mut member.record, entities.keys().cloned().collect());
            let retired = &(&record.retired | &record.entities) - &keys;
            if due.ghosts {
                self.show_ghosts(name, entities.clone(), &retired);
            }
            let config = discovery::config(name, entities, &retired);
            self.client.announce(retained(Topic::Discovery(name.clone()), config));
            let retired = if due.ghosts { BTreeSet::new() } else { retired };
            if (&record.entities, &record.retired) != (&keys, &retired) {
                (record.entities, record.retired) = (keys, retired);
                roster.unsaved.insert(name.clone());
            }
            if let Some(boot) = record.boot {
                self.retain(name, fact::BOOT, from_ms(boot / 1_000 * 1_000).to_string());
            }
            // A box that is only expected back may have a retained OFF or none; neither is changed until it is known.
            if member.patience(now).is_zero() {
                self.retain(name, fact::ONLINE, "OFF");
            }
        }
        if member.takes_commands {
            self.retain(name, fact::QUEUED, member.queued.to_string());
        }
        if let Some(job) = member.last_job.take() {
            let Reply { id, action, status, reason, .. } = job.reply;
            let last = json!({ "id": id, "action": action, "status": status, "reason": reason, "finished": job.finished });
            self.retain(name, fact::LAST, last.to_string());
        }
    }

    fn show_ghosts(&self, name: &Name, mut entities: Entities, retired: &BTreeSet<String>) {
        entities.extend(discovery::ghosts(name, retired));
        let config = discovery::config(name, entities, &BTreeSet::new());
        self.client.announce(Message::new(Topic::Discovery(name.clone()), config));
    }

    fn announce_removal(self: &Arc<Self>, roster: &mut Roster, name: &Name, due: Due) {
        let Some(record) = roster.removed.get(name) else { return };
        if !record.cleared {
            self.clear(name);
        }
        if due.ghosts && !record.retired.is_empty() {
            // Not an empty config, which misses the entities whose platform Home Assistant is still loading.
            self.show_ghosts(name, Entities::new(), &record.retired);
            let config = discovery::config(name, Entities::new(), &record.retired);
            self.client.announce(Message::new(Topic::Discovery(name.clone()), config));
        }
        let too_old = record.removed.is_some_and(|removed| removed < self.now().certainly_ago(REMOVED_KEPT));
        if record.cleared && (due.ghosts || too_old) {
            roster.removed.remove(name);
            roster.unsaved.insert(name.clone());
        }
    }

    /// Home Assistant warns of an empty config for a device that it does not have, so this is not repeated once the
    /// broker has acknowledged the last of these messages.
    fn clear(self: &Arc<Self>, name: &Name) {
        self.client.announce(retained(Topic::Discovery(name.clone()), ""));
        [fact::ONLINE, fact::BOOT, fact::QUEUED].into_iter().for_each(|fact| self.retain(name, fact, ""));
        let stored = self.client.publish(retained(status_topic(name, fact::LAST), ""));
        let (service, name) = (self.clone(), name.clone());
        tokio::spawn(async move {
            if stored.await.is_ok() {
                let roster = &mut *service.roster();
                roster.removed.entry(name.clone()).and_modify(|record| record.cleared = true);
                roster.unsaved.insert(name);
            }
        });
    }
}
