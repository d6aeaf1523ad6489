//! Moving one connection's bytes between its socket and the hub.

use std::{
    cell::Cell,
    future::poll_fn,
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
    time::Instant,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    task,
};

use super::{
    context::{Net, Scratch},
    input::Input,
    stream::{LINGER, READ_BYTES, Stream, close_gently},
    websocket,
};
use crate::mqtt::{
    hub::Hub,
    ids::ConnectionId,
    shares::{Account, Resource, SMALL_PACKET_BYTES, Ticket},
};

enum Flow {
    GoesOn,
    Ended,
}

pub(super) struct Pump<'a> {
    net: &'a Net,
    id: ConnectionId,
    stream: Box<dyn Stream>,
    /// From the socket, since the last turn.
    bytes_read: Rc<Cell<u64>>,
    /// Whether the socket was full at the last write.
    was_blocked: bool,
    input: Input,
    account: Account,
    /// While it waits for its login's turn.
    ticket: Option<Ticket>,
}

impl<'a> Pump<'a> {
    pub(super) fn new(
        net: &'a Net,
        id: ConnectionId,
        stream: Box<dyn Stream>,
        bytes_read: Rc<Cell<u64>>,
        input: Input,
    ) -> Self {
        Self {
            net,
            id,
            stream,
            bytes_read,
            was_blocked: false,
            input,
            account: net.hub().peek(|hub| hub.account(id)),
            ticket: None,
        }
    }

    pub(super) async fn run(mut self) {
        self.net.lobby().leave(task::id());
        poll_fn(|cx| self.poll_open(cx)).await;
        self.net.lobby().enter(task::id());
        self.input.clear();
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
        if !self.net.hub().peek(|hub| hub.is_open(id)) {
            return Poll::Ready(());
        }
        let wants_input = self
            .net
            .hub()
            .peek(|hub| hub.may_go_on(id, self.input.next(), cx.waker()));
        let turn = if wants_input {
            self.poll_turn(cx)
        } else {
            Poll::Pending
        };
        let has_more = self.input.has_left_over() || (wants_input && self.ticket.is_some());
        match turn {
            Poll::Ready(Flow::GoesOn) => {
                // The answers go out after the other connections have had their turn, together with what those send.
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            Poll::Pending if writable || has_more => {}
            Poll::Pending | Poll::Ready(Flow::Ended) => return Poll::Ready(()),
        }
        if !self.net.hub().peek(|hub| hub.is_open(id)) {
            return Poll::Ready(());
        }
        self.net
            .hub()
            .peek(|hub| hub.outbox(id).wake_on_news(cx.waker()));
        Poll::Pending
    }

    /// Reads once, if its login has time left in this round.
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Flow> {
        let has_company = self.net.hub().peek(|hub| hub.has_company(&self.account));
        let Some(time) = self.account.turn().left(has_company) else {
            self.net
                .rounds()
                .wait(&self.account, &mut self.ticket, cx.waker());
            return Poll::Pending;
        };
        let started = Instant::now();
        let flow = self.poll_read(cx, started + time);
        self.account.turn().spend(started.elapsed(), has_company);
        if !self.input.has_left_over() {
            self.ticket = None;
        }
        flow
    }

    fn poll_read(&mut self, cx: &mut Context<'_>, turn_ends: Instant) -> Poll<Flow> {
        let id = self.id;
        let Scratch { bytes, packets } = &mut *self.net.scratch();
        // Half of the share is kept for packets that have begun, or none of them could ever end.
        let is_short = self.account.used(Resource::Input) > self.account.share(Resource::Input) / 2;
        if !self.input.has_left_over() {
            let most = if is_short {
                self.input
                    .bytes_missing()
                    .clamp(SMALL_PACKET_BYTES, READ_BYTES)
            } else {
                READ_BYTES
            };
            let mut read = ReadBuf::new(&mut bytes[..most]);
            let outcome = Pin::new(&mut self.stream).poll_read(cx, &mut read);
            let has_bytes = self.bytes_read.take() > 0;
            if has_bytes && outcome.is_pending() {
                self.net.hub().peek(|hub| hub.note_progress(id));
            }
            if has_bytes && let growth @ 1.. = websocket::take_growth(&mut *self.stream) {
                self.net.hub().step(|hub| hub.charge_buffer(id, growth));
            }
            if ready!(outcome).is_err() || read.filled().is_empty() {
                return Poll::Ready(Flow::Ended);
            }
            self.net
                .hub()
                .peek(|hub| hub.count_bytes(read.filled().len(), 0));
            self.input.decode(read.filled(), packets);
        }
        let is_between_packets = !packets.is_empty() || self.input.has_left_over();
        self.net.hub().step(|hub| {
            self.input.pass_on(packets, |packets, decoded| {
                hub.receive(id, packets, decoded, || Instant::now() > turn_ends);
            });
            if is_between_packets && is_short {
                self.input.shrink();
            }
            hub.set_input_bytes(id, self.input.bytes_held());
        });
        Poll::Ready(Flow::GoesOn)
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
        let mut has_freed = false;
        let wrote = self.net.hub().peek(|hub| {
            let outbox = hub.outbox(id);
            if outbox.unwritten().is_empty() {
                return Poll::Ready(Ok(false));
            }
            let written = ready!(stream.as_mut().poll_write(cx, outbox.unwritten()))?;
            has_freed = outbox.advance(written);
            hub.count_bytes(0, written);
            hub.note_movement(id);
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
            if has_freed {
                self.net.hub().step(Hub::resume_stalled);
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
