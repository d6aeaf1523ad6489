//! Telling a slow connection from a dead one. Progress counts as life.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

/// Half of 16 kbit/s, which leaves room for headers and for another connection on the same link.
const SLOWEST_BYTES_PER_SECOND: u64 = 1_000;
/// An unconfirmed backlog below this is as good as none.
const NOTABLE_BYTES: u64 = 2_048;
const NOTABLE_DELAY: Duration = Duration::from_millis(500);

/// At 16 kbit/s one TCP segment takes most of a second, so a shorter silence does not show that a backlog is over.
const IDLE_GAP: Duration = Duration::from_secs(2);

/// A request's place in the stream to the broker. Its answer proves that all before it has arrived.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mark {
    bytes: u64,
    sent: Instant,
}

#[derive(Debug)]
pub(crate) struct Liveness {
    keep_alive: Duration,
    last_heard: Instant,
    /// Since when bytes have been arriving without a break between two packets.
    receiving_since: Option<Instant>,
    /// Something slow has just arrived. What follows it without a pause may have waited behind it in a buffer.
    is_in_backlog: bool,
    sent_bytes: u64,
    /// The latest request that has been answered.
    answered: Mark,
    pings: VecDeque<Mark>,
}

impl Liveness {
    pub(crate) fn new(keep_alive: Duration, now: Instant) -> Self {
        Self {
            keep_alive,
            last_heard: now,
            receiving_since: None,
            is_in_backlog: false,
            sent_bytes: 0,
            answered: Mark {
                bytes: 0,
                sent: now,
            },
            pings: VecDeque::new(),
        }
    }

    /// Any bytes at all have come from the socket.
    pub(crate) fn heard(&mut self, now: Instant) {
        if self.receiving_since.is_none() && now - self.last_heard > IDLE_GAP {
            self.is_in_backlog = false;
        }
        self.last_heard = now;
        self.receiving_since.get_or_insert(now);
    }

    /// All that has arrived was whole packets.
    pub(crate) fn caught_up(&mut self) {
        let since = self.receiving_since.take();
        self.is_in_backlog |= since.is_some_and(|since| self.last_heard - since > NOTABLE_DELAY);
    }

    pub(crate) fn sent(&mut self, bytes: usize, now: Instant) -> Mark {
        self.sent_bytes += bytes as u64;
        Mark {
            bytes: self.sent_bytes,
            sent: now,
        }
    }

    pub(crate) fn answered(&mut self, request: Mark) {
        if request.bytes > self.answered.bytes {
            self.answered = request;
            self.is_in_backlog &= self.last_heard - request.sent > NOTABLE_DELAY;
        }
    }

    pub(crate) fn pinged(&mut self, ping: Mark) {
        self.pings.push_back(ping);
    }

    pub(crate) fn ping_answered(&mut self) {
        if let Some(ping) = self.pings.pop_front() {
            self.answered(ping);
        }
    }

    fn unconfirmed_bytes(&self) -> u64 {
        self.sent_bytes - self.answered.bytes
    }

    /// When the connection is dead if nothing more is heard. Buffers hide how far an upload has got, and a ping waits
    /// behind it, so an upload is given the time that it takes on the slowest link.
    pub(crate) fn dead_at(&self) -> Instant {
        let upload = Duration::from_secs(self.unconfirmed_bytes() / SLOWEST_BYTES_PER_SECOND);
        self.last_heard + 2 * self.keep_alive + upload
    }

    /// How long the packet that has just arrived may have been on its way. It left the broker after any earlier answer.
    pub(crate) fn transit(&self, now: Instant) -> Duration {
        // Unless an upload holds up a ping, a late answer to it shows that the way here is congested or has stalled.
        let is_ping_late = self.unconfirmed_bytes() <= NOTABLE_BYTES
            && self
                .pings
                .front()
                .is_some_and(|ping| now - ping.sent > IDLE_GAP);
        if self.is_in_backlog || is_ping_late {
            return now - self.answered.sent;
        }
        self.receiving_since
            .map_or(Duration::ZERO, |since| now - since.max(self.answered.sent))
    }

    /// Whether something large is on its way in either direction, so that an answer cannot be expected yet.
    pub(crate) fn is_behind(&self, now: Instant) -> bool {
        self.unconfirmed_bytes() > NOTABLE_BYTES
            || self
                .receiving_since
                .is_some_and(|since| now - since > NOTABLE_DELAY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_download_lives_while_bytes_come_and_counts_as_time_on_the_way() {
        let start = Instant::now();
        let mut liveness = Liveness::new(5 * SECOND, start);
        for now in (1..=1_000).map(|second| start + second * SECOND) {
            assert!(now < liveness.dead_at());
            liveness.heard(now);
        }
        let end = start + 1_000 * SECOND;
        assert!(liveness.is_behind(end));
        assert_eq!(liveness.transit(end), 999 * SECOND);
        liveness.caught_up();
        assert!(!liveness.is_behind(end));
        assert_eq!(liveness.dead_at(), end + 10 * SECOND);
    }

    #[test]
    fn a_small_packet_right_behind_a_slow_one_has_waited_too_and_one_after_a_pause_has_not() {
        let start = Instant::now();
        let mut liveness = Liveness::new(60 * SECOND, start);
        liveness.heard(start);
        liveness.heard(start + 24 * SECOND);
        for (at, transit) in [(25, 25), (30, 0)] {
            liveness.caught_up();
            liveness.heard(start + at * SECOND);
            assert_eq!(liveness.transit(start + at * SECOND), transit * SECOND);
        }
    }

    #[test]
    fn what_arrives_while_a_ping_is_overdue_may_have_waited_since_the_last_answer() {
        let start = Instant::now();
        let mut liveness = Liveness::new(5 * SECOND, start);
        let ping = liveness.sent(2, start + 5 * SECOND);
        liveness.pinged(ping);
        liveness.heard(start + 9 * SECOND);
        assert_eq!(liveness.transit(start + 9 * SECOND), 9 * SECOND);
    }

    #[test]
    fn the_largest_upload_has_time_at_16_kbit_and_its_answer_ends_that_grace() {
        let start = Instant::now();
        let bytes = 2 << 20;
        let mut liveness = Liveness::new(5 * SECOND, start);
        let upload = liveness.sent(bytes, start);
        assert!(liveness.dead_at() > start + bytes as u32 / 2_000 * SECOND);
        liveness.answered(upload);
        assert_eq!(liveness.dead_at(), start + 10 * SECOND);
    }
}
