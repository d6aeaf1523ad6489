//! From one host name to a connection that the broker has let in.

use std::{
    collections::VecDeque,
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::BytesMut;
use rumqttc::v5::mqttbytes::v5::{Connect, ConnectProperties, ConnectReturnCode, Login, Packet};
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncWriteExt, split},
    net::{TcpSocket, TcpStream, lookup_host},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tokio_rustls::TlsConnector;
use tokio_util::io::InspectReader;

use crate::{
    Address, Failure, Options,
    connection::{CONNECT_TIMEOUT, Connection, MAX_INCOMING_BYTES, Reader, Stream},
    granted::Granted,
    link::Link,
    liveness::Liveness,
};

/// How long one of a name's addresses is tried alone, as RFC 8305 advises.
const HEAD_START: Duration = Duration::from_millis(250);
const SHORTEST_KEEP_ALIVE: Duration = Duration::from_secs(5);

/// How to connect.
pub(crate) struct Dial<'a> {
    pub(crate) options: &'a Options,
    pub(crate) client_id: &'a str,
    pub(crate) tls: Option<&'a Arc<ClientConfig>>,
    pub(crate) with_will: bool,
}

async fn in_time<T>(step: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let outcome = timeout(CONNECT_TIMEOUT, step).await;
    outcome.unwrap_or_else(|_| Err(Failure::Unreachable("it did not answer in time".into())))
}

fn unreachable(error: io::Error) -> Failure {
    Failure::Unreachable(error.to_string())
}

impl Dial<'_> {
    /// Each of the name's addresses gets a try of its own, until a broker answers.
    pub(crate) async fn connect(&self, address: &Address) -> Result<Connection, Failure> {
        let lookup = async {
            lookup_host((&*address.host, address.port))
                .await
                .map_err(unreachable)
        };
        let mut untried: VecDeque<_> = in_time(lookup).await?.collect();
        let mut most_telling = Failure::Unreachable(String::new());
        let mut sockets = JoinSet::new();
        loop {
            if let Some(peer) = untried.pop_front() {
                sockets.spawn(in_time(open_socket(peer, self.options.send_buffer)));
            }
            let socket = tokio::select! {
                Some(Ok(socket)) = sockets.join_next() => socket,
                () = sleep(HEAD_START), if !untried.is_empty() => continue,
                else => return Err(most_telling),
            };
            // One handshake at a time: two with the same client id would evict each other.
            match in_time(async { self.shake_hands(socket?, &address.host).await }).await {
                Err(failure) if !failure.is_refusal() => most_telling = most_telling.max(failure),
                answer => return answer,
            }
        }
    }

    async fn shake_hands(&self, socket: TcpStream, host: &str) -> Result<Connection, Failure> {
        let keep_alive = self.options.keep_alive.max(SHORTEST_KEEP_ALIVE);
        let liveness = Arc::new(Mutex::new(Liveness::new(keep_alive, Instant::now())));
        let listener = liveness.clone();
        let socket = InspectReader::new(socket, move |_| {
            listener.lock().expect("not poisoned").heard(Instant::now());
        });
        let stream: Box<dyn Stream> = match self.tls {
            None => Box::new(socket),
            Some(config) => {
                let name = ServerName::try_from(host.to_owned())
                    .map_err(|error| Failure::Tls(error.to_string()))?;
                let secured = TlsConnector::from(config.clone())
                    .connect(name, socket)
                    .await;
                Box::new(secured.map_err(|error| Failure::Tls(error.to_string()))?)
            }
        };
        let (reader, mut writer) = split(stream);
        let mut hello = BytesMut::new();
        self.hello(keep_alive)
            .write(&mut hello, None)
            .map_err(|error| Failure::Lost(error.to_string()))?;
        writer.write_all(&hello).await.map_err(Failure::closed)?;
        writer.flush().await.map_err(Failure::closed)?;

        let mut reader = Reader::new(reader);
        let granted = match reader.next().await? {
            Packet::ConnAck(ack) if ack.code == ConnectReturnCode::Success => Granted(ack),
            Packet::ConnAck(ack) => return Err(Failure::turned_away(ack)),
            _ => return Err(Failure::Lost("the broker sent no CONNACK".into())),
        };
        let keep_alive = granted.keep_alive().unwrap_or(keep_alive);
        let link = Arc::new(Link::new(granted, liveness, keep_alive));
        Ok(Connection {
            reader,
            writer,
            link,
            keep_alive,
            will_refused: !self.with_will,
        })
    }

    fn hello(&self, keep_alive: Duration) -> Packet {
        let Options {
            profile,
            persistent,
            will,
            window,
            ..
        } = self.options;
        let properties = ConnectProperties {
            session_expiry_interval: persistent.then_some(u32::MAX),
            receive_maximum: Some(*window),
            max_packet_size: Some(MAX_INCOMING_BYTES),
            ..ConnectProperties::new()
        };
        let connect = Connect {
            keep_alive: keep_alive.as_secs().try_into().unwrap_or(u16::MAX),
            client_id: self.client_id.into(),
            clean_start: !persistent,
            properties: Some(properties),
        };
        let will = will
            .clone()
            .filter(|_| self.with_will)
            .map(|will| will.into_will());
        Packet::Connect(
            connect,
            will,
            Some(Login::new(profile.name.to_string(), &profile.password.0)),
        )
    }
}

async fn open_socket(peer: SocketAddr, send_buffer: Option<u32>) -> Result<TcpStream, Failure> {
    let socket = if peer.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }
    .map_err(unreachable)?;
    socket.set_nodelay(true).map_err(unreachable)?;
    if let Some(bytes) = send_buffer {
        socket.set_send_buffer_size(bytes).map_err(unreachable)?;
    }
    socket.connect(peer).await.map_err(unreachable)
}
