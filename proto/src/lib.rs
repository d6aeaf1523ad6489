//! Roost's names, topics and payloads. Nothing here does I/O.
//!
//! ```
//! use roost_proto::{Command, Encoding, Route, Topic};
//!
//! let route = Route { agent: "pi1".parse()?, action: "restart".parse()?, sender: "ana".parse()? };
//! assert_eq!(Topic::Command(route).to_string(), "roost/cmd/pi1/restart/ana");
//!
//! let command = Command::decode(Encoding::Json, br#"{"id":"7","args":{"unit":"nginx"}}"#)?;
//! assert_eq!(command.args["unit"], "nginx");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod argument;
mod command;
pub mod content;
mod deadline;
mod encoding;
pub mod errand;
pub mod filter;
mod heartbeat;
mod info;
mod job;
pub mod live;
mod login_name;
mod name;
pub mod needs;
pub mod owner;
mod presence;
pub mod property;
mod reply;
mod secret;
pub mod sensor;
mod target;
mod token;
pub mod topic;
pub mod usage;
pub mod verbs;

pub use argument::Argument;
pub use command::{Args, Command, CommandId, Digest, MAX_COMMAND_BYTES, Request, Scalar, builtin};
pub use content::Content;
pub use deadline::{ID_MEMORY, MAX_TTL, Ttl};
pub use encoding::{Blob, DecodeError, Encoding};
pub use heartbeat::{Clock, DEFAULT_INTERVAL, Heartbeat, Vital, patience};
pub use info::{ActionInfo, Info, bind, find_action};
pub use job::JobNumber;
pub use login_name::LoginName;
pub use name::{Invalid, Name};
pub use presence::Presence;
pub use reply::{HEAD_BYTES, JOURNAL_SHARE, Reply, Status, TAIL_BYTES};
pub use secret::{Incarnation, Pin, Secret, SecretHash, random_bytes, random_id};
pub use target::Term;
pub use token::{Owner, Token};
pub use topic::{Dropped, Route, Topic};
