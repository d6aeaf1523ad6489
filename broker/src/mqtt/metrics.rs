//! The broker's figures at one moment.

use super::log::Totals;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Metrics {
    pub(super) connections: u64,
    pub(super) sessions: usize,
    pub(super) subscriptions: u64,
    pub(super) queued_messages: usize,
    pub(super) stored_queue_bytes: u64,
    pub(super) retained_messages: usize,
    pub(crate) is_store_failing: bool,
    pub(super) totals: Totals,
    pub(super) denials: u64,
    pub(super) commits: u64,
}

impl Metrics {
    /// With their names for Prometheus.
    pub(crate) fn named(self) -> Vec<(&'static str, u64)> {
        vec![
            ("connections", self.connections),
            ("sessions", self.sessions as u64),
            ("subscriptions", self.subscriptions),
            ("queued_messages", self.queued_messages as u64),
            ("stored_queue_bytes", self.stored_queue_bytes),
            ("retained_messages", self.retained_messages as u64),
            ("store_failing", self.is_store_failing.into()),
            ("messages_received_total", self.totals.received),
            ("messages_delivered_total", self.totals.delivered),
            ("messages_dropped_total", self.totals.dropped),
            ("denials_total", self.denials),
            ("commits_total", self.commits),
        ]
    }
}
