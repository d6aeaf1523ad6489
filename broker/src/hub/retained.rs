//! Retained messages. All of them are in memory, and on disk.

use std::{collections::BTreeMap, ops::Bound};

use bytestring::ByteString;
use rmqtt_codec::types::QoS;
use roost_proto::filter;

use super::{Hub, SessionId, deliver::Delivery, publish::Publication};
use crate::{
    Limits,
    deadline::Deadline,
    message::{Manner, Message},
    store::{Change, SubscriptionRecord},
    wire::{Code, Fault},
};

#[derive(Default)]
pub(super) struct Retained {
    by_topic: BTreeMap<ByteString, (Message, QoS)>,
    bytes: usize,
}

impl Retained {
    pub(super) fn len(&self) -> usize {
        self.by_topic.len()
    }

    pub(super) fn set(&mut self, topic: &str, new: Option<(Message, QoS)>) {
        // The key shares its message's buffer, so it is replaced with it.
        self.bytes -= self.by_topic.remove(topic).map_or(0, |(old, _)| old.size());
        if let Some((message, qos)) = new {
            self.bytes += message.size();
            self.by_topic.insert(message.topic.clone(), (message, qos));
        }
    }

    pub(super) fn check_room(&self, message: &Message, limits: &Limits) -> Result<(), Fault> {
        let old = self.by_topic.get(&message.topic).map(|(old, _)| old.size());
        let key = match old {
            _ if message.payload.is_empty() || old.is_some_and(|old| old >= message.size()) => return Ok(()),
            None if self.len() >= limits.retained_messages => "retained_messages",
            _ if self.bytes - old.unwrap_or(0) + message.size() > limits.retained_bytes => "retained_bytes",
            _ => return Ok(()),
        };
        Err(Fault::new(Code::QuotaExceeded, format!("the broker retains no more (limits.{key})")))
    }

    /// Looks only at the topics that start as the filter does.
    fn matching<'a>(&'a self, filter: &'a str) -> impl Iterator<Item = &'a (Message, QoS)> {
        let wildcard = filter.find(['+', '#']);
        let stem = &filter[..wildcard.map_or(filter.len(), |at| at.saturating_sub(1))];
        (self.by_topic.range::<str, _>((Bound::Included(stem), Bound::Unbounded)))
            .take_while(move |(topic, _)| topic.starts_with(stem))
            .take(if wildcard.is_some() { usize::MAX } else { 1 })
            .filter_map(move |(topic, retained)| filter::covers(filter, topic).then_some(retained))
    }
}

impl Hub {
    /// Keeps or clears a retained message. False if that needed no write.
    pub(super) fn retain(&mut self, Publication { message, qos, .. }: &Publication) -> bool {
        let unchanged = match self.retained.by_topic.get(&message.topic) {
            Some((old, old_qos)) => {
                let lasting = old.expires == Deadline::NEVER && message.expires == Deadline::NEVER;
                lasting
                    && (old_qos, &old.payload, &old.properties)
                        == (qos, &message.payload, &message.properties)
            }
            None => message.payload.is_empty(),
        };
        // Devices repeat their retained state all day, and SD cards wear.
        if unchanged && self.store.is_idle() {
            return false;
        }
        self.set_retained(&message.topic, (!message.payload.is_empty()).then(|| (message.detached(), *qos)));
        true
    }

    fn set_retained(&mut self, topic: &str, new: Option<(Message, QoS)>) {
        let stored =
            new.as_ref().map(|(message, qos)| (message.clone(), *qos, message.expires.to_wall(self.now)));
        self.store.change(Change::Retained(topic.into(), stored));
        self.retained.set(topic, new);
        if self.store.is_crowded() {
            self.store.hurry();
        }
    }

    pub(super) fn expire_retained(&mut self) {
        let expired =
            self.retained.by_topic.values().filter(|(message, _)| message.expires.has_passed(self.now));
        for topic in expired.map(|(message, _)| message.topic.clone()).collect::<Vec<_>>() {
            self.set_retained(&topic, None);
        }
    }

    /// Sends a new subscription all that is retained under it, even past the queue's limit. So that this cannot be
    /// repeated without end, a client that is already twice past it is disconnected.
    pub(super) fn replay_retained(
        &mut self,
        id: SessionId,
        filter: &str,
        options: SubscriptionRecord,
    ) -> Result<(), Fault> {
        let alive =
            self.retained.matching(filter).filter(|(message, _)| !message.expires.has_passed(self.now));
        let matching: Vec<_> = alive.cloned().collect();
        let (queue, limits) = (&self.sessions[id].queue, &self.limits);
        let twice = Limits {
            queue_messages: 2 * limits.queue_messages,
            queue_bytes: 2 * limits.queue_bytes,
            ..*limits
        };
        if !matching.is_empty() && (queue.is_full(0, &twice) || queue.is_live_full(&twice)) {
            return Err(Fault::new(
                Code::QuotaExceeded,
                "the queue is too full for the retained messages of a subscription",
            ));
        }
        for (message, qos) in matching {
            let subscription_ids = options.id.iter().map(|id| id.get()).collect();
            let manner = Manner { qos: qos.min(options.qos), retain: true, subscription_ids };
            self.deliver(id, &manner, &mut Delivery::of_retained(&message));
        }
        Ok(())
    }
}
