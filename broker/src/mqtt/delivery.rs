//! Connections, the bytes on their way to each, and what waits for which commit.

mod aliases;
mod connection;
mod connections;
mod fetched;
mod losses;
mod meter;
mod offer;
mod outbox;
mod postponed;
mod sender;
mod waiters;

pub(crate) use self::outbox::Outbox;
pub(super) use self::{
    connection::{Connection, RECEIVE_MAXIMUM, TOPIC_ALIAS_MAXIMUM},
    connections::Connections,
    fetched::Fetched,
    losses::{Losses, Lost},
    offer::{Address, Offer},
    outbox::Held,
    postponed::Postponed,
    sender::Sender,
    waiters::Waiters,
};
