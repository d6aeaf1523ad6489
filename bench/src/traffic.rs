//! The closed-loop load generator. Every broker gets the same bytes, and every message must arrive, once and in order.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::{Duration, Instant},
};

use bytes::{Buf, BytesMut};
use roost_client::Profile;
use roost_rig::{
    PATIENCE,
    mqtt::{self, Packet, Publish, PublishProperties, QoS, check},
};
use tokio::{sync::Notify, task::JoinSet, time::sleep};

use crate::{
    link::{Link, Transport},
    server::LOGIN,
};

/// A payload starts with its publisher's number, its own number and the time at which it was sent.
const STAMP_BYTES: usize = 3 * size_of::<u64>();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    /// Pairs of a requester and a responder, which has a persistent session unless the traffic is `live`.
    RequestReply {
        pairs: usize,
        live: bool,
    },
    /// Each publisher has a persistent session that is away. They are drained afterwards, to check.
    Queueing {
        sessions: usize,
    },
    FanIn {
        publishers: usize,
    },
    FanOut {
        subscribers: usize,
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Workload {
    pub(crate) shape: Shape,
    pub(crate) qos: QoS,
    /// How many messages each publisher has under way.
    pub(crate) window: u64,
    pub(crate) payload: usize,
    /// Adds the MQTT 5 properties that a command has.
    pub(crate) properties: bool,
    pub(crate) transport: Transport,
}

#[derive(Debug)]
pub(crate) struct Measured {
    /// Round trips, stored messages or deliveries.
    pub(crate) count: u64,
    pub(crate) seconds: f64,
    /// A sample, in seconds.
    pub(crate) latencies: Vec<f64>,
}

#[derive(Default)]
struct Source {
    sent: Cell<u64>,
    acknowledged: Cell<u64>,
    /// Summed over its receivers.
    arrived: Cell<u64>,
    room: Notify,
}

/// The connections of one workload, and what they count together.
pub(crate) struct Traffic {
    workload: Workload,
    login: Profile,
    /// Keeps its topics and sessions apart from any other's.
    tag: String,
    sources: Vec<Source>,
    started: Instant,
    /// How many each publisher may send in all.
    quota: Cell<u64>,
    latencies: RefCell<Vec<f64>>,
}

struct Node {
    link: Link,
    /// The source that it publishes for.
    source: Option<usize>,
    /// The PUBLISH that it sends: as a source, or else in answer to each that it gets.
    template: Option<BytesMut>,
    /// The number that it expects next from each source.
    expected: Vec<u64>,
    last_id: u16,
}

impl Traffic {
    pub(crate) fn new(workload: Workload, login: &Profile) -> Rc<Self> {
        let sources = match workload.shape {
            Shape::RequestReply { pairs: count, .. }
            | Shape::Queueing { sessions: count }
            | Shape::FanIn { publishers: count } => count,
            Shape::FanOut { .. } => 1,
        };
        let sources = (0..sources).map(|_| Source::default()).collect();
        let tag = roost_proto::random_id()[..4].into();
        Rc::new(Self {
            workload,
            login: login.clone(),
            tag,
            sources,
            started: Instant::now(),
            quota: Cell::new(0),
            latencies: RefCell::default(),
        })
    }

    fn topic(&self, kind: &str, index: impl std::fmt::Display) -> String {
        format!("bench/{}/{kind}/{index}", self.tag)
    }

    async fn node(
        &self,
        name: String,
        persistent: bool,
        filter: Option<String>,
        topic: Option<String>,
        source: Option<usize>,
    ) -> Node {
        let Workload {
            qos,
            payload,
            properties,
            transport,
            ..
        } = self.workload;
        let client_id = format!("{LOGIN}.{}-{name}", self.tag);
        let mut link = Link::connect(
            &self.login,
            transport,
            if persistent {
                mqtt::resume(&client_id)
            } else {
                mqtt::hello(&client_id)
            },
        )
        .await;
        if let Some(filter) = filter {
            link.subscribe(&filter, qos).await;
        }
        let template = topic.map(|topic| {
            let properties = properties.then(|| PublishProperties {
                message_expiry_interval: Some(3_600),
                response_topic: Some(self.topic("reply", &name)),
                correlation_data: Some(vec![7; 16].into()),
                content_type: Some("application/cbor".into()),
                user_properties: vec![("site".into(), "garage".into())],
                ..PublishProperties::default()
            });
            let mut bytes = BytesMut::new();
            Packet::Publish(Publish {
                pkid: 1,
                ..Publish::new(topic, qos, vec![0; payload], properties)
            })
            .write(&mut bytes, None)
            .unwrap();
            bytes
        });
        Node {
            link,
            source,
            template,
            expected: vec![0; self.sources.len()],
            last_id: 0,
        }
    }

    /// Connects everybody. They send nothing until [`Traffic::run`].
    pub(crate) async fn connect(self: &Rc<Self>) -> JoinSet<()> {
        let mut nodes = Vec::new();
        for index in 0..self.sources.len() {
            let data = Some(self.topic("data", index));
            let reply = Some(self.topic("reply", index));
            let own_filter = match self.workload.shape {
                Shape::RequestReply { live, .. } => {
                    nodes.push(
                        self.node(
                            format!("s{index}"),
                            !live,
                            data.clone(),
                            reply.clone(),
                            None,
                        )
                        .await,
                    );
                    reply
                }
                Shape::Queueing { .. } => {
                    self.node(format!("s{index}"), true, data.clone(), None, None)
                        .await
                        .link
                        .leave()
                        .await;
                    None
                }
                _ => None,
            };
            nodes.push(
                self.node(format!("p{index}"), false, own_filter, data, Some(index))
                    .await,
            );
        }
        for index in 0..if matches!(
            self.workload.shape,
            Shape::FanIn { .. } | Shape::FanOut { .. }
        ) {
            self.receivers()
        } else {
            0
        } {
            nodes.push(
                self.node(
                    format!("s{index}"),
                    false,
                    Some(self.topic("data", "+")),
                    None,
                    None,
                )
                .await,
            );
        }
        self.spawn(nodes)
    }

    fn spawn(self: &Rc<Self>, nodes: Vec<Node>) -> JoinSet<()> {
        let mut tasks = JoinSet::new();
        nodes
            .into_iter()
            .for_each(|node| _ = tasks.spawn_local(node.run(self.clone())));
        tasks
    }

    fn receivers(&self) -> u64 {
        if let Shape::FanOut { subscribers } = self.workload.shape {
            subscribers as u64
        } else {
            1
        }
    }

    /// How many of a source's messages count as done.
    fn done(&self, source: &Source) -> u64 {
        let acknowledged = if self.workload.qos == QoS::AtMostOnce {
            u64::MAX
        } else {
            source.acknowledged.get()
        };
        match self.workload.shape {
            Shape::Queueing { .. } => acknowledged,
            _ => acknowledged.min(source.arrived.get() / self.receivers()),
        }
    }

    async fn until(&self, tasks: &mut JoinSet<()>, reached: impl Fn(&Source) -> bool) {
        let started = Instant::now();
        while !self.sources.iter().all(&reached) {
            assert!(
                tasks.try_join_next().is_none() && started.elapsed() < 2 * PATIENCE,
                "messages are missing"
            );
            sleep(Duration::from_millis(1)).await;
        }
    }

    /// Sends for this long, or until each publisher has sent its quota, and waits for all that is under way.
    pub(crate) async fn run(
        &self,
        tasks: &mut JoinSet<()>,
        length: Duration,
        quota: u64,
    ) -> Measured {
        let started = Instant::now();
        self.quota.set(quota);
        self.sources
            .iter()
            .for_each(|source| source.room.notify_one());
        if quota == u64::MAX {
            sleep(length).await;
            self.quota.set(0);
        }
        self.until(tasks, |source| {
            source.sent.get() >= self.quota.get() && self.done(source) == source.sent.get()
        })
        .await;
        let count = self
            .sources
            .iter()
            .map(|source| source.sent.get())
            .sum::<u64>()
            * self.receivers();
        Measured {
            count,
            seconds: started.elapsed().as_secs_f64(),
            latencies: self.latencies.take(),
        }
    }

    /// Brings back the sessions that were away, and waits until they have all that was queued.
    pub(crate) async fn drain(self: &Rc<Self>) {
        if let Shape::Queueing { sessions } = self.workload.shape {
            let nodes = futures_util::future::join_all(
                (0..sessions).map(|index| self.node(format!("s{index}"), true, None, None, None)),
            );
            self.until(&mut self.spawn(nodes.await), |source| {
                source.arrived.get() == source.sent.get()
            })
            .await;
        }
    }
}

/// Where a PUBLISH has its packet id.
fn id_at(frame: &[u8]) -> usize {
    let topic = 2 + frame[1..].iter().take_while(|&&byte| byte >= 0x80).count();
    topic + 2 + usize::from(u16::from_be_bytes([frame[topic], frame[topic + 1]]))
}

impl Node {
    async fn run(mut self, traffic: Rc<Traffic>) {
        let source = self.source.map(|index| (index, &traffic.sources[index]));
        loop {
            let now = traffic.started.elapsed().as_nanos() as u64;
            self.receive(&traffic, now);
            if let Some((index, source)) = source {
                let limit = traffic
                    .quota
                    .get()
                    .min(traffic.done(source) + traffic.workload.window);
                (source.sent.get()..limit).for_each(|number| {
                    self.publish(&traffic.workload, [index as u64, number, now])
                });
                source.sent.set(source.sent.get().max(limit));
            }
            self.link.flush().await;
            tokio::select! {
                biased;
                () = self.link.read() => {}
                Some(()) = async { source?.1.room.notified().await; Some(()) } => {}
            }
        }
    }

    /// Copies the template, and writes a packet id and the stamp into the copy.
    fn publish(&mut self, workload: &Workload, stamp: [u64; 3]) {
        let (Some(template), output) = (&self.template, &mut self.link.output) else {
            return;
        };
        let start = output.len();
        output.extend_from_slice(template);
        if workload.qos != QoS::AtMostOnce {
            self.last_id = self.last_id % u16::MAX + 1;
            output[start + id_at(template)..][..2].copy_from_slice(&self.last_id.to_be_bytes());
        }
        output[start + template.len() - workload.payload..][..STAMP_BYTES]
            .copy_from_slice(stamp.map(u64::to_le_bytes).as_flattened());
    }

    fn receive(&mut self, traffic: &Traffic, now: u64) {
        let mut input = std::mem::take(&mut self.link.input);
        let mut used = 0;
        while let Ok(header) = check(input[used..].iter(), None) {
            let frame = &input[used..used + header.frame_length()];
            used += frame.len();
            if frame[0] == 0x40 {
                assert!(
                    frame.get(4).is_none_or(|&code| code == 0),
                    "the broker refused a message: {frame:?}"
                );
                self.source.iter().for_each(|&index| {
                    traffic.sources[index]
                        .acknowledged
                        .update(|count| count + 1)
                });
                continue;
            }
            assert_eq!(frame[0] >> 4, 3, "an unexpected packet: {frame:?}");
            if traffic.workload.qos != QoS::AtMostOnce {
                self.link.output.extend_from_slice(&[
                    0x40,
                    2,
                    frame[id_at(frame)],
                    frame[id_at(frame) + 1],
                ]);
            }
            let words = frame[frame.len() - traffic.workload.payload..]
                .as_chunks()
                .0;
            let stamp @ [index, number, sent] =
                [0, 1, 2].map(|word| u64::from_le_bytes(words[word]));
            assert_eq!(
                std::mem::replace(&mut self.expected[index as usize], number + 1),
                number,
                "a message is lost, repeated or out of order"
            );
            if self.source.is_none() && self.template.is_some() {
                self.publish(&traffic.workload, stamp);
                continue;
            }
            let source = &traffic.sources[index as usize];
            source.arrived.update(|count| count + 1);
            if source
                .arrived
                .get()
                .is_multiple_of((traffic.workload.window * traffic.receivers()).min(61))
            {
                traffic
                    .latencies
                    .borrow_mut()
                    .push(now.saturating_sub(sent) as f64 / 1e9);
            }
            // Not for every message, which would cost more than reading it.
            if self.source.is_none()
                && (number % 16 == 0
                    || source.arrived.get() == source.sent.get() * traffic.receivers())
            {
                source.room.notify_one();
            }
        }
        input.advance(used);
        self.link.input = input;
    }
}
