//! Wires the parts together, on one thread: an event and the time go in, and bytes for each connection come out.
//!
//! `parts.rs` lists the parts. Each other file here takes one kind of event through them, and has no state of its own.

mod clear;
mod close;
mod commit;
mod connect;
mod fetch;
mod lifecycle;
mod orders;
mod pacing;
mod parts;
mod publish;
mod receive;
mod relieve;
mod restore;
mod review;
mod revoke;
mod route;
mod subscribe;
mod tick;
mod usage;

use std::{net::IpAddr, path::Path, sync::Arc, task::Waker, vec::Drain};

use anyhow::{Result, anyhow};
use rmqtt_codec::v5::Packet;
use roost_acl::{Credentials, Directory};
use roost_proto::LoginName;
use roost_store::clock::Reading;
use tokio::sync::{Notify, watch};

pub(super) use self::orders::Orders;
use self::parts::Parts;
pub(super) use self::{connect::Applicant, pacing::Next, tick::TICK};
use super::{
    delivery::Outbox,
    ids::ConnectionId,
    limits::Limits,
    policy::{Policy, Treatment},
    shares::Account,
    store::{Fetcher, Opened, Store},
    wire::{Code, Fault},
};

pub(super) struct Hub {
    parts: Parts,
    ticks: u64,
}

impl Hub {
    /// `store_news` is notified whenever a commit has ended, or something has been read.
    pub(super) fn open(
        data: &Path,
        limits: Limits,
        directory: watch::Sender<Directory>,
        policy: Box<dyn Policy>,
        store_news: Arc<Notify>,
    ) -> Result<Self> {
        let Opened {
            store,
            clock,
            reader,
            retained,
        } = Store::open(data, store_news.clone())?;
        let fetcher = Fetcher::start(reader.another()?, store_news)?;
        let mut parts = Parts::new(limits, directory, policy, store, fetcher, clock);
        restore::restore(&mut parts, &reader, retained)?;
        Ok(Self { parts, ticks: 0 })
    }

    pub(super) fn begin_step(&mut self, uptime_ms: i64) {
        self.parts.clock.advance(uptime_ms);
    }

    /// Does what the step has set off. True if the store has a batch to hand over.
    pub(super) fn end_step(&mut self) -> bool {
        route::publish_own(&mut self.parts);
        relieve::relieve_if_pressed(&mut self.parts);
        self.parts
            .losses
            .tend(&self.parts.store, &self.parts.fetcher);
        self.parts.waiters.check_drains(&self.parts.sessions);
        self.parts.store.is_due()
    }

    pub(super) fn candidates(&self, typed: &str) -> Vec<Credentials> {
        self.parts.gate.directory().candidates(typed)
    }

    pub(super) fn former_holders(&self, typed: &str) -> Vec<Credentials> {
        self.parts.gate.directory().former_holders(typed)
    }

    pub(super) fn note_failed_login(
        &mut self,
        typed: Option<&str>,
        address: IpAddr,
        client_id: &str,
    ) {
        self.parts
            .gate
            .note_failed_login(typed, address, client_id, self.parts.clock.now());
    }

    pub(super) fn count_bytes(&mut self, received: usize, sent: usize) {
        self.parts.log.count_bytes(received, sent);
    }

    pub(super) fn is_witness(&self, login: &LoginName) -> bool {
        self.parts.treatment_of(login) == Treatment::Witness
    }

    pub(super) fn connect(&mut self, applicant: Applicant) -> Result<ConnectionId, Fault> {
        connect::connect(&mut self.parts, applicant)
    }

    pub(super) fn orders(&mut self) -> Orders<'_> {
        Orders(&mut self.parts)
    }

    /// Somebody has opened a socket.
    pub(super) fn note_stranger(&self) {
        self.parts.shares.note_stranger(self.parts.clock.now());
    }

    pub(super) fn account(&self, id: ConnectionId) -> Account {
        self.parts.connections[id].account().clone()
    }

    /// Acts on the packets of one read, as far as its turn and its shares go, and then on the fault that has ended its
    /// decoding.
    pub(super) fn receive(
        &mut self,
        id: ConnectionId,
        packets: &mut Drain<'_, Packet>,
        decoded: &Result<(), Fault>,
        is_time_up: impl Fn() -> bool,
    ) {
        receive::receive(&mut self.parts, id, packets, is_time_up);
        if let (Err(fault), 0) = (decoded, packets.len()) {
            close::close(&mut self.parts, id, Some(fault.clone()));
        }
    }

    pub(super) fn may_go_on(&mut self, id: ConnectionId, next: Next<'_>, waker: &Waker) -> bool {
        pacing::may_go_on(&mut self.parts, id, next, waker)
    }

    pub(super) fn has_company(&self, account: &Account) -> bool {
        account.has_company(self.parts.clock.now().uptime())
    }

    /// For memory that a connection keeps until it ends. It is closed if its login has no room for that.
    pub(super) fn charge_buffer(&mut self, id: ConnectionId, bytes: u64) {
        if let Err(fault) = self.parts.connections[id].grow(bytes) {
            close::close(&mut self.parts, id, Some(fault));
        }
    }

    /// After a read: what its connection holds of that.
    pub(super) fn set_input_bytes(&mut self, id: ConnectionId, bytes: usize) {
        if bytes > 0 {
            self.note_movement(id);
        }
        self.parts.connections[id].set_input_bytes(bytes);
    }

    /// Part of a packet has arrived, or a socket that was full has taken more. Progress counts as life.
    pub(super) fn note_progress(&mut self, id: ConnectionId) {
        self.parts.connections[id].hear(self.parts.clock.now());
        self.note_movement(id);
    }

    /// Bytes have crossed its socket.
    pub(super) fn note_movement(&mut self, id: ConnectionId) {
        self.parts.connections[id].note_movement();
    }

    /// Memory for output has become free.
    pub(super) fn resume_stalled(&mut self) {
        self.parts.sender().resume_stalled();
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
}
