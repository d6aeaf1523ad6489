//! Messages in both directions, and what the broker can say to one.

use std::time::Duration;

use anyhow::anyhow;
use bytes::Bytes;
use roost_host::report::Hinted;
use roost_proto::{Encoding, Incarnation, Ttl, filter, property};
use roost_text::quoted;
use rumqttc::v5::mqttbytes::{
    QoS,
    v5::{LastWill, LastWillProperties, PubAck, PubAckReason, Publish, PublishProperties},
};
use serde::Serialize;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    pub topic: String,
    pub payload: Bytes,
    pub retain: bool,
    pub content_type: Option<String>,
    pub response_topic: Option<String>,
    pub correlation: Option<Bytes>,
    /// Rounded up to whole seconds on the wire.
    pub expiry: Option<Duration>,
    pub user_properties: Vec<(String, String)>,
}

impl Message {
    pub fn new(topic: impl ToString, payload: impl Into<Bytes>) -> Self {
        Self {
            topic: topic.to_string(),
            payload: payload.into(),
            ..Self::default()
        }
    }

    pub fn encoded(topic: impl ToString, encoding: Encoding, value: &impl Serialize) -> Self {
        Self {
            content_type: Some(encoding.content_type().into()),
            ..Self::new(topic, encoding.encode(value))
        }
    }

    /// Makes it a [live message](roost_proto::live).
    pub fn live(self) -> Self {
        self.with_property(property::LIVE, Some(""))
    }

    pub fn is_live(&self) -> bool {
        self.user_property(property::LIVE).is_some()
    }

    pub fn encoding(&self) -> Encoding {
        Encoding::of(self.content_type.as_deref())
    }

    /// The last user property of this name. The broker adds its own after the sender's.
    pub fn user_property(&self, name: &str) -> Option<&str> {
        self.user_properties
            .iter()
            .rfind(|(key, _)| key == name)
            .map(|(_, value)| value.as_str())
    }

    /// Adds a user property, if there is a value.
    pub fn with_property(mut self, name: &str, value: Option<impl ToString>) -> Self {
        self.user_properties
            .extend(value.map(|value| (name.into(), value.to_string())));
        self
    }

    /// Gives a command its deadline.
    pub fn with_ttl(self, ttl: Ttl) -> Self {
        Self {
            expiry: Some(ttl.left()),
            ..self
        }
        .with_property(property::TTL, Some(ttl.property()))
    }

    /// A command's deadline, as of when the broker sent it.
    pub fn ttl(&self) -> Ttl {
        Ttl::read(self.expiry, self.user_property(property::TTL))
    }

    /// Of the sender of a command, or of the command that a reply is for.
    pub fn incarnation(&self) -> Option<Incarnation> {
        self.user_property(property::LOGIN)?.parse().ok()
    }

    /// Refuses what a broker would answer by closing the connection, each time that it was sent again.
    pub(crate) fn check(&self) -> Result<(), PublishError> {
        let topics = || [&self.topic].into_iter().chain(&self.response_topic);
        if let Some(topic) = topics().find(|topic| !filter::is_topic(topic)) {
            return Err(PublishError::invalid(format!(
                "{} is not a topic to publish on",
                quoted(topic)
            )));
        }
        let user_texts = self
            .user_properties
            .iter()
            .flat_map(|(name, value)| [name, value]);
        let fits = |length: usize| length <= u16::MAX.into();
        let mut texts = topics().chain(&self.content_type).chain(user_texts);
        if let Some(text) = texts.find(|text| !fits(text.len()) || !filter::is_clean_text(text)) {
            let reason = format!(
                "{} has a control character, or more than 65,535 bytes",
                quoted(text)
            );
            return Err(PublishError::invalid(reason));
        }
        if !fits(self.correlation.as_ref().map_or(0, Bytes::len)) {
            return Err(PublishError::invalid(
                "the Correlation Data has more than 65,535 bytes".into(),
            ));
        }
        Ok(())
    }

    fn expiry_s(&self) -> Option<u32> {
        self.expiry.map(|expiry| expiry.as_secs_f64().ceil() as u32)
    }

    pub(crate) fn into_publish(self, qos: QoS) -> Publish {
        let properties = PublishProperties {
            message_expiry_interval: self.expiry_s(),
            response_topic: self.response_topic,
            correlation_data: self.correlation,
            content_type: self.content_type,
            user_properties: self.user_properties,
            ..PublishProperties::default()
        };
        Publish {
            retain: self.retain,
            ..Publish::new(self.topic, qos, self.payload, Some(properties))
        }
    }

    pub(crate) fn into_will(self) -> LastWill {
        let properties = LastWillProperties {
            delay_interval: None,
            payload_format_indicator: None,
            message_expiry_interval: self.expiry_s(),
            content_type: self.content_type,
            response_topic: self.response_topic,
            correlation_data: self.correlation,
            user_properties: self.user_properties,
        };
        LastWill::new(
            self.topic,
            self.payload,
            QoS::AtLeastOnce,
            self.retain,
            Some(properties),
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accepted {
    Taken,
    /// 0x10: no subscription matched.
    NobodyListens,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// 0x87.
    NotAuthorized,
    /// 0x97: a queue or the store is full. It may work later.
    Full,
    /// The broker takes no such message: 0x90, 0x99, or larger than its Maximum Packet Size.
    Invalid,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PublishError {
    /// Certainly not sent.
    #[error("there is no connection to the broker")]
    Offline,
    /// The broker may or may not have taken it.
    #[error("{0}")]
    Unknown(String),
    /// Certainly not taken.
    #[error("{reason}")]
    Refused {
        kind: Refusal,
        reason: String,
        hint: Option<String>,
    },
}

impl PublishError {
    pub(crate) fn invalid(reason: String) -> Self {
        Self::Refused {
            kind: Refusal::Invalid,
            reason,
            hint: None,
        }
    }
    /// The error, with the broker's hint if it gave one.
    pub fn explain(self) -> anyhow::Error {
        match &self {
            Self::Refused {
                hint: Some(hint), ..
            } => anyhow!(self.clone()).hint(hint),
            _ => anyhow!(self),
        }
    }
}

pub(crate) fn outcome_of(ack: PubAck) -> Result<Accepted, PublishError> {
    let (reason, user_properties) = ack
        .properties
        .map(|it| (it.reason_string, it.user_properties))
        .unwrap_or_default();
    let reason = |or: &str| reason.unwrap_or_else(|| or.into());
    let hint = user_properties
        .into_iter()
        .find(|(key, _)| key == "hint")
        .map(|(_, hint)| hint);
    let (kind, reason) = match ack.reason {
        PubAckReason::Success => return Ok(Accepted::Taken),
        PubAckReason::NoMatchingSubscribers => return Ok(Accepted::NobodyListens),
        PubAckReason::NotAuthorized => (
            Refusal::NotAuthorized,
            reason("the broker's ACL does not allow it"),
        ),
        PubAckReason::QuotaExceeded => (Refusal::Full, reason("a queue on the broker is full")),
        PubAckReason::TopicNameInvalid | PubAckReason::PayloadFormatInvalid => {
            (Refusal::Invalid, reason("the broker takes no such message"))
        }
        // RabbitMQ answers 0x83 for a message that reached some of its queues.
        other => {
            return Err(PublishError::Unknown(reason(&format!(
                "the broker answered {other:?}"
            ))));
        }
    };
    Err(PublishError::Refused { kind, reason, hint })
}
