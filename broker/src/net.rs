//! Sockets. Each connection is a task on the hub's thread, so no handshake holds up another.

mod handshake;
mod pump;
pub(crate) mod tls;
mod websocket;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use rmqtt_codec::v5::Packet;
use roost_host::password::Verifier;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::watch,
};
use tokio_rustls::TlsAcceptor;

use crate::{Limits, hub::Shared};

/// One read takes at most this much, and then the other connections have their turn.
const READ_BYTES: usize = 64 * 1024;

trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

/// What all connections share.
pub(crate) struct Net {
    pub(crate) hub: Shared,
    limits: Limits,
    verifier: Arc<Verifier>,
    /// Until the fleet service has subscribed, nobody else gets in: it would miss their commands and requests.
    open: watch::Receiver<bool>,
    handshakes: Cell<usize>,
    /// One buffer for all reads and one for their packets, so that an idle connection has neither.
    scratch: RefCell<(Box<[u8]>, Vec<Packet>)>,
}

impl Net {
    pub(crate) fn new(
        hub: Shared,
        limits: Limits,
        verifier: Arc<Verifier>,
        open: watch::Receiver<bool>,
    ) -> Rc<Self> {
        let scratch = RefCell::new((vec![0; READ_BYTES].into(), Vec::new()));
        Rc::new(Self { hub, limits, verifier, open, handshakes: Cell::new(0), scratch })
    }

    pub(crate) async fn accept(self: Rc<Self>, listener: TcpListener, tls: Option<TlsAcceptor>) {
        loop {
            let (socket, peer) = match listener.accept().await {
                Ok(accepted) if self.handshakes.get() < self.limits.connections.max(1_024) => accepted,
                Ok((_, peer)) => {
                    self.hub.step(|hub| {
                        hub.complain(format_args!("turned {peer} away: too many handshakes are under way"))
                    });
                    continue;
                }
                Err(error) => {
                    self.hub.step(|hub| hub.complain(format_args!("cannot accept a connection: {error}")));
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            _ = socket.set_nodelay(true);
            let (net, tls) = (self.clone(), tls.clone());
            self.handshakes.set(self.handshakes.get() + 1);
            tokio::task::spawn_local(async move {
                // Boxed, so that its kilobytes are given back when it is over.
                let connection = Box::pin(handshake::perform(&net, socket, peer, tls)).await;
                net.handshakes.set(net.handshakes.get() - 1);
                if let Some(connection) = connection {
                    connection.run().await;
                }
            });
        }
    }
}
