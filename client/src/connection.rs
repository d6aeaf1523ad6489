//! Making one connection after another.
//!
//! Each gets a new rumqttc client and event loop, because a reused one drops or reorders what was pending.

use std::{
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use rumqttc::{
    NetworkOptions, Outgoing, TlsConfiguration, Transport,
    v5::{
        AsyncClient, Event as Polled, EventLoop, MqttOptions,
        mqttbytes::{
            QoS,
            v5::{Filter, Packet, RetainForwardRule, SubAck},
        },
    },
};
use rustls::ClientConfig;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, timeout},
};

use crate::{
    Address, Connected, Event, Failure, Incoming, Options, backoff::Backoff, terms::Terms, window::Window,
};

/// Four times the broker's default limit, so that the broker never has to skip a message.
const MAX_INCOMING_BYTES: u32 = 8 * 1024 * 1024;
/// rumqttc's queue of requests. It allocates only what is used.
const REQUEST_BACKLOG: usize = 65_536;
/// Enough for a login that the broker is slowing down.
const CONNECT_TIMEOUT_S: u64 = 8;
/// Where a broker gives each login one client id, passing clients of a login evict each other. They take turns this long.
const LONGEST_TURN: Duration = Duration::from_millis(1_500);

#[derive(Debug, Default)]
pub(crate) struct Shared {
    /// Present while connected and subscribed.
    window: Mutex<Option<Window>>,
    online: watch::Sender<bool>,
    stopped: AtomicBool,
}

impl Shared {
    pub(crate) fn window(&self) -> MutexGuard<'_, Option<Window>> {
        self.window.lock().expect("not poisoned")
    }

    fn set_window(&self, window: Option<Window>) {
        let online = window.is_some();
        *self.window() = window;
        self.online.send_replace(online);
    }

    pub(crate) async fn wait_for(&self, online: bool) {
        _ = self.online.subscribe().wait_for(|now| *now == online).await;
    }

    pub(crate) fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
    }
}

pub(crate) struct Dialler {
    options: Options,
    client_id: String,
    tls: Option<Arc<ClientConfig>>,
    shared: Arc<Shared>,
    events: mpsc::Sender<Event>,
    has_subscribed: bool,
}

struct Opened {
    client: AsyncClient,
    event_loop: EventLoop,
    terms: Terms,
    will_refused: bool,
}

impl Dialler {
    pub(crate) fn new(
        options: Options,
        tls: Option<Arc<ClientConfig>>,
        shared: Arc<Shared>,
        events: mpsc::Sender<Event>,
    ) -> Self {
        // An exported RabbitMQ ACL ties sessions to logins by exactly these two forms.
        let name = &options.profile.name;
        let client_id = if options.persistent {
            name.to_string()
        } else {
            format!("{name}.{}", roost_proto::random_id())
        };
        Self { options, client_id, tls, shared, events, has_subscribed: false }
    }

    pub(crate) async fn run(mut self) {
        let (events, shared) = (self.events.clone(), self.shared.clone());
        tokio::select! {
            () = self.keep_connected() => {}
            () = events.closed() => {}
        }
        shared.set_window(None);
    }

    async fn keep_connected(&mut self) {
        let mut backoff = Backoff::new();
        while !self.shared.stopped.load(Ordering::Relaxed) {
            let (failure, pause) = match self.open_any().await {
                Ok(opened) => {
                    let since = Instant::now();
                    let Some(failure) = self.converse(opened).await else {
                        self.shared.set_window(None);
                        continue;
                    };
                    let pause = backoff.pause_after(since.elapsed());
                    let turn = LONGEST_TURN.mul_f64(0.5 + fastrand::f64() / 2.0);
                    let pause = if self.options.persistent { pause } else { pause.min(turn) };
                    if self.shared.window().is_some() {
                        (failure, pause)
                    } else {
                        // A cluster's node that is cut off from the others may let clients in and serve none.
                        self.options.profile.addresses.rotate_left(1);
                        (failure.before_subscribing(), pause)
                    }
                }
                Err(failure) => (failure, backoff.pause_after(Duration::ZERO)),
            };
            self.shared.set_window(None);
            _ = self.events.send(Event::Disconnected(failure)).await;
            sleep(pause).await;
        }
    }

    /// Tries each address. The one that works stays first.
    async fn open_any(&mut self) -> Result<Opened, Failure> {
        let mut most_telling = Failure::Unreachable(String::new());
        for _ in 0..self.options.profile.addresses.len() {
            let address = &self.options.profile.addresses[0];
            let opened = match self.open(address, false).await {
                Err(Failure::NotAuthorized) if self.options.will.is_some() => self.open(address, true).await,
                other => other,
            };
            match opened {
                Ok(opened) => return Ok(opened),
                Err(failure) => most_telling = most_telling.max(failure),
            }
            self.options.profile.addresses.rotate_left(1);
        }
        Err(most_telling)
    }

    async fn open(&self, address: &Address, without_will: bool) -> Result<Opened, Failure> {
        let Options { profile, persistent, will, window, keep_alive, .. } = &self.options;
        let keep_alive = Duration::from_secs(5).max(*keep_alive);
        let mut network = NetworkOptions::new();
        network.set_tcp_nodelay(true);
        let mut options = MqttOptions::new(&self.client_id, &address.host, address.port);
        options
            .set_credentials(profile.name.to_string(), &profile.password.0)
            .set_clean_start(!persistent)
            .set_session_expiry_interval(persistent.then_some(u32::MAX))
            .set_keep_alive(keep_alive)
            .set_connection_timeout(CONNECT_TIMEOUT_S)
            .set_max_packet_size(Some(MAX_INCOMING_BYTES))
            .set_receive_maximum(Some(*window))
            .set_outgoing_inflight_upper_limit(*window)
            .set_manual_acks(true)
            .set_network_options(network);
        if let Some(tls) = &self.tls {
            options.set_transport(Transport::Tls(TlsConfiguration::Rustls(tls.clone())));
        }
        if let Some(will) = will.as_ref().filter(|_| !without_will) {
            options.set_last_will(will.clone().into_will());
        }
        let (client, mut event_loop) = AsyncClient::new(options, REQUEST_BACKLOG);
        match event_loop.poll().await.map_err(Failure::of)? {
            Polled::Incoming(Packet::ConnAck(ack)) => {
                // rumqttc would take a Server Keep Alive of 0, which means none, for an interval.
                if event_loop.options.keep_alive().is_zero() {
                    event_loop.options.set_keep_alive(keep_alive);
                }
                Ok(Opened { client, event_loop, terms: Terms(ack), will_refused: without_will })
            }
            _ => Err(Failure::Lost("the broker sent no CONNACK".into())),
        }
    }

    /// Subscribes, then carries messages until the connection ends. `None` if this side ended it.
    async fn converse(&mut self, mut opened: Opened) -> Option<Failure> {
        // With the retain flag preserved, a reader can tell a retained command even when it arrives live.
        let filters = self.options.subscriptions.iter().map(|interest| Filter {
            nolocal: interest.no_local,
            preserve_retain: true,
            retain_forward_rule: RetainForwardRule::Never,
            ..Filter::new(&interest.filter, opened.terms.qos(&self.options, interest))
        });
        if self.options.subscriptions.is_empty() {
            self.go_online(&opened, None);
        } else if opened.client.try_subscribe_many(filters).is_err() {
            return Some(Failure::Lost("a subscription is not a topic filter".into()));
        }
        // rumqttc pings at each keep-alive, so it is this silent only when a write has stalled.
        let patience = opened.event_loop.options.keep_alive() * 5 / 2;
        let subscribe_by = Instant::now() + patience.max(Duration::from_secs(CONNECT_TIMEOUT_S));
        loop {
            let event = match timeout(patience, opened.event_loop.poll()).await {
                Ok(Ok(event)) => event,
                Ok(Err(error)) => return Some(self.last_words(&mut opened, Failure::of(error))),
                Err(_) => return Some(Failure::Lost("the broker has stopped reading".into())),
            };
            match event {
                Polled::Incoming(Packet::Publish(publish)) => {
                    let confirmed = publish.qos != QoS::AtMostOnce;
                    if self.events.try_send(Event::Message(Incoming::new(publish, &opened.client))).is_err()
                        && confirmed
                    {
                        return Some(Failure::Lost("messages arrive faster than they are read".into()));
                    }
                }
                Polled::Incoming(Packet::SubAck(ack)) => self.go_online(&opened, Some(ack)),
                Polled::Incoming(Packet::PubAck(ack)) => self.with_window(|window| window.answered(ack)),
                Polled::Outgoing(Outgoing::Publish(id @ 1..)) => {
                    self.with_window(|window| window.numbered(id))
                }
                Polled::Outgoing(Outgoing::Disconnect) => return None,
                Polled::Incoming(Packet::PingResp(_))
                    if Instant::now() > subscribe_by && self.shared.window().is_none() =>
                {
                    return Some(Failure::Lost("the broker does not answer the subscriptions".into()));
                }
                _ => {}
            }
        }
    }

    /// Passes on the answers that arrived together with the end of the connection.
    fn last_words(&self, opened: &mut Opened, failure: Failure) -> Failure {
        for event in opened.event_loop.state.events.drain(..) {
            if let Polled::Incoming(Packet::PubAck(ack)) = event {
                self.with_window(|window| window.answered(ack));
            }
        }
        failure
    }

    fn with_window(&self, work: impl FnOnce(&mut Window)) {
        self.shared.window().as_mut().map(work);
    }

    fn go_online(&mut self, Opened { client, terms, will_refused, .. }: &Opened, sub_ack: Option<SubAck>) {
        let had_session = std::mem::replace(&mut self.has_subscribed, true);
        let connected =
            Connected { will_refused: *will_refused, ..terms.judge(&self.options, had_session, sub_ack) };
        self.shared.set_window(Some(Window::new(client.clone(), self.options.window, terms)));
        _ = self.events.try_send(Event::Connected(connected));
    }
}
