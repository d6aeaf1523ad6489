//! Retained messages. All of them are in memory, and on disk.

mod schedule;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Bound,
};

use bytestring::ByteString;
use foldhash::HashMap;
use rmqtt_codec::types::QoS;
use roost_proto::{LoginName, filter};
use roost_store::clock::Now;

use self::schedule::Schedule;
use super::{
    deadline::Deadline,
    limits::Limits,
    message::RetainedMessage,
    publication::Publication,
    shares::{Account, Charge, Resource, Shares},
    store::{Commit, Store},
    wire::{Code, Fault},
};

/// How many retained topics the subscriptions of one read may be compared with. Nobody else is served meanwhile.
const MAX_SEARCHED: usize = 5_000_000;
/// The memory that one takes beside its content.
const ENTRY_BYTES: u64 = 384;

struct Entry {
    retained: RetainedMessage,
    /// `None` for one from a store that did not record who set it. Those only get fewer.
    _charges: Option<[Charge; 3]>,
}

/// What so many messages of so many bytes in all take.
fn costs(count: u64, bytes: u64) -> [(Resource, u64); 3] {
    [
        (Resource::RetainedMessages, count),
        (Resource::RetainedBytes, bytes),
        (Resource::State, bytes + count * ENTRY_BYTES),
    ]
}

/// What holds for a topic if the commit that writes it fails.
struct Fallback {
    retained: Option<RetainedMessage>,
    /// It is what the topic had before this commit's writes, and so stands or falls with the commit before.
    is_earlier: bool,
}

type Fallbacks = HashMap<ByteString, Fallback>;

#[derive(Default)]
pub(super) struct Retained {
    by_topic: BTreeMap<ByteString, Entry>,
    /// The topics that have changed at QoS 0, and have not been given to the store since.
    unsaved: BTreeSet<ByteString>,
    schedule: Schedule,
    /// While those are being saved, in order: the last that has been.
    saved_up_to: Option<ByteString>,
    /// Of the commit that is being written, and of the next.
    fallbacks: VecDeque<(Commit, Fallbacks)>,
    /// How many topics the present read has searched.
    searched: usize,
}

impl Retained {
    pub(super) fn len(&self) -> usize {
        self.by_topic.len()
    }

    fn get(&self, topic: &str) -> Option<&RetainedMessage> {
        self.by_topic.get(topic).map(|entry| &entry.retained)
    }

    /// Changes the memory alone.
    pub(super) fn load(&mut self, retained: RetainedMessage, shares: &mut Shares) {
        let owner = retained.login.as_ref().map(|login| shares.account(login));
        self.insert(retained, owner.as_ref());
    }

    /// Gives the one that it replaces.
    fn insert(
        &mut self,
        retained: RetainedMessage,
        owner: Option<&Account>,
    ) -> Option<RetainedMessage> {
        let topic = retained.message.topic.clone();
        // The key shares its message's buffer, so it is replaced with it.
        let old = self.remove(&topic);
        let costs = costs(1, retained.message.size() as u64);
        let _charges =
            owner.map(|owner| costs.map(|(resource, amount)| owner.charge(resource, amount)));
        self.by_topic.insert(topic, Entry { retained, _charges });
        old
    }

    fn remove(&mut self, topic: &str) -> Option<RetainedMessage> {
        self.by_topic.remove(topic).map(|entry| entry.retained)
    }

    /// What takes no more than the login's own message that it replaces always has room.
    pub(super) fn check_room(
        &self,
        Publication { message, payer, .. }: &Publication,
    ) -> Result<(), Fault> {
        let is_own = |old: &&RetainedMessage| {
            old.login
                .as_ref()
                .is_none_or(|login| login == payer.login())
        };
        let old = self
            .get(&message.topic)
            .filter(is_own)
            .map(|old| old.message.size());
        let growth = message.size().saturating_sub(old.unwrap_or(0));
        if message.payload.is_empty() || growth == 0 {
            return Ok(());
        }
        for (resource, amount) in costs(old.is_none().into(), growth as u64) {
            // They cannot be taken back, so they leave a quarter of the memory for connections and subscriptions.
            let kept_free = if resource == Resource::State {
                payer.share(resource) / 4
            } else {
                0
            };
            if amount > 0 {
                payer.check(resource, amount + kept_free)?;
            }
        }
        Ok(())
    }

    /// Keeps or clears a retained message. True if its acknowledgement must wait for the next commit.
    pub(super) fn keep(&mut self, publication: &Publication, store: &mut Store, now: &Now) -> bool {
        let Publication {
            message,
            qos,
            payer,
            origin,
            ..
        } = publication;
        let is_promised = *qos != QoS::AtMostOnce;
        if origin.is_refusable() {
            // Such a change is newer than any fallback, and is not refused with this one.
            self.save_if_unsaved(&message.topic, store);
        }
        // Devices repeat their retained state all day, and SD cards wear.
        if self.has(publication) && (!is_promised || self.is_saved(&message.topic)) {
            return false;
        }
        let old = if message.payload.is_empty() {
            self.remove(&message.topic)
        } else {
            let new = RetainedMessage {
                message: message.detached(),
                qos: *qos,
                login: Some(payer.login().clone()),
            };
            self.insert(new, Some(payer))
        };
        if origin.is_refusable() {
            let topic = self.write(&message.topic, store);
            let fallbacks = self.fallbacks_of(store.next_commit());
            fallbacks.entry(topic).or_insert(Fallback {
                retained: old,
                is_earlier: true,
            });
        } else if is_promised || message.payload.is_empty() {
            self.save(&message.topic, store);
        } else {
            let is_new = !self.unsaved.contains(&message.topic);
            self.schedule
                .note_change(is_new.then(|| message.size()), now.uptime());
            if is_new {
                self.unsaved.insert((*message.topic).into());
            }
        }
        is_promised
    }

    fn has(&self, Publication { message, qos, .. }: &Publication) -> bool {
        let Some(old) = self.get(&message.topic) else {
            return message.payload.is_empty();
        };
        old.message.expires == Deadline::NEVER
            && message.expires == Deadline::NEVER
            && old.login.is_some()
            && old.qos == *qos
            && old.message.payload == message.payload
            && old.message.properties == message.properties
    }

    fn is_saved(&self, topic: &str) -> bool {
        let mut under_way = self.fallbacks.iter();
        !self.unsaved.contains(topic) && !under_way.any(|(_, topics)| topics.contains_key(topic))
    }

    /// Gives the store what the memory has. Gives back the topic, in a buffer of its own.
    fn write(&mut self, topic: &str, store: &mut Store) -> ByteString {
        let topic = ByteString::from(topic);
        self.unsaved.remove(&topic);
        store.retain(topic.clone(), self.get(&topic).cloned());
        if store.is_crowded() {
            store.hurry();
        }
        topic
    }

    /// The same for a change that nobody can be refused, so that it is tried until it works.
    fn save(&mut self, topic: &str, store: &mut Store) {
        let topic = self.write(topic, store);
        let present = Fallback {
            retained: self.get(&topic).cloned(),
            is_earlier: false,
        };
        self.fallbacks_of(store.next_commit())
            .insert(topic, present);
    }

    fn fallbacks_of(&mut self, next: Commit) -> &mut Fallbacks {
        if self
            .fallbacks
            .back()
            .is_none_or(|(commit, _)| *commit != next)
        {
            self.fallbacks.push_back((next, Fallbacks::default()));
        }
        &mut self.fallbacks.back_mut().expect("just pushed").1
    }

    /// After a commit that has failed, what was refused is taken back, in memory and on disk.
    pub(super) fn settle(
        &mut self,
        ended: Commit,
        has_failed: bool,
        store: &mut Store,
        shares: &mut Shares,
    ) {
        let settled = self.fallbacks.pop_front_if(|(commit, _)| *commit <= ended);
        let Some((_, fallbacks)) = settled.filter(|_| has_failed) else {
            return;
        };
        for (topic, fallback) in fallbacks {
            let has_changed = self.unsaved.contains(&topic);
            match self.fallbacks_of(store.next_commit()).get_mut(&topic) {
                Some(later) if later.is_earlier => later.retained = fallback.retained,
                Some(_) => {}
                None if has_changed => self.save(&topic, store),
                None => {
                    match fallback.retained {
                        Some(old) => self.load(old, shares),
                        None => _ = self.remove(&topic),
                    }
                    self.save(&topic, store);
                }
            }
        }
    }

    /// Saves what has changed at QoS 0 if that is due, as much as suits one commit.
    pub(super) fn tend(&mut self, store: &mut Store, now: &Now) {
        if self.saved_up_to.is_none() && self.schedule.is_due(now.uptime()) {
            self.schedule.note_saved(now.uptime());
            self.saved_up_to = Some(ByteString::new());
        }
        while let Some(last) = self.saved_up_to.take_if(|_| !store.is_crowded()) {
            let mut later = self
                .unsaved
                .range((Bound::Excluded(last), Bound::Unbounded));
            self.saved_up_to = later.next().cloned();
            if let Some(topic) = self.saved_up_to.clone() {
                self.save(&topic, store);
                store.hurry();
            }
        }
    }

    pub(super) fn save_if_unsaved(&mut self, topic: &str, store: &mut Store) {
        if self.unsaved.contains(topic) {
            self.save(topic, store);
        }
    }

    pub(super) fn save_all(&mut self, store: &mut Store) {
        while let Some(topic) = self.unsaved.pop_first() {
            self.save(&topic, store);
        }
    }

    pub(super) fn expire(&mut self, now: &Now, store: &mut Store) {
        let expired = self.by_topic.extract_if(.., |_, entry| {
            entry.retained.message.expires.has_passed(now)
        });
        let topics: Vec<_> = expired.map(|(topic, _)| topic).collect();
        for topic in topics {
            self.save(&topic, store);
        }
    }

    /// The topics after one, in order, that a login has set.
    pub(super) fn topics_of<'a>(
        &'a self,
        login: &'a LoginName,
        after: &'a str,
    ) -> impl Iterator<Item = &'a ByteString> {
        let later = self
            .by_topic
            .range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        later
            .filter(|(_, entry)| entry.retained.login.as_ref() == Some(login))
            .map(|(topic, _)| topic)
    }

    /// The searches that follow are those of another read.
    pub(super) fn begin_read(&mut self) {
        self.searched = 0;
    }

    pub(super) fn search(
        &mut self,
        filter: &str,
        limits: &Limits,
        now: &Now,
    ) -> Result<Vec<RetainedMessage>, Fault> {
        let stem = filter::stem(filter);
        let from_stem = self
            .by_topic
            .range::<str, _>((Bound::Included(stem), Bound::Unbounded));
        let candidates = from_stem.take_while(|(topic, _)| topic.starts_with(stem));
        let mut found = Vec::new();
        for (topic, Entry { retained, .. }) in
            candidates.take(if stem == filter { 1 } else { usize::MAX })
        {
            self.searched += 1;
            if filter::covers(filter, topic) && !retained.message.expires.has_passed(now) {
                found.push(retained.clone());
            }
        }
        if self.searched > MAX_SEARCHED.max(2 * limits.retained_messages) {
            let reason = "its wildcard subscriptions search too many retained messages at once";
            return Err(Fault::new(Code::QuotaExceeded, reason));
        }
        Ok(found)
    }
}
