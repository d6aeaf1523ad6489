//! The broker as ordinary MQTT clients and its owner see it.

mod acl;
mod administration;
mod amplification;
mod anonymous;
mod bridges;
mod clients;
mod connecting;
mod delivery;
mod devices;
mod import;
mod keys;
mod limits;
mod listeners;
mod logins;
mod malformed;
mod mosquitto;
mod node;
mod operating;
mod retained;
mod revocation;
mod sessions;
mod stalled;
mod subscriptions;
mod upgrading;
mod wear;
mod wildcards;
mod wills;

use std::{io::Write, ops::Range};

use roost_client::Profile;
use roost_rig::{Lab, Setup, mqtt::*};

/// Like `device`, but with the defaults that refuse loudly, and with a `$` tree.
const STRICT: &str = r#"
[roles.strict]
publish = ["house/#", "$house/#", "+/up"]
subscribe = ["house/#", "$house/#", "+/up"]
retain = ["house/#"]
persistent = true
"#;

/// The topic of the message that shows that nothing more is on its way.
const END: &str = "house/end";

/// A broker with these `[limits]`, and its login `lamp` in this role.
fn house_with(role: &str, limits: &str) -> (Lab, Profile) {
    let lab = Lab::with(Setup {
        roles: STRICT,
        config: &format!("[limits]\n{limits}"),
    });
    let lamp = lab.login("lamp", role);
    (lab, lamp)
}

fn house() -> (Lab, Profile) {
    house_with("device", "")
}

#[track_caller]
fn subscriber(login: &Profile, filter: &str) -> Mqtt {
    let mut client = Mqtt::connect(login);
    client.subscribe(filter);
    client
}

/// Leaves a persistent session with one subscription behind.
#[track_caller]
fn away(login: &Profile, client_id: &str, filter: &str) {
    let mut client = Mqtt::connect_with(login, resume(client_id));
    client.subscribe(filter);
    client.leave();
}

fn with(connect: Connect, edit: impl FnOnce(&mut ConnectProperties)) -> Connect {
    let mut properties = connect.properties.unwrap();
    edit(&mut properties);
    Connect {
        properties: Some(properties),
        ..connect
    }
}

fn having(publish: Publish, edit: impl FnOnce(&mut PublishProperties)) -> Publish {
    let mut properties = PublishProperties::default();
    edit(&mut properties);
    Publish {
        properties: Some(properties),
        ..publish
    }
}

fn retained(topic: &str, payload: impl AsRef<[u8]>) -> Publish {
    Publish {
        retain: true,
        ..message(topic, payload)
    }
}

fn unanswered(publish: Publish) -> Packet {
    Packet::Publish(Publish {
        qos: QoS::AtMostOnce,
        ..publish
    })
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

fn numbers(range: Range<usize>) -> Vec<String> {
    range.map(|n| n.to_string()).collect()
}

/// Publishes [`END`], and gives the payloads that the client gets before it.
#[track_caller]
fn rest(client: &mut Mqtt, publisher: &Profile) -> Vec<String> {
    Mqtt::connect(publisher).put(message(END, ""));
    client
        .until_end()
        .iter()
        .map(|publish| text(&publish.payload))
        .collect()
}

trait Steps {
    /// Publishes at QoS 1, which must be accepted.
    fn put(&mut self, publish: Publish);
    /// Publishes them a hundred at a time. Each must be accepted.
    fn put_all(&mut self, publishes: impl IntoIterator<Item = Publish>);
    fn until_end(&mut self) -> Vec<Publish>;
    fn send_bytes(&mut self, bytes: &[u8]);
    /// The next packet must be the answer to a PINGREQ.
    fn ping(&mut self);
    /// The reason code with which the broker ends the connection.
    fn ended_with(&mut self) -> Option<u8>;
}

impl Steps for Mqtt {
    #[track_caller]
    fn put(&mut self, publish: Publish) {
        self.put_all([publish]);
    }

    #[track_caller]
    fn put_all(&mut self, publishes: impl IntoIterator<Item = Publish>) {
        let mut publishes = publishes.into_iter().peekable();
        while publishes.peek().is_some() {
            let mut ids = Vec::new();
            for publish in publishes.by_ref().take(100) {
                let pkid = self.next_id();
                self.send(&Packet::Publish(Publish { pkid, ..publish }));
                ids.push(pkid);
            }
            for id in ids {
                use PubAckReason::{NoMatchingSubscribers, Success};
                match self.receive() {
                    Some(Packet::PubAck(PubAck {
                        pkid,
                        reason: Success | NoMatchingSubscribers,
                        ..
                    })) if pkid == id => {}
                    other => panic!("expected success for {id}, got {other:?}"),
                }
            }
        }
    }

    #[track_caller]
    fn until_end(&mut self) -> Vec<Publish> {
        std::iter::repeat_with(|| self.take())
            .take_while(|publish| publish.topic != END)
            .collect()
    }

    fn send_bytes(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).unwrap();
    }

    #[track_caller]
    fn ping(&mut self) {
        self.send_bytes(&[0xc0, 0]);
        assert_eq!(self.frame().as_deref(), Some(&[0xd0, 0][..]));
    }

    #[track_caller]
    fn ended_with(&mut self) -> Option<u8> {
        self.closed().map(|disconnect| disconnect.reason_code as u8)
    }
}
