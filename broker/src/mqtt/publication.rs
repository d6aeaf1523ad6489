//! A message as its publisher hands it over.

use bytes::Bytes;
use bytestring::ByteString;
use rmqtt_codec::{types::QoS, v5::PublishProperties};
use roost_proto::filter::{self, is_clean_text};
use roost_store::clock::Now;
use roost_text::quoted;

use super::{
    deadline::Deadline,
    ids::SessionId,
    message::{self, Message},
    shares::Account,
    wire::{Code, Fault},
};

#[derive(Clone, Debug)]
pub(crate) struct Publication {
    pub(crate) message: Message,
    pub(crate) qos: QoS,
    pub(crate) retain: bool,
    pub(super) origin: Origin,
    /// The login that pays for it. For a will or a notice, that is the one that has caused it.
    pub(super) payer: Account,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Client {
        session: SessionId,
        /// The client waits for an acknowledgement, so the message can still be refused when its commit fails.
        is_answered: bool,
    },
    /// A will, or the notice of a refusal.
    Broker,
    /// No limit stops it: the notice that takes a dropped message's room, or a new subscription's retained message.
    Unlimited,
}

impl Origin {
    pub(super) fn is_refusable(self) -> bool {
        matches!(
            self,
            Self::Client {
                is_answered: true,
                ..
            }
        )
    }

    pub(super) fn publisher(self) -> Option<SessionId> {
        match self {
            Self::Client { session, .. } => Some(session),
            Self::Broker | Self::Unlimited => None,
        }
    }
}

impl Publication {
    /// One that the policy has asked for.
    pub(super) fn notice(message: Message, origin: Origin, payer: Account) -> Self {
        Self {
            message,
            qos: QoS::AtLeastOnce,
            retain: false,
            origin,
            payer,
        }
    }
}

pub(super) fn read_message(
    topic: ByteString,
    properties: &PublishProperties,
    payload: Bytes,
    now: &Now,
) -> Result<Message, Fault> {
    let user_texts = properties
        .user_properties
        .iter()
        .flat_map(|(key, value)| [key, value]);
    let mut texts = properties
        .content_type
        .iter()
        .chain(&properties.response_topic)
        .chain(user_texts);
    if !is_clean_text(&topic) || !texts.all(|text| is_clean_text(text)) {
        return Err(Fault::malformed(
            "a topic or property has a control character",
        ));
    }
    if !filter::is_topic(&topic) {
        let reason = format!("{} is not a topic to publish on", quoted(&topic));
        return Err(Fault::new(Code::BadTopic, reason));
    }
    if properties
        .response_topic
        .as_ref()
        .is_some_and(|topic| !filter::is_topic(topic))
    {
        return Err(Fault::protocol(
            "a Response Topic is empty or has a wildcard",
        ));
    }
    let expires = Deadline::after(now, properties.message_expiry_interval.map(Into::into));
    Ok(Message {
        topic,
        properties: message::pass_through(properties),
        payload,
        expires,
    })
}
