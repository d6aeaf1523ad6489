//! What one connection has still to write, and the publishes that await the broker's answer.

use std::collections::{HashMap, VecDeque};

use bytes::BytesMut;
use rumqttc::v5::mqttbytes::v5::{Packet, PingReq, PubAck, Publish};
use tokio::{sync::oneshot, time::Instant};

use crate::{
    Accepted, PublishError,
    granted::Granted,
    liveness::{Liveness, Mark},
    message::outcome_of,
};

/// How many publishes may be unanswered, unless the broker takes fewer. Heartbeats go on while a download holds up
/// their answers, so this is more than a few.
const MAX_UNANSWERED: u16 = 1_024;
/// Past this, a message at QoS 0 is dropped.
const MAX_UNWRITTEN_BYTES: usize = 64 << 20;

pub(crate) type Answer = oneshot::Sender<Result<Accepted, PublishError>>;

/// Dropping it drops the answers that are still owed, which their publishers read as "unknown".
#[derive(Debug)]
pub(crate) struct Outgoing {
    unwritten: BytesMut,
    unanswered: HashMap<u16, (Mark, Answer)>,
    /// Each has a publisher that waits for it, which bounds this queue.
    waiting: VecDeque<(Publish, Answer)>,
    /// For each ping that is unanswered: who waits for that.
    pings: VecDeque<Option<oneshot::Sender<()>>>,
    last_id: u16,
    window: usize,
    max_packet: usize,
    /// Otherwise a retain flag would end the connection.
    retains: bool,
}

impl Outgoing {
    pub(crate) fn new(granted: &Granted) -> Self {
        Self {
            unwritten: BytesMut::new(),
            unanswered: HashMap::new(),
            waiting: VecDeque::new(),
            pings: VecDeque::new(),
            last_id: 0,
            window: granted.receive_max().min(MAX_UNANSWERED).into(),
            max_packet: granted.max_packet() as usize,
            retains: granted.retains(),
        }
    }

    pub(crate) fn take_unwritten(&mut self) -> BytesMut {
        std::mem::take(&mut self.unwritten)
    }

    pub(crate) fn send(&mut self, packet: &Packet, liveness: &mut Liveness) -> Mark {
        let before = self.unwritten.len();
        packet
            .write(&mut self.unwritten, None)
            .expect("a packet within MQTT's limits");
        liveness.sent(self.unwritten.len() - before, Instant::now())
    }

    pub(crate) fn ping(&mut self, waiter: Option<oneshot::Sender<()>>, liveness: &mut Liveness) {
        let mark = self.send(&Packet::PingReq(PingReq), liveness);
        liveness.pinged(mark);
        self.pings.push_back(waiter);
    }

    pub(crate) fn ping_answered(&mut self, liveness: &mut Liveness) {
        liveness.ping_answered();
        if let Some(waiter) = self.pings.pop_front().flatten() {
            _ = waiter.send(());
        }
    }

    /// A packet id that is not in use.
    pub(crate) fn next_id(&mut self) -> u16 {
        loop {
            self.last_id = self.last_id % u16::MAX + 1;
            if !self.unanswered.contains_key(&self.last_id) {
                return self.last_id;
            }
        }
    }

    /// At QoS 0.
    pub(crate) fn announce(&mut self, publish: Publish, liveness: &mut Liveness) {
        if publish.size() <= self.max_packet && self.unwritten.len() < MAX_UNWRITTEN_BYTES {
            self.send_publish(publish, liveness);
        }
    }

    /// At QoS 1.
    pub(crate) fn publish(&mut self, publish: Publish, answer: Answer, liveness: &mut Liveness) {
        let size = publish.size() + size_of::<u16>();
        if size > self.max_packet {
            let reason = format!(
                "the message has {size} bytes, and the broker takes at most {}",
                self.max_packet
            );
            _ = answer.send(Err(PublishError::invalid(reason)));
            return;
        }
        self.waiting.push_back((publish, answer));
        self.fill_window(liveness);
    }

    pub(crate) fn answered(&mut self, ack: PubAck, liveness: &mut Liveness) {
        if let Some((mark, answer)) = self.unanswered.remove(&ack.pkid) {
            liveness.answered(mark);
            _ = answer.send(outcome_of(ack));
        }
        self.fill_window(liveness);
    }

    fn fill_window(&mut self, liveness: &mut Liveness) {
        while self.unanswered.len() < self.window
            && let Some((publish, answer)) = self.waiting.pop_front()
        {
            let pkid = self.next_id();
            let mark = self.send_publish(Publish { pkid, ..publish }, liveness);
            self.unanswered.insert(pkid, (mark, answer));
        }
    }

    fn send_publish(&mut self, publish: Publish, liveness: &mut Liveness) -> Mark {
        let retain = publish.retain && self.retains;
        self.send(&Packet::Publish(Publish { retain, ..publish }), liveness)
    }
}
