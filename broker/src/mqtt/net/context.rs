//! What all connections share.

use std::{
    cell::{RefCell, RefMut},
    fmt,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use rmqtt_codec::v5::Packet;
use roost_auth::password::Verifier;
use roost_proto::{Name, SecretHash};
use tokio::sync::watch;

use super::{lobby::Lobby, rounds::Rounds, stream::READ_BYTES};
use crate::mqtt::{limits::Limits, shared::SharedHub};

/// One buffer for all reads and one for their packets, so that an idle connection has neither.
pub(super) struct Scratch {
    pub(super) bytes: Box<[u8]>,
    pub(super) packets: Vec<Packet>,
}

pub(crate) struct Net {
    hub: SharedHub,
    limits: Limits,
    verifier: Arc<Verifier>,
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
        verifier: Arc<Verifier>,
        is_open: watch::Receiver<bool>,
    ) -> Self {
        let scratch = Scratch {
            bytes: vec![0; READ_BYTES].into(),
            packets: Vec::new(),
        };
        Self {
            hub,
            limits,
            verifier,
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

    /// The login, if the password is its own. It returns only once that login may come in.
    pub(super) async fn log_in(
        &self,
        from: IpAddr,
        name: &str,
        password: &[u8],
    ) -> Option<(Name, SecretHash)> {
        let login = self.hub.peek(|hub| hub.credentials(name));
        let is_proved = self.verifier.verify(from, login.clone(), password).await;
        let login = login.filter(|_| is_proved)?;
        // A witness would miss what others publish before it has subscribed.
        if !*self.is_open.borrow() && !self.hub.peek(|hub| hub.is_witness(&login.0)) {
            _ = self.is_open.clone().wait_for(|is_open| *is_open).await;
        }
        Some(login)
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
