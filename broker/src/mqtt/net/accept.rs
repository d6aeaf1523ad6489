//! Starting a task for each new socket.

use std::{rc::Rc, time::Duration};

use tokio::{net::TcpListener, task};
use tokio_rustls::TlsAcceptor;

use super::{context::Net, handshake};

/// What the kernel keeps unsent for one socket. By itself it takes megabytes for each client that has stopped reading.
#[cfg(target_os = "linux")]
const UNSENT_BYTES: u32 = 256 << 10;

pub(crate) async fn accept(net: Rc<Net>, listener: TcpListener, tls: Option<TlsAcceptor>) {
    loop {
        let (socket, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                net.complain(format_args!("cannot accept a connection: {error}"));
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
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
