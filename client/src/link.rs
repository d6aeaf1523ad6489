//! What a connection's task and the program's handles share of one connection.

use std::{
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::BytesMut;
use roost_proto::Incarnation;
use rumqttc::v5::mqttbytes::v5::{Disconnect, DisconnectReasonCode, Packet};
use tokio::{sync::Notify, time::Instant};

use crate::{granted::Granted, liveness::Liveness, outgoing::Outgoing};

/// A connection that the broker has let in.
#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) granted: Granted,
    /// The socket reports to this as well, from below TLS.
    liveness: Arc<Mutex<Liveness>>,
    /// `None` once the connection has ended.
    outgoing: Mutex<Option<Outgoing>>,
    has_unwritten: Notify,
    is_leaving: AtomicBool,
}

impl Link {
    pub(crate) fn new(
        granted: Granted,
        liveness: Arc<Mutex<Liveness>>,
        keep_alive: Duration,
    ) -> Self {
        let link = Self {
            outgoing: Mutex::new(Some(Outgoing::new(&granted))),
            granted,
            liveness,
            has_unwritten: Notify::new(),
            is_leaving: AtomicBool::new(false),
        };
        *link.liveness() = Liveness::new(keep_alive, Instant::now());
        link
    }

    pub(crate) fn liveness(&self) -> MutexGuard<'_, Liveness> {
        self.liveness.lock().expect("not poisoned")
    }

    fn outgoing(&self) -> MutexGuard<'_, Option<Outgoing>> {
        self.outgoing.lock().expect("not poisoned")
    }

    pub(crate) fn incarnation(&self) -> Option<Incarnation> {
        self.granted.incarnation()
    }

    /// Does nothing once the connection has ended.
    pub(crate) fn write(&self, write: impl FnOnce(&mut Outgoing, &mut Liveness)) {
        if let Some(outgoing) = &mut *self.outgoing() {
            write(outgoing, &mut self.liveness());
            self.has_unwritten.notify_one();
        }
    }

    pub(crate) fn send(&self, packet: &Packet) {
        self.write(|outgoing, liveness| _ = outgoing.send(packet, liveness));
    }

    /// Says goodbye after all that has been written, so that the will does not fire.
    pub(crate) fn leave(&self) {
        self.send(&Packet::Disconnect(Disconnect::new(
            DisconnectReasonCode::NormalDisconnection,
        )));
        self.is_leaving.store(true, Ordering::Release);
        self.has_unwritten.notify_one();
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.is_leaving.load(Ordering::Acquire)
    }

    /// The next bytes for the socket. `None` after the goodbye.
    pub(crate) async fn unwritten(&self) -> Option<BytesMut> {
        loop {
            let is_leaving = self.is_leaving();
            let bytes = self.outgoing().as_mut()?.take_unwritten();
            if !bytes.is_empty() {
                return Some(bytes);
            } else if is_leaving {
                return None;
            }
            self.has_unwritten.notified().await;
        }
    }

    /// Tells the publishers that still wait that they will get no answer.
    pub(crate) fn end(&self) {
        *self.outgoing() = None;
    }
}
