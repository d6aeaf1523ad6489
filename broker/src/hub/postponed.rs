//! Deliveries that need no disk themselves, but must wait for the commit that stores their message for others.
//!
//! If that commit fails, the publisher is refused. It then sends a QoS 2 message again, or is told that its command
//! never ran, so nobody may have had it. Later messages on the same topic wait behind it, to keep their order.

use std::collections::VecDeque;

use bytestring::ByteString;
use foldhash::HashMap;

use super::{Hub, SessionId, deliver::Delivery, publish::Origin};
use crate::{
    message::{Manner, Message},
    store::Commit,
};

/// Past this, those who add to it are not read from.
const MAX_BYTES: usize = 16 << 20;

pub(super) struct Waiter {
    pub(super) session: SessionId,
    /// Tells the session from a later one with its id.
    pub(super) serial: u64,
    pub(super) manner: Manner,
}

struct Entry {
    /// 0 if it only keeps its turn.
    commit: Commit,
    message: Message,
    waiters: Vec<Waiter>,
}

#[derive(Default)]
pub(super) struct Postponed {
    entries: VecDeque<Entry>,
    by_topic: HashMap<ByteString, usize>,
    bytes: usize,
}

impl Postponed {
    #[inline]
    pub(super) fn has(&self, topic: &str) -> bool {
        !self.entries.is_empty() && self.by_topic.contains_key(topic)
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes > MAX_BYTES
    }

    pub(super) fn push(&mut self, commit: Commit, message: &Message, waiters: Vec<Waiter>) {
        let message = message.detached();
        self.bytes += message.size() + waiters.len() * size_of::<Waiter>();
        *self.by_topic.entry(message.topic.clone()).or_default() += 1;
        self.entries.push_back(Entry { commit, message, waiters });
    }

    fn pop(&mut self, ended: Commit) -> Option<Entry> {
        let entry = self.entries.pop_front_if(|entry| entry.commit <= ended)?;
        self.bytes -= entry.message.size() + entry.waiters.len() * size_of::<Waiter>();
        match self.by_topic.get_mut(&entry.message.topic) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = self.by_topic.remove(&entry.message.topic),
        }
        Some(entry)
    }
}

impl Hub {
    pub(super) fn release_postponed(&mut self, ended: Commit, has_failed: bool) {
        while let Some(Entry { commit, message, waiters }) = self.postponed.pop(ended) {
            if has_failed && commit == ended {
                continue;
            }
            let mut delivery = Delivery::new(&message, Origin::Broker);
            for Waiter { session, serial, manner } in waiters {
                if self.sessions.get(session).is_some_and(|session| session.serial == serial) {
                    self.deliver(session, &manner, &mut delivery);
                }
            }
        }
    }
}
