//! Moving one connection's bytes between its socket and the hub.

use std::{
    cell::Cell,
    future::poll_fn,
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{
    context::{Net, Scratch},
    stream::{LINGER, Stream, close_gently},
};
use crate::mqtt::{ids::ConnectionId, wire::Decoder};

pub(super) struct Pump<'a> {
    net: &'a Net,
    id: ConnectionId,
    stream: Box<dyn Stream>,
    /// From the socket, since the last turn.
    bytes_read: Rc<Cell<u64>>,
    /// Whether the socket was full at the last write.
    was_blocked: bool,
    decoder: Decoder,
}

impl<'a> Pump<'a> {
    pub(super) fn new(
        net: &'a Net,
        id: ConnectionId,
        stream: Box<dyn Stream>,
        bytes_read: Rc<Cell<u64>>,
        decoder: Decoder,
    ) -> Self {
        Self {
            net,
            id,
            stream,
            bytes_read,
            was_blocked: false,
            decoder,
        }
    }

    pub(super) async fn run(mut self) {
        poll_fn(|cx| self.poll_open(cx)).await;
        self.net.hub().step(|hub| hub.close(self.id));
        let finish = async {
            poll_fn(|cx| self.poll_closing(cx)).await?;
            close_gently(&mut self.stream).await
        };
        _ = Box::pin(tokio::time::timeout(LINGER, finish)).await;
    }

    /// One turn: write what there is, then read once. Ready when either side has ended the connection.
    fn poll_open(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let id = self.id;
        // After a failed write, what the client sent before it left is still read.
        let writable = !matches!(self.poll_write(cx), Poll::Ready(Err(_)));
        let (open, wants_input) = self
            .net
            .hub()
            .peek(|hub| (hub.is_open(id), hub.wants_input(id)));
        if !open {
            return Poll::Ready(());
        }
        if wants_input {
            let Scratch { bytes, packets } = &mut *self.net.scratch();
            let mut read = ReadBuf::new(bytes);
            match Pin::new(&mut self.stream).poll_read(cx, &mut read) {
                Poll::Ready(Ok(())) if !read.filled().is_empty() => {
                    self.bytes_read.set(0);
                    let decoded = self.decoder.feed(read.filled(), packets);
                    self.net.hub().step(|hub| hub.receive(id, packets, decoded));
                    // The answers go out after the other connections have had their turn, together with what those send.
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                Poll::Ready(_) => return Poll::Ready(()),
                Poll::Pending if self.bytes_read.take() > 0 => {
                    self.net.hub().peek(|hub| hub.note_progress(id))
                }
                Poll::Pending => {}
            }
        }
        self.net
            .hub()
            .peek(|hub| hub.outbox(id).wake_on_news(cx.waker()));
        if writable {
            Poll::Pending
        } else {
            Poll::Ready(())
        }
    }

    /// Writes the rest, including what still waits for its commit.
    fn poll_closing(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_write(cx))?;
        self.net.hub().peek(|hub| {
            let outbox = hub.outbox(self.id);
            outbox.wake_on_news(cx.waker());
            if outbox.is_holding() || !outbox.unwritten().is_empty() {
                Poll::Pending
            } else {
                Poll::Ready(Ok(()))
            }
        })
    }

    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let id = self.id;
        let mut stream = Pin::new(&mut self.stream);
        let wrote = self.net.hub().peek(|hub| {
            let outbox = hub.outbox(id);
            if outbox.unwritten().is_empty() {
                return Poll::Ready(Ok(false));
            }
            let written = ready!(stream.as_mut().poll_write(cx, outbox.unwritten()))?;
            outbox.advance(written);
            Poll::Ready(if written == 0 {
                Err(io::Error::from(io::ErrorKind::WriteZero))
            } else {
                Ok(true)
            })
        });
        let was_blocked = std::mem::replace(&mut self.was_blocked, wrote.is_pending());
        if ready!(wrote)? {
            if was_blocked {
                self.net.hub().peek(|hub| hub.note_progress(id));
            }
            if self.net.hub().peek(|hub| hub.has_backlog(id)) {
                self.net.hub().step(|hub| hub.refill(id));
            }
            if self
                .net
                .hub()
                .peek(|hub| !hub.outbox(id).unwritten().is_empty())
            {
                cx.waker().wake_by_ref();
            }
        }
        stream.poll_flush(cx)
    }
}

impl Drop for Pump<'_> {
    fn drop(&mut self) {
        self.net.hub().step(|hub| hub.remove(self.id));
    }
}
