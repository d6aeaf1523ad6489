//! One login's turn on the network thread. No I/O.
//!
//! In each round, a login's connections are read from for one quantum in all. A round ends as soon as everybody else
//! has had their turn, so a login that is alone loses nothing.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    task::Waker,
    time::Duration,
};

/// Long enough to fill the writes to a thousand subscribers.
const QUANTUM: Duration = Duration::from_millis(8);
/// While a login has company, its time counts this many times. That leaves 250 µs, which it adds to another's round trip.
const COMPANY_WEIGHT: u32 = 32;

fn weight(has_company: bool) -> u32 {
    if has_company { COMPANY_WEIGHT } else { 1 }
}
/// More than can be served in one quantum. Waking all would cost a login with thousands of connections the round.
const WOKEN_AT_ONCE: usize = 256;

/// A connection's place in its login's line. It keeps that until it has been served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

#[derive(Default)]
pub(crate) struct Turn {
    /// Beyond the quanta of earlier rounds.
    spent: Cell<Duration>,
    busy_time: Cell<Duration>,
    tickets: Cell<u64>,
    line: RefCell<BTreeMap<Ticket, Waker>>,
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
        self.tickets.update(|count| count + 1);
        let ticket = *ticket.get_or_insert(Ticket(self.tickets.get()));
        self.line.borrow_mut().insert(ticket, waker.clone());
        !self.awaits_round.replace(true)
    }

    /// True if it needs another round after this one.
    pub(crate) fn begin_round(&self) -> bool {
        self.spent.update(|spent| spent.saturating_sub(QUANTUM));
        let mut line = self.line.borrow_mut();
        if self.left(false).is_some() {
            for (_, waker) in std::iter::from_fn(|| line.pop_first()).take(WOKEN_AT_ONCE) {
                waker.wake();
            }
        }
        self.awaits_round.set(!line.is_empty());
        !line.is_empty()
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

    #[test]
    fn a_connection_that_was_woken_in_vain_keeps_its_place() {
        let turn = Turn::default();
        let mut tickets = [None; 2 * WOKEN_AT_ONCE];
        for ticket in &mut tickets {
            turn.wait(ticket, Waker::noop());
        }
        turn.begin_round();
        turn.wait(&mut tickets[5], Waker::noop());
        assert_eq!(turn.line.borrow().keys().next().copied(), tickets[5]);
    }
}
