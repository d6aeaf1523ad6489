//! When a will's coming or going is worth a write. No I/O.
//!
//! A device that reconnects in a loop, or wakes for seconds, must not write each time. So a state that was brief last
//! time is stored only once it has clearly outlasted that. Any other is stored at once.

const BRIEF_MS: i64 = 30_000;
const MARGIN_MS: i64 = 1_000;

#[derive(Debug)]
pub(super) struct Timing {
    is_armed: bool,
    /// An uptime.
    since: i64,
    /// How long the last spell lasted in which it was not armed, and in which it was.
    last_spells: [Option<i64>; 2],
}

impl Timing {
    pub(super) fn armed(uptime: i64) -> Self {
        Self {
            is_armed: true,
            since: uptime,
            last_spells: [None; 2],
        }
    }

    pub(super) fn observe(&mut self, is_armed: bool, uptime: i64) {
        if is_armed != self.is_armed {
            self.last_spells[usize::from(self.is_armed)] = Some(uptime - self.since);
            self.is_armed = is_armed;
            self.since = uptime;
        }
    }

    pub(super) fn is_settled(&self, uptime: i64) -> bool {
        let brief = self.last_spells[usize::from(self.is_armed)].filter(|&spell| spell < BRIEF_MS);
        brief.is_none_or(|spell| uptime - self.since >= 2 * spell + MARGIN_MS)
    }

    pub(super) fn age_ms(&self, uptime: i64) -> i64 {
        uptime - self.since
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The writes of a day in which a client is there and away by turns.
    fn writes(there_ms: i64, away_ms: i64) -> usize {
        let mut timing = Timing::armed(0);
        let mut is_stored = false;
        let mut writes = 0;
        for uptime in (0..86_400_000).step_by(200) {
            let is_armed = uptime % (there_ms + away_ms) < there_ms;
            timing.observe(is_armed, uptime);
            if is_stored != is_armed && timing.is_settled(uptime) {
                is_stored = is_armed;
                writes += 1;
            }
        }
        writes
    }

    #[test]
    fn a_loop_a_sleeper_and_a_bad_link_write_only_at_first_and_a_long_stay_is_always_stored() {
        assert_eq!(writes(400, 400), 2);
        assert_eq!(writes(3_000, 300_000), 2);
        assert_eq!(writes(60_000, 10_000), 3);
        assert_eq!(writes(3_600_000, 3_600_000), 24);
    }
}
