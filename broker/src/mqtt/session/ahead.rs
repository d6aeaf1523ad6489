//! The next messages of a stored backlog, read from the disk ahead of their turn.

use std::collections::VecDeque;

use crate::mqtt::{
    message::Outbound,
    shares::{Account, Charge, Resource},
    store::{ReadError, RowId},
};

/// One trip to the disk's thread fills a congested socket, or the usual window.
const MAX_BYTES: usize = 256 << 10;
const MAX_MESSAGES: usize = 256;

pub(crate) type Fetch = (RowId, Result<Outbound, ReadError>);

pub(crate) struct Ahead {
    /// In the order of sending. Some may have left the queue since.
    fetched: VecDeque<Fetch>,
    is_fetching: bool,
    charge: Charge,
}

impl Ahead {
    pub(super) fn new(account: &Account) -> Self {
        Self {
            fetched: VecDeque::new(),
            is_fetching: false,
            charge: account.charge(Resource::Output, 0),
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.charge.amount()
    }

    pub(crate) fn is_fetching(&self) -> bool {
        self.is_fetching
    }

    /// Picks the rows to fetch from those that are next, each with its size. It takes at least one.
    pub(crate) fn begin(&mut self, next: impl Iterator<Item = (RowId, u32)>) -> Vec<RowId> {
        let has_room = self
            .charge
            .account()
            .has_room(Resource::Output, MAX_BYTES as u64);
        let most = if has_room { MAX_BYTES } else { 0 };
        let mut rows = Vec::new();
        let mut bytes = 0;
        for (row, size) in next.take(MAX_MESSAGES) {
            if bytes > 0 && bytes + size as usize > most {
                break;
            }
            bytes += size as usize;
            rows.push(row);
        }
        self.is_fetching = true;
        self.charge.set(bytes as u64);
        rows
    }

    /// Unless its connection has ended meanwhile.
    pub(crate) fn fill(&mut self, fetched: Vec<Fetch>) {
        if std::mem::take(&mut self.is_fetching) {
            self.fetched = fetched.into();
        }
    }

    /// Forgets those before it.
    pub(crate) fn take(&mut self, row: RowId) -> Option<Result<Outbound, ReadError>> {
        let mut each = std::iter::from_fn(|| self.fetched.pop_front());
        let found = each.find(|(fetched, _)| *fetched == row);
        if self.fetched.is_empty() && !self.is_fetching {
            self.clear();
        }
        found.map(|(_, outcome)| outcome)
    }

    pub(crate) fn clear(&mut self) {
        self.fetched = VecDeque::new();
        self.is_fetching = false;
        self.charge.set(0);
    }
}
