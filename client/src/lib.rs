//! Roost's client: it reconnects for ever, confirms each publish, and asks the fleet service. It speaks only standard
//! MQTT 5.
//!
//! The packets are rumqttc's, and its event loop is not used: that gives up a connection whose ping is late, even while
//! a large message is arriving, and tries a name's addresses under one timeout.
//!
//! ```no_run
//! use roost_client::{Client, Event, Message, Options};
//!
//! # async fn run() -> anyhow::Result<()> {
//! let profile = "mqtt://porch:secret@127.0.0.1:1883".parse()?;
//! let (client, mut events) = Client::start(Options::new(profile))?;
//! while let Some(event) = events.next().await {
//!     if let Event::Connected(_) = event {
//!         client.publish(Message::new("roost/telemetry/porch/temperature", "21.5")).await?;
//!     }
//! }
//! # Ok(()) }
//! ```

mod awaited;
mod backoff;
mod caller;
mod client;
mod connection;
mod dial;
mod dialler;
mod event;
mod failure;
mod granted;
mod join;
mod link;
mod liveness;
mod message;
mod options;
mod outgoing;
mod profile;
pub mod tls;

pub use awaited::Awaited;
pub use caller::{AskError, Caller, Unanswered, read_answer};
pub use client::{Client, Events};
pub use event::{Event, Incoming, Receipt};
pub use failure::Failure;
pub use granted::Connected;
pub use join::{has_tried, join};
pub use message::{Accepted, Message, PublishError, Refusal};
pub use options::Options;
pub use profile::{Address, Profile, Security, URL_VARIABLE, Url};
