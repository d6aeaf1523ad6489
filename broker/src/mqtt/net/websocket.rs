//! MQTT over WebSocket, on the same ports: an HTTP request starts with `G`, and no MQTT connection does.

use std::{
    any::Any,
    io::{self, Cursor},
    pin::Pin,
    task::{Context, Poll, ready},
};

use anyhow::{Context as _, Result};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use tokio::io::{
    AsyncRead, AsyncReadExt, AsyncWrite, Chain, Join, ReadBuf, ReadHalf, Take, WriteHalf,
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        handshake::server::{Request, Response},
        http::{HeaderValue, header::SEC_WEBSOCKET_PROTOCOL},
        protocol::WebSocketConfig,
    },
};

use super::stream::{READ_BYTES, Stream};
use crate::mqtt::wire::MAX_CONNECT_BYTES;

type Socket =
    Join<Take<Chain<Cursor<Vec<u8>>, ReadHalf<Box<dyn Stream>>>>, WriteHalf<Box<dyn Stream>>>;

/// Answers the HTTP request whose first bytes have been read.
pub(super) async fn accept(
    stream: Box<dyn Stream>,
    first: Vec<u8>,
    packet_bytes: u32,
) -> Result<Box<dyn Stream>> {
    let (reader, writer) = tokio::io::split(stream);
    // A message is buffered whole before MQTT sees any of it, so a stranger's bytes are rationed here.
    let stream = tokio::io::join(
        Cursor::new(first)
            .chain(reader)
            .take(2 * MAX_CONNECT_BYTES as u64),
        writer,
    );
    // A message may hold more than one packet.
    let limit = Some(2 * packet_bytes as usize);
    let config = WebSocketConfig::default()
        .read_buffer_size(4_096)
        .write_buffer_size(0)
        .max_message_size(limit)
        .max_frame_size(limit);
    #[allow(clippy::result_large_err, reason = "the library's signature")]
    let choose_protocol = |request: &Request, mut response: Response| {
        let offers = request
            .headers()
            .get_all(SEC_WEBSOCKET_PROTOCOL)
            .iter()
            .filter_map(|offer| offer.to_str().ok());
        let offered: Vec<_> = offers
            .flat_map(|offer| offer.split(','))
            .map(str::trim)
            .collect();
        if let Some(protocol) = ["mqtt", "mqttv3.1"]
            .into_iter()
            .find(|protocol| offered.contains(protocol))
        {
            response
                .headers_mut()
                .insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(protocol));
        }
        Ok(response)
    };
    let socket =
        tokio_tungstenite::accept_hdr_async_with_config(stream, choose_protocol, Some(config))
            .await;
    Ok(Box::new(Binary {
        socket: socket.context("it sent HTTP that is not a WebSocket request")?,
        unread: Bytes::new(),
        left_before: 0,
        largest: 0,
        reported: 0,
    }))
}

fn as_websocket(stream: &mut dyn Stream) -> Option<&mut Binary> {
    (stream as &mut dyn Any).downcast_mut()
}

/// Ends the ration of a client that has logged in, if it came by WebSocket.
pub(super) fn trust(stream: &mut dyn Stream) {
    if let Some(binary) = as_websocket(stream) {
        binary.socket.get_mut().reader_mut().set_limit(u64::MAX);
        binary.left_before = u64::MAX;
    }
}

/// By how much its buffer has grown since the last call. That holds a whole message, and never shrinks.
pub(super) fn take_growth(stream: &mut dyn Stream) -> u64 {
    as_websocket(stream).map_or(0, |binary| {
        binary.note_progress();
        binary.largest - std::mem::replace(&mut binary.reported, binary.largest)
    })
}

/// The bytes of a WebSocket's binary messages, as one stream.
struct Binary {
    socket: WebSocketStream<Socket>,
    unread: Bytes,
    /// What was left of the ration when the last message ended.
    left_before: u64,
    /// The most that has been read for one message, and how much of that the caller knows of.
    largest: u64,
    reported: u64,
}

impl Binary {
    /// Gives what is left of the ration.
    fn note_progress(&mut self) -> u64 {
        let left = self.socket.get_ref().reader().limit();
        self.largest = self.largest.max(self.left_before.saturating_sub(left));
        left
    }
}

impl AsyncRead for Binary {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // Takes all the messages that have arrived, since each turn costs a write.
        let start = buffer.filled().len();
        while buffer.remaining() > 0 {
            let length = self.unread.len().min(buffer.remaining());
            if length > 0 {
                buffer.put_slice(&self.unread.split_to(length));
                continue;
            }
            self.unread = match self.socket.poll_next_unpin(cx) {
                Poll::Ready(Some(Ok(Message::Binary(bytes)))) => bytes,
                Poll::Ready(Some(Ok(Message::Ping(_) | Message::Pong(_)))) => Bytes::new(),
                Poll::Pending if buffer.filled().len() == start => return Poll::Pending,
                Poll::Pending => break,
                // A text message is an error in MQTT, and ends the stream like the rest.
                Poll::Ready(_) => {
                    _ = self.socket.poll_close_unpin(cx);
                    break;
                }
            };
            self.left_before = self.note_progress();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Binary {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.socket.poll_ready_unpin(cx)).map_err(io::Error::other)?;
        let length = bytes.len().min(READ_BYTES);
        self.socket
            .start_send_unpin(Message::binary(bytes[..length].to_vec()))
            .map_err(io::Error::other)?;
        Poll::Ready(Ok(length))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_flush_unpin(cx).map_err(io::Error::other)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.socket.poll_close_unpin(cx)).map_err(io::Error::other)?;
        Pin::new(self.socket.get_mut()).poll_shutdown(cx)
    }
}
