//! Replies, from the journal to the broker.

pub(crate) mod address;
pub(crate) mod outbox;
pub(crate) mod uplink;
