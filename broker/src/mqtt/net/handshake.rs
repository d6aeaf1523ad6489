//! From an accepted socket to a connection in the hub: TLS, WebSocket, CONNECT and the password, within one deadline.

use std::{
    cell::Cell, future::poll_fn, net::SocketAddr, pin::pin, rc::Rc, sync::Arc, time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rmqtt_codec::v5::{Connect, Packet};
use roost_host::report;
use roost_text::quoted;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task,
    time::timeout,
};

use tokio_util::io::InspectReader;

use super::{
    context::Net,
    door::Way,
    input::Input,
    lobby::LARGE_BYTES,
    pump::Pump,
    secure::{self, TlsSettings},
    stream::{LINGER, Stream, close_gently},
    websocket,
};
use crate::mqtt::{
    hub::Applicant,
    ids::ConnectionId,
    wire::{Code, Decoder, Dialect, Fault, MAX_CONNECT_BYTES},
};

/// Most CONNECT packets fit.
const FIRST_READ_BYTES: usize = 512;
/// A handshake gets a second more for each so many bytes, so that a large will gets through at 16 kbit/s.
const SLOWEST_BYTES_PER_SECOND: u64 = 1_500;
/// The first byte of an HTTP GET, and of TLS.
const HTTP_START: u8 = b'G';
const TLS_START: u8 = 0x16;

pub(super) async fn perform(
    net: &Net,
    socket: TcpStream,
    peer: SocketAddr,
    tls: Option<Arc<dyn TlsSettings>>,
) -> Option<Pump<'_>> {
    let bytes_read = Rc::new(Cell::new(0));
    let mut steps = pin!(try_perform(net, socket, bytes_read.clone(), peer, tls));
    let mut handshake = poll_fn(|cx| {
        let polled = steps.as_mut().poll(cx);
        if polled.is_pending() && bytes_read.get() > LARGE_BYTES {
            let turned_out = net.lobby().note_large(task::id());
            net.note_turned_out(turned_out);
        }
        polled
    });
    let mut patience = net.limits().handshake.0;
    let mut granted_s = 0;
    let outcome = loop {
        if let Ok(outcome) = timeout(patience, &mut handshake).await {
            break outcome;
        }
        let earned_s = bytes_read.get().min(MAX_CONNECT_BYTES as u64) / SLOWEST_BYTES_PER_SECOND;
        if earned_s == granted_s {
            break Err(anyhow!("it took too long"));
        }
        patience = Duration::from_secs(earned_s - granted_s);
        granted_s = earned_s;
    };
    outcome.unwrap_or_else(|error| {
        net.complain(format_args!(
            "no handshake with {peer}: {}",
            report::line(&error)
        ));
        None
    })
}

async fn try_perform(
    net: &Net,
    socket: TcpStream,
    bytes_read: Rc<Cell<u64>>,
    peer: SocketAddr,
    tls: Option<Arc<dyn TlsSettings>>,
) -> Result<Option<Pump<'_>>> {
    let way = Way {
        from: peer.ip(),
        is_tls: tls.is_some(),
    };
    // Counted below TLS and WebSocket, which pass on nothing until a whole record or message is there.
    let counter = bytes_read.clone();
    let socket = InspectReader::new(socket, move |bytes: &[u8]| {
        counter.update(|count| count + bytes.len() as u64)
    });
    let mut stream: Box<dyn Stream> = match tls {
        Some(tls) => Box::pin(secure::accept(socket, tls))
            .await
            .context("TLS failed")?,
        None => Box::new(socket),
    };
    let mut bytes = Vec::with_capacity(FIRST_READ_BYTES);
    // A port scan or a health check says nothing, and is not worth a line.
    if stream.read_buf(&mut bytes).await.unwrap_or(0) == 0 {
        return Ok(None);
    }
    let packet_bytes = net.limits().packet_bytes;
    match bytes[0] {
        HTTP_START => {
            stream = Box::pin(websocket::accept(stream, bytes.split_off(0), packet_bytes)).await?
        }
        TLS_START => bail!("it speaks TLS, and this is the plain port"),
        _ => {}
    }

    let mut decoder = Decoder::new(packet_bytes);
    let mut packets = Vec::new();
    let mut decoded = decoder.feed(&bytes, &mut packets);
    while decoded.is_ok() && packets.is_empty() {
        bytes.clear();
        bytes.reserve(FIRST_READ_BYTES);
        ensure!(
            stream.read_buf(&mut bytes).await? > 0,
            "it closed the connection before its CONNECT was complete"
        );
        decoded = decoder.feed(&bytes, &mut packets);
    }
    let connect = take_connect(&mut packets, &decoded);
    let dialect = Dialect::new(decoder.is_v5() == Some(true), connect.as_deref().ok());
    let who = describe(
        net,
        connect
            .as_ref()
            .ok()
            .and_then(|connect| connect.username.as_deref()),
    );
    match async { log_in(net, peer, way, dialect, connect?).await }.await {
        Ok(id) => {
            websocket::trust(&mut *stream);
            let input = Input::new(decoder, packets, decoded);
            Ok(Some(Pump::new(net, id, stream, bytes_read, input)))
        }
        Err(fault) => {
            net.complain(format_args!("refused {who} from {peer}: {}", fault.reason));
            _ = timeout(LINGER, reject(&mut stream, dialect, &fault)).await;
            Ok(None)
        }
    }
}

/// Takes the first packet, which must be a CONNECT.
pub(crate) fn take_connect(
    packets: &mut Vec<Packet>,
    decoded: &Result<(), Fault>,
) -> Result<Box<Connect>, Fault> {
    if !packets.is_empty()
        && let Packet::Connect(connect) = packets.remove(0)
    {
        return Ok(connect);
    }
    decoded.clone()?;
    Err(Fault::protocol("the first packet is not CONNECT"))
}

/// A name that is no login is left out of the log: it may be a password in the wrong field.
fn describe(net: &Net, typed: Option<&str>) -> String {
    let Some(typed) = typed else {
        return "a client".into();
    };
    if net.hub().peek(|hub| hub.candidates(typed).is_empty()) {
        return "an unknown login".into();
    }
    format!("login {}", quoted(typed))
}

async fn log_in(
    net: &Net,
    peer: SocketAddr,
    way: Way,
    dialect: Dialect,
    connect: Box<Connect>,
) -> Result<ConnectionId, Fault> {
    if connect.auth_method.is_some() {
        return Err(Fault::new(
            Code::BadAuthenticationMethod,
            "this broker takes a name and a password only",
        ));
    }
    if connect.auth_data.is_some() {
        return Err(Fault::protocol(
            "there is authentication data without a method",
        ));
    }
    let identity = net.log_in(way, &connect).await?;
    net.hub().step(|hub| {
        hub.connect(Applicant {
            peer,
            dialect,
            identity,
            connect,
        })
    })
}

async fn reject(
    stream: &mut Box<dyn Stream>,
    dialect: Dialect,
    fault: &Fault,
) -> std::io::Result<()> {
    let mut answer = Vec::new();
    dialect.reject(&mut answer, fault);
    stream.write_all(&answer).await?;
    close_gently(stream).await
}
