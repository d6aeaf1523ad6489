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

/// How many retained topics the subscriptions of one read may be compared with. Nobody else is served meanwhile.
const MAX_SEARCHED: usize = 5_000_000;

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

    /// Those whose topics start as the filter does.
    fn candidates<'a>(&'a self, filter: &'a str) -> impl Iterator<Item = &'a (Message, QoS)> {
        let stem = filter::stem(filter);
        (self.by_topic.range::<str, _>((Bound::Included(stem), Bound::Unbounded)))
            .take_while(move |(topic, _)| topic.starts_with(stem))
            .take(if stem == filter { 1 } else { usize::MAX })
            .map(|(_, retained)| retained)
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
        self.store.change(Change::Retained(topic.into(), new.clone()));
        self.retained.set(topic, new);
        if self.store.is_crowded() {
            self.store.hurry();
        }
    }

    pub(super) fn expire_retained(&mut self) {
        let expired = self
            .retained
            .by_topic
            .values()
            .filter(|(message, _)| message.expires.has_passed(self.clock.now()));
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
        let candidates = self.retained.candidates(filter).inspect(|_| self.retained_searched += 1);
        let wanted = |(message, _): &&(Message, QoS)| {
            filter::covers(filter, &message.topic) && !message.expires.has_passed(self.clock.now())
        };
        let matching: Vec<_> = candidates.filter(wanted).cloned().collect();
        if self.retained_searched > MAX_SEARCHED.max(2 * self.limits.retained_messages) {
            return Err(Fault::new(
                Code::QuotaExceeded,
                "its wildcard subscriptions search too many retained messages at once",
            ));
        }
        // Like a backlog that can be dropped, this leaves a quarter of the store to commands.
        let stored = matching
            .iter()
            .filter(|(_, qos)| self.sessions[id].key.is_some() && options.qos.min(*qos) != QoS::AtMostOnce);
        let bytes: u64 = stored.map(|(message, _)| message.size() as u64).sum();
        if bytes > 0 && self.store.queued_bytes + bytes > self.limits.store_bytes / 4 * 3 {
            return Err(Fault::new(
                Code::QuotaExceeded,
                "the store is too full for the retained messages of a subscription",
            ));
        }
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
