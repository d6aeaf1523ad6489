//! Starting, reloading and stopping an agent.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use roost_client::{Awaited, Client, Options, Profile};
use roost_host::files::Lock;
use roost_proto::{Name, Vital, needs::Component};
use tokio::{
    sync::{Mutex, mpsc, oneshot, watch},
    task::{JoinHandle, JoinSet},
};

use crate::{
    Config,
    dispatcher::{Dispatcher, Link},
    errand::Errands,
    heartbeat::heart::{Health, Heart},
    intake::courier,
    journal::Journal,
    upgrade::Candidate,
};

/// How many commands the broker sends ahead, which is also how many one fsync can take.
const WINDOW: u16 = 64;

/// What an errand needs of the program around the agent. Only a config that has [`Places::owner`](crate::Places) leads to one.
#[derive(Debug)]
pub enum Request {
    /// Load the config, [pass it on](Agent::reload), and then say so, or why not.
    Reload(oneshot::Sender<Result<(), String>>),
    /// Stop the agent, and make the [attempt](crate::upgrade::attempt).
    Upgrade(Candidate),
}

/// A running agent, on the runtime that started it.
#[derive(Debug)]
pub struct Agent {
    heart: Heart,
    config: watch::Sender<Arc<Config>>,
    health: watch::Receiver<Health>,
    client: Client,
    stop: oneshot::Sender<()>,
    dispatcher: JoinHandle<Option<Link>>,
    helpers: JoinSet<()>,
    requests: Mutex<mpsc::Receiver<Request>>,
    _lock: Lock,
}

impl Agent {
    /// Opens the journal and starts dialling. It does not wait for the broker.
    pub async fn start(data: &Path, profile: Profile, config: Config) -> Result<Self> {
        let lock = Lock::take(data, "agent")?;
        let journal = Journal::open(data).await?;
        let name = profile.name.clone();
        let heart = Heart {
            name: name.clone(),
            journal: journal.id.clone(),
            instance: roost_proto::random_id(),
        };
        let will = Some(heart.farewell(Vital::Lost, &config));
        let (client, events) = Client::start(Options {
            will,
            window: WINDOW,
            ..Options::of(Component::Agent, profile.clone())
        })?;
        let config = watch::Sender::new(Arc::new(config));
        let health = watch::Sender::new(Health::default());

        let mut helpers = JoinSet::new();
        let board = watch::Sender::default();
        helpers.spawn(heart.clone().keep_beating(
            client.clone(),
            config.subscribe(),
            health.subscribe(),
            board.subscribe(),
        ));
        helpers.spawn(crate::sensors::keep_measuring(config.subscribe(), board));
        helpers.spawn(courier::watch_for_drives(
            data.to_owned(),
            name.clone(),
            journal.clone(),
            config.subscribe(),
            health.clone(),
        ));
        let (stop, stopped) = oneshot::channel();
        let (request, requests) = mpsc::channel(1);
        let errands = Errands {
            agent: name.clone(),
            awaited: Awaited::new(client.clone()),
            requests: request,
            paths: Default::default(),
        };
        let dispatcher = Dispatcher::new(
            name,
            journal,
            config.subscribe(),
            health.clone(),
            Some(Link {
                client: client.clone(),
                events,
                profile,
                errands,
            }),
        );
        let dispatcher = tokio::spawn(dispatcher.run(async {
            _ = stopped.await;
            Some(Duration::MAX)
        }));
        Ok(Self {
            heart,
            config,
            health: health.subscribe(),
            client,
            stop,
            dispatcher,
            helpers,
            requests: requests.into(),
            _lock: lock,
        })
    }

    /// Takes a new config's actions, heartbeat and courier. Running actions go on as they were started.
    pub fn reload(&self, config: Config) {
        self.config.send_replace(Arc::new(config));
    }

    /// Safe to cancel.
    pub async fn next_request(&self) -> Option<Request> {
        self.requests.lock().await.recv().await
    }

    /// Whether the broker has let it in, at present.
    pub fn is_admitted(&self) -> bool {
        self.client.is_admitted()
    }

    /// What the broker has said that the box is called now. It is not let in under its old name.
    pub fn new_name(&self) -> Option<Name> {
        self.health.borrow().new_name.clone()
    }

    /// Whether no action is running.
    pub fn is_idle(&self) -> bool {
        self.health.borrow().running == 0
    }

    /// Whether a part of the agent has died of a bug.
    pub fn has_died(&self) -> bool {
        self.dispatcher.is_finished()
    }

    /// Waits up to ten seconds for running actions, then says `stopped` and disconnects. The next agent takes them over.
    pub async fn stop(mut self) -> Result<()> {
        drop(self.stop);
        let link = self.dispatcher.await.context("the agent has hit a bug")?;
        self.helpers.shutdown().await;
        if let Some(Link { client, .. }) = &link {
            let goodbye =
                client.publish(self.heart.farewell(Vital::Stopped, &self.config.borrow()));
            _ = tokio::time::timeout(Duration::from_secs(2), goodbye).await;
            client.disconnect().await;
        }
        Ok(())
    }
}
