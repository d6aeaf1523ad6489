//! The publishes of one connection that await the broker's answer.

use std::collections::VecDeque;

use rumqttc::v5::{
    AsyncClient,
    mqttbytes::v5::{PubAck, Publish},
};
use tokio::sync::oneshot;

use crate::{Accepted, PublishError, Refusal, message::outcome_of, terms::Terms};

pub(crate) type Answer = oneshot::Sender<Result<Accepted, PublishError>>;

/// Dropping it drops the answers that are still owed, which their publishers read as "unknown".
#[derive(Debug)]
pub(crate) struct Window {
    pub(crate) connection: AsyncClient,
    /// Handed to rumqttc, oldest first. An answered one stays until all before it are answered: rumqttc hands out
    /// packet ids in a ring of this size, and stalls for good if it comes round to one that is in use.
    sent: VecDeque<(Option<u16>, Option<Answer>)>,
    size: usize,
    /// Each has a publisher that waits for it, which bounds this queue.
    waiting: VecDeque<(Publish, Answer)>,
    max_packet: usize,
    /// Otherwise a retain flag would end the connection.
    retains: bool,
}

impl Window {
    pub(crate) fn new(connection: AsyncClient, inflight_limit: u16, terms: &Terms) -> Self {
        // One below the limit, since at the limit rumqttc holds back acknowledgements too.
        let size = usize::from(inflight_limit.min(terms.receive_max()).saturating_sub(1).max(1));
        let (max_packet, retains) = (terms.max_packet() as usize, terms.retains());
        Self { connection, sent: VecDeque::new(), size, waiting: VecDeque::new(), max_packet, retains }
    }

    pub(crate) fn push(&mut self, publish: Publish, answer: Answer) {
        let (size, limit) = (publish.size() + size_of::<u16>(), self.max_packet);
        if size > limit {
            let reason = format!("the message has {size} bytes, and the broker takes at most {limit}");
            _ = answer.send(Err(PublishError::Refused { kind: Refusal::Invalid, reason, hint: None }));
            return;
        }
        self.waiting.push_back((publish, answer));
        self.fill();
    }

    /// Whether rumqttc took it.
    pub(crate) fn hand_over(&self, publish: Publish) -> bool {
        let Publish { topic, qos, retain, payload, properties, .. } = publish;
        let topic = String::from_utf8_lossy(&topic);
        self.connection
            .try_publish_with_properties(
                topic,
                qos,
                retain && self.retains,
                payload,
                properties.unwrap_or_default(),
            )
            .is_ok()
    }

    fn fill(&mut self) {
        while self.sent.len() < self.size
            && let Some((publish, answer)) = self.waiting.pop_front()
        {
            match self.hand_over(publish) {
                true => self.sent.push_back((None, Some(answer))),
                false => _ = answer.send(Err(PublishError::Offline)),
            }
        }
    }

    /// rumqttc tells packet ids in the order in which it was given the publishes.
    pub(crate) fn numbered(&mut self, id: u16) {
        let first_unnumbered = self.sent.partition_point(|(id, _)| id.is_some());
        if let Some((unnumbered, _)) = self.sent.get_mut(first_unnumbered) {
            *unnumbered = Some(id);
        }
    }

    pub(crate) fn answered(&mut self, ack: PubAck) {
        if let Some(answer) =
            self.sent.iter_mut().find(|(id, _)| *id == Some(ack.pkid)).and_then(|(_, answer)| answer.take())
        {
            _ = answer.send(outcome_of(ack));
        }
        while self.sent.pop_front_if(|(_, answer)| answer.is_none()).is_some() {}
        self.fill();
    }
}
