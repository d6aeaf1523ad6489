//! The fleet service's ways to its broker.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use anyhow::{Context, Result};
use roost_acl::{Directory, Operation};
use roost_client::{Client, Message};
use roost_host::report::Hinted;
use roost_proto::{Args, Command, CommandId, Encoding, Name, Route, Topic, usage::Excess, verbs};
use roost_share::{Excesses, Limit};
use roost_store::clock::Now;
use tokio::sync::watch;

use crate::broker::Broker;

/// How many messages the broker may send before one is acknowledged, and so how many one commit can take.
pub(crate) const WINDOW: u16 = 1_024;

/// The service cannot do its work at present. Unlike a refusal, that says nothing about what was asked.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Unavailable(pub(crate) &'static str);

#[derive(Clone, Debug)]
pub(crate) struct Link {
    client: Client,
    directory: watch::Receiver<Directory>,
    own_broker: Option<Arc<dyn Broker>>,
    /// Of this service's own shares.
    excesses: Arc<Mutex<Excesses>>,
}

impl Link {
    pub(crate) fn new(
        client: Client,
        directory: watch::Receiver<Directory>,
        own_broker: Option<Arc<dyn Broker>>,
    ) -> Self {
        Self {
            client,
            directory,
            own_broker,
            excesses: Arc::default(),
        }
    }

    fn own_excesses(&self) -> MutexGuard<'_, Excesses> {
        self.excesses.lock().expect("not poisoned")
    }

    pub(crate) fn note_excess(&self, login: &Name, limit: Limit, now: &Now) {
        self.own_excesses().note(&login.into(), limit, now);
    }

    /// The broker's and this service's, of the logins that still exist.
    pub(crate) async fn excesses(&self, now: &Now) -> Vec<Excess> {
        let mut all = self.own_excesses().list(now);
        if let Some(broker) = self.own_broker() {
            all.extend(broker.excesses().await.unwrap_or_default());
            all.retain(|excess| self.directory().logins.contains_key(&excess.login));
        }
        all
    }

    pub(crate) fn client(&self) -> &Client {
        &self.client
    }

    /// The rules and the logins.
    pub(crate) fn directory(&self) -> watch::Ref<'_, Directory> {
        self.directory.borrow()
    }

    pub(crate) fn watch_directory(&self) -> watch::Receiver<Directory> {
        self.directory.clone()
    }

    /// `None` on somebody else's broker.
    pub(crate) fn own_broker(&self) -> Option<&dyn Broker> {
        self.own_broker.as_deref()
    }

    /// The same, for something that needs it.
    pub(crate) fn own_broker_for(&self, wanted: &str) -> Result<&dyn Broker> {
        self.own_broker()
            .with_context(|| {
                format!("{wanted} needs Roost's own broker, and the fleet service runs on another")
            })
            .hint("use that broker's own tools; docs/other-brokers.md has the steps")
    }

    pub(crate) fn allows(&self, login: &Name, operation: Operation, topic: &str) -> bool {
        self.directory()
            .role_of(login)
            .is_some_and(|role| role.allows(operation, login, topic))
    }

    /// The sender whose jobs a login sees. `None` if it sees everybody's.
    pub(crate) fn view_of(&self, login: &Name) -> Option<Name> {
        let sees_all = self
            .directory()
            .role_of(login)
            .is_some_and(|role| role.allows_verb(login, verbs::ALL_JOBS));
        (!sees_all).then(|| login.clone())
    }
}

/// A built-in command under the fleet service's own name.
pub(crate) fn own_command(
    agent: Name,
    action: &'static str,
    id: CommandId,
    args: Args,
    ttl: Duration,
) -> Message {
    let topic = Topic::Command(Route {
        agent,
        action: Name::known(action),
        sender: Name::fleet(),
    });
    let command = Command {
        id: Some(id),
        args,
        progress: false,
    };
    Message {
        expiry: Some(ttl),
        ..Message::encoded(topic, Encoding::Cbor, &command)
    }
}

/// Where live messages to a box go. Every version of the rules lets the fleet service publish there.
pub(crate) fn live_topic(agent: &Name) -> Topic {
    Topic::Command(Route {
        agent: agent.clone(),
        action: Name::known(roost_proto::builtin::INFO),
        sender: Name::fleet(),
    })
}
