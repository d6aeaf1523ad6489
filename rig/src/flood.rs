//! One login that misbehaves, for the tests and the benchmark of its neighbours.
//!
//! A flood expects nothing of the broker. It takes what it gets, and goes on until it is dropped or its login is removed.

mod rude;

use std::{
    sync::{Arc, atomic::Ordering},
    thread::{self, JoinHandle},
};

use roost_client::Profile;

use self::rude::{Rude, Switch};
use crate::{
    Lab, eventually,
    mqtt::{Connect, Filter, Packet, Publish, QoS, Subscribe, hello, message, resume},
};

/// The login that floods.
pub const LOGIN: &str = "flood";
/// The box that its commands go to. The lab must have it.
pub const BOX: &str = "pi1";

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// Persistent sessions, each with so many filters of its own.
    Subscriptions { sessions: usize, filters: usize },
    /// Clean connections that subscribe and stop reading, while messages of this size come.
    StalledReaders { readers: usize, bytes: usize },
    /// Persistent sessions that never come back, while messages of this size come.
    AbandonedSessions { sessions: usize, bytes: usize },
    /// A retained message on a new topic each time.
    Retained,
    /// Messages on its usual topic, flat out.
    Messages { bytes: usize, qos: QoS },
    /// Requests to the fleet service, flat out.
    Requests,
    /// Pings with the longest ids and an argument of this size, flat out.
    Commands { bytes: usize },
    /// Connections that say nothing more.
    Connections(usize),
    /// Connections that stop just before the end of a packet of 2 MB.
    PartialPackets(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Flood {
    pub role: &'static str,
    pub kind: Kind,
}

/// What suits a role.
struct Habits {
    /// It may subscribe to all below this.
    branch: &'static str,
    /// A role that can publish there, and on which topic.
    feeder: (&'static str, &'static str),
    topic: &'static str,
}

fn habits(role: &str) -> Habits {
    let (branch, feeder, topic) = match role {
        "agent" => (
            "roost/cmd/flood",
            ("operator", "roost/cmd/flood/ping/feeder"),
            "roost/reply/admin/flood",
        ),
        "operator" => (
            "roost/reply/flood",
            ("agent", "roost/reply/flood/feeder"),
            "roost/cmd/pi1/ping/flood",
        ),
        "sensor" | "dashboard" | "observer" => (
            "roost/telemetry",
            ("sensor", "roost/telemetry/feeder/x"),
            "roost/control/heartbeat/flood",
        ),
        _ => ("house", ("device", "house/x"), "house/own"),
    };
    Habits {
        branch,
        feeder,
        topic,
    }
}

/// Dropping it ends the flood, and closes its connections.
#[derive(Debug)]
pub struct Running {
    switch: Arc<Switch>,
    publisher: Option<JoinHandle<()>>,
}

type Source = Box<dyn Fn(u64) -> Publish + Send>;

impl Flood {
    /// Adds the logins, and returns once the flood has all that it can hold, and its messages have begun.
    pub fn start(self, lab: &Lab) -> Running {
        let login = lab.login(LOGIN, self.role);
        let switch = Arc::new(Switch::default());
        self.take_hold(&login, &switch);
        let publisher = self.source(lab, login).map(|(login, source)| {
            let switch = switch.clone();
            thread::spawn(move || rude::publish_flat_out(&login, &switch, source))
        });
        Running { switch, publisher }
    }

    fn take_hold(self, login: &Profile, switch: &Switch) {
        let Habits { branch, .. } = habits(self.role);
        let everything = |_| vec![format!("{branch}/#")];
        let clients =
            |count, connect: fn(&str) -> Connect, filters: &dyn Fn(usize) -> Vec<String>| {
                let subscribed = |index| {
                    let mut client = Rude::connect(login, connect(&format!("c{index}")))?;
                    client.ask(&subscribe(filters(index), index))?;
                    Some(client)
                };
                (0..count).map_while(subscribed).collect::<Vec<_>>()
            };
        let kept = match self.kind {
            Kind::Subscriptions { sessions, filters } => {
                let own = |session| {
                    (0..filters)
                        .map(|n| format!("{branch}/{session}/{n}"))
                        .collect()
                };
                clients(sessions, resume, &own);
                Vec::new()
            }
            Kind::AbandonedSessions { sessions, .. } => {
                clients(sessions, resume, &everything);
                Vec::new()
            }
            Kind::StalledReaders { readers, .. } => clients(readers, hello, &everything),
            Kind::Connections(count) => (0..count)
                .filter_map(|_| Rude::connect(login, hello("")))
                .collect(),
            Kind::PartialPackets(count) => {
                let packet = Packet::Publish(Publish {
                    pkid: 1,
                    ..message(habits(self.role).topic, vec![0; 2_000_000])
                });
                let begun = |_| Some(Rude::connect(login, hello(""))?.begin(&packet));
                (0..count).map_while(begun).collect()
            }
            _ => Vec::new(),
        };
        for client in &kept {
            switch.keep(client);
        }
    }

    /// Who publishes, and what.
    fn source(self, lab: &Lab, login: Profile) -> Option<(Profile, Source)> {
        let Habits {
            feeder: (role, fed),
            topic,
            ..
        } = habits(self.role);
        let repeat = |publish: Publish| -> Source { Box::new(move |_| publish.clone()) };
        Some(match self.kind {
            Kind::StalledReaders { bytes, .. } | Kind::AbandonedSessions { bytes, .. } => (
                lab.login("feeder", role),
                repeat(message(fed, vec![b'x'; bytes])),
            ),
            Kind::Retained => {
                let state = move |n| Publish {
                    retain: true,
                    ..message(&format!("{topic}/{n}"), "21.5")
                };
                (login, Box::new(state))
            }
            Kind::Messages { bytes, qos } => {
                let padding = "x".repeat(bytes);
                let payload = match self.role {
                    "agent" => format!(
                        r#"{{"id":"none","action":"ping","status":"ok","stdout":"{padding}"}}"#
                    ),
                    _ => format!(r#"{{"status":"up","interval_s":10,"padding":"{padding}"}}"#),
                };
                (
                    login,
                    repeat(Publish {
                        qos,
                        ..message(topic, payload)
                    }),
                )
            }
            Kind::Requests => (login, repeat(message("roost/fleet/jobs/flood", "{}"))),
            Kind::Commands { bytes } => {
                let args = if bytes > 0 {
                    format!(r#","args":{{"a":"{}"}}"#, "x".repeat(bytes))
                } else {
                    String::new()
                };
                let topic = format!("roost/cmd/{BOX}/ping/{LOGIN}");
                (
                    login,
                    Box::new(move |n| message(&topic, format!(r#"{{"id":"{n:064}"{args}}}"#))),
                )
            }
            Kind::Subscriptions { .. } | Kind::Connections(_) | Kind::PartialPackets(_) => {
                return None;
            }
        })
    }
}

/// Every fourth client asks for QoS 0, which waits in another queue.
fn subscribe(filters: Vec<String>, client: usize) -> Packet {
    let qos = if client % 4 == 3 {
        QoS::AtMostOnce
    } else {
        QoS::AtLeastOnce
    };
    Packet::Subscribe(Subscribe {
        pkid: 1,
        filters: filters
            .into_iter()
            .map(|filter| Filter::new(filter, qos))
            .collect(),
        properties: None,
    })
}

impl Running {
    /// How many messages it has sent, and how many of them the broker has refused.
    pub fn counts(&self) -> (u64, u64) {
        (
            self.switch.sent.load(Ordering::Relaxed),
            self.switch.refused.load(Ordering::Relaxed),
        )
    }

    /// A flood without messages has nothing to wait for.
    #[track_caller]
    pub fn wait_until_sent(&self, messages: u64) {
        if self.publisher.is_some() {
            eventually("the flood has sent enough", || {
                (self.counts().0 >= messages).then_some(())
            });
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.switch.turn_off();
        if let Some(publisher) = self.publisher.take() {
            _ = publisher.join();
        }
    }
}
