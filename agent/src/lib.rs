//! Roost's agent. It dials out, sends heartbeats, and runs the actions that the box's own config lists, each command once.
//!
//! A command goes from `arrival` into the `journal`, which decides what may start. The `dispatcher` hands that to the
//! `runner`, and the result goes back through the journal to the `outbox`.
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

mod action;
mod agent;
mod arrival;
mod clock;
mod config;
mod courier;
mod dispatcher;
mod heartbeat;
pub mod join;
mod journal;
mod outbox;
mod output;
mod runner;
mod system;
mod temperature;
mod uplink;

pub use agent::Agent;
pub use config::Config;
pub use courier::courier_pass;
