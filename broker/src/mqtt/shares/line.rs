//! The connections of one login that wait for something, in the order in which they began to.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    task::Waker,
};

/// A connection's place in a line. It keeps that until it has been served, however often it is woken in vain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

#[derive(Default)]
pub(super) struct Line {
    tickets: Cell<u64>,
    waiting: RefCell<BTreeMap<Ticket, Waker>>,
}

impl Line {
    pub(super) fn join(&self, ticket: &mut Option<Ticket>, waker: &Waker) {
        self.tickets.update(|count| count + 1);
        let ticket = *ticket.get_or_insert(Ticket(self.tickets.get()));
        self.waiting.borrow_mut().insert(ticket, waker.clone());
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.borrow().is_empty()
    }

    pub(super) fn wake_first(&self, count: usize) {
        let mut waiting = self.waiting.borrow_mut();
        for (_, waker) in std::iter::from_fn(|| waiting.pop_first()).take(count) {
            waker.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_that_was_woken_in_vain_keeps_its_place() {
        let line = Line::default();
        let mut tickets = [None; 10];
        for ticket in &mut tickets {
            line.join(ticket, Waker::noop());
        }
        line.wake_first(5);
        line.join(&mut tickets[3], Waker::noop());
        assert_eq!(line.waiting.borrow().keys().next().copied(), tickets[3]);
    }
}
