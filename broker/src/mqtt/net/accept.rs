//! Starting a task for each new socket.

use std::{rc::Rc, sync::Arc, time::Duration};

use super::{context::Net, handshake, secure::TlsSettings};
use tokio::{net::TcpListener, task};

/// What the kernel keeps unsent for one socket. By itself it takes megabytes for each client that has stopped reading.
#[cfg(target_os = "linux")]
const UNSENT_BYTES: u32 = 256 << 10;

pub(crate) async fn accept(net: Rc<Net>, listener: TcpListener, tls: Option<Arc<dyn TlsSettings>>) {
    loop {
        let (socket, mut peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                net.complain(format_args!("cannot accept a connection: {error}"));
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        // A listener for both families sees IPv4 clients as IPv6 ones.
        peer.set_ip(peer.ip().to_canonical());
        _ = socket.set_nodelay(true);
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&socket).set_tcp_notsent_lowat(UNSENT_BYTES);
        net.hub().step(|hub| hub.note_stranger());
        let own_net = net.clone();
        let tls = tls.clone();
        let task = task::spawn_local(async move {
            // Boxed, so that its kilobytes are given back when it is over.
            let pump = Box::pin(handshake::perform(&own_net, socket, peer, tls)).await;
            if let Some(pump) = pump {
                pump.run().await;
            }
            own_net.lobby().forget(task::id());
        });
        let turned_out = net.lobby().arrive(task.abort_handle(), peer);
        net.note_turned_out(turned_out);
        if turned_out.is_some() {
            // Its descriptor is free once its task has been dropped.
            task::yield_now().await;
        }
    }
}
