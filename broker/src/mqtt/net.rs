//! Sockets. Each connection is a task on the hub's thread, so no handshake holds up another.

mod accept;
mod context;
mod door;
mod handshake;
mod input;
mod lobby;
mod pump;
mod rounds;
mod secure;
mod stream;
mod websocket;

pub use self::door::AnonymousOn;
#[cfg(feature = "fuzzing")]
pub(super) use self::handshake::take_connect;
pub(super) use self::{accept::accept, context::Net};
pub(crate) use self::{door::Door, secure::TlsSettings};
