//! Roost's MQTT broker, to embed in your own program or to run as `roost-broker`.
//!
//! Every message takes one path:
//!
//! ```text
//! socket -> net -> wire -> hub (login, ACL, limits) -> router (rumqttd) -> session -> store -> socket
//! ```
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

mod admin;
mod config;
mod data_dir;
mod deadline;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod hub;
mod message;
mod net;
mod router;
mod server;
mod store;
mod wire;

pub use config::{Certificate, Config, Limits, Listen};
pub use data_dir::back_up;
pub use server::{Addresses, Broker};
