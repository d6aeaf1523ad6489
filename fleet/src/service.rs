//! Starting the parts and their tasks, and stopping them.

use std::{fmt, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use roost_client::{Client, Options};
use roost_host::report;
use roost_proto::{Name, needs::Component};
use tokio::{sync::Mutex, task::JoinSet};

use crate::{
    boxes,
    config::{Config, Retention},
    files::{Spool, keep_sweeping},
    home_assistant::Announcer,
    inbox,
    jobs::{self, Origin, Pruner, Reconciler, Recorder},
    link::{Link, WINDOW},
    parts::Parts,
    store::Store,
    web,
};

const TIDY_INTERVAL: Duration = Duration::from_secs(5);
/// After so many commits to the history, it is pruned without waiting for the interval.
const BUSY_COMMITS: u64 = 20;

/// The fleet service, running on the runtime that started it. Dropping it stops it.
pub struct Fleet {
    parts: Arc<Parts>,
    tasks: Mutex<JoinSet<()>>,
    started: usize,
}

impl fmt::Debug for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fleet").finish_non_exhaustive()
    }
}

impl Fleet {
    pub async fn start(config: Config) -> Result<Self> {
        let origin = Origin::of(&config)?;
        let Config {
            data,
            profile,
            directory,
            broker,
            web,
            verifier,
            retention,
            files,
            ..
        } = config;
        let store = Store::open(&data).await?;
        origin.note(&store).await?;
        let (client, events) = Client::start(Options {
            window: WINDOW,
            ..Options::of(Component::Fleet, profile.clone())
        })?;
        let (to_recorder, for_recorder) = jobs::recorder_channel();
        let parts = Arc::new(
            Parts::load(
                Link::new(client, directory, broker),
                store,
                Spool::load(&data, files)?,
                to_recorder.clone(),
            )
            .await?,
        );

        let Parts {
            link,
            store,
            boxes,
            jobs,
            ..
        } = &*parts;
        let announcer = Arc::new(Announcer::new(link.clone(), store.clone(), boxes.clone()));
        let mut tasks = JoinSet::new();
        tasks.spawn(inbox::listen(
            parts.clone(),
            announcer.clone(),
            events,
            to_recorder,
            profile,
        ));
        tasks.spawn(
            Recorder::new(link.clone(), store.clone(), boxes.clone(), jobs.clone())
                .run(for_recorder),
        );
        tasks.spawn(Reconciler::new(store.clone(), boxes.clone(), jobs.clone()).run());
        tasks.spawn(boxes::keep_time(link.clone(), store.clone(), boxes.clone()));
        tasks.spawn(boxes.clone().keep_saving());
        tasks.spawn(announcer.run());
        tasks.spawn(keep_sweeping(
            parts.spool.clone(),
            link.clone(),
            jobs.clone(),
        ));
        tasks.spawn(tidy(parts.clone(), retention));
        if !web.is_empty() {
            tasks.spawn(web::serve(parts.clone(), verifier, web));
        }
        Ok(Self {
            parts,
            started: tasks.len(),
            tasks: tasks.into(),
        })
    }

    /// Returns once the service is connected and subscribed.
    pub async fn connected(&self) {
        self.parts.link.client().connected().await;
    }

    /// Returns only if a part of the service has died of a bug.
    pub async fn died(&self) {
        self.tasks.lock().await.join_next().await;
    }

    /// Stores when each box was last heard, and disconnects.
    pub async fn stop(self) -> Result<()> {
        let Parts {
            link, boxes, jobs, ..
        } = &*self.parts;
        let mut tasks = self.tasks.into_inner();
        let is_whole = tasks.len() == self.started;
        // Another broker would go on accepting requests for this session, and their askers would wait in vain.
        if link.own_broker().is_none() {
            for interest in Component::Fleet
                .subscriptions(&Name::fleet())
                .iter()
                .filter(|it| !it.confirmed)
            {
                link.client().unsubscribe(&interest.filter);
            }
            // A broker works through a connection in order, so this returns after they have taken effect.
            _ = jobs.catch_up().await;
        }
        link.client().disconnect().await;
        tasks.shutdown().await;
        ensure!(is_whole, "the fleet service has hit a bug");
        boxes.roster().note_last_heard();
        boxes.save().await
    }
}

/// Prunes what has aged out. It writes nothing if there is nothing.
async fn tidy(parts: Arc<Parts>, retention: Retention) {
    let mut pruner = Pruner::new(retention);
    loop {
        for outcome in [
            parts.jobs.prune(&mut pruner).await,
            parts.enrolment.prune().await,
        ] {
            if let Err(error) = outcome {
                tracing::debug!("cannot prune: {}", report::line(&error));
            }
        }
        // A flood must not take the history far past its size meanwhile.
        let version = parts.jobs.version();
        for _ in 0..TIDY_INTERVAL.as_secs() {
            tokio::time::sleep(Duration::from_secs(1)).await;
            if parts.jobs.version() > version + BUSY_COMMITS {
                break;
            }
        }
    }
}
