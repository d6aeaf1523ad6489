//! How much the broker takes on.

use std::time::Duration;

use anyhow::{Result, ensure};
use roost_text::time::Span;
use serde::Deserialize;

/// `docs/operations.md` says what happens at each.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub packet_bytes: u32,
    pub queue_messages: usize,
    pub queue_bytes: usize,
    pub store_bytes: u64,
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
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            // Twice the largest packet of Zigbee2MQTT.
            packet_bytes: 2 << 20,
            queue_messages: 100_000,
            queue_bytes: 64 << 20,
            store_bytes: 1 << 30,
            connections: 20_000,
            connections_per_login: 10_000,
            sessions_per_login: 1_000,
            // Home Assistant subscribes to each entity's topics one by one.
            subscriptions_per_session: 50_000,
            subscriptions: 1_000_000,
            topic_bytes: 4_096,
            topic_depth: 64,
            retained_messages: 100_000,
            retained_bytes: 128 << 20,
            handshake: Span(Duration::from_secs(10)),
        }
    }
}

impl Limits {
    pub(crate) fn check(&self) -> Result<()> {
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
        Ok(())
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
