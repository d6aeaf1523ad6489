//! The decoder and the hub without sockets, for the targets in `fuzz/`.

use std::{collections::BTreeMap, path::Path};

use rmqtt_codec::v5::Packet;
use roost_acl::Rules;
use roost_proto::{Name, SecretHash};

use crate::{
    Limits,
    hub::{Arrival, ConnectionId, Hub, Shared},
    wire::{Decoder, Dialect, Fault},
};

/// Each client's login and role. Its password counts as proved.
const CLIENTS: [(&str, &str); 4] = [("d", "device"), ("d", "device"), ("p", "agent"), ("a", "admin")];

pub struct Harness {
    hub: Shared,
    limits: Limits,
    sockets: BTreeMap<usize, (Decoder, Option<ConnectionId>)>,
}

fn hash() -> SecretHash {
    SecretHash::of_generated(b"")
}

impl Harness {
    /// With limits that a short input reaches.
    pub fn open(data: &Path) -> Self {
        let limits = Limits {
            packet_bytes: 1_024,
            queue_messages: 4,
            sessions_per_login: 3,
            subscriptions_per_session: 6,
            retained_messages: 8,
            ..Limits::default()
        };
        let hub = Shared::open(data, limits, Rules::shipped()).expect("a new store");
        Self { hub, limits, sockets: BTreeMap::new() }
    }

    /// One read from a client's socket, which is opened if need be.
    pub fn feed(&mut self, client: usize, bytes: &[u8]) {
        let (client, mut packets) = (client % CLIENTS.len(), Vec::new());
        let (decoder, id) =
            self.sockets.entry(client).or_insert_with(|| (Decoder::new(self.limits.packet_bytes), None));
        let fed = decoder.feed(bytes, &mut packets);
        if id.is_none() {
            let connected = match (!packets.is_empty()).then(|| packets.remove(0)) {
                None if fed.is_ok() => return,
                Some(Packet::Connect(connect)) => self.hub.step(|hub| {
                    let (name, role) = (Name::known(CLIENTS[client].0), Name::known(CLIENTS[client].1));
                    hub.add_login(&name, &role, hash(), false).expect("a shipped role");
                    let dialect = Dialect::new(decoder.is_v5() == Some(true), Some(&connect));
                    let peer = ([127, 0, 0, 1], 1).into();
                    hub.connect(Arrival { peer, dialect, login: (name, hash()), connect })
                }),
                _ => fed.clone().and(Err(Fault::protocol("the first packet is not CONNECT"))),
            };
            let dialect = Dialect::new(decoder.is_v5() == Some(true), None);
            *id = connected.inspect_err(|fault| dialect.reject(&mut Vec::new(), fault)).ok();
        }
        let stays_open = id.is_some_and(|id| {
            self.hub.step(|hub| {
                hub.receive(id, &mut packets);
                fed.unwrap_or_else(|fault| hub.close(id, Some(fault)));
                hub.is_open(id)
            })
        });
        if !stays_open {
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
        self.hub.step(Hub::tick);
        for id in self.sockets.values().filter_map(|(_, id)| *id) {
            self.hub.step(|hub| {
                let outbox = &mut hub.connections[id].outbox;
                outbox.advance(outbox.unwritten().len());
                hub.refill(id);
            });
        }
    }

    /// Removes every login, and checks that nothing of theirs is left.
    pub fn reset(&mut self) {
        (0..CLIENTS.len()).for_each(|client| self.hang_up(client));
        for (name, _) in CLIENTS {
            _ = self.hub.step(|hub| hub.remove_login(&Name::known(name)));
        }
        let kept = ["connections", "sessions", "subscriptions", "queued_messages", "stored_queue_bytes"];
        for (name, value) in self.hub.peek(|hub| hub.metrics()) {
            assert!(value == 0 || !kept.contains(&name), "{value} {name} are left");
        }
    }
}
