//! The parts of the broker. Each keeps its state to itself.

use std::{fmt, path::Path, sync::Arc};

use anyhow::Result;
use roost_acl::Directory;
use roost_proto::Name;
use roost_store::clock::Clock;
use tokio::sync::{Notify, watch};

use crate::mqtt::{
    delivery::{Connections, Postponed, Sender, Waiters},
    gate::Gate,
    limits::Limits,
    log::Log,
    metrics::Metrics,
    policy::{Policy, Treatment},
    publication::Publication,
    retained::Retained,
    session::{Room, Sessions, Subscriptions, Targets},
    store::Store,
};

pub(super) struct Parts {
    pub(super) limits: Limits,
    pub(super) clock: Clock,
    pub(super) policy: Box<dyn Policy>,
    pub(super) gate: Gate,
    pub(super) sessions: Sessions,
    pub(super) subscriptions: Subscriptions,
    pub(super) targets: Targets,
    pub(super) retained: Retained,
    pub(super) store: Store,
    pub(super) connections: Connections,
    pub(super) postponed: Postponed,
    pub(super) waiters: Waiters,
    pub(super) log: Log,
    /// Wills and notices, published as soon as the step that caused them is over.
    pub(super) own_publications: Vec<Publication>,
}

impl Parts {
    pub(super) fn open(
        data: &Path,
        limits: Limits,
        directory: watch::Sender<Directory>,
        policy: Box<dyn Policy>,
        store_news: Arc<Notify>,
    ) -> Result<Self> {
        let (store, clock) = Store::open(data, store_news)?;
        Ok(Self {
            limits,
            policy,
            gate: Gate::new(directory, limits),
            sessions: Sessions::default(),
            subscriptions: Subscriptions::default(),
            targets: Targets::default(),
            retained: Retained::default(),
            store,
            connections: Connections::new(clock.now()),
            postponed: Postponed::default(),
            waiters: Waiters::default(),
            log: Log::new(),
            own_publications: Vec::new(),
            clock,
        })
    }

    #[inline]
    pub(super) fn sender(&mut self) -> Sender<'_> {
        Sender {
            sessions: &mut self.sessions,
            connections: &mut self.connections,
            store: &mut self.store,
            log: &mut self.log,
            policy: &*self.policy,
            notices: &mut self.own_publications,
            limits: &self.limits,
            now: self.clock.now(),
        }
    }

    pub(super) fn room(&self) -> Room<'_> {
        Room {
            limits: &self.limits,
            stored_bytes: self.store.queued_bytes(),
        }
    }

    pub(super) fn treatment_of(&self, login: &Name) -> Treatment {
        self.policy
            .treatment(login, &self.gate.role_of(login).unwrap_or_default())
    }

    pub(super) fn complain(&mut self, line: fmt::Arguments<'_>) {
        self.log.complain(self.clock.now(), line);
    }

    pub(super) fn metrics(&self) -> Metrics {
        let totals = self.log.totals();
        Metrics {
            connections: self.sessions.connected(),
            sessions: self.sessions.len(),
            subscriptions: self.subscriptions.len(),
            queued_messages: self
                .sessions
                .iter()
                .map(|(_, session)| session.queue().len())
                .sum(),
            stored_queue_bytes: self.store.queued_bytes(),
            retained_messages: self.retained.len(),
            is_store_failing: self.store.failing().is_some(),
            received: totals.received,
            delivered: totals.delivered,
            dropped: totals.dropped,
            denials: self.gate.denials_total(),
            commits: self.store.commits_ended(),
        }
    }
}
