//! Roost's agent. It dials out, sends heartbeats, and runs the actions that the box's own config lists, each command once.
//!
//! A command goes from `intake/` into the `journal`, which decides what may start. The `dispatcher` hands that to `run/`,
//! which starts and follows a `runner`. The result goes back through the journal to `reply/`. An `errand`, such as a `put`, takes the runner's place.
//! `service/` is the program around this library.
//!
//! ```no_run
//! use roost_agent::{Agent, Config};
//!
//! # async fn run() -> anyhow::Result<()> {
//! let config = Config::load(Some("/etc/roost/agent.toml".as_ref()))?;
//! let profile = "mqtt://pi1:secret@127.0.0.1:1883".parse()?;
//! let agent = Agent::start("/var/lib/roost-agent".as_ref(), profile, config).await?;
//! tokio::signal::ctrl_c().await?;
//! agent.stop().await
//! # }
//! ```

mod agent;
mod config;
mod dispatcher;
mod errand;
mod heartbeat;
mod intake;
pub mod join;
mod journal;
mod owner;
mod privileged;
pub mod renamed;
mod reply;
mod run;
mod runner;
mod sensors;
mod system;
pub mod upgrade;
mod wake;

pub use agent::{Agent, Request};
pub use config::{Config, Places, sources::SYSTEM_CONFIG};
pub use intake::courier::courier_pass;
pub use owner::keep_owner_of;
pub use run::launch::Runners;
pub use runner::{
    authority::{Authority, keep_system_config},
    run_as_program,
};
pub use wake::Sleeper;
