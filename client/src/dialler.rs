//! Making one connection after another.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use rustls::ClientConfig;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep},
};

use crate::{
    Address, Connected, Event, Failure, Options, backoff::Backoff, connection::Connection,
    dial::Dial, link::Link,
};

/// Where a broker gives each login one client id, passing clients of a login evict each other. They take turns this long.
const LONGEST_TURN: Duration = Duration::from_millis(1_500);

/// How far the present connection has got.
#[derive(Debug, Default)]
pub(crate) struct Progress {
    /// From the CONNACK on. On a slow link, a backlog comes between that and the SUBACK.
    pub(crate) link: Option<Arc<Link>>,
    pub(crate) address: Option<Address>,
    pub(crate) is_subscribed: bool,
}

/// What the dialler and the program's handles share.
#[derive(Debug, Default)]
pub(crate) struct Shared {
    pub(crate) progress: watch::Sender<Progress>,
    pub(crate) stopped: AtomicBool,
}

impl Shared {
    fn end_connection(&self) -> Progress {
        let ended = self.progress.send_replace(Progress::default());
        if let Some(link) = &ended.link {
            link.end();
        }
        ended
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
        Self {
            options,
            client_id,
            tls,
            shared,
            events,
            has_subscribed: false,
        }
    }

    pub(crate) async fn run(mut self) {
        let events = self.events.clone();
        tokio::select! {
            () = self.keep_connected() => {}
            () = events.closed() => {}
        }
        self.shared.end_connection();
    }

    async fn keep_connected(&mut self) {
        let mut backoff = Backoff::new();
        while !self.shared.stopped.load(Ordering::Relaxed) {
            let (failure, pause) = match self.connect_to_any().await {
                Ok(connection) => {
                    let since = Instant::now();
                    let Err(failure) = self.converse(connection).await else {
                        continue;
                    };
                    let pause = backoff.pause_after(since.elapsed());
                    let turn = LONGEST_TURN.mul_f64(0.5 + fastrand::f64() / 2.0);
                    (
                        failure,
                        if self.options.persistent {
                            pause
                        } else {
                            pause.min(turn)
                        },
                    )
                }
                Err(failure) => (failure, backoff.pause_after(Duration::ZERO)),
            };
            _ = self.events.send(Event::Disconnected(failure)).await;
            sleep(pause).await;
        }
    }

    /// Tries each address. The one that works stays first.
    async fn connect_to_any(&mut self) -> Result<Connection, Failure> {
        let mut most_telling = Failure::Unreachable(String::new());
        for _ in 0..self.options.profile.addresses.len() {
            let address = &self.options.profile.addresses[0];
            let dial = Dial {
                options: &self.options,
                client_id: &self.client_id,
                tls: self.tls.as_ref(),
                with_will: true,
            };
            let connected = match dial.connect(address).await {
                Err(Failure::NotAuthorized) if self.options.will.is_some() => {
                    Dial {
                        with_will: false,
                        ..dial
                    }
                    .connect(address)
                    .await
                }
                other => other,
            };
            match connected {
                Ok(connection) => return Ok(connection),
                Err(failure) => most_telling = most_telling.max(failure),
            }
            self.options.profile.addresses.rotate_left(1);
        }
        Err(most_telling)
    }

    async fn converse(&mut self, connection: Connection) -> Result<(), Failure> {
        let link = connection.link.clone();
        let will_refused = connection.will_refused;
        let address = self.options.profile.addresses.first().cloned();
        self.shared.progress.send_replace(Progress {
            link: Some(link.clone()),
            address,
            is_subscribed: false,
        });
        let on_subscribed = |sub_ack| {
            let had_session = std::mem::replace(&mut self.has_subscribed, true);
            let connected = Connected {
                will_refused,
                ..link.granted.judge(&self.options, had_session, sub_ack)
            };
            self.shared
                .progress
                .send_modify(|progress| progress.is_subscribed = true);
            _ = self.events.try_send(Event::Connected(connected));
        };
        let outcome = connection
            .converse(&self.options, &self.events, on_subscribed)
            .await;
        if self.shared.end_connection().is_subscribed {
            return outcome;
        }
        // A cluster's node that is cut off from the others may let clients in and serve none.
        self.options.profile.addresses.rotate_left(1);
        outcome.map_err(Failure::before_subscribing)
    }
}
