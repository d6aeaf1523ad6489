//! The MQTT user properties that Roost's programs set. A reader takes the last of a name, since the broker adds its
//! own after the sender's.

/// On a command: the whole of its time to start. See [`Ttl`](crate::Ttl).
pub const TTL: &str = "roost-ttl";
/// In a CONNACK: the client's own [`Incarnation`](crate::Incarnation). On a command and its replies: its sender's.
pub const LOGIN: &str = "roost-login";
/// On a command: its id was made up for this send, so nothing has run under it before.
pub const FRESH: &str = "roost-fresh";
/// On a reply: the command had finished before this copy of it came. The value is when, or is empty.
pub const EARLIER: &str = "roost-earlier";
/// On a reply to the fleet service that is about another login's command: that login.
pub const SENDER: &str = "roost-sender";
/// On such a reply, and on the fleet service's `cancel`: the incarnation of the login whose command it is about.
pub const SENDERS_LOGIN: &str = "roost-senders-login";
/// From the broker to the fleet service: tells one queued copy of a command from another.
pub const COPY: &str = "roost-copy";
/// From the broker to the fleet service: why it refused a command.
pub const REASON: &str = "roost-reason";
/// In a CONNACK that refuses: the name that the client's login has been given since.
pub const RENAMED: &str = "roost-renamed";
/// On a command: the sender will [`Follow`](crate::live::Follow) it. An agent that knows the value echoes it in `running`.
pub const FOLLOW: &str = "roost-follow";
/// Marks a [live message](crate::live).
pub const LIVE: &str = "roost-live";
