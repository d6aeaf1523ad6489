//! The handle through which a program publishes, and the events that it receives.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{Result, ensure};
use roost_proto::{Incarnation, filter, needs::Interest};
use roost_text::quoted;
use rumqttc::v5::mqttbytes::{
    QoS,
    v5::{Packet, Unsubscribe},
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep, timeout},
};

use crate::{
    Accepted, Address, Event, Message, Options, PublishError,
    dialler::{Dialler, Progress, Shared},
    link::Link,
    tls,
};

/// Between the tries of [`Client::deliver`], and between the looks of [`Client::within`].
const PAUSE: Duration = Duration::from_millis(250);
/// A message that the broker keeps failing on is tried no more often than this in the end.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// QoS 1 messages are bounded far below this by Receive Maximum. A QoS 0 message that finds it full is dropped.
const EVENT_BACKLOG: usize = 65_536;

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
        for Interest { filter, .. } in &options.subscriptions {
            let is_valid = filter::split_shared(filter).is_some() && filter::is_clean_text(filter);
            ensure!(is_valid, "{} is not a topic filter", quoted(filter));
        }
        options.will.iter().try_for_each(Message::check)?;
        let tls = tls::client_config(&options.profile.security)?;
        let (events, receiver) = mpsc::channel(EVENT_BACKLOG);
        let shared = Arc::new(Shared::default());
        tokio::spawn(Dialler::new(options, tls, shared.clone(), events).run());
        Ok((Self(shared), Events(receiver)))
    }

    /// Publishes once, at QoS 1, and gives the broker's answer. Messages leave in the order of these calls.
    pub fn publish(
        &self,
        message: Message,
    ) -> impl Future<Output = Result<Accepted, PublishError>> + use<> {
        let (answer, answered) = oneshot::channel();
        match message
            .check()
            .and_then(|()| self.link().ok_or(PublishError::Offline))
        {
            Ok(link) => {
                let publish = message.into_publish(QoS::AtLeastOnce);
                link.write(|outgoing, liveness| outgoing.publish(publish, answer, liveness));
            }
            Err(error) => _ = answer.send(Err(error)),
        }
        async {
            answered.await.unwrap_or_else(|_| {
                Err(PublishError::Unknown(
                    "the connection ended before the broker answered".into(),
                ))
            })
        }
    }

    /// Publishes until the broker gives a clear answer, across reconnects. The message may arrive more than once.
    pub async fn deliver(&self, message: Message) -> Result<Accepted, PublishError> {
        message.check()?;
        let mut pause = PAUSE;
        loop {
            self.connected().await;
            match self.publish(message.clone()).await {
                Err(PublishError::Offline | PublishError::Unknown(_)) => sleep(pause).await,
                answer => return answer,
            }
            pause = LONGEST_PAUSE.min(pause.mul_f64(1.25));
        }
    }

    /// Publishes at QoS 0 if there is a connection. Nobody learns whether it arrived.
    pub fn announce(&self, message: Message) {
        if let Some(link) = self.link().filter(|_| message.check().is_ok()) {
            link.write(|outgoing, liveness| {
                outgoing.announce(message.into_publish(QoS::AtMostOnce), liveness)
            });
        }
    }

    /// True once the broker has read all that was sent before this call. False if the connection ends first.
    pub fn flush(&self) -> impl Future<Output = bool> + use<> {
        let (answer, answered) = oneshot::channel();
        if let Some(link) = self.link() {
            link.write(|outgoing, liveness| outgoing.ping(Some(answer), liveness));
        }
        async { answered.await.is_ok() }
    }

    /// How much data fits a packet to this broker, with room for the rest of one of Roost's messages.
    pub fn max_payload(&self) -> usize {
        let max_packet = self
            .link()
            .map_or(u32::MAX, |link| link.granted.max_packet()) as usize;
        max_packet.saturating_sub(2_048).max(max_packet / 2)
    }

    fn link(&self) -> Option<Arc<Link>> {
        self.0.progress.borrow().link.clone()
    }

    async fn wait_for(&self, condition: impl FnMut(&Progress) -> bool) {
        _ = self.0.progress.subscribe().wait_for(condition).await;
    }

    /// Whether the broker has let the client in, though it may not have answered the subscriptions yet.
    pub fn is_admitted(&self) -> bool {
        self.link().is_some()
    }

    /// Whether there is a connection whose subscriptions have been answered.
    pub fn is_connected(&self) -> bool {
        self.0.progress.borrow().is_subscribed
    }

    /// Returns once [`Client::is_connected`].
    pub async fn connected(&self) {
        self.wait_for(|progress| progress.is_subscribed).await;
    }

    /// The one of the profile's addresses at which it is admitted.
    pub fn address(&self) -> Option<Address> {
        self.0.progress.borrow().address.clone()
    }

    /// Of this client's login, while it is admitted. Only Roost's own broker tells it.
    pub fn incarnation(&self) -> Option<Incarnation> {
        self.link()?.incarnation()
    }

    /// Whether something large is crossing a slow link, so that other messages are late through nobody's fault.
    pub fn is_behind(&self) -> bool {
        self.link()
            .is_some_and(|link| link.liveness().is_behind(Instant::now()))
    }

    /// Waits for something for so long, not counting the time in which the link [is behind](Client::is_behind).
    pub async fn within<T>(
        &self,
        mut patience: Duration,
        awaited: impl Future<Output = T>,
    ) -> Option<T> {
        let mut awaited = std::pin::pin!(awaited);
        while !patience.is_zero() {
            if let Ok(value) = timeout(PAUSE.min(patience), &mut awaited).await {
                return Some(value);
            } else if !self.is_behind() {
                patience = patience.saturating_sub(PAUSE);
            }
        }
        None
    }

    /// Ends a subscription until the next connection. It does not wait for the broker's answer.
    pub fn unsubscribe(&self, filter: &str) {
        let Some(link) = self.link() else { return };
        link.write(|outgoing, liveness| {
            let unsubscribe = Unsubscribe {
                pkid: outgoing.next_id(),
                ..Unsubscribe::new(filter, None)
            };
            outgoing.send(&Packet::Unsubscribe(unsubscribe), liveness);
        });
    }

    /// Ends this connection without firing the will, and makes another.
    pub fn reconnect(&self) {
        if let Some(link) = self.link() {
            link.leave();
        }
    }

    /// Says goodbye, so that the will does not fire, and connects no more.
    pub async fn disconnect(&self) {
        self.0.stopped.store(true, Ordering::Relaxed);
        self.reconnect();
        _ = timeout(
            Duration::from_secs(1),
            self.wait_for(|progress| progress.link.is_none()),
        )
        .await;
    }
}
