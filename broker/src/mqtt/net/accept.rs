//! Starting a task for each new socket.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::{context::Net, handshake};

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
        let key = (Instant::now(), peer);
        let own_net = net.clone();
        let tls = tls.clone();
        let task = tokio::task::spawn_local(async move {
            // Boxed, so that its kilobytes are given back when it is over.
            let pump = Box::pin(handshake::perform(&own_net, socket, peer, tls)).await;
            own_net.end_handshake(key);
            if let Some(pump) = pump {
                pump.run().await;
            }
        });
        net.begin_handshake(key, task.abort_handle());
    }
}
