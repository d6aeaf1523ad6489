//! The handle through which a program publishes, and the events that it receives.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use roost_proto::needs::{Component, Interest};
use rumqttc::v5::mqttbytes::QoS;
use tokio::sync::{mpsc, oneshot};

use crate::{
    Accepted, Failure, Incoming, Message, Profile, PublishError,
    connection::{Dialler, Shared},
    tls,
};

/// QoS 1 messages are bounded far below this by Receive Maximum. A QoS 0 message that finds it full is dropped.
const EVENT_BACKLOG: usize = 65_536;

#[derive(Clone, Debug)]
pub struct Options {
    pub profile: Profile,
    /// Keeps a session that never expires, under the login's name as the client id.
    pub persistent: bool,
    /// Stored retained messages are not asked for.
    pub subscriptions: Vec<Interest>,
    pub will: Option<Message>,
    /// How many QoS 1 messages may be unacknowledged, in each direction.
    pub window: u16,
    pub keep_alive: Duration,
}

impl Options {
    pub fn new(profile: Profile) -> Self {
        let keep_alive = Duration::from_secs(15);
        Self { profile, persistent: false, subscriptions: Vec::new(), will: None, window: 256, keep_alive }
    }

    /// The session and subscriptions that `ctl acl check` expects of this component.
    pub fn of(component: Component, profile: Profile) -> Self {
        let subscriptions = component.subscriptions(&profile.name);
        Self { persistent: component.is_persistent(), subscriptions, ..Self::new(profile) }
    }
}

#[derive(Debug)]
pub enum Event {
    /// Connected and subscribed. Queued messages may arrive before this.
    Connected(Connected),
    Message(Incoming),
    /// The connection has ended, or every address has been tried in vain. The client goes on trying.
    Disconnected(Failure),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Connected {
    /// Each filter that the broker refused, and why.
    pub refused: Vec<(String, String)>,
    /// The broker let the client in only without its will.
    pub will_refused: bool,
    /// What the broker lacks that Roost relies on.
    pub warnings: Vec<String>,
}

impl Connected {
    /// Says in a service's log what is wrong with the connection.
    pub fn log(&self) {
        for (filter, reason) in &self.refused {
            tracing::error!(
                "the broker refused the subscription to {filter}: {}",
                roost_proto::text::printable(reason)
            );
        }
        self.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    }
}

/// Dropping this ends the connection.
#[derive(Debug)]
pub struct Events(mpsc::Receiver<Event>);

impl Events {
    /// `None` after [`Client::disconnect`].
    pub async fn next(&mut self) -> Option<Event> {
        self.0.recv().await
    }

    /// An event that has already arrived.
    pub fn ready(&mut self) -> Option<Event> {
        self.0.try_recv().ok()
    }
}

#[derive(Clone, Debug)]
pub struct Client(Arc<Shared>);

impl Client {
    /// Starts connecting, in a task on the current runtime.
    pub fn start(options: Options) -> Result<(Self, Events)> {
        let tls = tls::client_config(&options.profile.security)?;
        let (events, receiver) = mpsc::channel(EVENT_BACKLOG);
        let shared = Arc::new(Shared::default());
        tokio::spawn(Dialler::new(options, tls, shared.clone(), events).run());
        Ok((Self(shared), Events(receiver)))
    }

    /// Publishes once, at QoS 1, and gives the broker's answer. Messages leave in the order of these calls.
    pub fn publish(&self, message: Message) -> impl Future<Output = Result<Accepted, PublishError>> + use<> {
        let (answer, answered) = oneshot::channel();
        match &mut *self.0.window() {
            Some(window) => window.push(message.into_publish(QoS::AtLeastOnce), answer),
            None => _ = answer.send(Err(PublishError::Offline)),
        }
        async {
            answered.await.unwrap_or_else(|_| {
                Err(PublishError::Unknown("the connection ended before the broker answered".into()))
            })
        }
    }

    /// Publishes until the broker gives a clear answer, across reconnects. The message may arrive more than once.
    pub async fn deliver(&self, message: Message) -> Result<Accepted, PublishError> {
        loop {
            self.connected().await;
            match self.publish(message.clone()).await {
                Err(PublishError::Offline | PublishError::Unknown(_)) => {
                    tokio::time::sleep(Duration::from_millis(250)).await
                }
                answer => return answer,
            }
        }
    }

    /// Publishes at QoS 0 if there is a connection. Nobody learns whether it arrived.
    pub fn announce(&self, message: Message) {
        if let Some(window) = &*self.0.window() {
            window.hand_over(message.into_publish(QoS::AtMostOnce));
        }
    }

    pub fn is_connected(&self) -> bool {
        self.0.window().is_some()
    }

    /// Returns once there is a connection.
    pub async fn connected(&self) {
        self.0.wait_for(true).await;
    }

    /// Ends a subscription until the next connection. It does not wait for the broker's answer.
    pub fn unsubscribe(&self, filter: &str) {
        if let Some(window) = &*self.0.window() {
            _ = window.connection.try_unsubscribe(filter);
        }
    }

    /// Ends this connection without firing the will, and makes another.
    pub fn reconnect(&self) {
        if let Some(window) = &*self.0.window() {
            _ = window.connection.try_disconnect();
        }
    }

    /// Says goodbye, so that the will does not fire, and connects no more.
    pub async fn disconnect(&self) {
        self.0.stop();
        self.reconnect();
        _ = tokio::time::timeout(Duration::from_secs(1), self.0.wait_for(false)).await;
    }
}
