//! A client that sends exactly the packets that it is told to, in rumqttc's encoding. The broker uses another codec.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
};

use bytes::{Bytes, BytesMut};
use roost_client::Profile;
pub use rumqttc::{
    mqttbytes::v4,
    v5::mqttbytes::{QoS, v5::*},
};

use crate::PATIENCE;

#[derive(Debug)]
pub struct Mqtt {
    pub socket: TcpStream,
    unread: BytesMut,
    last_id: u16,
}

/// A CONNECT with a clean start, no keep-alive and empty properties.
pub fn hello(client_id: &str) -> Connect {
    Connect {
        keep_alive: 0,
        client_id: client_id.into(),
        clean_start: true,
        properties: Some(ConnectProperties::new()),
    }
}

/// A CONNECT that starts or resumes a session which never expires.
pub fn resume(client_id: &str) -> Connect {
    let properties = ConnectProperties {
        session_expiry_interval: Some(u32::MAX),
        ..ConnectProperties::new()
    };
    Connect {
        clean_start: false,
        properties: Some(properties),
        ..hello(client_id)
    }
}

/// A PUBLISH at QoS 1 without properties.
pub fn message(topic: &str, payload: impl AsRef<[u8]>) -> Publish {
    Publish::new(
        topic,
        QoS::AtLeastOnce,
        Bytes::copy_from_slice(payload.as_ref()),
        None,
    )
}

/// A will at QoS 1 whose payload is its topic.
pub fn will(topic: &str, delay_s: u32) -> Option<LastWill> {
    let properties = LastWillProperties {
        delay_interval: Some(delay_s),
        payload_format_indicator: None,
        message_expiry_interval: None,
        content_type: None,
        response_topic: None,
        correlation_data: None,
        user_properties: Vec::new(),
    };
    Some(LastWill::new(
        topic,
        topic,
        QoS::AtLeastOnce,
        false,
        Some(properties),
    ))
}

impl Mqtt {
    /// A socket to the login's broker, on which nothing has been sent.
    pub fn open(login: &Profile) -> Self {
        let socket = TcpStream::connect(login.addresses[0].to_string()).unwrap();
        socket
            .set_nodelay(true)
            .and(socket.set_read_timeout(Some(PATIENCE)))
            .and(socket.set_write_timeout(Some(PATIENCE)))
            .unwrap();
        Self {
            socket,
            unread: BytesMut::new(),
            last_id: 0,
        }
    }

    #[track_caller]
    pub fn try_connect(
        login: &Profile,
        connect: Connect,
        will: Option<LastWill>,
    ) -> (Self, ConnAck) {
        let mut client = Self::open(login);
        client.send(&Packet::Connect(
            connect,
            will,
            Some(Login::new(login.name.to_string(), &login.password.0)),
        ));
        match client.receive() {
            Some(Packet::ConnAck(ack)) => (client, ack),
            other => panic!("expected CONNACK, got {other:?}"),
        }
    }

    #[track_caller]
    pub fn connect_with(login: &Profile, connect: Connect) -> Self {
        let (client, ack) = Self::try_connect(login, connect, None);
        assert_eq!(ack.code, ConnectReturnCode::Success, "{ack:?}");
        client
    }

    /// With a clean start and a client id of its own.
    #[track_caller]
    pub fn connect(login: &Profile) -> Self {
        Self::connect_with(
            login,
            hello(&format!("{}.{}", login.name, fastrand::u64(..))),
        )
    }

    /// Connects with MQTT 3.1.1.
    #[track_caller]
    pub fn connect_v4(login: &Profile, mut connect: v4::Connect) -> (Self, v4::ConnAck) {
        let mut client = Self::open(login);
        connect.set_login(login.name.to_string(), &login.password.0);
        client.send_v4(&v4::Packet::Connect(connect));
        match client.receive_v4() {
            Some(v4::Packet::ConnAck(ack)) => (client, ack),
            other => panic!("expected CONNACK, got {other:?}"),
        }
    }

    pub fn send(&mut self, packet: &Packet) {
        let mut bytes = BytesMut::new();
        packet.write(&mut bytes, None).unwrap();
        self.socket.write_all(&bytes).unwrap();
    }

    pub fn send_v4(&mut self, packet: &v4::Packet) {
        let mut bytes = BytesMut::new();
        packet.write(&mut bytes, usize::MAX).unwrap();
        self.socket.write_all(&bytes).unwrap();
    }

    /// The next packet's bytes. `None` once the broker has closed the connection.
    #[track_caller]
    pub fn frame(&mut self) -> Option<BytesMut> {
        let mut buffer = [0; 16_384];
        loop {
            if let Ok(header) = check(self.unread.iter(), None) {
                return Some(self.unread.split_to(header.frame_length()));
            }
            match self.socket.read(&mut buffer) {
                Ok(length @ 1..) => self.unread.extend_from_slice(&buffer[..length]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    panic!("the broker sent nothing")
                }
                _ => return None,
            }
        }
    }

    #[track_caller]
    pub fn receive(&mut self) -> Option<Packet> {
        Some(Packet::read(&mut self.frame()?, None).unwrap())
    }

    #[track_caller]
    pub fn receive_v4(&mut self) -> Option<v4::Packet> {
        Some(v4::Packet::read(&mut self.frame()?, usize::MAX).unwrap())
    }

    pub fn next_id(&mut self) -> u16 {
        self.last_id = self.last_id % u16::MAX + 1;
        self.last_id
    }

    /// Publishes at QoS 1. The next packet must be the answer.
    #[track_caller]
    pub fn publish(&mut self, publish: Publish) -> PubAck {
        let pkid = self.next_id();
        self.send(&Packet::Publish(Publish { pkid, ..publish }));
        match self.receive() {
            Some(Packet::PubAck(ack)) if ack.pkid == pkid => ack,
            other => panic!("expected PUBACK {pkid}, got {other:?}"),
        }
    }

    /// The next packet must be the answer.
    #[track_caller]
    pub fn subscribe_with(
        &mut self,
        filters: Vec<Filter>,
        properties: Option<SubscribeProperties>,
    ) -> SubAck {
        let pkid = self.next_id();
        self.send(&Packet::Subscribe(Subscribe {
            pkid,
            filters,
            properties,
        }));
        match self.receive() {
            Some(Packet::SubAck(ack)) if ack.pkid == pkid => ack,
            other => panic!("expected SUBACK {pkid}, got {other:?}"),
        }
    }

    /// Subscribes at QoS 1, which must be granted.
    #[track_caller]
    pub fn subscribe(&mut self, filter: &str) {
        let ack = self.subscribe_with(vec![Filter::new(filter, QoS::AtLeastOnce)], None);
        assert_eq!(
            ack.return_codes,
            [SubscribeReasonCode::Success(QoS::AtLeastOnce)],
            "{ack:?}"
        );
    }

    /// The next packet, which must be a PUBLISH. It is not acknowledged.
    #[track_caller]
    pub fn peek(&mut self) -> Publish {
        match self.receive() {
            Some(Packet::Publish(publish)) => publish,
            other => panic!("expected PUBLISH, got {other:?}"),
        }
    }

    /// The next packet, which must be a PUBLISH. At QoS 1 it is acknowledged.
    #[track_caller]
    pub fn take(&mut self) -> Publish {
        let publish = self.peek();
        if publish.qos == QoS::AtLeastOnce {
            self.send(&Packet::PubAck(PubAck::new(publish.pkid, None)));
        }
        publish
    }

    /// Reads on until the broker closes the connection, and gives its DISCONNECT if it sent one.
    #[track_caller]
    pub fn closed(&mut self) -> Option<Disconnect> {
        std::iter::from_fn(|| self.receive())
            .filter_map(|packet| {
                if let Packet::Disconnect(it) = packet {
                    Some(it)
                } else {
                    None
                }
            })
            .last()
    }

    /// Says goodbye, and waits until the broker has closed the connection.
    #[track_caller]
    pub fn leave(mut self) {
        self.socket.write_all(&[0xe0, 0]).unwrap();
        while self.frame().is_some() {}
    }
}
