//! The parts of the broker. Each keeps its state to itself.

use roost_acl::Directory;
use roost_acl::Role;
use roost_proto::LoginName;
use roost_store::clock::Clock;
use std::fmt;
use tokio::sync::watch;

use crate::mqtt::{
    delivery::{Connections, Fetched, Losses, Postponed, Sender, Waiters},
    gate::{Gate, Review},
    limits::Limits,
    log::Log,
    metrics::Metrics,
    policy::{Policy, Treatment},
    publication::Publication,
    retained::Retained,
    session::{Sessions, Subscriptions, Targets},
    shares::{Account, Charge, Rank, Resource, Shares},
    store::{Fetcher, Store},
    sys::Figures,
    wills::Wills,
};

pub(super) struct Parts {
    pub(super) limits: Limits,
    pub(super) clock: Clock,
    pub(super) policy: Box<dyn Policy>,
    pub(super) gate: Gate,
    /// While the stored queues are being held to new rules.
    pub(super) review: Option<Review>,
    pub(super) shares: Shares,
    pub(super) sessions: Sessions,
    pub(super) subscriptions: Subscriptions,
    pub(super) targets: Targets,
    pub(super) retained: Retained,
    pub(super) wills: Wills,
    pub(super) figures: Figures,
    pub(super) store: Store,
    /// For what each login has put into the store's open batch.
    pub(super) batch_charges: Vec<Charge>,
    pub(super) fetcher: Fetcher<Fetched>,
    pub(super) losses: Losses,
    pub(super) connections: Connections,
    pub(super) postponed: Postponed,
    pub(super) waiters: Waiters,
    pub(super) log: Log,
    /// Wills and notices, published as soon as the step that caused them is over.
    pub(super) own_publications: Vec<Publication>,
}

impl Parts {
    pub(super) fn new(
        limits: Limits,
        directory: watch::Sender<Directory>,
        policy: Box<dyn Policy>,
        store: Store,
        fetcher: Fetcher<Fetched>,
        clock: Clock,
    ) -> Self {
        Self {
            review: None,
            shares: Shares::new(&limits),
            batch_charges: Vec::new(),
            fetcher,
            losses: Losses::new(&limits),
            limits,
            policy,
            gate: Gate::new(directory, limits),
            sessions: Sessions::default(),
            subscriptions: Subscriptions::default(),
            targets: Targets::default(),
            retained: Retained::default(),
            wills: Wills::new(),
            figures: Figures::new(clock.now().uptime()),
            store,
            connections: Connections::new(clock.now()),
            postponed: Postponed::default(),
            waiters: Waiters::default(),
            log: Log::new(),
            own_publications: Vec::new(),
            clock,
        }
    }

    #[inline]
    pub(super) fn sender(&mut self) -> Sender<'_> {
        Sender {
            sessions: &mut self.sessions,
            connections: &mut self.connections,
            store: &mut self.store,
            log: &mut self.log,
            fetcher: &self.fetcher,
            losses: &mut self.losses,
            limits: &self.limits,
            now: self.clock.now(),
        }
    }

    /// A login's account, with the rank that this role gives it.
    pub(super) fn account_of(&mut self, login: &LoginName, role: &Role) -> Account {
        let account = self.shares.account(login);
        account.set_rank(match self.policy.treatment(login, role) {
            Treatment::Witness => Rank::Unlimited,
            _ if self.policy.is_admin(login, role) => Rank::Admin,
            _ => Rank::Ordinary,
        });
        account
    }

    pub(super) fn treatment_of(&self, login: &LoginName) -> Treatment {
        self.policy
            .treatment(login, &self.gate.role_of(login).unwrap_or_default())
    }

    pub(super) fn complain(&mut self, line: fmt::Arguments<'_>) {
        self.log.complain(self.clock.now(), line);
    }

    pub(super) fn update_figures(&mut self) {
        self.figures
            .update(self.metrics(), self.clock.now().uptime());
    }

    pub(super) fn metrics(&self) -> Metrics {
        Metrics {
            connections: self.shares.total(Resource::Connections),
            sessions: self.sessions.len(),
            subscriptions: self.shares.total(Resource::Subscriptions),
            queued_messages: self
                .sessions
                .iter()
                .map(|(_, session)| session.queue().len())
                .sum(),
            stored_queue_bytes: self.shares.total(Resource::Store),
            retained_messages: self.retained.len(),
            is_store_failing: self.store.failing().is_some(),
            totals: self.log.totals(),
            denials: self.gate.denials_total(),
            commits: self.store.commits_ended(),
        }
    }
}
