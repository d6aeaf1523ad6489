//! The decoder and the hub without sockets.

use std::{collections::BTreeMap, path::Path};

use roost_acl::{Directory, NewLogin};
use roost_proto::{Name, SecretHash};
use roost_store::clock::Reading;
use tokio::sync::watch;

use super::{
    gate::Identity,
    hub::{Applicant, Hub},
    ids::ConnectionId,
    limits::Limits,
    net::take_connect,
    policy::Policy,
    shared::SharedHub,
    wire::{Decoder, Dialect},
};

/// Each client's login and role. Its password counts as proved.
const CLIENTS: [(&str, &str); 4] = [
    ("d", "device"),
    ("d", "device"),
    ("p", "agent"),
    ("a", "admin"),
];
const PACKET_BYTES: u32 = 1_024;

pub struct Harness {
    hub: SharedHub,
    sockets: BTreeMap<usize, (Decoder, Option<ConnectionId>)>,
}

impl Harness {
    /// With limits that a short input reaches.
    pub(crate) fn open(
        data: &Path,
        directory: watch::Sender<Directory>,
        policy: Box<dyn Policy>,
    ) -> Self {
        let limits = Limits {
            packet_bytes: PACKET_BYTES,
            queue_messages: 4,
            sessions_per_login: 3,
            subscriptions_per_session: 6,
            retained_messages: 8,
            ..Limits::default()
        };
        let hub = SharedHub::open(data, limits, directory, policy).expect("a new store");
        Self {
            hub,
            sockets: BTreeMap::new(),
        }
    }

    /// One read from a client's socket, which is opened if need be.
    pub fn feed(&mut self, client: usize, bytes: &[u8]) {
        let client = client % CLIENTS.len();
        let mut packets = Vec::new();
        let (decoder, id) = self
            .sockets
            .entry(client)
            .or_insert_with(|| (Decoder::new(PACKET_BYTES), None));
        let decoded = decoder.feed(bytes, &mut packets);
        if id.is_none() {
            if decoded.is_ok() && packets.is_empty() {
                return;
            }
            let connect = take_connect(&mut packets, &decoded);
            let dialect = Dialect::new(decoder.is_v5() == Some(true), connect.as_deref().ok());
            let connected = self.hub.step(|hub| {
                let (name, role) = CLIENTS[client];
                let hash = SecretHash::of_generated(b"");
                let login = NewLogin {
                    name: Name::known(name).into(),
                    role: Name::known(role),
                    hash,
                    replace: false,
                };
                hub.orders().add_login(&login).expect("a shipped role");
                let peer = ([127, 0, 0, 1], 1).into();
                hub.connect(Applicant {
                    peer,
                    dialect,
                    identity: Identity::Proved((login.name, login.hash)),
                    connect: connect?,
                })
            });
            *id = connected
                .inspect_err(|fault| dialect.reject(&mut Vec::new(), fault))
                .ok();
        }
        if let Some(id) = *id {
            self.hub.step(|hub| {
                let mut packets = packets.drain(..);
                hub.receive(id, &mut packets, &decoded, || false);
            });
        }
        if !id.is_some_and(|id| self.hub.peek(|hub| hub.is_open(id))) {
            self.hang_up(client);
        }
    }

    pub fn hang_up(&mut self, client: usize) {
        if let Some((_, Some(id))) = self.sockets.remove(&(client % CLIENTS.len())) {
            self.hub.step(|hub| hub.remove(id));
        }
    }

    /// Lets the commits end, and each client read all that it has been sent.
    pub fn settle(&mut self) {
        self.hub.step(Hub::flush).expect("a store that works");
        self.hub.step(Hub::tend_store);
        self.hub.step(|hub| hub.tick(Reading::take()));
        for id in self.sockets.values().filter_map(|(_, id)| *id) {
            self.hub.step(|hub| {
                let outbox = hub.outbox(id);
                outbox.advance(outbox.unwritten().len());
                hub.refill(id);
            });
        }
    }

    /// Removes every login, and checks that nothing of theirs is left.
    pub fn reset(&mut self) {
        for (client, (name, _)) in CLIENTS.into_iter().enumerate() {
            self.hang_up(client);
            _ = self
                .hub
                .step(|hub| hub.orders().remove_login(&Name::known(name).into()));
        }
        let left = self.hub.peek(|hub| hub.orders().metrics());
        let counts = [
            left.connections,
            left.subscriptions,
            left.stored_queue_bytes,
        ];
        assert!(
            counts == [0; 3] && left.sessions + left.queued_messages == 0,
            "{left:?}"
        );
    }
}
