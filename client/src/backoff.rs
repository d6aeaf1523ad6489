//! How long to wait before the next attempt to connect.

use std::time::Duration;

const SHORTEST: Duration = Duration::from_millis(100);
/// A box notices a returned broker within this time, and 10,000 boxes knock less than 1,000 times a second.
const LONGEST: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub(crate) struct Backoff {
    ceiling: Duration,
}

impl Backoff {
    pub(crate) fn new() -> Self {
        Self { ceiling: SHORTEST }
    }

    /// `lasted` is how long the connection held; zero if there was none.
    ///
    /// Only a connection that clearly outlasts the pause resets it. Two boxes with one login each hold theirs for as
    /// long as the other pauses, so both slow down.
    pub(crate) fn pause_after(&mut self, lasted: Duration) -> Duration {
        if lasted > 4 * self.ceiling {
            self.ceiling = SHORTEST;
        }
        let pause = self.ceiling.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.ceiling = LONGEST.min(self.ceiling.mul_f64(1.5));
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ten_hour_outage_is_retried_at_a_capped_and_jittered_pace() {
        fastrand::seed(3);
        let mut backoff = Backoff::new();
        let mut pauses = Vec::new();
        while pauses.iter().sum::<Duration>() < Duration::from_secs(36_000) {
            pauses.push(backoff.pause_after(Duration::ZERO));
        }
        assert!(
            pauses[20..]
                .iter()
                .all(|pause| (LONGEST / 2..=LONGEST).contains(pause))
        );
        assert!(pauses.windows(2).all(|pair| pair[0] != pair[1]));
        assert!(backoff.pause_after(Duration::from_secs(100)) <= SHORTEST);
    }

    #[test]
    fn two_clients_that_evict_each_other_both_slow_down() {
        fastrand::seed(4);
        let mut clients = [Backoff::new(), Backoff::new()];
        let mut lasted = Duration::ZERO;
        for turn in 0..1_000 {
            lasted = clients[turn % 2].pause_after(lasted);
            assert!(
                turn < 40 || lasted >= LONGEST / 2,
                "turn {turn}: {lasted:?}"
            );
        }
    }
}
