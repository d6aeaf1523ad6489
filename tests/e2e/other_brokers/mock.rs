//! Answers that the real brokers give only when they are set up oddly or are in trouble.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
};

use bytes::BytesMut;
use roost_client::Profile;
use roost_proto::{Command, Encoding};
use roost_rig::{
    Agent, PATIENCE, Process, eventually, loopback,
    mqtt::{
        Packet, PingResp, PubAck, PubAckReason, Publish, QoS, SubAck, Subscribe,
        SubscribeReasonCode,
    },
};

use super::Site;

/// CONNACK properties.
const ONE_DAY_SESSIONS: &[u8] = &[0x11, 0, 1, 0x51, 0x80];
const PACKETS_OF_4096: &[u8] = &[0x27, 0, 0, 0x10, 0];
const ONLY_QOS_0: &[u8] = &[0x24, 0];
const NO_RETAIN: &[u8] = &[0x25, 0];
const NO_WILDCARDS: &[u8] = &[0x28, 0];
const NO_KEEP_ALIVE: &[u8] = &[0x13, 0, 0];
const ONE_AT_A_TIME: &[u8] = &[0x21, 0, 1];
const LIKE_RABBITMQ: &[u8] = &[0x24, 1, 0x2a, 0];

struct Mock(TcpListener);

struct Peer {
    socket: TcpStream,
    unread: BytesMut,
}

impl Mock {
    fn new() -> Self {
        let listener = TcpListener::bind((loopback(), 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    fn login(&self, name: &str) -> Profile {
        format!("mqtt://{name}:secret@{}", self.0.local_addr().unwrap())
            .parse()
            .unwrap()
    }

    fn accept(&self, properties: &[&[u8]]) -> (Peer, Subscribe) {
        let socket = eventually("a client has come", || self.0.accept().ok()).0;
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut peer = Peer {
            socket,
            unread: BytesMut::new(),
        };
        let properties = properties.concat();
        assert!(matches!(peer.receive(), Packet::Connect(..)));
        let length = properties.len() as u8;
        peer.socket
            .write_all(&[&[0x20, length + 3, 0, 0, length], &properties[..]].concat())
            .unwrap();
        let Packet::Subscribe(subscribe) = peer.receive() else {
            panic!("no SUBSCRIBE")
        };
        (peer, subscribe)
    }

    /// Accepts a client, and grants its subscriptions at this QoS.
    fn admit(&self, properties: &[&[u8]], qos: QoS) -> Peer {
        let (mut peer, subscribe) = self.accept(properties);
        let return_codes = vec![SubscribeReasonCode::Success(qos); subscribe.filters.len()];
        peer.send(Packet::SubAck(SubAck {
            pkid: subscribe.pkid,
            return_codes,
            properties: None,
        }));
        peer
    }
}

impl Peer {
    fn send(&mut self, packet: Packet) {
        let mut bytes = BytesMut::new();
        packet.write(&mut bytes, None).unwrap();
        self.socket.write_all(&bytes).unwrap();
    }

    /// Answers pings on the way.
    fn receive(&mut self) -> Packet {
        loop {
            match Packet::read(&mut self.unread, None) {
                Ok(Packet::PingReq(_)) => self.send(Packet::PingResp(PingResp)),
                Ok(packet) => return packet,
                Err(_) => {
                    let mut buffer = [0; 4_096];
                    let length = self.socket.read(&mut buffer).unwrap();
                    assert_ne!(length, 0, "the client has left");
                    self.unread.extend_from_slice(&buffer[..length]);
                }
            }
        }
    }

    /// Gives this answer to the next message below `prefix`, and says that nobody listens to those before it.
    fn answer(&mut self, prefix: &str, reason: PubAckReason) -> Publish {
        eventually(prefix, || {
            let Packet::Publish(publish) = self.receive() else {
                return None;
            };
            let wanted = publish.topic.starts_with(prefix.as_bytes());
            let reason = if wanted {
                reason
            } else {
                PubAckReason::NoMatchingSubscribers
            };
            if publish.qos == QoS::AtLeastOnce {
                self.send(Packet::PubAck(PubAck {
                    pkid: publish.pkid,
                    reason,
                    properties: None,
                }));
            }
            wanted.then_some(publish)
        })
    }
}

#[test]
fn the_agent_warns_of_each_thing_that_the_broker_lacks() {
    let mock = Mock::new();
    let site = Site::new("mosquitto");
    let mut pi1 = Agent::new(site.path("pi1"), Some(mock.login("pi1")), "");
    let process = pi1.spawn(pi1.command());
    let mut ample = mock.admit(&[], QoS::AtLeastOnce);
    ample.answer("roost/control/heartbeat/pi1", PubAckReason::Success);
    process.wait_for("up as");
    assert!(
        !process.log().contains("WARN the broker"),
        "{}",
        process.log()
    );

    drop(ample);
    let _meagre = mock.admit(
        &[ONE_DAY_SESSIONS, PACKETS_OF_4096, ONLY_QOS_0, NO_WILDCARDS],
        QoS::AtMostOnce,
    );
    for warning in [
        "keeps this session for only 86400 s",
        "has lost this session",
        "takes packets of only 4096 bytes",
        "has no QoS 1",
        "has no wildcard subscriptions",
        "delivers roost/cmd/pi1/# at QoS 0 only",
    ] {
        assert!(process.wait_for(warning).contains("WARN"));
    }
}

#[test]
fn the_fleet_service_warns_of_a_broker_without_retained_messages_and_sends_it_none() {
    let mock = Mock::new();
    let site = Site::new("mosquitto");
    let arguments = "fleet --data fleet --logins logins.toml --web off";
    let fleet = Process::spawn(&mut site.command("roost-broker", &mock.login("fleet"), arguments));
    let mut peer = mock.admit(&[NO_RETAIN], QoS::AtLeastOnce);
    fleet.wait_for("has no retained messages");
    assert!(
        !peer
            .answer("homeassistant/device/", PubAckReason::Success)
            .retain
    );
}

#[test]
fn ctl_repeats_a_command_under_the_same_id_until_the_brokers_answer_is_clear() {
    let mock = Mock::new();
    let site = Site::new("mosquitto");
    let mut ctl = Process::spawn(&mut site.command(
        "ctl",
        &mock.login("ana"),
        "--json send pi1 ping --detach",
    ));
    let mut peer = mock.admit(
        &[PACKETS_OF_4096, NO_KEEP_ALIVE, ONE_AT_A_TIME],
        QoS::AtLeastOnce,
    );
    let ids = [
        PubAckReason::ImplementationSpecificError,
        PubAckReason::UnspecifiedError,
        PubAckReason::Success,
    ]
    .map(|reason| {
        Command::decode(
            Encoding::Cbor,
            &peer.answer("roost/cmd/pi1/", reason).payload,
        )
        .unwrap()
    })
    .map(|command| command.id.unwrap().to_string());
    let sent = ctl
        .wait()
        .ok()
        .says("warning: the broker takes packets of only 4096 bytes")
        .json()
        .remove(0);
    assert_eq!(ids, [sent["id"].as_str().unwrap(); 3]);
}

#[test]
fn the_agent_keeps_a_reply_until_the_brokers_answer_is_clear() {
    let mock = Mock::new();
    let site = Site::new("mosquitto");
    let mut pi1 = Agent::new(site.path("pi1"), Some(mock.login("pi1")), "");
    pi1.spawn(pi1.command());
    let mut peer = mock.admit(&[], QoS::AtLeastOnce);
    let command = roost_rig::mqtt::message("roost/cmd/pi1/ping/ana", r#"{"id":"one"}"#);
    peer.send(Packet::Publish(Publish { pkid: 1, ..command }));
    let unclear = peer.answer(
        "roost/reply/ana/pi1",
        PubAckReason::ImplementationSpecificError,
    );
    assert_eq!(
        peer.answer("roost/reply/ana/pi1", PubAckReason::Success)
            .payload,
        unclear.payload
    );
}

#[test]
fn on_rabbitmq_no_client_subscribes_in_a_way_that_ties_it_to_one_node() {
    let mock = Mock::new();
    let site = Site::new("rabbitmq");
    for (program, name, arguments, qos) in [
        ("ctl", "ana", "agents", QoS::AtMostOnce),
        ("roost-agent", "pi1", "--data pi1", QoS::AtLeastOnce),
    ] {
        let process = Process::spawn(&mut site.command(program, &mock.login(name), arguments));
        let (_peer, subscribe) = mock.accept(&[LIKE_RABBITMQ]);
        assert_eq!(
            subscribe
                .filters
                .iter()
                .map(|filter| filter.qos)
                .collect::<Vec<_>>(),
            [qos; 2]
        );
        drop(process);
    }
}
