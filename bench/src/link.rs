//! One connection of the load generator, over any of the three transports.

use bytes::{Buf, BytesMut};
use futures_util::{SinkExt, StreamExt};
use roost_client::Profile;
use roost_rig::mqtt::{
    Connect, ConnectReturnCode, Filter, Login, Packet, QoS, Subscribe, SubscribeReasonCode, check,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, client::IntoClientRequest},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transport {
    Tcp,
    Tls,
    WebSocket,
}

enum Stream {
    Tcp(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
    WebSocket(Box<WebSocketStream<TcpStream>>),
}

pub(crate) struct Link {
    stream: Stream,
    pub(crate) input: BytesMut,
    pub(crate) output: BytesMut,
    /// How much one read may take. It grows with the traffic, so that idle connections stay small.
    read_bytes: usize,
}

impl Link {
    /// TLS is used if the login asks for it.
    pub(crate) async fn connect(
        login: &Profile,
        transport: Transport,
        mut connect: Connect,
    ) -> Self {
        let address = &login.addresses[0];
        let socket = TcpStream::connect(address.to_string()).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let stream = match (
            roost_client::tls::client_config(&login.security).unwrap(),
            transport,
        ) {
            (Some(tls), _) => Stream::Tls(Box::new(
                TlsConnector::from(tls)
                    .connect(address.host.clone().try_into().unwrap(), socket)
                    .await
                    .unwrap(),
            )),
            (None, Transport::WebSocket) => {
                let mut request = format!("ws://{address}/mqtt")
                    .into_client_request()
                    .unwrap();
                request
                    .headers_mut()
                    .insert("Sec-WebSocket-Protocol", "mqtt".parse().unwrap());
                Stream::WebSocket(Box::new(
                    tokio_tungstenite::client_async(request, socket)
                        .await
                        .unwrap()
                        .0,
                ))
            }
            (None, _) => Stream::Tcp(socket),
        };
        let mut link = Self {
            stream,
            input: BytesMut::new(),
            output: BytesMut::new(),
            read_bytes: 1_024,
        };
        connect
            .properties
            .iter_mut()
            .for_each(|properties| properties.receive_maximum = Some(1_024));
        link.put(&Packet::Connect(
            connect,
            None,
            Some(Login::new(login.name.to_string(), &login.password.0)),
        ));
        let ack = link.packet().await;
        assert!(
            matches!(&ack, Packet::ConnAck(ack) if ack.code == ConnectReturnCode::Success),
            "{ack:?}"
        );
        link
    }

    pub(crate) fn put(&mut self, packet: &Packet) {
        packet.write(&mut self.output, None).unwrap();
    }

    pub(crate) async fn subscribe(&mut self, filter: &str, qos: QoS) {
        self.put(&Packet::Subscribe(Subscribe {
            pkid: 1,
            filters: vec![Filter::new(filter, qos)],
            properties: None,
        }));
        let ack = self.packet().await;
        assert!(
            matches!(&ack, Packet::SubAck(ack) if ack.return_codes == [SubscribeReasonCode::Success(qos)]),
            "{ack:?}"
        );
    }

    /// Sends what has been put, and gives the next packet.
    pub(crate) async fn packet(&mut self) -> Packet {
        loop {
            if check(self.input.iter(), None).is_ok() {
                return Packet::read(&mut self.input, None).unwrap();
            }
            self.flush().await;
            self.read().await;
        }
    }

    pub(crate) async fn flush(&mut self) {
        match &mut self.stream {
            _ if self.output.is_empty() => {}
            Stream::Tcp(stream) => stream.write_all(&self.output).await.unwrap(),
            Stream::Tls(stream) => stream
                .write_all(&self.output)
                .await
                .and(stream.flush().await)
                .unwrap(),
            Stream::WebSocket(stream) => stream
                .send(Message::binary(self.output.to_vec()))
                .await
                .unwrap(),
        }
        self.output.clear();
    }

    /// Safe to cancel.
    pub(crate) async fn read(&mut self) {
        self.input.reserve(self.read_bytes);
        let length = match &mut self.stream {
            Stream::Tcp(stream) => stream.read_buf(&mut self.input).await.unwrap(),
            Stream::Tls(stream) => stream.read_buf(&mut self.input).await.unwrap(),
            Stream::WebSocket(stream) => {
                let data = stream.next().await.unwrap().unwrap().into_data();
                self.input.extend_from_slice(&data);
                data.remaining().max(1)
            }
        };
        assert!(length > 0, "the broker closed the connection");
        self.read_bytes = self.read_bytes.max(2 * length).min(256 * 1_024);
    }

    /// Says goodbye, and waits until the broker has closed its side.
    pub(crate) async fn leave(mut self) {
        self.output.extend_from_slice(&[0xe0, 0]);
        self.flush().await;
        if let Stream::Tcp(stream) = &mut self.stream {
            _ = stream.read_to_end(&mut Vec::new()).await;
        }
    }
}
