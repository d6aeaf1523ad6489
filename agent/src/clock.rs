//! Deadlines on a box whose own clock cannot be trusted.

use serde::{Deserialize, Serialize};

use crate::system::{self, BOOT_ID};

/// How long after the agent's start a command from an earlier boot waits for the broker's clock.
const CLOCK_PATIENCE_MS: i64 = 30_000;

/// The present, in milliseconds on each clock that the box has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Moment {
    /// Since the boot.
    pub(crate) uptime: i64,
    /// Since this process started.
    pub(crate) running: i64,
    pub(crate) own: i64,
    /// Known once the fleet service's clock has arrived.
    pub(crate) broker: Option<i64>,
}

#[derive(Debug)]
pub(crate) struct Clock {
    started: i64,
    /// The broker's time at this box's boot.
    broker_at_boot: Option<i64>,
}

impl Clock {
    pub(crate) fn new() -> Self {
        Self { started: system::uptime_ms(), broker_at_boot: None }
    }

    /// True if this is news: the first reading, or a correction.
    pub(crate) fn set(&mut self, broker_now: i64) -> bool {
        let at_boot = broker_now - system::uptime_ms();
        self.broker_at_boot.replace(at_boot).is_none_or(|known| known.abs_diff(at_boot) > 5_000)
    }

    pub(crate) fn now(&self) -> Moment {
        let uptime = system::uptime_ms();
        let broker = self.broker_at_boot.map(|at_boot| at_boot + uptime);
        Moment { uptime, running: uptime - self.started, own: roost_proto::time::now_ms(), broker }
    }
}

/// The last moment for starting a command, on each clock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Deadline {
    boot: String,
    uptime: i64,
    own: i64,
    broker: Option<i64>,
    length: i64,
}

impl Deadline {
    pub(crate) fn after(length: i64, now: Moment) -> Self {
        let broker = now.broker.map(|broker| broker + length);
        Self { boot: BOOT_ID.clone(), uptime: now.uptime + length, own: now.own + length, broker, length }
    }

    /// The same deadline with the broker's time filled in, if it is from this boot and that changes it.
    pub(crate) fn anchored(&self, now: Moment) -> Option<Self> {
        let broker = now.broker? + self.uptime - now.uptime;
        let news = self.boot == *BOOT_ID && self.broker.is_none_or(|known| known.abs_diff(broker) > 5_000);
        news.then(|| Self { broker: Some(broker), ..self.clone() })
    }

    /// `None` while it is better to wait for the broker's clock.
    pub(crate) fn has_passed(&self, now: Moment) -> Option<bool> {
        match (self.broker, now.broker) {
            _ if self.boot == *BOOT_ID => Some(now.uptime >= self.uptime),
            _ if now.uptime >= self.length => Some(true),
            (Some(deadline), Some(broker)) => Some(broker >= deadline),
            (Some(_), None) if now.running < CLOCK_PATIENCE_MS => None,
            _ => Some(now.own >= self.own),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: i64 = 3_600_000;
    const TODAY: i64 = 500_000 * HOUR;

    #[test]
    fn a_deadline_holds_whatever_the_boxs_own_clock_says() {
        for own in [0, TODAY + 24 * HOUR] {
            let taken = Moment { uptime: 1_000, running: 1_000, own, broker: None };
            let deadline =
                Deadline::after(HOUR, taken).anchored(Moment { broker: Some(TODAY), ..taken }).unwrap();
            assert_eq!(
                deadline.has_passed(Moment { uptime: HOUR, own: TODAY + 99 * HOUR, ..taken }),
                Some(false)
            );
            assert_eq!(deadline.has_passed(Moment { uptime: HOUR + 1_000, own: 0, ..taken }), Some(true));

            let rebooted = Deadline { boot: "earlier".into(), ..deadline };
            assert_eq!(rebooted.has_passed(taken), None);
            assert_eq!(rebooted.has_passed(Moment { broker: Some(TODAY + HOUR - 1), ..taken }), Some(false));
            assert_eq!(rebooted.has_passed(Moment { broker: Some(TODAY + HOUR), ..taken }), Some(true));
            assert_eq!(
                rebooted.has_passed(Moment { running: CLOCK_PATIENCE_MS, own: own + HOUR, ..taken }),
                Some(true)
            );
        }
    }
}
