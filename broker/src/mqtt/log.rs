//! What the broker counts and logs, and keeping clients from flooding that log.

use std::fmt;

use roost_store::clock::Now;

/// How long the same denial, or the drops from one queue, are only counted after they were logged.
pub(super) const QUIET_MS: i64 = 60_000;

/// Lets a burst through, then one in each interval.
#[derive(Debug)]
pub(crate) struct Pace {
    burst: i64,
    interval_ms: i64,
    /// When the bucket will be full again.
    full_at: i64,
    skipped: u64,
}

/// How many were held back before the one that is let through.
pub(crate) struct Skipped(u64);

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => Ok(()),
            count => write!(f, " ({count} other lines like this were left out)"),
        }
    }
}

impl Pace {
    pub(crate) fn every(burst: i64, interval_ms: i64) -> Self {
        Self {
            burst,
            interval_ms,
            full_at: 0,
            skipped: 0,
        }
    }

    pub(super) fn for_logs() -> Self {
        Self::every(100, 1_000)
    }

    pub(crate) fn admit(&mut self, now: &Now) -> Option<Skipped> {
        self.admit_many(1, now)
    }

    pub(super) fn has_room(&self, count: i64, now: &Now) -> bool {
        self.full_after(count, now) - now.uptime() <= self.burst * self.interval_ms
    }

    fn full_after(&self, count: i64, now: &Now) -> i64 {
        self.full_at.max(now.uptime()) + count * self.interval_ms
    }

    pub(super) fn admit_many(&mut self, count: i64, now: &Now) -> Option<Skipped> {
        if !self.has_room(count, now) {
            self.skipped += 1;
            return None;
        }
        self.full_at = self.full_after(count, now);
        Some(Skipped(std::mem::take(&mut self.skipped)))
    }
}

/// Since the start.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub(super) received: u64,
    pub(super) delivered: u64,
    pub(super) dropped: u64,
    pub(super) bytes_received: u64,
    pub(super) bytes_sent: u64,
}

#[derive(Debug)]
pub(crate) struct Log {
    complaints: Pace,
    totals: Totals,
}

impl Log {
    pub(super) fn new() -> Self {
        Self {
            complaints: Pace::for_logs(),
            totals: Totals::default(),
        }
    }

    /// Logs what a client did wrong, unless there has been too much of that lately.
    pub(super) fn complain(&mut self, now: &Now, line: fmt::Arguments<'_>) {
        if let Some(skipped) = self.complaints.admit(now) {
            tracing::warn!("{line}{skipped}");
        }
    }

    pub(super) fn count_received(&mut self) {
        self.totals.received += 1;
    }

    pub(super) fn count_delivered(&mut self) {
        self.totals.delivered += 1;
    }

    pub(super) fn count_dropped(&mut self) {
        self.totals.dropped += 1;
    }

    pub(super) fn count_bytes(&mut self, received: usize, sent: usize) {
        self.totals.bytes_received += received as u64;
        self.totals.bytes_sent += sent as u64;
    }

    pub(super) fn totals(&self) -> Totals {
        self.totals
    }
}
