//! What only Roost's own broker can do for the fleet service.

use std::{collections::BTreeMap, fmt::Debug, num::ParseIntError, ops::Bound, time::Duration};

use anyhow::Result;
use futures_util::future::BoxFuture;
use roost_acl::NewLogin;
use roost_proto::{
    CommandId, Digest, LoginName, Name, SecretHash,
    usage::{Excess, Share, Usage},
    verbs::{Denial, Job, Whereabouts},
};
use serde::{Deserialize, Serialize};

pub trait Broker: Debug + Send + Sync {
    /// `None` without a TLS listener.
    fn whereabouts(&self) -> Option<Whereabouts>;

    /// Returns once the login is on disk. Adding the same one again is no error.
    fn add_login(&self, login: NewLogin) -> BoxFuture<'_, Result<()>>;

    /// Its clients stay connected until [`Broker::lock_out`].
    fn set_password(&self, name: LoginName, hash: SecretHash) -> BoxFuture<'_, Result<()>>;

    fn lock_out(&self, name: LoginName) -> BoxFuture<'_, Result<()>>;

    /// Gives how many subscriptions of its persistent sessions have ended.
    fn set_role(&self, name: LoginName, role: Name) -> BoxFuture<'_, Result<usize>>;

    /// Fails while anything is queued for the login.
    fn rename(&self, old: Name, new: Name) -> BoxFuture<'_, Result<()>>;

    /// Reads the rules and the certificates again.
    fn reload(&self) -> BoxFuture<'_, Result<()>>;

    fn remove_login(&self, name: LoginName) -> BoxFuture<'_, Result<()>>;

    /// Gives how many there were.
    fn clear_retained(&self, login: LoginName) -> BoxFuture<'_, Result<u64>>;

    /// Returns once the fleet service has acknowledged all that is queued for it now.
    fn delivered(&self) -> BoxFuture<'_, Result<()>>;

    /// Takes the copies of a command that were never sent out of the queue. Each comes back as a notice.
    fn withdraw(&self, command: KnownCommand) -> BoxFuture<'_, Result<()>>;

    /// Keeps later copies of a command from its box, for so long. They still reach the fleet service.
    fn bar(&self, command: KnownCommand, lasts: Duration);

    fn unbar(&self, command: KnownCommand);

    /// Ends that for all commands from or to a login.
    fn unbar_login(&self, name: &Name);

    /// The copies that wait in an agent's queue, and have never been sent.
    fn unsent_copies(&self, agent: Name) -> BoxFuture<'_, Result<Vec<CopyKey>>>;

    /// Tells it the `ttl` of each of an agent's actions, so that a command expires in the queue when it would on the box.
    fn set_deadlines(&self, agent: Name, by_action: BTreeMap<Name, Duration>);

    fn denials(&self) -> BoxFuture<'_, Result<Vec<Denial>>>;

    /// Of so many logins from a bound on, each with so many of its connections, and without its excesses.
    fn usage(
        &self,
        from: Bound<LoginName>,
        logins: usize,
        clients: usize,
    ) -> BoxFuture<'_, Result<Vec<Usage>>>;

    /// Each share of which its login uses a hundredth or more.
    fn notable_shares(&self) -> BoxFuture<'_, Result<Vec<(LoginName, Share)>>>;

    fn excesses(&self) -> BoxFuture<'_, Result<Vec<Excess>>>;

    fn metrics(&self) -> BoxFuture<'_, Result<BrokerMetrics>>;
}

/// Tells one queued copy of a command from another. The history stores it as text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct CopyKey(pub i64);

impl TryFrom<String> for CopyKey {
    type Error = ParseIntError;

    fn try_from(text: String) -> Result<Self, ParseIntError> {
        text.parse().map(Self)
    }
}

impl From<CopyKey> for String {
    fn from(key: CopyKey) -> Self {
        key.0.to_string()
    }
}

/// What tells one command from all others.
#[derive(Clone, Debug)]
pub struct KnownCommand {
    pub agent: Name,
    pub sender: Name,
    pub action: Name,
    pub id: CommandId,
    pub digest: Digest,
}

impl KnownCommand {
    /// `None` for a job without an id.
    pub(crate) fn of(Job { sender, reply, .. }: &Job) -> Option<Self> {
        Some(Self {
            agent: reply.agent.clone()?,
            sender: sender.clone(),
            action: reply.action.clone()?,
            id: reply.id.clone()?,
            digest: reply.digest.clone()?,
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct BrokerMetrics {
    pub is_store_failing: bool,
    /// Prometheus names without their prefix, and values.
    pub values: Vec<(&'static str, u64)>,
}
