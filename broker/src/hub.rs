//! All of the broker's state, on one thread. Packets and the time go in; bytes for each connection come out.
//!
//! Each file adds one job's methods to [`Hub`]. A message passes through `publish`, `route`, `deliver`, `commit` and
//! `send`, and its publisher hears from `answer`.

mod answer;
mod close;
mod commit;
mod connect;
mod deliver;
mod denials;
mod logins;
mod outbox;
mod postponed;
mod publish;
mod queue;
mod retained;
mod route;
mod send;
mod session;
mod subscribe;
mod tick;

use std::{cell::RefCell, collections::BTreeMap, path::Path, sync::Arc};

use anyhow::Result;
use bytestring::ByteString;
use foldhash::HashMap;
use rmqtt_codec::v5::Packet;
use roost_acl::{Directory, Rules};
use roost_proto::Name;
use roost_store::clock::{self, Clock};
use slab::Slab;
use tokio::sync::{Notify, oneshot, watch};

use self::{
    connect::Connection,
    denials::{Denials, Pace},
    postponed::Postponed,
    publish::Publication,
    retained::Retained,
    route::Target,
    session::{Session, Usage},
    subscribe::Audience,
};
use crate::{
    Limits,
    router::Router,
    store::{Commit, Store},
    wire::{Code, Fault},
};

pub(crate) use self::{connect::Arrival, tick::TICK};

pub(crate) type ConnectionId = usize;
type SessionId = usize;

pub(crate) struct Hub {
    limits: Limits,
    clock: Clock,
    last_tick: i64,
    pub(crate) directory: watch::Sender<Directory>,
    pub(crate) connections: Slab<Connection>,
    sessions: Slab<Session>,
    /// A session belongs to a login and a client id together, so no login can take over another's.
    by_client: HashMap<(Name, ByteString), SessionId>,
    usage: HashMap<Name, Usage>,
    /// The `ttl` in seconds of each action that has one, by agent, as the agent last told it.
    pub(crate) deadlines: HashMap<Name, BTreeMap<Name, u32>>,
    router: Router<Audience>,
    retained: Retained,
    /// How many retained topics the present read has searched.
    retained_searched: usize,
    store: Store,
    pub(crate) denials: Denials,
    counts: Counts,
    /// Limits the log lines that strangers and broken clients can cause.
    complaints: Pace,
    /// Limits the refused commands that enter the job history.
    refusal_notices: Pace,
    /// Wills and notices, published as soon as the step that caused them is over.
    own_publications: Vec<Publication>,
    postponed: Postponed,
    /// Connections that hold bytes for a commit.
    holding: Vec<ConnectionId>,
    /// Sessions whose next message cannot be read until a commit has ended.
    stalled: Vec<SessionId>,
    waiters: Vec<(Commit, oneshot::Sender<Result<(), Fault>>)>,
    /// Reused by every message.
    targets: Vec<Target>,
}

#[derive(Debug, Default)]
struct Counts {
    connections: usize,
    subscriptions: usize,
    sessions_started: u64,
    received: u64,
    delivered: u64,
    dropped: u64,
    ticks: u64,
}

impl Hub {
    /// Acts on the packets of one read.
    pub(crate) fn receive(&mut self, id: ConnectionId, packets: &mut Vec<Packet>) {
        (self.connections[id].last_heard, self.retained_searched) = (self.clock.now().uptime(), 0);
        let (mut packets, unwritten) = (packets.drain(..), self.bytes_awaiting_commit());
        while let Some(session) = self.connections[id].session
            && let Some(packet) = packets.next()
        {
            let outcome = match packet {
                Packet::Publish(publish) => self.on_publish(id, session, *publish, packets.as_slice()),
                Packet::PublishRelease(release) => {
                    self.on_release(id, session, release.packet_id.get());
                    Ok(())
                }
                Packet::PublishAck(ack) => self.on_ack(session, ack.packet_id.get(), queue::Stage::PubAck),
                Packet::PublishReceived(ack) => self.on_received(id, session, &ack),
                Packet::PublishComplete(ack) => {
                    self.on_ack(session, ack.packet_id.get(), queue::Stage::PubComp)
                }
                Packet::Subscribe(subscribe) => self.on_subscribe(id, session, &subscribe),
                Packet::Unsubscribe(unsubscribe) => {
                    self.on_unsubscribe(id, session, &unsubscribe);
                    Ok(())
                }
                Packet::PingRequest => {
                    let Connection { outbox, dialect, .. } = &mut self.connections[id];
                    outbox.send(|out| dialect.ping_response(out));
                    Ok(())
                }
                Packet::Disconnect(disconnect) => self.on_disconnect(id, session, &disconnect),
                Packet::Auth(_) => Err(Fault::protocol("this connection has no enhanced authentication")),
                _ => Err(Fault::protocol("a client may not send this packet now")),
            };
            if let Err(fault) = outcome {
                self.close(id, Some(fault));
            }
        }
        self.connections[id].feeds_store = self.bytes_awaiting_commit() > unwritten;
        self.refill(id);
    }

    fn bytes_awaiting_commit(&self) -> usize {
        self.store.unwritten_bytes() + self.postponed.bytes()
    }

    /// Part of a packet has arrived, or a socket that was full has taken more. Progress counts as life.
    pub(crate) fn note_progress(&mut self, id: ConnectionId) {
        self.connections[id].last_heard = self.clock.now().uptime();
    }

    /// Logs what a client did wrong, unless there has been too much of that lately.
    pub(crate) fn complain(&mut self, line: std::fmt::Arguments<'_>) {
        if let Some(skipped) = self.complaints.admit(self.clock.now()) {
            tracing::warn!("{line}{skipped}");
        }
    }

    /// Names and values for Prometheus.
    pub(crate) fn metrics(&self) -> Vec<(&'static str, u64)> {
        let unlogged_drops: u64 = self.sessions.iter().map(|(_, session)| session.dropped).sum();
        vec![
            ("connections", self.counts.connections as u64),
            ("sessions", self.sessions.len() as u64),
            ("subscriptions", self.counts.subscriptions as u64),
            ("queued_messages", self.sessions.iter().map(|(_, session)| session.queue.len() as u64).sum()),
            ("stored_queue_bytes", self.store.queued_bytes),
            ("retained_messages", self.retained.len() as u64),
            ("store_failing", self.store.failing().is_some().into()),
            ("messages_received_total", self.counts.received),
            ("messages_delivered_total", self.counts.delivered),
            ("messages_dropped_total", self.counts.dropped + unlogged_drops),
            ("denials_total", self.denials.total),
            ("commits_total", self.store.settled()),
        ]
    }

    /// Ends every connection and stores what is pending.
    pub(crate) fn shut_down(&mut self) -> Result<()> {
        for id in self.connections.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.close(id, Some(Fault::new(Code::ShuttingDown, "the broker is stopping")));
        }
        self.session_ids(|_| true).into_iter().for_each(|id| self.log_drops(id));
        self.flush().map_err(|fault| anyhow::anyhow!(fault.reason))
    }
}

/// The hub, as the tasks of its thread share it.
pub(crate) struct Shared {
    hub: RefCell<Hub>,
    /// Notified when a batch is due or a commit has ended.
    pub(crate) store_news: Arc<Notify>,
    /// Notified if a step has panicked. The state in memory can then not be trusted; the store can.
    pub(crate) crashed: Notify,
}

impl Shared {
    pub(crate) fn open(data: &Path, limits: Limits, rules: Rules) -> Result<Self> {
        let store_news = Arc::new(Notify::new());
        let (store, clock) = Store::open(data, store_news.clone())?;
        let mut hub = Hub {
            limits,
            last_tick: clock.now().uptime(),
            clock,
            directory: watch::Sender::new(Directory { rules, logins: BTreeMap::new() }),
            connections: Slab::new(),
            sessions: Slab::new(),
            by_client: HashMap::default(),
            usage: HashMap::default(),
            deadlines: HashMap::default(),
            router: Router::default(),
            retained: Retained::default(),
            retained_searched: 0,
            store,
            postponed: Postponed::default(),
            denials: Denials::default(),
            counts: Counts::default(),
            complaints: Pace::for_logs(),
            refusal_notices: Pace::new(100, 10),
            own_publications: Vec::new(),
            holding: Vec::new(),
            stalled: Vec::new(),
            waiters: Vec::new(),
            targets: Vec::new(),
        };
        hub.restore()?;
        Ok(Self { hub: RefCell::new(hub), store_news, crashed: Notify::new() })
    }

    /// Runs one step at the present time, then whatever it has set off.
    pub(crate) fn step<T>(&self, step: impl FnOnce(&mut Hub) -> T) -> T {
        struct Alarm<'a>(&'a Notify);
        impl Drop for Alarm<'_> {
            fn drop(&mut self) {
                self.0.notify_one();
            }
        }
        let (mut hub, alarm) = (self.hub.borrow_mut(), Alarm(&self.crashed));
        hub.clock.advance(clock::uptime_ms());
        let value = step(&mut hub);
        hub.publish_own();
        hub.store.end_read();
        if hub.store.is_due() {
            self.store_news.notify_one();
        }
        std::mem::forget(alarm);
        value
    }

    /// For what needs no clock and sets nothing off.
    pub(crate) fn peek<T>(&self, look: impl FnOnce(&mut Hub) -> T) -> T {
        look(&mut self.hub.borrow_mut())
    }
}
