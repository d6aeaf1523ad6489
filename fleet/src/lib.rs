//! The fleet service: who is alive, the history of every command, the clock, enrolment, Home Assistant discovery and
//! the status page.
//!
//! It is an ordinary MQTT 5 client. `roost-broker` starts it in its own process, and gives it the little that only a
//! broker can do through [`Broker`]. Without that it runs on any other broker:
//!
//! ```no_run
//! # async fn run() -> anyhow::Result<()> {
//! let profile = "mqtt://fleet:secret@127.0.0.1:1883".parse()?;
//! let (data, retention, files) = ("/var/lib/roost".into(), Default::default(), Default::default());
//! roost_fleet::Standalone { data, profile, rules: None, logins: None, web: vec![], retention, files }.run().await
//! # }
//! ```

mod api;
mod boxes;
mod broker;
mod config;
mod enrolment;
mod files;
mod home_assistant;
mod inbox;
mod jobs;
mod link;
mod parts;
mod service;
mod standalone;
mod store;
mod web;

pub use self::{
    broker::{Broker, BrokerMetrics, CopyKey, KnownCommand},
    config::{Config, FileLimits, Retention},
    service::Fleet,
    standalone::Standalone,
    store::back_up,
};
