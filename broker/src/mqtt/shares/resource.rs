//! What logins share, how much of each there is, and what happens at a login's share.

use roost_share::Limit;

use crate::mqtt::limits::Limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resource {
    Connections,
    /// The stored ones.
    Sessions,
    Subscriptions,
    RetainedMessages,
    RetainedBytes,
    /// Queued messages, at their size on disk.
    Store,
    /// The memory of connections, sessions, subscriptions and retained messages.
    State,
    /// The memory of queues.
    Backlog,
    /// The memory of packets that have been read in part.
    Input,
    /// The memory of packets that wait for their sockets.
    Output,
    /// One session's queue. It counts for itself, so accounts only note that it was full.
    Queue,
    /// A crowd of absent sessions, each of which stores the same messages. Accounts only note that too.
    Copies,
    /// What a login has published that a witness or an addressee has yet to take.
    Unread,
    /// What a login has put into the next commit.
    Commit,
    /// Of the network thread, in milliseconds of the last second.
    Time,
}

/// How much there is of a resource.
#[derive(Clone, Copy, Debug)]
pub(super) struct Capacity {
    /// `None` if each login has its own.
    pub(super) whole: Option<u64>,
    pub(super) per_login: u64,
    /// What an admin can have however much the others hold. It is enough for several `ctl` at once.
    pub(super) reserve: u64,
}

const RESERVE_BYTES: u64 = 8 << 20;
/// So much may always be on its way to a socket, and from it. It counts as part of the connection.
pub(crate) const SMALL_PACKET_BYTES: usize = 4 << 10;

impl Resource {
    pub(crate) const ALL: [Self; 15] = [
        Self::Connections,
        Self::Sessions,
        Self::Subscriptions,
        Self::RetainedMessages,
        Self::RetainedBytes,
        Self::Store,
        Self::State,
        Self::Backlog,
        Self::Input,
        Self::Output,
        Self::Queue,
        Self::Copies,
        Self::Unread,
        Self::Commit,
        Self::Time,
    ];

    pub(super) fn capacity(self, limits: &Limits) -> Capacity {
        let shared = |whole: u64, reserve| Capacity {
            whole: Some(whole),
            per_login: u64::MAX,
            reserve,
        };
        let own = |per_login| Capacity {
            whole: None,
            per_login,
            reserve: 0,
        };
        // The fifth that these leave is for the program, its caches and the commit that is being written.
        let memory = |percent: u64| limits.memory() / 100 * percent;
        let packets = |count: u64| count * u64::from(limits.packet_bytes);
        match self {
            Self::Connections => Capacity {
                per_login: limits.connections_per_login as u64,
                ..shared(limits.connections as u64, 16)
            },
            Self::Sessions => own(limits.sessions_per_login as u64),
            Self::Subscriptions => shared(limits.subscriptions as u64, 256),
            Self::RetainedMessages => shared(limits.retained_messages as u64, 0),
            Self::RetainedBytes => shared(limits.retained_bytes as u64, 0),
            Self::Store => shared(
                limits.store_bytes,
                RESERVE_BYTES.min(limits.store_bytes / 16),
            ),
            Self::State => shared(memory(30), RESERVE_BYTES),
            // More than the state, so that all that one login retains fits another's queues.
            Self::Backlog => shared(memory(35).max(packets(4)), RESERVE_BYTES),
            Self::Input | Self::Output => shared(memory(8).max(packets(5)), RESERVE_BYTES),
            Self::Queue | Self::Copies => own(u64::MAX),
            // About a tenth of a second of the fleet service's work.
            Self::Unread => own(1 << 20),
            Self::Commit => own(3 << 19),
            Self::Time => own(500),
        }
    }

    /// Any large transfer meets these for a moment, which is not worth a word.
    pub(super) fn counts_only_if_lasting(self) -> bool {
        matches!(
            self,
            Self::Input | Self::Output | Self::Copies | Self::Unread | Self::Commit | Self::Time
        )
    }

    /// The key in `[limits]` that gives more of it.
    pub(super) fn setting(self) -> &'static str {
        match self {
            Self::Connections => "connections and connections_per_login",
            Self::Sessions => "sessions_per_login",
            Self::State | Self::Backlog | Self::Input | Self::Output => "memory_bytes",
            other => other.limit().resource,
        }
    }

    pub(crate) fn limit(self) -> Limit {
        const REFUSED: &str = "new ones are refused";
        const CUT: &str = "its oldest queued messages are dropped, or new ones refused";
        const WAIT: &str = "large packets wait, and connections that are stuck are closed";
        let (resource, effect) = match self {
            Self::Connections => ("connections", REFUSED),
            Self::Sessions => ("sessions", REFUSED),
            Self::Subscriptions => ("subscriptions", REFUSED),
            Self::RetainedMessages => ("retained_messages", REFUSED),
            Self::RetainedBytes => ("retained_bytes", "new and larger ones are refused"),
            Self::Store => ("store_bytes", CUT),
            Self::State => (
                "state_bytes",
                "new connections, subscriptions and retained messages are refused",
            ),
            Self::Backlog => ("backlog_bytes", CUT),
            Self::Input => ("input_bytes", WAIT),
            Self::Output => ("output_bytes", WAIT),
            Self::Queue => ("queue", CUT),
            Self::Copies => (
                "copies",
                "its absent sessions with the longest queues are ended",
            ),
            Self::Unread => ("unread_bytes", "it is slowed to the pace of its receivers"),
            Self::Commit => ("commit_bytes", "it is slowed to the pace of the disk"),
            Self::Time => ("time_ms", "it waits whenever another login has work"),
        };
        Limit { resource, effect }
    }
}
