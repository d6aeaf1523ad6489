//! Roost's access rules: parse, decide, explain, check and export. Nothing here does I/O.
//!
//! ```
//! use roost_acl::{Operation, Rules};
//!
//! let rules = Rules::shipped();
//! let agent = rules.role("agent")?;
//! assert!(agent.allows(Operation::Publish, "pi1", "roost/control/heartbeat/pi1"));
//! assert!(!agent.allows(Operation::Publish, "pi1", "roost/control/heartbeat/pi2"));
//! # Ok::<(), roost_proto::Invalid>(())
//! ```

mod check;
mod directory;
mod explain;
pub mod export;
mod fix;
mod grant;
mod pattern;
mod rules;
mod upgrade;

pub use check::Finding;
pub use directory::{Credentials, Directory, Login, NewLogin};
pub use explain::Refusal;
pub use fix::Fix;
pub use grant::Grant;
pub use pattern::escaped;
pub use rules::{Access, Operation, Role, Rules, SHIPPED, WhenFull, WhenRefused};
pub use upgrade::is_outdated_copy;
