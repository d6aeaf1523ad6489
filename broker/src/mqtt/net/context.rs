//! What all connections share.

use std::{
    cell::{RefCell, RefMut},
    fmt,
    net::SocketAddr,
};

use rmqtt_codec::v5::{Connect, Packet};

use tokio::sync::watch;

use super::{
    door::{Door, Way},
    lobby::Lobby,
    rounds::Rounds,
    stream::READ_BYTES,
};
use crate::mqtt::{gate::Identity, limits::Limits, shared::SharedHub, wire::Fault};

/// One buffer for all reads and one for their packets, so that an idle connection has neither.
pub(super) struct Scratch {
    pub(super) bytes: Box<[u8]>,
    pub(super) packets: Vec<Packet>,
}

pub(crate) struct Net {
    hub: SharedHub,
    limits: Limits,
    door: Door,
    is_open: watch::Receiver<bool>,
    lobby: RefCell<Lobby>,
    rounds: Rounds,
    scratch: RefCell<Scratch>,
}

impl Net {
    pub(crate) fn new(
        hub: SharedHub,
        limits: Limits,
        sockets: usize,
        door: Door,
        is_open: watch::Receiver<bool>,
    ) -> Self {
        let scratch = Scratch {
            bytes: vec![0; READ_BYTES].into(),
            packets: Vec::new(),
        };
        Self {
            hub,
            limits,
            door,
            is_open,
            lobby: RefCell::new(Lobby::new(&limits, sockets)),
            rounds: Rounds::default(),
            scratch: RefCell::new(scratch),
        }
    }

    pub(crate) fn hub(&self) -> &SharedHub {
        &self.hub
    }

    pub(super) fn limits(&self) -> &Limits {
        &self.limits
    }

    pub(super) fn scratch(&self) -> RefMut<'_, Scratch> {
        self.scratch.borrow_mut()
    }

    pub(super) fn complain(&self, line: fmt::Arguments<'_>) {
        self.hub.step(|hub| hub.complain(line));
    }

    /// It returns only once that login may come in.
    pub(super) async fn log_in(&self, way: Way, connect: &Connect) -> Result<Identity, Fault> {
        let name = connect.username.as_deref().filter(|name| !name.is_empty());
        let password = connect.password.as_deref().unwrap_or_default();
        let candidates = name.map(|name| self.hub.peek(|hub| hub.candidates(name)));
        let identity = self
            .door
            .identify(way, candidates, password)
            .await
            .inspect_err(|_| {
                self.hub
                    .step(|hub| hub.note_failed_login(name, way.from, &connect.client_id));
            })?;
        if let Some(name) = name {
            let former_holders = self.hub.peek(|hub| hub.former_holders(name));
            self.door
                .check_is_unambiguous(&identity, former_holders, password)
                .await?;
        }
        // A witness would miss what others publish before it has subscribed.
        if !*self.is_open.borrow() && !self.hub.peek(|hub| hub.is_witness(&identity.login())) {
            _ = self.is_open.clone().wait_for(|is_open| *is_open).await;
        }
        Ok(identity)
    }

    pub(crate) fn rounds(&self) -> &Rounds {
        &self.rounds
    }

    pub(super) fn lobby(&self) -> RefMut<'_, Lobby> {
        self.lobby.borrow_mut()
    }

    pub(super) fn note_turned_out(&self, peer: Option<SocketAddr>) {
        if let Some(peer) = peer {
            self.complain(format_args!(
                "no handshake with {peer}: too many are under way"
            ));
        }
    }
}
