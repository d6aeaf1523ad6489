//! Time that a wrong wall clock cannot move.
//!
//! A stored moment is a [`Stamp`]: the number of a boot, and the milliseconds since that boot. Within one boot the time
//! between two stamps is exact, also across restarts of the program. The wall clock is asked only for the date on which
//! each boot began, which tells how long the machine was off, and is believed only when it has earned that.

mod now;
#[cfg(test)]
mod tests;

use std::{path::Path, sync::LazyLock};

use rustix::time::{ClockId, clock_gettime};

pub use self::now::{Boot, Now, Stamp};

/// 2025. A clock that says less has never been set.
pub const EARLIEST_DATE_MS: i64 = 1_735_689_600_000;
/// How long after a boot or a jump the wall clock may still be corrected. A router needs minutes after a power cut.
pub const SETTLE_MS: i64 = 5 * 60_000;
/// A clock that has stayed behind the last boot for this long is right, and that boot's was wrong.
const OVERRULE_MS: i64 = 24 * 3_600_000;
/// Two readings of the same date differ by less.
const JITTER_MS: i64 = 1_000;
/// How often it is stored how long this boot has lasted. A crash forgets at most that, so things are kept longer.
const NOTE_INTERVAL_MS: i64 = 3_600_000;

/// Random for each boot.
pub static BOOT_ID: LazyLock<String> = LazyLock::new(|| {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    // Where the kernel does not tell, each start counts as a boot.
    id.map_or_else(|_| roost_proto::random_id(), |id| id.trim().into())
});

/// Milliseconds since the boot, including any time asleep.
pub fn uptime_ms() -> i64 {
    let time = clock_gettime(ClockId::Boottime);
    time.tv_sec * 1_000 + time.tv_nsec / 1_000_000
}

/// What the machine's clocks say, in milliseconds.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub uptime: i64,
    /// Since 1970.
    pub wall: i64,
    /// systemd-timesyncd has set the wall clock since the boot.
    pub is_set: bool,
}

impl Reading {
    pub fn take() -> Self {
        let is_set = Path::new("/run/systemd/timesync/synchronized").exists();
        Self {
            uptime: uptime_ms(),
            wall: jiff::Timestamp::now().as_millisecond(),
            is_set,
        }
    }

    /// Whether the wall clock is worth going by, given a time that has certainly passed.
    pub fn is_credible(self, has_passed: i64) -> bool {
        self.wall >= EARLIEST_DATE_MS && (self.is_set || self.wall + JITTER_MS >= has_passed)
    }

    /// Whether the wall clock has been set since the boot, or has had the time for that.
    pub fn has_settled(self) -> bool {
        self.is_set || self.uptime >= SETTLE_MS
    }
}

/// Decides which date to believe for the present boot.
#[derive(Debug)]
pub struct Clock {
    now: Now,
    /// Another date that the wall clock has been giving, and the uptime since which it has.
    rival: Option<(i64, i64)>,
    /// Whether the wall clock was known to be set at the last reading.
    was_set: bool,
}

impl Clock {
    /// `boots` are those that a store has recorded, in order. Its boot must be stored before any stamp of this clock.
    pub fn resume(mut boots: Vec<Boot>, boot_id: &str, reading: Reading) -> Self {
        if boots.last().is_none_or(|last| last.id != boot_id) {
            let number = boots.len();
            boots.push(Boot {
                number,
                id: boot_id.into(),
                date: None,
                began: reading.uptime,
                lasted: reading.uptime,
            });
        }
        let mut clock = Self {
            now: Now::new(boots, reading.uptime),
            rival: None,
            was_set: reading.is_set,
        };
        clock.tend(reading);
        clock
    }

    /// As of the last reading.
    pub fn now(&self) -> &Now {
        &self.now
    }

    /// Moves on, without a look at the wall clock.
    pub fn advance(&mut self, uptime: i64) {
        self.now.set_uptime(uptime);
    }

    /// Moves on, and weighs the wall clock. True if [`Now::boot`] has changed, and is to be stored.
    pub fn tend(&mut self, reading: Reading) -> bool {
        self.advance(reading.uptime);
        let believed = self.believe(reading);
        let boot = self.now.boot();
        let is_due = believed.is_some() || reading.uptime - boot.lasted >= NOTE_INTERVAL_MS;
        if is_due {
            self.now.revise(believed.or(boot.date));
        }
        is_due
    }

    /// The date of this boot, if the reading changes it.
    fn believe(&mut self, reading: Reading) -> Option<i64> {
        let date = reading.wall - reading.uptime;
        let was_just_set = reading.is_set && !self.was_set;
        self.was_set = reading.is_set;
        let rival = self.rival.take();
        let earliest = if self.now.in_use() < OVERRULE_MS {
            self.now.earliest()
        } else {
            0
        };
        if !reading.is_credible(earliest) {
            return None;
        }
        let Some(known) = self.now.boot().date else {
            // In a store's first boot there is no time off to measure.
            return (reading.has_settled() || self.now.is_first_boot()).then_some(date);
        };
        if (date - known).abs() <= JITTER_MS {
            return None;
        }
        let unchanged = rival.filter(|(rival, _)| (date - rival).abs() <= JITTER_MS);
        let since = unchanged.map_or(reading.uptime, |(_, since)| since);
        self.rival = Some((date, since));
        (was_just_set || reading.uptime - since >= SETTLE_MS).then_some(date)
    }
}
