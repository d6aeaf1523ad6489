//! Runs the real Roost binaries on loopback, for the tests, the benchmarks and the demo. Whatever goes wrong panics.
//!
//! ```no_run
//! let lab = roost_rig::Lab::start();
//! let _pi1 = lab.agent("pi1", "[actions.hello]\nrun = ['echo', 'hi']");
//! assert_eq!(lab.ctl("send pi1 hello").ok().stdout, "hi\n");
//! ```

mod agent;
mod clock;
pub mod flood;
mod lab;
pub mod mqtt;
mod process;
mod proxy;

pub use agent::Agent;
pub use clock::FakeClock;
pub use lab::{Lab, Setup};
pub use process::{PATIENCE, Process, Ran, binary, eventually, let_pass, loopback, run};
pub use proxy::Proxy;
pub use rustix::process::Signal;
