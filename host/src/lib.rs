//! What each Roost program needs from its machine: config files, SQLite, private files, passwords, signals and one
//! way to report an error.
//!
//! ```
//! use roost_host::report::{self, Hinted};
//!
//! let error = anyhow::anyhow!("port 1883 is in use").context("cannot listen").hint("try --listen");
//! assert_eq!(report::render(&error), "error: cannot listen\ncause: port 1883 is in use\nhint:  try --listen\n");
//! ```

pub mod clock;
pub mod db;
pub mod drive;
pub mod files;
pub mod manual;
pub mod password;
pub mod report;
pub mod service;
pub mod settings;
