//! The fleet service: who is alive, the history of every command, the clock, enrolment, Home Assistant discovery and
//! the status page.
//!
//! It is an ordinary MQTT 5 client. `roost-broker` starts it in its own process, and gives it the little that only a
//! broker can do through [`Broker`]. Without that it runs on any other broker:
//!
//! ```no_run
//! # async fn run() -> anyhow::Result<()> {
//! let profile = "mqtt://fleet:secret@127.0.0.1:1883".parse()?;
//! let (data, retention) = ("/var/lib/roost".into(), Default::default());
//! roost_fleet::Standalone { data, profile, rules: None, logins: None, web: None, retention }.run().await
//! # }
//! ```

mod courier;
mod discovery;
mod enrolment;
mod history;
mod jobs;
mod presence;
mod reconcile;
mod recorder;
mod requests;
mod roster;
mod runs;
mod service;
mod standalone;
mod target;
mod web;

use std::{collections::BTreeMap, fmt::Debug, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::future::BoxFuture;
use roost_acl::Directory;
use roost_auth::password::Verifier;
use roost_client::Profile;
use roost_proto::{
    CommandId, Name, SecretHash,
    verbs::{Denial, Whereabouts},
};
use roost_text::time::Span;
use serde::Deserialize;
use tokio::{net::TcpListener, sync::watch};

pub use self::{
    service::{FILE, Fleet, mark_as_copy},
    standalone::Standalone,
};

/// What only Roost's own broker can do for the fleet service.
pub trait Broker: Debug + Send + Sync {
    /// `None` without a TLS listener.
    fn whereabouts(&self) -> Option<Whereabouts>;

    /// Returns once the login is on disk. Adding the same one again is no error.
    fn add_login(&self, login: NewLogin) -> BoxFuture<'_, Result<()>>;

    fn remove_login(&self, name: Name) -> BoxFuture<'_, Result<()>>;

    /// Takes the copies of a command that were never sent out of the queue. Each comes back as a notice.
    fn withdraw(&self, agent: Name, sender: Name, id: CommandId) -> BoxFuture<'_, Result<()>>;

    /// The copies that wait in an agent's queue, and have never been sent.
    fn unsent_copies(&self, agent: Name) -> BoxFuture<'_, Result<Vec<String>>>;

    /// Tells it the `ttl` of each of an agent's actions, so that a command expires in the queue when it would on the box.
    fn set_deadlines(&self, agent: Name, seconds: BTreeMap<Name, u32>) -> BoxFuture<'_, Result<()>>;

    fn denials(&self) -> BoxFuture<'_, Result<Vec<Denial>>>;

    /// Prometheus names without their prefix, and values.
    fn metrics(&self) -> BoxFuture<'_, Result<Vec<(&'static str, u64)>>>;
}

#[derive(Clone, Debug)]
pub struct NewLogin {
    pub name: Name,
    pub role: Name,
    pub hash: SecretHash,
    /// An existing login of this role gets the new password, and keeps its queue.
    pub replace: bool,
}

#[derive(Debug)]
pub struct Config {
    pub data: PathBuf,
    /// The login `fleet`.
    pub profile: Profile,
    pub directory: watch::Receiver<Directory>,
    pub broker: Option<Arc<dyn Broker>>,
    pub web: Option<TcpListener>,
    pub verifier: Arc<Verifier>,
    pub retention: Retention,
    /// The data directory has never been used where it is now, so a store in it comes from a backup.
    pub was_copied: bool,
}

/// How much job history is kept. The oldest finished jobs go first.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    pub max_age: Span,
    pub max_bytes: u64,
}

impl Default for Retention {
    fn default() -> Self {
        // Room for more than a million jobs with short output.
        Self { max_age: Span(Duration::from_secs(90 * 86_400)), max_bytes: 1 << 30 }
    }
}
