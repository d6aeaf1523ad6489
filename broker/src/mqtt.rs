//! A durable MQTT 5 server with an ACL. What is particular to an application comes in through [`Policy`].
//!
//! ```text
//! socket -> net -> wire -> gate -> router -> session -> store -> delivery -> socket
//! ```
//!
//! Each of those folders is a part that keeps its state to itself. `hub` takes a packet through them.

// Without the fleet service, nothing uses the hooks of a policy or looks at the broker's figures.
#![cfg_attr(not(feature = "fleet"), allow(dead_code, unused_imports))]

mod deadline;
mod delivery;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod gate;
mod handle;
mod hub;
mod ids;
mod limits;
mod log;
mod message;
mod metrics;
mod net;
mod policy;
mod publication;
mod retained;
mod router;
mod server;
mod session;
mod shared;
mod shares;
mod store;
mod sys;
mod will;
mod wills;
mod wire;

#[cfg(not(feature = "fleet"))]
pub(crate) use self::policy::Plain;
#[cfg(feature = "fleet")]
pub(crate) use self::{
    deadline::Deadline,
    gate::Attempt,
    log::Pace,
    message::Message,
    policy::{Envelope, Loss, Policy, Routing, Treatment},
    publication::Publication,
    store::{Import, Imported, ImportedLogin, RowId, retained_topics},
    wire::{Code, Fault},
};
pub(crate) use self::{
    gate::{check_anonymous, check_roles_are_kept},
    handle::Handle,
    net::{Door, TlsSettings},
    server::{Listener, Server, Setup},
    store::{FILE as STORE_FILE, FILES as STORE_FILES, stored_logins},
};
pub use self::{limits::Limits, net::AnonymousOn};
