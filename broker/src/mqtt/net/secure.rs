//! The TLS handshake.

use std::{io, sync::Arc};

use futures_util::future::BoxFuture;
use rustls::{
    ServerConfig,
    server::{Acceptor, ClientHello},
};
use tokio_rustls::LazyConfigAcceptor;

use super::stream::Stream;

pub(crate) trait TlsSettings: Send + Sync {
    /// It may have to make a key first.
    fn for_client(
        self: Arc<Self>,
        hello: &ClientHello<'_>,
    ) -> BoxFuture<'static, Arc<ServerConfig>>;
}

pub(super) async fn accept(
    socket: impl Stream + 'static,
    settings: Arc<dyn TlsSettings>,
) -> io::Result<Box<dyn Stream>> {
    let start = LazyConfigAcceptor::new(Acceptor::default(), socket).await?;
    let config = settings.for_client(&start.client_hello()).await;
    Ok(Box::new(start.into_stream(config).await?))
}
