//! Passing live messages between one runner and those who read its output.

use std::pin::Pin;

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use roost_client::Client;
use roost_proto::{
    Blob, Encoding,
    live::{Answer, Ask, Piece},
};
use roost_transfer::Pace;
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use crate::{intake::question::Question, reply::address::ReplyTo, runner::wire::Order};

/// While so many answers are on their way, further ones are dropped, and questions wait. Past as many of those, they are dropped too.
const MAX_UNDER_WAY: usize = 16;
/// A runner holds a piece three times over while it sends it.
const MAX_PIECE_BYTES: usize = 256 * 1024;

type UnderWay = Pin<Box<dyn Future<Output = Option<(usize, Instant)>> + Send + Sync>>;

pub(super) struct Readers {
    /// A courier's pass has none.
    client: Option<Client>,
    questions: mpsc::Receiver<Question>,
    pace: Pace,
    /// A piece that has arrived gives its size, and when it left.
    under_way: FuturesUnordered<UnderWay>,
}

impl Readers {
    pub(super) fn new(client: Option<Client>) -> (mpsc::Sender<Question>, Self) {
        let (ask, questions) = mpsc::channel(MAX_UNDER_WAY);
        let readers = Self {
            client,
            questions,
            pace: Pace::new(MAX_PIECE_BYTES),
            under_way: FuturesUnordered::new(),
        };
        (ask, readers)
    }

    /// Safe to cancel.
    pub(super) async fn next_order(&mut self) -> Option<Order> {
        loop {
            tokio::select! {
                biased;
                Some(sent) = self.under_way.next() => {
                    if let Some((bytes, left)) = sent {
                        self.pace.note(bytes, left.elapsed());
                    }
                }
                question = self.questions.recv(), if self.under_way.len() < MAX_UNDER_WAY => {
                    return Some(self.order_for(question?));
                }
            }
        }
    }

    fn order_for(
        &self,
        Question {
            mut ask, answer_to, ..
        }: Question,
    ) -> Order {
        if let Ask::Read(read) = &mut ask {
            let fitting = self.client.as_ref().map_or(usize::MAX, Client::max_payload);
            read.max_bytes = read.max_bytes.min(self.pace.bytes()).min(fitting);
        }
        Order::Ask(ask, Blob(Encoding::Cbor.encode(&answer_to)))
    }

    pub(super) fn send(&mut self, piece: Piece, address: &Blob) {
        let Some((client, to)) = self.client.as_ref().zip(self.addressee(address)) else {
            return;
        };
        let sent = (piece.bytes(), Instant::now());
        client.announce(to.live_message(&Answer::Piece(piece)));
        let arrived = client
            .flush()
            .map(move |has_arrived| has_arrived.then_some(sent));
        self.under_way.push(Box::pin(arrived));
    }

    /// Counts an answer that another sends, until the result is dropped.
    pub(super) fn count_answer(&mut self) -> oneshot::Sender<()> {
        let (done, under_way) = oneshot::channel();
        self.under_way.push(Box::pin(under_way.map(|_| None)));
        done
    }

    /// Of an answer that has come from the runner. `None` if there is no room for that.
    pub(super) fn addressee(&self, Blob(address): &Blob) -> Option<ReplyTo> {
        let has_room = self.under_way.len() < MAX_UNDER_WAY;
        Encoding::Cbor.decode(address).ok().filter(|_| has_room)
    }
}
