//! What any program that uses Roost needs from its machine: private files, config files, and one way to report an error.
//!
//! ```
//! use roost_host::report::{self, Hinted};
//!
//! let error = anyhow::anyhow!("port 1883 is in use").context("cannot listen").hint("try --listen");
//! assert_eq!(report::render(&error), "error: cannot listen\ncause: port 1883 is in use\nhint:  try --listen\n");
//! ```

pub mod files;
pub mod report;
pub mod settings;

pub fn host_name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}
