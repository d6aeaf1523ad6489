//! One connection, from its CONNACK to its end.

use std::{sync::Arc, time::Duration};

use bytes::BytesMut;
use rumqttc::v5::mqttbytes::{
    Error as CodecError, QoS,
    v5::{Filter, Packet, RetainForwardRule, SubAck, Subscribe},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf},
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};

use crate::{Event, Failure, Incoming, Options, link::Link};

/// For a lookup, a TCP connection or a handshake. It is enough for a login that the broker is slowing down.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
/// Four times the broker's default limit, so that the broker never has to skip a message.
pub(crate) const MAX_INCOMING_BYTES: u32 = 8 * 1024 * 1024;
const READ_BYTES: usize = 8 * 1024;
/// After a failed write, what the broker said before it left is still read for this long.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub(crate) trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

/// The packets that arrive.
pub(crate) struct Reader {
    stream: ReadHalf<Box<dyn Stream>>,
    unread: BytesMut,
}

impl Reader {
    pub(crate) fn new(stream: ReadHalf<Box<dyn Stream>>) -> Self {
        Self {
            stream,
            unread: BytesMut::new(),
        }
    }

    pub(crate) async fn next(&mut self) -> Result<Packet, Failure> {
        loop {
            match Packet::read(&mut self.unread, Some(MAX_INCOMING_BYTES)) {
                Ok(packet) => return Ok(packet),
                Err(CodecError::InsufficientBytes(missing)) => {
                    self.unread.reserve(missing.max(READ_BYTES))
                }
                Err(error) => {
                    return Err(Failure::Lost(format!("it does not speak MQTT 5: {error}")));
                }
            }
            if self
                .stream
                .read_buf(&mut self.unread)
                .await
                .map_err(Failure::closed)?
                == 0
            {
                return Err(Failure::closed(std::io::ErrorKind::UnexpectedEof.into()));
            }
        }
    }
}

pub(crate) struct Connection {
    pub(crate) reader: Reader,
    pub(crate) writer: WriteHalf<Box<dyn Stream>>,
    pub(crate) link: Arc<Link>,
    pub(crate) keep_alive: Duration,
    /// The broker let the client in only without its will.
    pub(crate) will_refused: bool,
}

impl Connection {
    /// Subscribes, then carries messages until the connection ends. `Ok` if this side ended it.
    pub(crate) async fn converse(
        self,
        options: &Options,
        events: &mpsc::Sender<Event>,
        mut on_subscribed: impl FnMut(Option<SubAck>),
    ) -> Result<(), Failure> {
        let Self {
            reader,
            writer,
            link,
            keep_alive,
            ..
        } = self;
        let mut subscribe_by = None;
        if options.subscriptions.is_empty() {
            on_subscribed(None);
        } else {
            subscribe(&link, options);
            subscribe_by = Some(Instant::now() + CONNECT_TIMEOUT.max(2 * keep_alive));
        }
        let failure = tokio::select! {
            biased;
            failure = receive(reader, &link, events, subscribe_by, on_subscribed) => failure,
            failure = transmit(writer, &link) => failure,
            failure = keep_watch(&link, keep_alive) => failure,
        };
        if link.is_leaving() {
            Ok(())
        } else {
            Err(failure)
        }
    }
}

fn subscribe(link: &Link, options: &Options) {
    // With the retain flag preserved, a reader can tell a retained command even when it arrives live.
    let filters = options.subscriptions.iter().map(|interest| Filter {
        nolocal: interest.no_local,
        preserve_retain: true,
        retain_forward_rule: RetainForwardRule::Never,
        ..Filter::new(&interest.filter, link.granted.qos(options, interest))
    });
    link.write(|outgoing, liveness| {
        let subscribe = Subscribe {
            pkid: outgoing.next_id(),
            filters: filters.collect(),
            properties: None,
        };
        outgoing.send(&Packet::Subscribe(subscribe), liveness);
    });
}

async fn receive(
    mut reader: Reader,
    link: &Arc<Link>,
    events: &mpsc::Sender<Event>,
    mut subscribe_by: Option<Instant>,
    mut on_subscribed: impl FnMut(Option<SubAck>),
) -> Failure {
    loop {
        match reader.next().await {
            Ok(Packet::Publish(publish)) => {
                let confirmed = publish.qos != QoS::AtMostOnce;
                if events
                    .try_send(Event::Message(Incoming::new(publish, link)))
                    .is_err()
                    && confirmed
                {
                    return Failure::Lost("messages arrive faster than they are read".into());
                }
            }
            Ok(Packet::PubAck(ack)) => {
                link.write(|outgoing, liveness| outgoing.answered(ack, liveness))
            }
            Ok(Packet::SubAck(ack)) => {
                subscribe_by = None;
                on_subscribed(Some(ack));
            }
            // A broker answers in order, so it is no slow link that holds up the SUBACK.
            Ok(Packet::PingResp(_)) if subscribe_by.is_some_and(|due| due < Instant::now()) => {
                return Failure::Lost("the broker does not answer the subscriptions".into());
            }
            Ok(Packet::PingResp(_)) => {
                link.write(|outgoing, liveness| outgoing.ping_answered(liveness))
            }
            Ok(Packet::Disconnect(disconnect)) => return Failure::dismissed(disconnect),
            Ok(_) => {}
            Err(failure) => return failure,
        }
        if reader.unread.is_empty() {
            link.liveness().caught_up();
        }
    }
}

async fn transmit(mut writer: WriteHalf<Box<dyn Stream>>, link: &Link) -> Failure {
    let write_all = async {
        while let Some(bytes) = link.unwritten().await {
            writer.write_all(&bytes).await?;
            writer.flush().await?;
        }
        writer.shutdown().await
    };
    let error = write_all
        .await
        .err()
        .unwrap_or(std::io::ErrorKind::NotConnected.into());
    sleep(LAST_WORDS).await;
    Failure::closed(error)
}

/// Pings, and returns when the broker has been silent for too long.
async fn keep_watch(link: &Link, keep_alive: Duration) -> Failure {
    let mut next_ping = Instant::now() + keep_alive;
    loop {
        let dead_at = link.liveness().dead_at();
        if dead_at <= Instant::now() {
            return Failure::Lost("the broker has stopped answering".into());
        } else if next_ping <= Instant::now() {
            link.write(|outgoing, liveness| outgoing.ping(None, liveness));
            next_ping = Instant::now() + keep_alive;
        }
        sleep_until(dead_at.min(next_ping)).await;
    }
}
