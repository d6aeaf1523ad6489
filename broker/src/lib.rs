//! Roost's MQTT broker, to embed in your own program or to run as `roost-broker`.
//!
//! `mqtt/` is the MQTT server, `commands/` has Roost's rules for commands, and `server.rs` assembles them with the
//! fleet service. Without the default feature `fleet`, this is a plain durable broker with an ACL.
//!
//! ```
//! use roost_broker::{Broker, Config};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> anyhow::Result<()> {
//! let data = tempfile::tempdir()?;
//! let broker = Broker::start(Config::on_loopback(data.path())).await?;
//! let porch = broker.add_login("porch", "sensor").await?;
//! assert_eq!(porch.addresses[0].port, broker.addresses().plain.port());
//! broker.stop().await
//! # }
//! ```

#[cfg(feature = "fleet")]
mod commands;
mod config;
mod data_dir;
#[cfg(feature = "fleet")]
mod fleet;
#[cfg(feature = "fleet")]
mod import;
mod listeners;
mod machine;
mod mqtt;
mod reload;
mod server;
mod tls;

pub use config::Config;
pub use data_dir::back_up;
#[cfg(feature = "fleet")]
pub use import::{MosquittoImport, Report as ImportReport};
pub use listeners::{Addresses, Listen, Listeners};
pub use mqtt::{AnonymousOn, Limits};
pub use server::Broker;
pub use tls::Certificate;

/// The decoder and the hub without sockets, for the targets in `fuzz/`.
#[cfg(feature = "fuzzing")]
pub fn fuzzing_harness(data: &std::path::Path) -> Harness {
    let directory = data_dir::empty_directory(roost_acl::Rules::shipped(), None);
    let policy = commands::Commands::new(directory.subscribe(), Default::default());
    Harness::open(data, directory, Box::new(policy))
}
#[cfg(feature = "fuzzing")]
pub use mqtt::fuzzing::Harness;
