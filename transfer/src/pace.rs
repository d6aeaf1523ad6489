//! How large a piece of a file, or of an action's output, may be. No I/O.
//!
//! Pieces share the connection with heartbeats and replies, which wait behind them. So each is as large as the link
//! carries in a moment.

use std::time::Duration;

/// Half a second at 16 kbit/s. The first piece has this size, and so shows the round trip.
const SMALLEST_BYTES: usize = 1_024;

/// How long a piece may take, beyond twice the link's round trip.
const MOMENT: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Pace {
    bytes: usize,
    largest_bytes: usize,
    fastest: Duration,
}

impl Pace {
    pub fn new(largest_bytes: usize) -> Self {
        Self {
            largest_bytes,
            bytes: SMALLEST_BYTES,
            fastest: Duration::MAX,
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// `took` is the time until a piece was confirmed.
    pub fn note(&mut self, bytes: usize, took: Duration) {
        self.fastest = self.fastest.min(took);
        let allowed = 2 * self.fastest + MOMENT;
        let fitting = (bytes as f64 * allowed.div_duration_f64(took)) as usize;
        let next = if took > allowed {
            fitting.max(self.bytes / 4).min(self.bytes)
        } else {
            fitting.min(2 * bytes).max(self.bytes)
        };
        self.bytes = next.clamp(SMALLEST_BYTES, self.largest_bytes);
    }

    pub fn note_loss(&mut self) {
        self.bytes = SMALLEST_BYTES.max(self.bytes / 4);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LARGEST_BYTES: usize = 256 * 1024;

    /// After 20 full pieces.
    fn settled(pace: &mut Pace, round_trip_ms: u64, kilobits_per_second: u64) -> usize {
        let took = |bytes: usize| {
            Duration::from_micros(
                1_000 * round_trip_ms + 8_000 * bytes as u64 / kilobits_per_second,
            )
        };

        for _ in 0..20 {
            pace.note(pace.bytes(), took(pace.bytes()));
        }
        pace.bytes()
    }

    #[test]
    fn pieces_fit_the_link_whether_it_is_fast_far_or_has_become_slow() {
        assert_eq!(
            settled(&mut Pace::new(LARGEST_BYTES), 600, 20_000),
            LARGEST_BYTES
        );
        assert!((15_000..=20_000).contains(&settled(&mut Pace::new(LARGEST_BYTES), 30, 1_000)));
        assert!(settled(&mut Pace::new(LARGEST_BYTES), 30, 16) < 2_500);
        let mut pace = Pace::new(LARGEST_BYTES);
        assert_eq!(settled(&mut pace, 1, 100_000), LARGEST_BYTES);
        assert_eq!(settled(&mut pace, 1, 16), SMALLEST_BYTES);
    }
}
