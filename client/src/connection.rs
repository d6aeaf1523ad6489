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

use roost_proto::needs::Interest;
use rumqttc::{
    NetworkOptions, Outgoing, TlsConfiguration, Transport,
    v5::{
        AsyncClient, Event as Polled, EventLoop, MqttOptions,
        mqttbytes::{
            QoS,
            v5::{ConnAck, Filter, Packet, RetainForwardRule, SubAck, SubscribeReasonCode},
        },
    },
};
use rustls::ClientConfig;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, timeout},
};

use crate::{Address, Connected, Event, Failure, Incoming, Options, backoff::Backoff, window::Window};

/// Four times the broker's default limit, so that the broker never has to skip a message.
const MAX_INCOMING_BYTES: u32 = 8 * 1024 * 1024;
/// Room for the largest message that an agent sends: two full outputs in CBOR.
const NEEDED_PACKET_BYTES: u32 = 300 * 1024;
/// rumqttc's queue of requests. It allocates only what is used.
const REQUEST_BACKLOG: usize = 65_536;
/// Enough for a login that the broker is slowing down.
const CONNECT_TIMEOUT_S: u64 = 8;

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
}

struct Opened {
    client: AsyncClient,
    event_loop: EventLoop,
    ack: ConnAck,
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
        Self { options, client_id, tls, shared, events }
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
            let (failure, lasted) = match self.open_any().await {
                Ok(opened) => {
                    let since = Instant::now();
                    (self.converse(opened).await, since.elapsed())
                }
                Err(failure) => (Some(failure), Duration::ZERO),
            };
            self.shared.set_window(None);
            if let Some(failure) = failure {
                _ = self.events.send(Event::Disconnected(failure)).await;
                sleep(backoff.pause_after(lasted)).await;
            }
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
        let mut network = NetworkOptions::new();
        network.set_tcp_nodelay(true);
        let mut options = MqttOptions::new(&self.client_id, &address.host, address.port);
        options
            .set_credentials(profile.name.to_string(), &profile.password.0)
            .set_clean_start(!persistent)
            .set_session_expiry_interval(persistent.then_some(u32::MAX))
            .set_keep_alive(*keep_alive.max(&Duration::from_secs(5)))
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
                Ok(Opened { client, event_loop, ack, will_refused: without_will })
            }
            _ => Err(Failure::Lost("the broker sent no CONNACK".into())),
        }
    }

    /// Subscribes, then carries messages until the connection ends. `None` if this side ended it.
    async fn converse(&self, mut opened: Opened) -> Option<Failure> {
        // With the retain flag preserved, a reader can tell a retained command even when it arrives live.
        let filters =
            self.options.subscriptions.iter().map(|Interest { filter, confirmed, no_local }| Filter {
                nolocal: *no_local,
                preserve_retain: true,
                retain_forward_rule: RetainForwardRule::Never,
                ..Filter::new(filter, if *confirmed { QoS::AtLeastOnce } else { QoS::AtMostOnce })
            });
        if self.options.subscriptions.is_empty() {
            self.go_online(&opened, None);
        } else if opened.client.try_subscribe_many(filters).is_err() {
            return Some(Failure::Lost("a subscription is not a topic filter".into()));
        }
        // rumqttc pings at each keep-alive, so it is this silent only when a write has stalled.
        let patience = opened.event_loop.options.keep_alive() * 5 / 2;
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

    fn go_online(&self, opened: &Opened, sub_ack: Option<SubAck>) {
        let granted = opened.ack.properties.as_ref();
        let max_packet = granted.and_then(|granted| granted.max_packet_size).unwrap_or(u32::MAX);
        let limit =
            granted.and_then(|granted| granted.receive_max).unwrap_or(u16::MAX).min(self.options.window);
        let mut connected = Connected { will_refused: opened.will_refused, ..Connected::default() };
        if let Some(seconds) = granted.and_then(|granted| granted.session_expiry_interval)
            && self.options.persistent
            && seconds != u32::MAX
        {
            connected.warnings.push(format!(
                "the broker keeps this session for only {seconds} s; what is queued for longer is lost"
            ));
        }
        if max_packet < NEEDED_PACKET_BYTES {
            connected.warnings.push(format!(
                "the broker takes packets of only {max_packet} bytes; long output will be left out"
            ));
        }
        if granted.is_some_and(|granted| granted.max_qos == Some(0)) {
            connected
                .warnings
                .push("the broker has no QoS 1, so it can neither queue nor confirm a command".into());
        }
        if let Some(SubAck { return_codes, properties, .. }) = sub_ack {
            let reason = properties.and_then(|properties| properties.reason_string);
            for (Interest { filter, confirmed, .. }, code) in
                self.options.subscriptions.iter().zip(return_codes)
            {
                match code {
                    SubscribeReasonCode::Success(QoS::AtMostOnce) if *confirmed => {
                        connected.warnings.push(format!(
                            "the broker delivers {filter} at QoS 0 only, so messages can be lost"
                        ));
                    }
                    SubscribeReasonCode::Success(_) => {}
                    code => connected
                        .refused
                        .push((filter.clone(), reason.clone().unwrap_or(format!("{code:?}")))),
                }
            }
        }
        self.shared.set_window(Some(Window::new(opened.client.clone(), limit, max_packet as usize)));
        _ = self.events.try_send(Event::Connected(connected));
    }
}
