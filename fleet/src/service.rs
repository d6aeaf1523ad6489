//! The running service: its shared state, and the loop that hands each message to the part that wants it.

use std::{
    path::Path,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::{Result, anyhow};
use roost_acl::Directory;
use roost_auth::password::Verifier;
use roost_client::{Client, Event, Events, Incoming, Message, Options, Profile};
use roost_host::report::{self, Hinted};
use roost_proto::{
    Name, Topic,
    needs::{self, Component},
    topic, verbs,
};
use roost_store::{
    clock::{self, Clock, Now, Reading},
    db::{self, Db, Format},
};
use tokio::{
    sync::{Semaphore, mpsc, watch},
    task::JoinSet,
};

use crate::{
    Broker, Config, Retention,
    history::{self, History, Pruner},
    roster::Roster,
    web,
};

/// The store's name in the data directory.
pub const FILE: &str = "fleet.db";

const FORMAT: Format = Format {
    application: *b"RstF",
    migrations: &[include_str!("1.sql"), include_str!("2.sql")],
    page_bytes: 4_096,
    recovery: "put back fleet.db from a backup (docs/operations.md); or move it away, to start without the history, tags, tokens and courier keys",
};

/// How many messages one commit of the history can take.
pub(crate) const WINDOW: u16 = 1_024;
/// Requests past this many at once are refused.
const MAX_REQUESTS: usize = 4_096;
/// Past this many refusals on their way, further requests go unanswered.
const MAX_REFUSALS: usize = 16_384;
/// After this, the history counts as behind.
const SYNC_PATIENCE: Duration = Duration::from_secs(5);

/// The service cannot do its work at present. Unlike a refusal, that says nothing about what was asked.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Unavailable(pub(crate) &'static str);

/// Makes the history in a backup know that it is one, even if it is later written over the original.
pub fn mark_as_copy(data: &Path) -> Result<()> {
    db::open(&data.join(FILE), FORMAT)?.execute_batch("UPDATE store SET identity = 'a backup'")?;
    Ok(())
}

#[derive(Debug)]
pub(crate) struct Service {
    pub(crate) client: Client,
    pub(crate) db: Db,
    pub(crate) directory: watch::Receiver<Directory>,
    pub(crate) broker: Option<Arc<dyn Broker>>,
    pub(crate) verifier: Arc<Verifier>,
    pub(crate) retention: Retention,
    clock: Mutex<Clock>,
    roster: Mutex<Roster>,
    /// Held while logins, tokens or stored boxes change.
    pub(crate) changing: tokio::sync::Mutex<()>,
    /// Grows whenever the history changes.
    pub(crate) history_version: AtomicU64,
    /// Why the history cannot be written at present.
    pub(crate) problem: Mutex<Option<String>>,
    /// Tells this process's markers from those that an earlier one left in the queue.
    instance: String,
    markers_sent: AtomicU64,
    markers_seen: watch::Sender<u64>,
}

/// The fleet service, running on the runtime that started it. Dropping it stops it.
#[derive(Debug)]
pub struct Fleet {
    service: Arc<Service>,
    tasks: tokio::sync::Mutex<JoinSet<()>>,
    started: usize,
}

impl Fleet {
    pub async fn start(
        Config { data, profile, directory, broker, web, verifier, retention, was_copied }: Config,
    ) -> Result<Self> {
        let path = data.join(FILE);
        let has_boxes = {
            let directory = directory.borrow();
            directory
                .logins
                .keys()
                .any(|login| directory.role_of(login).is_none_or(|role| role.takes_commands()))
        };
        let is_suspect = broker.is_some() && if path.try_exists()? { was_copied } else { has_boxes };
        let db = Db::open(&path, FORMAT)?;
        let clock = db.call(|db| Ok(db::load_clock(db)?)).await?;
        let watched = directory.clone();
        let roster = db.call(move |db| Roster::load(db, watched)).await?;
        let (client, events) =
            Client::start(Options { window: WINDOW, ..Options::of(Component::Fleet, profile.clone()) })?;
        let service = Arc::new(Service {
            client,
            db,
            directory,
            broker,
            verifier,
            retention,
            clock: Mutex::new(clock),
            roster: Mutex::new(roster),
            changing: tokio::sync::Mutex::default(),
            history_version: AtomicU64::new(0),
            problem: Mutex::default(),
            instance: roost_proto::random_id(),
            markers_sent: AtomicU64::new(0),
            markers_seen: watch::Sender::new(0),
        });
        let identity = history::identity_of(&path)?;
        if service.commit(move |history| history::note_origin(history, &identity, is_suspect)).await? {
            tracing::warn!(
                "{} is a copy or is new, so only a box can say that one of its commands never ran",
                path.display()
            );
        }
        service.share_deadlines(None).await?;
        // Several windows, since those of earlier connections may still be waiting for a disk that has failed.
        let (to_recorder, for_recorder) = mpsc::channel(16 * usize::from(WINDOW));
        let mut tasks = JoinSet::new();
        tasks.spawn(service.clone().listen(events, to_recorder, profile));
        tasks.spawn(service.clone().record(for_recorder));
        tasks.spawn(service.clone().watch_boxes());
        tasks.spawn(service.clone().tidy());
        tasks.spawn(service.clone().keep_reconciling());
        web.into_iter().for_each(|listener| _ = tasks.spawn(web::serve(service.clone(), listener)));
        Ok(Self { service, started: tasks.len(), tasks: tasks.into() })
    }

    /// Returns once the service is connected and subscribed.
    pub async fn connected(&self) {
        self.service.client.connected().await;
    }

    /// Returns only if a part of the service has died of a bug.
    pub async fn died(&self) {
        self.tasks.lock().await.join_next().await;
    }

    /// Stores when each box was last heard, and disconnects.
    pub async fn stop(self) -> Result<()> {
        let mut tasks = self.tasks.into_inner();
        let whole = tasks.len() == self.started;
        // Another broker would go on accepting requests for this session, and their askers would wait in vain.
        if self.service.broker.is_none() {
            let interests = Component::Fleet.subscriptions(&Name::fleet());
            interests
                .iter()
                .filter(|it| !it.confirmed)
                .for_each(|it| self.service.client.unsubscribe(&it.filter));
            // A broker works through a connection in order, so this returns after they have taken effect.
            _ = self.service.sync().await;
        }
        self.service.client.disconnect().await;
        tasks.shutdown().await;
        anyhow::ensure!(whole, "the fleet service has hit a bug");
        self.service.roster().note_last_heard();
        self.service.save_boxes().await
    }
}

impl Service {
    /// The boxes, brought up to date with the logins.
    pub(crate) fn roster(&self) -> MutexGuard<'_, Roster> {
        let mut roster = self.roster.lock().expect("not poisoned");
        roster.follow_logins(self.broker.is_some(), || self.now().stamp());
        roster
    }

    pub(crate) fn now(&self) -> Now {
        let mut clock = self.clock.lock().expect("not poisoned");
        clock.advance(clock::uptime_ms());
        clock.now().clone()
    }

    /// Weighs the wall clock. The next commit stores what has changed.
    pub(crate) fn tend_clock(&self) {
        self.clock.lock().expect("not poisoned").tend(Reading::take());
    }

    pub(crate) async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(History<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let now = self.now();
        self.db.call(move |db| work(History { db, now: &now })).await
    }

    /// One transaction, which also stores the boot that its stamps refer to.
    pub(crate) async fn commit<T: Send + 'static>(
        &self,
        work: impl FnOnce(History<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let now = self.now();
        let transaction = move |db: &rusqlite::Connection| {
            db::save_boot(db, now.boot())?;
            work(History { db, now: &now })
        };
        self.db.commit(transaction).await
    }

    /// The embedded broker, for something that needs it.
    pub(crate) fn broker(&self, wanted: &str) -> Result<&dyn Broker> {
        let missing = || anyhow!("{wanted} needs Roost's own broker, and the fleet service runs on another");
        self.broker
            .as_deref()
            .ok_or_else(missing)
            .hint("use that broker's own tools; docs/other-brokers.md has the steps")
    }

    async fn listen(self: Arc<Self>, mut events: Events, recorder: mpsc::Sender<Incoming>, profile: Profile) {
        let (requests, mut last_failure) = (Arc::new(Semaphore::new(MAX_REQUESTS + MAX_REFUSALS)), None);
        while let Some(event) = events.next().await {
            let incoming = match event {
                Event::Message(incoming) => incoming,
                Event::Connected(connected) => {
                    last_failure = None;
                    connected.log();
                    self.roster().announce_all();
                    continue;
                }
                Event::Disconnected(failure) => {
                    if last_failure.replace(failure.clone()).as_ref() != Some(&failure) {
                        tracing::warn!("fleet service: {}", report::line(&failure.explain(&profile)));
                    }
                    continue;
                }
            };
            let message = &incoming.message;
            let is_history = match Topic::parse(&message.topic) {
                Some(Topic::Heartbeat(name)) => {
                    self.on_heartbeat(&name, message);
                    false
                }
                Some(Topic::Request { verb, sender }) => {
                    if &*verb != verbs::SYNC
                        && !message.retain
                        && let Ok(permit) = requests.clone().try_acquire_owned()
                    {
                        let (service, message) = (self.clone(), message.clone());
                        let busy = requests.available_permits() < MAX_REFUSALS;
                        tokio::spawn(async move {
                            service.answer(&verb, sender, message, busy).await;
                            drop(permit);
                        });
                    }
                    false
                }
                None if message.topic == topic::HOME_ASSISTANT_STATUS && message.payload == "online" => {
                    let mut roster = self.roster();
                    // On RabbitMQ, a subscription with a wildcard gets no retained message.
                    if self.broker.is_none() {
                        roster.announce_all();
                    }
                    roster.revisit_ghosts();
                    false
                }
                other => other.is_some(),
            };
            // The recorder acknowledges everything, which keeps acknowledgements in their order.
            if (is_history || incoming.receipt.is_some()) && recorder.try_send(incoming).is_err() {
                self.client.reconnect();
            }
        }
        std::future::pending().await
    }

    /// Returns once the history has all that the broker had accepted before the call.
    pub(crate) async fn sync(&self) -> Result<(), Unavailable> {
        let marker = self.markers_sent.fetch_add(1, Ordering::Relaxed) + 1;
        let message = Message {
            expiry: Some(SYNC_PATIENCE),
            ..Message::new(needs::sync_topic(), format!("{} {marker}", self.instance))
        };
        let round_trip = async {
            self.client.publish(message).await.ok()?;
            self.markers_seen.subscribe().wait_for(|seen| *seen >= marker).await.ok().map(drop)
        };
        let returned = tokio::time::timeout(SYNC_PATIENCE, round_trip).await;
        returned.ok().flatten().ok_or(Unavailable("the job history is behind the broker"))
    }

    pub(crate) fn on_marker(&self, payload: &[u8]) {
        let marker = str::from_utf8(payload)
            .ok()
            .and_then(|text| text.strip_prefix(&self.instance)?.trim().parse().ok());
        marker
            .into_iter()
            .for_each(|marker| self.markers_seen.send_modify(|seen| *seen = u64::max(*seen, marker)));
    }

    /// Prunes what has aged out. It writes nothing if there is nothing.
    async fn tidy(self: Arc<Self>) {
        let mut pruner = Pruner::default();
        loop {
            if let Err(error) = self.prune_history(&mut pruner).await.and(self.prune_tokens().await) {
                tracing::debug!("cannot prune: {}", report::line(&error));
            }
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
    }
}
