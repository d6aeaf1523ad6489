//! Roost's access rules: parse, decide, explain, check and export. Nothing here does I/O.
//!
//! ```
//! use roost_acl::{Operation, Rules};
//!
//! let rules = Rules::shipped();
//! let (agent, pi1) = (rules.role("agent").unwrap(), "pi1".parse()?);
//! assert!(agent.allows(Operation::Publish, &pi1, "roost/control/heartbeat/pi1"));
//! assert!(!agent.allows(Operation::Publish, &pi1, "roost/control/heartbeat/pi2"));
//! # Ok::<(), roost_proto::Invalid>(())
//! ```

mod check;
mod directory;
mod explain;
pub mod export;
mod fix;
mod grant;
mod rules;

pub use check::Finding;
pub use directory::{Directory, Login, NewLogin};
pub use explain::Refusal;
pub use fix::Fix;
pub use grant::Grant;
pub use rules::{Operation, Role, Rules, SHIPPED, WhenFull, WhenRefused};
