//! Sockets. Each connection is a task on the hub's thread, so no handshake holds up another.

mod handshake;
mod pump;
pub(crate) mod tls;
mod websocket;

use std::{
    any::Any,
    cell::RefCell,
    collections::BTreeMap,
    net::SocketAddr,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use rmqtt_codec::v5::Packet;
use roost_auth::password::Verifier;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::watch,
    task::AbortHandle,
};
use tokio_rustls::TlsAcceptor;

use crate::{Limits, hub::Shared};

/// One read takes at most this much, and then the other connections have their turn.
const READ_BYTES: usize = 64 * 1024;

trait Stream: AsyncRead + AsyncWrite + Unpin + Any {}
impl<T: AsyncRead + AsyncWrite + Unpin + Any> Stream for T {}

/// What all connections share.
pub(crate) struct Net {
    pub(crate) hub: Shared,
    limits: Limits,
    verifier: Arc<Verifier>,
    /// Until the fleet service has subscribed, nobody else gets in: it would miss their commands and requests.
    open: watch::Receiver<bool>,
    /// Those under way, oldest first.
    handshakes: RefCell<BTreeMap<(Instant, SocketAddr), AbortHandle>>,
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
        Rc::new(Self { hub, limits, verifier, open, handshakes: RefCell::default(), scratch })
    }

    pub(crate) async fn accept(self: Rc<Self>, listener: TcpListener, tls: Option<TlsAcceptor>) {
        loop {
            let (socket, peer) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    self.hub.step(|hub| hub.complain(format_args!("cannot accept a connection: {error}")));
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            _ = socket.set_nodelay(true);
            let (net, tls, key) = (self.clone(), tls.clone(), (Instant::now(), peer));
            let task = tokio::task::spawn_local(async move {
                // Boxed, so that its kilobytes are given back when it is over.
                let connection = Box::pin(handshake::perform(&net, socket, peer, tls)).await;
                net.handshakes.borrow_mut().remove(&key);
                if let Some(connection) = connection {
                    connection.run().await;
                }
            });
            // The oldest gives way. Turning the newest away would let idle sockets lock everybody out.
            let mut handshakes = self.handshakes.borrow_mut();
            handshakes.insert(key, task.abort_handle());
            if handshakes.len() > self.limits.connections.max(1_024)
                && let Some(((_, oldest), task)) = handshakes.pop_first()
            {
                task.abort();
                self.hub.step(|hub| {
                    hub.complain(format_args!("no handshake with {oldest}: too many are under way"))
                });
            }
        }
    }
}
