//! How much the broker takes on.

use std::time::Duration;

use anyhow::{Result, ensure};
use roost_text::time::Span;
use serde::Deserialize;

const DEFAULT_MEMORY_BYTES: u64 = 512_000_000;
/// With less, a login's shares would not hold one large packet.
const MIN_MEMORY_BYTES: u64 = 64_000_000;

/// `docs/shares.md` says what happens at each.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub packet_bytes: u32,
    pub queue_messages: usize,
    pub queue_bytes: usize,
    pub store_bytes: u64,
    /// By default 512 MB, or half of the machine or its cgroup if that is less.
    pub memory_bytes: Option<u64>,
    pub connections: usize,
    pub connections_per_login: usize,
    pub sessions_per_login: usize,
    pub subscriptions_per_session: usize,
    pub subscriptions: usize,
    pub topic_bytes: usize,
    pub topic_depth: usize,
    pub retained_messages: usize,
    pub retained_bytes: usize,
    pub handshake: Span,
    /// The longest keep-alive that an MQTT 5 client gets. Others cannot be told, and keep their own.
    pub keep_alive: Option<Span>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            // Twice the largest packet of Zigbee2MQTT.
            packet_bytes: 2 << 20,
            queue_messages: 100_000,
            queue_bytes: 64 << 20,
            store_bytes: 1 << 30,
            memory_bytes: None,
            connections: 20_000,
            connections_per_login: 10_000,
            sessions_per_login: 1_000,
            // Home Assistant subscribes to each entity's topics one by one.
            subscriptions_per_session: 50_000,
            subscriptions: 1_000_000,
            topic_bytes: 4_096,
            topic_depth: 64,
            retained_messages: 200_000,
            retained_bytes: 128 << 20,
            handshake: Span(Duration::from_secs(10)),
            keep_alive: None,
        }
    }
}

impl Limits {
    pub(crate) fn memory(&self) -> u64 {
        self.memory_bytes.unwrap_or(DEFAULT_MEMORY_BYTES)
    }

    /// For a machine with so much memory, on which so many sockets can be open.
    pub(crate) fn fitted(self, machine_bytes: u64, sockets: usize) -> Self {
        let default = (machine_bytes / 2).clamp(MIN_MEMORY_BYTES, DEFAULT_MEMORY_BYTES);
        Self {
            memory_bytes: self.memory_bytes.or(Some(default)),
            // The rest are for handshakes, if only to refuse them, and for the admins' reserve.
            connections: self.connections.min(sockets - sockets / 8),
            ..self
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            self.memory() >= MIN_MEMORY_BYTES,
            "limits.memory_bytes must be at least {MIN_MEMORY_BYTES}"
        );
        ensure!(
            (1_024..=268_435_455).contains(&self.packet_bytes),
            "limits.packet_bytes must be from 1024 to 268435455"
        );
        // Room for a topic of three names, as a policy's notices may have.
        ensure!(
            self.topic_bytes >= 256 && self.topic_depth >= 6,
            "limits.topic_bytes must be at least 256, and topic_depth 6"
        );
        ensure!(
            self.queue_messages > 0 && self.queue_bytes > 0,
            "limits.queue_messages and queue_bytes must not be 0"
        );
        ensure!(
            !self.handshake.0.is_zero(),
            "limits.handshake must not be 0"
        );
        ensure!(
            self.keep_alive
                .is_none_or(|cap| (1..=u16::MAX.into()).contains(&cap.0.as_secs())),
            "limits.keep_alive must be from a second to 18 hours"
        );
        Ok(())
    }

    /// What a client must use in place of the keep-alive that it has asked for, where 0 is none at all.
    pub(crate) fn capped_keep_alive(&self, asked_s: u16) -> Option<u16> {
        let cap_s = self.keep_alive?.0.as_secs() as u16;
        (asked_s == 0 || asked_s > cap_s).then_some(cap_s)
    }

    /// Why a topic or filter is past the limits, if it is.
    pub(crate) fn topic_excess(&self, topic: &str) -> Option<String> {
        if topic.len() > self.topic_bytes {
            Some(format!(
                "the topic is longer than {} bytes (limits.topic_bytes)",
                self.topic_bytes
            ))
        } else if topic.len() >= self.topic_depth
            && topic.bytes().filter(|&byte| byte == b'/').count() >= self.topic_depth
        {
            Some(format!(
                "the topic has more than {} levels (limits.topic_depth)",
                self.topic_depth
            ))
        } else {
            None
        }
    }
}
