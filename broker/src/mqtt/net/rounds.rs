//! The rounds in which busy logins take turns on this thread.

use std::{cell::RefCell, task::Waker};

use tokio::{sync::Notify, task::yield_now};

use crate::mqtt::shares::{Account, Ticket};

#[derive(Default)]
pub(crate) struct Rounds {
    /// Those that have used up their turn, and have more to do.
    waiting: RefCell<Vec<Account>>,
    is_wanted: Notify,
}

impl Rounds {
    pub(super) fn wait(&self, account: &Account, ticket: &mut Option<Ticket>, waker: &Waker) {
        if account.turn().wait(ticket, waker) {
            self.waiting.borrow_mut().push(account.clone());
            self.is_wanted.notify_one();
        }
    }

    pub(crate) async fn keep_going(&self) {
        loop {
            self.is_wanted.notified().await;
            while !self.waiting.borrow().is_empty() {
                // Tokio comes back only after it has polled the sockets, and run every task that was ready.
                yield_now().await;
                self.waiting
                    .borrow_mut()
                    .retain(|account| account.turn().begin_round());
            }
        }
    }
}
