//! One login's turn on the network thread. No I/O.
//!
//! In each round, a login's connections are read from for one quantum in all. A round ends as soon as everybody else
//! has had their turn, so a login that is alone loses nothing.

use std::{cell::Cell, task::Waker, time::Duration};

use super::line::{Line, Ticket};

/// Long enough to fill the writes to a thousand subscribers.
const QUANTUM: Duration = Duration::from_millis(8);
/// While a login has company, its time counts this many times. That leaves 250 µs, which it adds to another's round trip.
const TIME_WEIGHT_IN_COMPANY: u32 = 32;

fn weight(has_company: bool) -> u32 {
    if has_company {
        TIME_WEIGHT_IN_COMPANY
    } else {
        1
    }
}
/// More than can be served in one quantum. Waking all would cost a login with thousands of connections the round.
const WOKEN_AT_ONCE: usize = 256;

#[derive(Default)]
pub(crate) struct Turn {
    /// Beyond the quanta of earlier rounds.
    spent: Cell<Duration>,
    busy_time: Cell<Duration>,
    line: Line,
    awaits_round: Cell<bool>,
}

impl Turn {
    /// `None` once it is over for this round.
    #[inline]
    pub(crate) fn left(&self, has_company: bool) -> Option<Duration> {
        Some(QUANTUM.checked_sub(self.spent.get())? / weight(has_company))
    }

    #[inline]
    pub(crate) fn spend(&self, time: Duration, has_company: bool) {
        self.spent
            .update(|spent| spent + time * weight(has_company));
        self.busy_time.update(|busy| busy + time);
    }

    /// In this second so far.
    pub(super) fn busy_time(&self) -> Duration {
        self.busy_time.get()
    }

    pub(super) fn take_busy_time(&self) -> Duration {
        self.busy_time.take()
    }

    /// Puts a connection in line. True if rounds must be started for this login.
    pub(crate) fn wait(&self, ticket: &mut Option<Ticket>, waker: &Waker) -> bool {
        self.line.join(ticket, waker);
        !self.awaits_round.replace(true)
    }

    /// True if it needs another round after this one.
    pub(crate) fn begin_round(&self) -> bool {
        self.spent.update(|spent| spent.saturating_sub(QUANTUM));
        if self.left(false).is_some() {
            self.line.wake_first(WOKEN_AT_ONCE);
        }
        self.awaits_round.set(!self.line.is_empty());
        self.awaits_round.get()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_that_overruns_is_paid_for_in_the_following_rounds() {
        let turn = Turn::default();
        turn.spend(10 * QUANTUM + Duration::from_micros(1), false);
        assert!(turn.left(false).is_none() && turn.wait(&mut None, Waker::noop()));
        let rounds = 1 + std::iter::from_fn(|| turn.begin_round().then_some(())).count();
        assert_eq!((rounds, turn.left(false).is_some()), (10, true));
    }
}
