//! When retained messages that nobody was promised go to disk. No I/O.
//!
//! Each save writes whole pages, and a busy house changes most of them every minute. So a save waits for a quiet second,
//! and for a budget of bytes that an SD card can bear.

const QUIET_MS: i64 = 1_000;
/// With the time that a large save takes, this is within five minutes.
const LONGEST_WAIT_MS: i64 = 270_000;
/// 35 MB a day.
const BUDGET_BYTES_PER_S: i64 = 400;
/// What can be spent at once after a quiet time.
const BURST_BYTES: i64 = 256 << 10;
/// The block that the log ends in, and the one that follows.
const COMMIT_BYTES: i64 = 8 << 10;
/// The rest of a changed message's page.
const PAGE_BYTES: i64 = 1 << 10;

#[derive(Debug)]
struct Unsaved {
    /// Uptimes.
    first_change: i64,
    last_change: i64,
    cost: i64,
}

#[derive(Debug, Default)]
pub(super) struct Schedule {
    unsaved: Option<Unsaved>,
    /// The uptime at which the budget will have covered all saves so far.
    paid_at: i64,
}

fn time_to_earn_ms(bytes: i64) -> i64 {
    bytes * 1_000 / BUDGET_BYTES_PER_S
}

impl Schedule {
    /// With the message's size, unless its topic was unsaved already.
    pub(super) fn note_change(&mut self, size: Option<usize>, uptime: i64) {
        let unsaved = self.unsaved.get_or_insert(Unsaved {
            first_change: uptime,
            last_change: uptime,
            cost: COMMIT_BYTES,
        });
        unsaved.last_change = uptime;
        unsaved.cost += size.map_or(0, |size| size as i64 + PAGE_BYTES);
    }

    pub(super) fn is_due(&self, uptime: i64) -> bool {
        let has_budget = self.paid_at - uptime < time_to_earn_ms(BURST_BYTES);
        self.unsaved.as_ref().is_some_and(|unsaved| {
            let is_quiet = uptime - unsaved.last_change >= QUIET_MS;
            (is_quiet && has_budget) || uptime - unsaved.first_change >= LONGEST_WAIT_MS
        })
    }

    pub(super) fn note_saved(&mut self, uptime: i64) {
        let cost = self.unsaved.take().map_or(0, |unsaved| unsaved.cost);
        // One large save, such as a house's first, leaves half for the changes after it.
        let paid_at = self.paid_at.max(uptime) + time_to_earn_ms(cost.min(BURST_BYTES / 2));
        // A house that has fallen quiet is not held to its busy time for long.
        self.paid_at = paid_at.min(uptime + time_to_earn_ms(BURST_BYTES) + LONGEST_WAIT_MS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A day of changes at one pace, over 300 topics. Gives the saves, and the longest that a change has waited.
    fn day(every_ms: i64) -> (i64, i64) {
        let mut schedule = Schedule::default();
        let mut changes = 0;
        let mut saves = 0;
        let mut longest_wait = 0;
        for uptime in (0..86_400_000).step_by(50) {
            if uptime % every_ms == 0 {
                changes += 1;
                schedule.note_change((changes <= 300).then_some(250), uptime);
            }
            if uptime % 200 == 0 && schedule.is_due(uptime) {
                let first_change = schedule.unsaved.as_ref().unwrap().first_change;
                longest_wait = longest_wait.max(uptime - first_change);
                schedule.note_saved(uptime);
                changes = 0;
                saves += 1;
            }
        }
        (saves, longest_wait)
    }

    #[test]
    fn a_quiet_house_is_saved_within_two_seconds_and_any_other_within_five_minutes_and_the_budget()
    {
        assert_eq!(day(60_000), (1_440, 1_000));
        for every_ms in [50, 500, 1_500, 5_000] {
            let (saves, longest_wait) = day(every_ms);
            assert!(longest_wait < 300_000, "{every_ms}: {longest_wait}");
            assert!(saves * COMMIT_BYTES < 35_000_000, "{every_ms}: {saves}");
        }
    }
}
