//! Addressed messages that have left their queue unsent.
//!
//! Each stays on disk until it has been read, so that it is deleted in the commit that stores the policy's notice of it.
//! After a crash before that, it is simply back in its queue.

use std::collections::VecDeque;

use tokio::sync::oneshot;

use super::fetched::Fetched;
use crate::mqtt::{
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
    pub(crate) addressee: Account,
}

enum Item {
    Lost(Lost),
    /// To be answered once all before it have been reported.
    Waiter(oneshot::Sender<()>),
}

#[derive(Default)]
pub(crate) struct Losses {
    line: VecDeque<Item>,
    being_read: Vec<Lost>,
}

impl Losses {
    pub(crate) fn push(&mut self, lost: Lost) {
        self.line.push_back(Item::Lost(lost));
    }

    /// Also answers if the store fails.
    pub(crate) fn when_reported(&mut self) -> oneshot::Receiver<()> {
        let (done, reported) = oneshot::channel();
        self.line.push_back(Item::Waiter(done));
        reported
    }

    /// Has the next few read, at the pace at which a witness takes their notices.
    #[inline]
    pub(crate) fn tend(&mut self, store: &Store, fetcher: &Fetcher<Fetched>) {
        if self.line.is_empty() || !self.being_read.is_empty() {
            return;
        }
        if store.failing().is_some() {
            return self.line.retain(|item| matches!(item, Item::Lost(_)));
        }
        let mut bytes = 0;
        while let Some(item) = self.line.pop_front_if(|item| match item {
            Item::Waiter(_) => self.being_read.is_empty(),
            Item::Lost(lost) => {
                let has_room = bytes < MAX_BYTES && self.being_read.len() < MAX_MESSAGES;
                let is_slowed = store.is_backed_up() || lost.addressee.is_over(Resource::Unread);
                has_room && !is_slowed && store.is_readable(lost.row)
            }
        }) {
            match item {
                Item::Waiter(done) => _ = done.send(()),
                Item::Lost(lost) => {
                    bytes += lost.size;
                    self.being_read.push(lost);
                }
            }
        }
        if self.line.is_empty() {
            self.line.shrink_to_fit();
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
