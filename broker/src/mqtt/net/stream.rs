//! A client's bytes, whatever they travel in.

use std::{any::Any, time::Duration};

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

/// One read takes at most this much, and then the other connections have their turn.
pub(super) const READ_BYTES: usize = 64 * 1024;
/// How long a client has to read why its connection ends.
pub(super) const LINGER: Duration = Duration::from_secs(2);

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Any {}

impl<T: AsyncRead + AsyncWrite + Unpin + Any> Stream for T {}

/// Closes a stream without a reset, which could overtake the last packet: a socket with unread input sends one.
pub(super) async fn close_gently(stream: &mut Box<dyn Stream>) -> std::io::Result<()> {
    stream.shutdown().await?;
    tokio::io::copy(stream, &mut tokio::io::sink()).await?;
    Ok(())
}
