//! Whether a session's queue, and the store, have room for one more message.

use roost_acl::WhenFull;

use super::state::Session;
use crate::mqtt::{
    limits::Limits,
    wire::{Code, Fault},
};

#[derive(Clone, Copy)]
pub(crate) struct Room<'a> {
    pub(crate) limits: &'a Limits,
    /// What the stored queues take up at present.
    pub(crate) stored_bytes: u64,
}

impl Room<'_> {
    /// Backlogs that can be dropped leave room for those that cannot, and both leave room for clients that keep up:
    /// it takes such a client to clear a backlog.
    pub(crate) fn is_store_full(self, session: &Session, size: usize) -> bool {
        if !session.is_stored() {
            return false;
        }
        let keeps_up = session.connection().is_some() && session.queue().is_clear();
        let eighths = match session.when_full() {
            _ if keeps_up => 8,
            WhenFull::Refuse => 7,
            WhenFull::DropOldest => 6,
        };
        self.stored_bytes + size as u64 > self.limits.store_bytes / 8 * eighths
    }

    /// For a message at QoS 1 or 2. A session that drops its oldest always has room.
    pub(crate) fn check(self, session: &Session, size: usize) -> Result<(), Fault> {
        if session.when_full() == WhenFull::DropOldest {
            return Ok(());
        }
        if session.queue().is_full(size, self.limits) {
            let fault = Fault::new(
                Code::QuotaExceeded,
                format!("the queue of `{}` is full", session.login()),
            );
            return Err(fault
                .hint("wait until it has caught up, or raise limits.queue_messages and limits.queue_bytes"));
        }
        if self.is_store_full(session, size) {
            return Err(Fault::new(
                Code::QuotaExceeded,
                "the broker's store is full (limits.store_bytes)",
            ));
        }
        Ok(())
    }

    /// Each stored copy of a message passes through memory, all in one step.
    pub(crate) fn check_copies(self, copies: usize, size: usize) -> Result<(), Fault> {
        if copies.saturating_sub(1) as u64 * size as u64 > self.limits.store_bytes / 4 {
            return Err(Fault::new(
                Code::QuotaExceeded,
                "its copies would take over a quarter of limits.store_bytes",
            ));
        }
        Ok(())
    }

    /// The retained messages of a new subscription are queued even past the queue's limit. So that this cannot be
    /// repeated without end, a queue that is already twice past it is refused.
    pub(crate) fn check_retained(
        self,
        session: &Session,
        bytes_to_store: u64,
    ) -> Result<(), Fault> {
        let twice = Limits {
            queue_messages: 2 * self.limits.queue_messages,
            queue_bytes: 2 * self.limits.queue_bytes,
            ..*self.limits
        };
        // Like a backlog that can be dropped, they leave a quarter of the store to others.
        let reason = if bytes_to_store > 0
            && self.stored_bytes + bytes_to_store > self.limits.store_bytes / 4 * 3
        {
            "the store is too full for the retained messages of a subscription"
        } else if session.queue().is_full(0, &twice) || session.queue().is_live_full(&twice) {
            "the queue is too full for the retained messages of a subscription"
        } else {
            return Ok(());
        };
        Err(Fault::new(Code::QuotaExceeded, reason))
    }
}
