//! Addressed messages that have left their queue unsent.
//!
//! Each stays on disk until it has been read, so that it is deleted in the commit that stores the policy's notice of it.
//! After a crash before that, it is simply back in its queue.

use std::collections::VecDeque;

use roost_proto::LoginName;
use tokio::sync::oneshot;

use super::fetched::Fetched;
use crate::mqtt::{
    limits::Limits,
    policy::Loss,
    shares::{Account, Resource},
    store::{Fetcher, RowId, Store},
};

/// What is read at once.
const MAX_BYTES: u32 = 256 << 10;
const MAX_MESSAGES: usize = 256;

pub(crate) struct Lost {
    pub(crate) row: RowId,
    pub(crate) size: u32,
    pub(crate) why: Loss,
    pub(crate) addressee: LoginName,
}

enum Item {
    Lost(Lost),
    /// To be answered once all before it in its line have been reported.
    Waiter(oneshot::Sender<()>),
}

pub(crate) struct Losses {
    /// Those that somebody has asked for, and waits for. They go first.
    ordered: VecDeque<Item>,
    others: VecDeque<Item>,
    being_read: Vec<Lost>,
    /// It pays for the notices, which so go at the pace at which a witness takes them.
    account: Account,
}

impl Losses {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self {
            ordered: VecDeque::new(),
            others: VecDeque::new(),
            being_read: Vec::new(),
            account: Account::alone(limits),
        }
    }

    pub(crate) fn account(&self) -> &Account {
        &self.account
    }

    pub(crate) fn push(&mut self, lost: Lost) {
        let line = match lost.why {
            Loss::Withdrawn | Loss::Revoked => &mut self.ordered,
            Loss::Expired | Loss::Unfit | Loss::Damaged => &mut self.others,
        };
        line.push_back(Item::Lost(lost));
    }

    /// For what has been withdrawn or revoked so far. It also answers if the store fails.
    pub(crate) fn when_reported(&mut self) -> oneshot::Receiver<()> {
        let (done, reported) = oneshot::channel();
        self.ordered.push_back(Item::Waiter(done));
        reported
    }

    /// Has the next few read.
    #[inline]
    pub(crate) fn tend(&mut self, store: &Store, fetcher: &Fetcher<Fetched>) {
        if (self.ordered.is_empty() && self.others.is_empty()) || !self.being_read.is_empty() {
            return;
        }
        if store.failing().is_some() {
            return self.ordered.retain(|item| matches!(item, Item::Lost(_)));
        }
        let is_slowed = store.is_backed_up() || self.account.is_over(Resource::Unread);
        let mut room = if is_slowed { 0 } else { MAX_BYTES };
        for line in [&mut self.ordered, &mut self.others] {
            take_next(line, &mut self.being_read, &mut room, store);
        }
        if !self.being_read.is_empty() {
            let rows = self.being_read.iter().map(|lost| lost.row).collect();
            fetcher.fetch(move |reader| Some(Fetched::Lost(reader.messages(rows))));
        }
    }

    /// Those whose messages have come back.
    pub(crate) fn take_read(&mut self) -> Vec<Lost> {
        std::mem::take(&mut self.being_read)
    }
}

fn take_next(line: &mut VecDeque<Item>, taken: &mut Vec<Lost>, room: &mut u32, store: &Store) {
    while let Some(item) = line.pop_front_if(|item| match item {
        Item::Waiter(_) => taken.is_empty(),
        Item::Lost(lost) => *room > 0 && taken.len() < MAX_MESSAGES && store.is_readable(lost.row),
    }) {
        match item {
            Item::Waiter(done) => _ = done.send(()),
            Item::Lost(lost) => {
                *room = room.saturating_sub(lost.size);
                taken.push(lost);
            }
        }
    }
    if line.is_empty() {
        line.shrink_to_fit();
    }
}
