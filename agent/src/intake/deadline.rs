//! Deadlines on a box whose own clock cannot be trusted.

use std::time::Duration;

use roost_proto::Ttl;
use roost_store::clock::{self, BOOT_ID, EARLIEST_DATE_MS, Reading};
use serde::{Deserialize, Serialize};

/// How long after the agent's start a command from an earlier boot waits for the broker's clock in any case.
const CLOCK_PATIENCE_MS: i64 = 30_000;
/// Two clocks that differ by no more agree.
const AGREEMENT_MS: u64 = 5_000;

/// The present, in milliseconds on each clock that the box has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Moment {
    pub(crate) own: Reading,
    /// Since this process started.
    pub(crate) running: i64,
    /// Known once the fleet service's clock has arrived.
    pub(crate) broker: Option<i64>,
}

impl Moment {
    /// The best guess at the time since 1970, if there is one worth showing.
    pub(crate) fn date(self) -> Option<i64> {
        self.broker
            .or(Some(self.own.wall).filter(|&wall| wall >= EARLIEST_DATE_MS))
    }
}

#[derive(Debug)]
pub(crate) struct Clock {
    started: i64,
    /// The broker's time at this box's boot.
    broker_at_boot: Option<i64>,
}

impl Clock {
    pub(crate) fn new() -> Self {
        Self {
            started: clock::uptime_ms(),
            broker_at_boot: None,
        }
    }

    /// True if this is news: the first reading, or a correction.
    pub(crate) fn set(&mut self, broker_now: i64) -> bool {
        let at_boot = broker_now - clock::uptime_ms();
        self.broker_at_boot
            .replace(at_boot)
            .is_none_or(|known| known.abs_diff(at_boot) > AGREEMENT_MS)
    }

    pub(crate) fn now(&self) -> Moment {
        let mut own = Reading::take();
        let broker = self.broker_at_boot.map(|at_boot| at_boot + own.uptime);
        own.is_set |= broker.is_some_and(|broker| broker.abs_diff(own.wall) <= AGREEMENT_MS);
        Moment {
            own,
            running: own.uptime - self.started,
            broker,
        }
    }
}

/// Whether a command may still start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Timing {
    InTime,
    Passed,
    /// A clock that can tell is yet to come.
    Undecided,
    /// In time by the box's own clock, which nothing has confirmed since the boot.
    ByOwnClock,
    /// No clock will ever tell.
    Unknown,
}

/// The last moment for starting a command, on each clock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Deadline {
    boot: String,
    uptime: i64,
    own: i64,
    broker: Option<i64>,
    /// From when it was taken in.
    length: i64,
    /// Before that.
    #[serde(default)]
    waited: i64,
    /// `waited` is only the least that it can have been.
    #[serde(default)]
    is_guess: bool,
}

impl Deadline {
    pub(crate) fn new(ttl: Ttl, is_guess: bool, now: Moment) -> Self {
        let length = ttl.left().as_millis() as i64;
        Self {
            boot: BOOT_ID.clone(),
            uptime: now.own.uptime + length,
            own: now.own.wall + length,
            broker: now.broker.map(|broker| broker + length),
            length,
            waited: ttl.waited().as_millis().try_into().unwrap_or(i64::MAX),
            is_guess,
        }
    }

    /// Held to the `ttl` that its action has now.
    pub(crate) fn under(&self, own: Option<Duration>) -> Self {
        let span = |ms: i64| Duration::from_millis(ms.max(0) as u64);
        let ttl = Ttl::asked(Some(span(self.waited) + span(self.length))).after(span(self.waited));
        let cut = (ttl.left() - ttl.under(own).left()).as_millis() as i64;
        Self {
            uptime: self.uptime - cut,
            own: self.own - cut,
            broker: self.broker.map(|broker| broker - cut),
            length: self.length - cut,
            ..self.clone()
        }
    }

    /// The same deadline with the broker's time filled in, if it is from this boot and that changes it.
    pub(crate) fn anchored(&self, now: Moment) -> Option<Self> {
        let broker = now.broker? + self.uptime - now.own.uptime;
        let news = self.boot == *BOOT_ID
            && self
                .broker
                .is_none_or(|known| known.abs_diff(broker) > AGREEMENT_MS);
        news.then(|| Self {
            broker: Some(broker),
            ..self.clone()
        })
    }

    pub(crate) fn timing(&self, now: Moment) -> Timing {
        let timing = match (self.broker, now.broker) {
            _ if self.boot == *BOOT_ID => judged(now.own.uptime, self.uptime),
            _ if now.own.uptime >= self.length => Timing::Passed,
            (Some(deadline), Some(broker)) => judged(broker, deadline),
            _ => self.timing_by_own_clock(now),
        };
        if self.is_guess && matches!(timing, Timing::InTime | Timing::ByOwnClock) {
            Timing::Unknown
        } else {
            timing
        }
    }

    fn timing_by_own_clock(&self, now: Moment) -> Timing {
        let taken = self.own - self.length;
        let is_credible = taken >= EARLIEST_DATE_MS && now.own.is_credible(taken + now.own.uptime);
        let broker_may_tell =
            self.broker.is_some() && (!is_credible || now.running < CLOCK_PATIENCE_MS);
        if broker_may_tell || !now.own.has_settled() {
            return Timing::Undecided;
        }
        match judged(now.own.wall, self.own) {
            _ if !is_credible => Timing::Unknown,
            Timing::InTime if !now.own.is_set => Timing::ByOwnClock,
            timing => timing,
        }
    }
}

fn judged(now: i64, deadline: i64) -> Timing {
    if now < deadline {
        Timing::InTime
    } else {
        Timing::Passed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: i64 = 3_600_000;
    const TODAY: i64 = 500_000 * HOUR;
    const TEN_MINUTES: i64 = HOUR / 6;

    fn at(uptime: i64, wall: i64, broker: Option<i64>) -> Moment {
        Moment {
            own: Reading {
                uptime,
                wall,
                is_set: false,
            },
            running: uptime,
            broker,
        }
    }

    fn an_hour_from(now: Moment) -> Deadline {
        Deadline::new(Ttl::asked(Some(Duration::from_secs(3_600))), false, now)
    }

    fn rebooted(deadline: Deadline) -> Deadline {
        Deadline {
            boot: "earlier".into(),
            ..deadline
        }
    }

    #[test]
    fn a_deadline_holds_whatever_the_boxs_own_clock_says() {
        for wall in [0, TODAY + 24 * HOUR] {
            let deadline = an_hour_from(at(1_000, wall, None))
                .anchored(at(1_000, wall, Some(TODAY)))
                .unwrap();
            assert_eq!(
                deadline.timing(at(HOUR, TODAY + 99 * HOUR, None)),
                Timing::InTime
            );
            assert_eq!(deadline.timing(at(HOUR + 1_000, 0, None)), Timing::Passed);

            let deadline = rebooted(deadline);
            assert_eq!(deadline.timing(at(1_000, wall, None)), Timing::Undecided);
            assert_eq!(
                deadline.timing(at(1_000, wall, Some(TODAY + HOUR - 1))),
                Timing::InTime
            );
            assert_eq!(
                deadline.timing(at(1_000, wall, Some(TODAY + HOUR))),
                Timing::Passed
            );
        }
    }

    #[test]
    fn after_a_boot_in_1970_a_command_waits_for_the_brokers_clock_however_long_that_takes() {
        let deadline = rebooted(an_hour_from(at(1_000, TODAY, Some(TODAY))));
        assert_eq!(
            deadline.timing(at(5 * TEN_MINUTES, 5 * TEN_MINUTES, None)),
            Timing::Undecided
        );
        assert_eq!(deadline.timing(at(HOUR, HOUR, None)), Timing::Passed);
    }

    #[test]
    fn without_the_brokers_clock_its_own_decides_once_that_has_settled_and_the_result_says_so() {
        let deadline = rebooted(an_hour_from(at(1_000, TODAY, None)));
        assert_eq!(
            deadline.timing(at(1_000, TODAY + 9 * HOUR, None)),
            Timing::Undecided
        );
        assert_eq!(
            deadline.timing(at(TEN_MINUTES, TODAY + 9 * HOUR, None)),
            Timing::Passed
        );
        assert_eq!(
            deadline.timing(at(TEN_MINUTES, TODAY + HOUR / 2, None)),
            Timing::ByOwnClock
        );
        assert_eq!(
            deadline.timing(at(TEN_MINUTES, TEN_MINUTES, None)),
            Timing::Unknown
        );
    }

    #[test]
    fn a_ttl_that_the_action_gets_later_counts_from_when_the_command_was_sent() {
        let ttl = Ttl::asked(None).after(Duration::from_secs(50));
        let deadline =
            Deadline::new(ttl, false, at(0, TODAY, None)).under(Some(Duration::from_secs(60)));
        assert_eq!(deadline.timing(at(9_999, TODAY, None)), Timing::InTime);
        assert_eq!(deadline.timing(at(10_000, TODAY, None)), Timing::Passed);
    }
}
