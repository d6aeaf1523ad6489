//! Deliveries that need no disk themselves, but must wait for the commit that stores their message for others.
//!
//! If that commit fails, the publisher is refused. It then sends a QoS 2 message again, or takes an addressed one for
//! undelivered, so nobody may have had it. Later messages on the same topic wait behind it, to keep their order.

use std::collections::VecDeque;

use bytestring::ByteString;
use foldhash::HashMap;

use crate::mqtt::{
    message::{Message, SendOptions},
    publication::Publication,
    session::SessionRef,
    shares::Account,
    store::Commit,
};

/// Past this, those who add to it are not read from.
const MAX_BYTES: usize = 16 << 20;

type Receiver = (SessionRef, SendOptions);

pub(crate) struct Entry {
    /// `None` if it only keeps its turn.
    pub(crate) commit: Option<Commit>,
    pub(crate) message: Message,
    pub(crate) payer: Account,
    pub(crate) receivers: Vec<Receiver>,
}

impl Entry {
    fn bytes(&self) -> usize {
        self.message.size() + self.receivers.len() * size_of::<Receiver>()
    }
}

#[derive(Default)]
pub(crate) struct Postponed {
    entries: VecDeque<Entry>,
    by_topic: HashMap<ByteString, usize>,
    bytes: usize,
}

impl Postponed {
    #[inline]
    pub(crate) fn has(&self, topic: &str) -> bool {
        !self.entries.is_empty() && self.by_topic.contains_key(topic)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes > MAX_BYTES
    }

    pub(crate) fn push(
        &mut self,
        commit: Option<Commit>,
        Publication { message, payer, .. }: &Publication,
        receivers: Vec<Receiver>,
    ) {
        let entry = Entry {
            commit,
            message: message.detached(),
            payer: payer.clone(),
            receivers,
        };
        self.bytes += entry.bytes();
        *self
            .by_topic
            .entry(entry.message.topic.clone())
            .or_default() += 1;
        self.entries.push_back(entry);
    }

    /// The next that waits for no later commit.
    pub(crate) fn pop(&mut self, ended: Commit) -> Option<Entry> {
        let entry = self
            .entries
            .pop_front_if(|entry| entry.commit <= Some(ended))?;
        self.bytes -= entry.bytes();
        match self.by_topic.get_mut(&entry.message.topic) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = self.by_topic.remove(&entry.message.topic),
        }
        Some(entry)
    }
}
