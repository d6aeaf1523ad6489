//! From an accepted socket to a connection in the hub: TLS, WebSocket, CONNECT and the password, within one deadline.

use std::{cell::Cell, net::SocketAddr, pin::pin, rc::Rc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use rmqtt_codec::v5::Packet;
use roost_text::quoted;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::io::InspectReader;

use super::{Net, Stream, pump::Pump, websocket};
use crate::{
    hub::Arrival,
    wire::{Code, Decoder, Dialect, Fault, MAX_CONNECT_BYTES},
};

/// Most CONNECT packets fit.
const FIRST_READ_BYTES: usize = 512;
/// A handshake gets a second more for each so many bytes, so that a large will gets through at 16 kbit/s.
const SLOWEST_BYTES_PER_SECOND: u64 = 1_500;
/// How long a refused client has to read why.
pub(super) const LINGER: Duration = Duration::from_secs(2);

pub(super) async fn perform(
    net: &Net,
    socket: TcpStream,
    peer: SocketAddr,
    tls: Option<TlsAcceptor>,
) -> Option<Pump<'_>> {
    let bytes_read = Rc::new(Cell::new(0));
    let mut handshake = pin!(try_perform(net, socket, bytes_read.clone(), peer, tls));
    let (mut patience, mut granted_s) = (net.limits.handshake.0, 0);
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
    match outcome {
        Ok(pump) => pump,
        Err(error) => {
            net.hub.step(|hub| {
                hub.complain(format_args!("no handshake with {peer}: {}", roost_host::report::line(&error)))
            });
            None
        }
    }
}

async fn try_perform(
    net: &Net,
    socket: TcpStream,
    bytes_read: Rc<Cell<u64>>,
    peer: SocketAddr,
    tls: Option<TlsAcceptor>,
) -> Result<Option<Pump<'_>>> {
    // Counted below TLS and WebSocket, which pass on nothing until a whole record or message is there.
    let counter = bytes_read.clone();
    let socket =
        InspectReader::new(socket, move |bytes: &[u8]| counter.update(|count| count + bytes.len() as u64));
    let mut stream: Box<dyn Stream> = match tls {
        Some(tls) => Box::new(Box::pin(tls.accept(socket)).await.context("TLS failed")?),
        None => Box::new(socket),
    };
    let mut bytes = Vec::with_capacity(FIRST_READ_BYTES);
    // A port scan or a health check says nothing, and is not worth a line.
    if stream.read_buf(&mut bytes).await.unwrap_or(0) == 0 {
        return Ok(None);
    }
    match bytes[0] {
        b'G' => {
            stream = Box::pin(websocket::accept(stream, bytes.split_off(0), net.limits.packet_bytes)).await?
        }
        0x16 => bail!("it speaks TLS, and this is the plain port"),
        _ => {}
    }

    let (mut decoder, mut packets) = (Decoder::new(net.limits.packet_bytes), Vec::new());
    let mut fed = decoder.feed(&bytes, &mut packets);
    while fed.is_ok() && packets.is_empty() {
        bytes.clear();
        bytes.reserve(FIRST_READ_BYTES);
        anyhow::ensure!(
            stream.read_buf(&mut bytes).await? > 0,
            "it closed the connection before its CONNECT was complete"
        );
        fed = decoder.feed(&bytes, &mut packets);
    }
    let connect = if let Some(Packet::Connect(connect)) = (!packets.is_empty()).then(|| packets.remove(0)) {
        Some(connect)
    } else {
        None
    };
    let dialect = Dialect::new(decoder.is_v5() == Some(true), connect.as_deref());
    let who =
        connect.as_ref().and_then(|connect| connect.username.as_deref()).map(|name| known_name(net, name));
    let connected = match connect {
        Some(connect) => log_in(net, peer, dialect, connect)
            .await
            .and_then(|arrival| net.hub.step(|hub| hub.connect(arrival))),
        None => fed.clone().and(Err(Fault::protocol("the first packet is not CONNECT"))),
    };
    match connected {
        Ok(id) => {
            websocket::trust(&mut *stream);
            let pump = Pump::new(net, id, stream, bytes_read, decoder);
            pump.hand_over(&mut packets, fed);
            Ok(Some(pump))
        }
        Err(fault) => {
            let who = who.as_deref().unwrap_or("a client");
            net.hub.step(|hub| hub.complain(format_args!("refused {who} from {peer}: {}", fault.reason)));
            let mut answer = Vec::new();
            dialect.reject(&mut answer, &fault);
            let part = async {
                stream.write_all(&answer).await?;
                part(&mut stream).await
            };
            _ = timeout(LINGER, part).await;
            Ok(None)
        }
    }
}

/// A name that is no login is left out of the log: it may be a password in the wrong field.
fn known_name(net: &Net, typed: &str) -> String {
    match net.hub.peek(|hub| hub.directory.borrow().credentials(typed)) {
        Some((name, _)) => format!("login {}", quoted(&name)),
        None => "an unknown login".into(),
    }
}

async fn log_in(
    net: &Net,
    peer: SocketAddr,
    dialect: Dialect,
    connect: Box<rmqtt_codec::v5::Connect>,
) -> Result<Arrival, Fault> {
    match (&connect.auth_method, &connect.auth_data) {
        (Some(_), _) => {
            return Err(Fault::new(
                Code::BadAuthenticationMethod,
                "this broker takes a name and a password only",
            ));
        }
        (None, Some(_)) => return Err(Fault::protocol("there is authentication data without a method")),
        (None, None) => {}
    }
    let Some(name) = &connect.username else {
        return Err(Fault::new(Code::NotAuthorized, "nobody connects without a login")
            .hint("make one with `ctl user add`"));
    };
    let login = net.hub.peek(|hub| hub.directory.borrow().credentials(name));
    let proved =
        net.verifier.verify(peer.ip(), login.clone(), connect.password.as_deref().unwrap_or_default()).await;
    let login =
        login.filter(|_| proved).ok_or(Fault::new(Code::BadLogin, "the name or the password is wrong"))?;
    if !login.0.is_fleet() {
        _ = net.open.clone().wait_for(|open| *open).await;
    }
    Ok(Arrival { peer, dialect, login, connect })
}

/// Closes a stream without a reset, which could overtake the last packet: a socket with unread input sends one.
pub(super) async fn part(stream: &mut Box<dyn Stream>) -> std::io::Result<()> {
    stream.shutdown().await?;
    tokio::io::copy(stream, &mut tokio::io::sink()).await.map(drop)
}
