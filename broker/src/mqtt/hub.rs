//! Wires the parts together, on one thread: an event and the time go in, and bytes for each connection come out.
//!
//! `parts.rs` lists the parts. Each other file here takes one kind of event through them, and has no state of its own.

mod close;
mod commit;
mod connect;
mod lifecycle;
mod parts;
mod publish;
mod receive;
mod restore;
mod revoke;
mod route;
mod subscribe;
mod tick;

use std::{path::Path, sync::Arc};

use anyhow::{Result, anyhow};
use rmqtt_codec::v5::Packet;
use roost_acl::{Directory, NewLogin, Rules};
use roost_proto::{Name, SecretHash};
use roost_store::clock::{Now, Reading};
use tokio::sync::{Notify, oneshot, watch};

use self::parts::Parts;
pub(super) use self::{connect::Applicant, tick::TICK};
use super::{
    delivery::Outbox,
    gate::{self, Denial},
    ids::ConnectionId,
    limits::Limits,
    message::Message,
    metrics::Metrics,
    policy::{Policy, Treatment},
    store::RowId,
    wire::{Code, Fault},
};

pub(crate) struct Hub {
    parts: Parts,
    ticks: u64,
}

/// What the sockets and the clock ask of it.
impl Hub {
    /// `store_news` is notified whenever a commit has ended.
    pub(super) fn open(
        data: &Path,
        limits: Limits,
        directory: watch::Sender<Directory>,
        policy: Box<dyn Policy>,
        store_news: Arc<Notify>,
    ) -> Result<Self> {
        let mut parts = Parts::open(data, limits, directory, policy, store_news)?;
        restore::restore(&mut parts)?;
        Ok(Self { parts, ticks: 0 })
    }

    pub(super) fn begin_step(&mut self, uptime_ms: i64) {
        self.parts.clock.advance(uptime_ms);
    }

    /// Does what the step has set off. True if the store has a batch to hand over.
    pub(super) fn end_step(&mut self) -> bool {
        route::publish_own(&mut self.parts);
        self.parts.waiters.check_drains(&self.parts.sessions);
        self.parts.store.reader().end_read();
        self.parts.store.is_due()
    }

    pub(super) fn credentials(&self, typed: &str) -> Option<(Name, SecretHash)> {
        self.parts.gate.directory().credentials(typed)
    }

    pub(super) fn is_witness(&self, login: &Name) -> bool {
        self.parts.treatment_of(login) == Treatment::Witness
    }

    pub(super) fn connect(&mut self, applicant: Applicant) -> Result<ConnectionId, Fault> {
        connect::connect(&mut self.parts, applicant)
    }

    /// Acts on the packets of one read, and on the fault that has ended its decoding.
    pub(super) fn receive(
        &mut self,
        id: ConnectionId,
        packets: &mut Vec<Packet>,
        decoded: Result<(), Fault>,
    ) {
        receive::receive(&mut self.parts, id, packets);
        if let Err(fault) = decoded {
            close::close(&mut self.parts, id, Some(fault));
        }
    }

    pub(super) fn wants_input(&mut self, id: ConnectionId) -> bool {
        receive::wants_input(&mut self.parts, id)
    }

    /// Part of a packet has arrived, or a socket that was full has taken more. Progress counts as life.
    pub(super) fn note_progress(&mut self, id: ConnectionId) {
        self.parts.connections[id].hear(self.parts.clock.now());
    }

    pub(super) fn is_open(&self, id: ConnectionId) -> bool {
        self.parts.connections[id].session().is_some()
    }

    pub(super) fn outbox(&mut self, id: ConnectionId) -> &mut Outbox {
        self.parts.connections[id].outbox_mut()
    }

    pub(super) fn has_backlog(&self, id: ConnectionId) -> bool {
        let Some(session) = self.parts.connections[id].session() else {
            return false;
        };
        let queue = self.parts.sessions[session].queue();
        queue.has_live() || !queue.is_clear()
    }

    /// Sends more to a connection that has read some.
    pub(super) fn refill(&mut self, id: ConnectionId) {
        receive::refill(&mut self.parts, id);
    }

    /// The client has hung up. What is still to be written stays in the outbox.
    pub(super) fn close(&mut self, id: ConnectionId) {
        close::close(&mut self.parts, id, None);
    }

    /// Forgets a connection whose task has ended.
    pub(super) fn remove(&mut self, id: ConnectionId) {
        self.close(id);
        self.parts.connections.remove(id);
    }

    pub(super) fn complain(&mut self, line: std::fmt::Arguments<'_>) {
        self.parts.complain(line);
    }

    pub(super) fn tend_store(&mut self) {
        commit::tend_store(&mut self.parts);
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        commit::flush(&mut self.parts).map_err(|fault| anyhow!(fault.reason))
    }

    pub(super) fn tick(&mut self, clocks: Reading) {
        self.ticks += 1;
        tick::tick(&mut self.parts, self.ticks, clocks);
    }

    /// Ends every connection and stores what is pending.
    pub(super) fn shut_down(&mut self) -> Result<()> {
        for id in self.parts.connections.ids() {
            close::close(
                &mut self.parts,
                id,
                Some(Fault::new(Code::ShuttingDown, "the broker is stopping")),
            );
        }
        for (_, session) in self.parts.sessions.iter_mut() {
            session.log_drops(self.parts.clock.now());
        }
        self.flush()
    }

    pub(super) fn has_unwritten(&self) -> bool {
        self.parts.connections.has_unwritten()
    }

    /// Answers once all that has been written so far is on disk, or cannot be.
    pub(super) fn when_saved(&mut self) -> oneshot::Receiver<Result<(), Fault>> {
        self.parts.waiters.await_commit(self.parts.store.barrier())
    }
}

/// What the rest of the program asks of it.
impl Hub {
    pub(crate) fn add_login(&mut self, login: &NewLogin) -> Result<()> {
        revoke::add_login(&mut self.parts, login)
    }

    pub(crate) fn check_roles_are_kept(&self, rules: &Rules) -> Result<()> {
        gate::check_roles_are_kept(&self.parts.gate.directory(), rules)
    }

    pub(crate) fn remove_login(&mut self, name: &Name) -> Result<()> {
        revoke::remove_login(&mut self.parts, name)
    }

    pub(crate) fn set_rules(&mut self, rules: Rules) -> Result<()> {
        revoke::set_rules(&mut self.parts, rules)
    }

    /// Takes the addressed messages that the test picks out of a login's queues, if they have never been sent.
    pub(crate) fn withdraw(&mut self, login: &Name, pick: impl Fn(&Message) -> bool) {
        revoke::withdraw(&mut self.parts, login, pick);
    }

    /// The stored messages that wait for a login, and have never been sent.
    pub(crate) fn unsent_rows(&self, login: &Name) -> Vec<RowId> {
        let sessions = &self.parts.sessions;
        let unsent = sessions
            .ids_of(login)
            .into_iter()
            .flat_map(|id| sessions[id].queue().unsent());
        unsent.filter_map(|waiting| waiting.row()).collect()
    }

    /// Answers once a client has acknowledged all that is stored for it now. `None` if there is nothing.
    pub(crate) fn when_drained(
        &mut self,
        login: &Name,
        client_id: &str,
    ) -> Option<oneshot::Receiver<()>> {
        let sessions = &self.parts.sessions;
        let id = sessions.find(login, &client_id.into())?;
        let last_row = sessions[id].queue().rows().next_back()?;
        Some(
            self.parts
                .waiters
                .await_drain(sessions.refer_to(id), last_row),
        )
    }

    /// The latest first, and the time to read them by.
    pub(crate) fn denials(&self) -> (Vec<Denial>, Now) {
        (self.parts.gate.denials(), self.parts.clock.now().clone())
    }

    pub(crate) fn metrics(&self) -> Metrics {
        self.parts.metrics()
    }
}
