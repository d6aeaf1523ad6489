//! A message on its way through the broker.

use bytes::{BufMut, Bytes};
use bytestring::ByteString;
use rmqtt_codec::{types::QoS, v5::PublishProperties};
use smallvec::SmallVec;

use crate::deadline::Deadline;

/// What a row costs beside its content, for the limits.
const OVERHEAD_BYTES: usize = 32;

/// Cloning shares the bytes.
#[derive(Clone, Debug)]
pub(crate) struct Message {
    pub(crate) topic: ByteString,
    /// The properties that pass through unchanged, encoded once as MQTT 5 has them.
    pub(crate) properties: Bytes,
    pub(crate) payload: Bytes,
    pub(crate) expires: Deadline,
}

/// How one receiver gets a message.
#[derive(Clone, Debug)]
pub(crate) struct Manner {
    pub(crate) qos: QoS,
    pub(crate) retain: bool,
    pub(crate) subscription_ids: SmallVec<[u32; 2]>,
}

/// A message as it waits for one receiver.
#[derive(Clone, Debug)]
pub(crate) struct Parcel {
    pub(crate) message: Message,
    pub(crate) manner: Manner,
}

impl Parcel {
    pub(crate) fn parts(&self) -> (&Message, &Manner) {
        (&self.message, &self.manner)
    }
}

impl Message {
    pub(crate) fn size(&self) -> usize {
        OVERHEAD_BYTES + self.topic.len() + self.properties.len() + self.payload.len()
    }

    pub(crate) fn size_of(content_bytes: usize) -> usize {
        OVERHEAD_BYTES + content_bytes
    }

    /// A copy in a buffer of its own. A message as decoded keeps the whole of its read alive.
    pub(crate) fn detached(&self) -> Self {
        Self::from_parts(&self.topic, &self.properties, &self.payload, self.expires)
    }

    pub(crate) fn from_parts(topic: &str, properties: &[u8], payload: &[u8], expires: Deadline) -> Self {
        let mut bytes = Bytes::from([topic.as_bytes(), properties, payload].concat());
        let topic = bytes.split_to(topic.len()).try_into().expect("copied from text");
        Self { topic, properties: bytes.split_to(properties.len()), payload: bytes, expires }
    }

    pub(crate) fn with_user_property(&self, key: &str, value: &str) -> Self {
        let mut properties = self.properties.to_vec();
        put_user_property(&mut properties, key, value);
        Self { properties: properties.into(), ..self.clone() }
    }

    pub(crate) fn content_type(&self) -> Option<String> {
        let mut framed = Vec::new();
        crate::wire::put_variable(&mut framed, self.properties.len());
        framed.extend_from_slice(&self.properties);
        rumqttc::v5::mqttbytes::v5::PublishProperties::read(&mut framed.into()).ok()??.content_type
    }
}

/// Encodes all but the expiry, the alias and the subscription identifiers, which differ from receiver to receiver.
pub(crate) fn pass_through(properties: &PublishProperties) -> Bytes {
    let mut out = Vec::new();
    if properties.is_utf8_payload {
        out.extend_from_slice(&[0x01, 1]);
    }
    let sized = [
        (0x03, properties.content_type.as_ref().map(ByteString::as_bytes)),
        (0x08, properties.response_topic.as_ref().map(ByteString::as_bytes)),
        (0x09, properties.correlation_data.as_ref()),
    ];
    for (id, value) in sized {
        if let Some(value) = value {
            out.reserve(128);
            out.push(id);
            put_sized(&mut out, value);
        }
    }
    for (key, value) in &properties.user_properties {
        put_user_property(&mut out, key, value);
    }
    if out.is_empty() { Bytes::new() } else { out.into() }
}

fn put_user_property(out: &mut Vec<u8>, key: &str, value: &str) {
    out.push(0x26);
    put_sized(out, key.as_bytes());
    put_sized(out, value.as_bytes());
}

fn put_sized(out: &mut Vec<u8>, value: &[u8]) {
    out.put_u16(value.len() as u16);
    out.extend_from_slice(value);
}
