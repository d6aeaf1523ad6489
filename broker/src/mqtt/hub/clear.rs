//! Clearing what a login has retained.

use bytestring::ByteString;
use rmqtt_codec::types::QoS;
use roost_proto::LoginName;

use super::parts::Parts;
use crate::mqtt::{
    deadline::Deadline,
    message::Message,
    publication::{Origin, Publication},
};

/// In one step, so that nobody is held up for long.
const AT_ONCE: usize = 256;

/// Clears the next few after a topic, and gives their topics. Subscribers get an empty message, as from a client.
pub(super) fn clear_retained(parts: &mut Parts, login: &LoginName, after: &str) -> Vec<ByteString> {
    let topics = parts.retained.topics_of(login, after).take(AT_ONCE);
    let topics: Vec<_> = topics.cloned().collect();
    let payer = parts.shares.account(login);
    parts
        .own_publications
        .extend(topics.iter().map(|topic| Publication {
            message: Message::from_parts(topic, b"", b"", Deadline::NEVER),
            qos: QoS::AtMostOnce,
            retain: true,
            origin: Origin::Broker,
            payer: payer.clone(),
        }));
    topics
}
