//! Retained messages. All of them are in memory, and on disk.

use std::{collections::BTreeMap, ops::Bound};

use bytestring::ByteString;
use roost_proto::filter;
use roost_store::clock::Now;

use super::{
    deadline::Deadline,
    limits::Limits,
    message::{Message, RetainedMessage},
    publication::Publication,
    store::{Change, Store},
    wire::{Code, Fault},
};

/// How many retained topics the subscriptions of one read may be compared with. Nobody else is served meanwhile.
const MAX_SEARCHED: usize = 5_000_000;

#[derive(Default)]
pub(super) struct Retained {
    by_topic: BTreeMap<ByteString, RetainedMessage>,
    bytes: usize,
    /// How many topics the present read has searched.
    searched: usize,
}

impl Retained {
    pub(super) fn len(&self) -> usize {
        self.by_topic.len()
    }

    /// Changes the memory alone, to what the disk has.
    pub(super) fn load(&mut self, topic: &str, new: Option<RetainedMessage>) {
        // The key shares its message's buffer, so it is replaced with it.
        if let Some(old) = self.by_topic.remove(topic) {
            self.bytes -= old.message.size();
        }
        if let Some(new) = new {
            self.bytes += new.message.size();
            self.by_topic.insert(new.message.topic.clone(), new);
        }
    }

    pub(super) fn check_room(&self, message: &Message, limits: &Limits) -> Result<(), Fault> {
        let old = self
            .by_topic
            .get(&message.topic)
            .map(|old| old.message.size());
        let key = match old {
            _ if message.payload.is_empty() || old.is_some_and(|old| old >= message.size()) => {
                return Ok(());
            }
            None if self.len() >= limits.retained_messages => "retained_messages",
            _ if self.bytes - old.unwrap_or(0) + message.size() > limits.retained_bytes => {
                "retained_bytes"
            }
            _ => return Ok(()),
        };
        Err(Fault::new(
            Code::QuotaExceeded,
            format!("the broker retains no more (limits.{key})"),
        ))
    }

    /// Keeps or clears a retained message. False if that needed no write.
    pub(super) fn keep(&mut self, publication: &Publication, store: &mut Store) -> bool {
        // Devices repeat their retained state all day, and SD cards wear.
        if store.is_idle() && self.has(publication) {
            return false;
        }
        let Publication { message, qos, .. } = publication;
        let new = (!message.payload.is_empty()).then(|| RetainedMessage {
            message: message.detached(),
            qos: *qos,
        });
        self.set(&message.topic, new, store);
        true
    }

    fn has(&self, Publication { message, qos, .. }: &Publication) -> bool {
        let Some(old) = self.by_topic.get(&message.topic) else {
            return message.payload.is_empty();
        };
        old.message.expires == Deadline::NEVER
            && message.expires == Deadline::NEVER
            && old.qos == *qos
            && old.message.payload == message.payload
            && old.message.properties == message.properties
    }

    fn set(&mut self, topic: &str, new: Option<RetainedMessage>, store: &mut Store) {
        store.change(Change::Retained(topic.into(), new.clone()));
        self.load(topic, new);
        if store.is_crowded() {
            store.hurry();
        }
    }

    pub(super) fn expire(&mut self, now: &Now, store: &mut Store) {
        let expired = self
            .by_topic
            .iter()
            .filter(|(_, retained)| retained.message.expires.has_passed(now));
        let topics: Vec<_> = expired.map(|(topic, _)| topic.clone()).collect();
        for topic in topics {
            self.set(&topic, None, store);
        }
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
        for (topic, retained) in candidates.take(if stem == filter { 1 } else { usize::MAX }) {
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
