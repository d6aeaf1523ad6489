//! Who pays for what is in a queue.
//!
//! An addressed message that waits for its addressee counts against its author. Otherwise one login could fill the store
//! through the queues of others.

use std::num::NonZeroU16;

use slab::Slab;

use crate::mqtt::shares::{Account, Charge, Resource};

/// It holds only for one queue, and while that has a message of the author's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AuthorId(NonZeroU16);

/// What a message takes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cost {
    pub(super) on_disk: u64,
    pub(super) in_memory: u64,
}

/// One login's part of a queue.
#[derive(Debug)]
pub(super) struct Tab {
    messages: usize,
    on_disk: Charge,
    in_memory: Charge,
}

impl Tab {
    pub(super) fn new(account: &Account) -> Self {
        Self {
            messages: 0,
            on_disk: account.charge(Resource::Store, 0),
            in_memory: account.charge(Resource::Backlog, 0),
        }
    }

    #[inline]
    pub(super) fn add(&mut self, cost: Cost) {
        self.messages += 1;
        self.on_disk.add(cost.on_disk);
        self.in_memory.add(cost.in_memory);
    }

    #[inline]
    pub(super) fn subtract(&mut self, cost: Cost) {
        self.messages -= 1;
        self.on_disk.subtract(cost.on_disk);
        self.in_memory.subtract(cost.in_memory);
    }

    pub(super) fn messages(&self) -> usize {
        self.messages
    }

    pub(super) fn cost(&self) -> Cost {
        Cost {
            on_disk: self.on_disk.amount(),
            in_memory: self.in_memory.amount(),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Authors(Slab<Tab>);

impl Authors {
    fn find(&self, author: &Account) -> Option<(usize, &Tab)> {
        self.0
            .iter()
            .find(|(_, tab)| tab.on_disk.account() == author)
    }

    pub(super) fn tab_of(&self, author: &Account) -> Option<&Tab> {
        self.find(author).map(|(_, tab)| tab)
    }

    /// `None` past 65,535 authors.
    pub(super) fn add(&mut self, author: &Account, cost: Cost) -> Option<AuthorId> {
        let known = self.find(author).map(|(key, _)| key);
        let key = known.unwrap_or(self.0.vacant_key());
        let id = NonZeroU16::new(u16::try_from(key + 1).ok()?)?;
        if known.is_none() {
            self.0.insert(Tab::new(author));
        }
        self.0[key].add(cost);
        Some(AuthorId(id))
    }

    pub(super) fn subtract(&mut self, id: AuthorId, cost: Cost) {
        let key = usize::from(id.0.get() - 1);
        self.0[key].subtract(cost);
        if self.0[key].messages == 0 {
            self.0.remove(key);
        }
    }
}
