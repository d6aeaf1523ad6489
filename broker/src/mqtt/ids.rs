//! The keys of what lives in memory. Each is used again once its owner has gone.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ConnectionId(pub(super) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SessionId(pub(super) usize);

/// An open connection and its session.
#[derive(Clone, Copy, Debug)]
pub(super) struct Peer {
    pub(super) connection: ConnectionId,
    pub(super) session: SessionId,
}
