//! A message on its way through the broker.

use bytes::{Buf, BufMut, Bytes};
use bytestring::ByteString;
use rmqtt_codec::{types::QoS, v5::PublishProperties};
use roost_proto::LoginName;
use smallvec::SmallVec;

use super::deadline::Deadline;

/// What a row costs beside its content, for the limits.
const OVERHEAD_BYTES: usize = 32;

// The identifiers of the properties that pass through.
const PAYLOAD_FORMAT: u8 = 0x01;
const CONTENT_TYPE: u8 = 0x03;
const RESPONSE_TOPIC: u8 = 0x08;
const CORRELATION_DATA: u8 = 0x09;
const USER_PROPERTY: u8 = 0x26;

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
pub(crate) struct SendOptions {
    pub(crate) qos: QoS,
    pub(crate) retain: bool,
    pub(crate) subscription_ids: SmallVec<[u32; 2]>,
}

/// A message as it waits for one receiver.
#[derive(Clone, Debug)]
pub(crate) struct Outbound {
    pub(crate) message: Message,
    pub(crate) options: SendOptions,
}

#[derive(Clone, Debug)]
pub(crate) struct RetainedMessage {
    pub(crate) message: Message,
    pub(crate) qos: QoS,
    /// Who has set it. Stores of formats 1 and 2 did not record that.
    pub(crate) login: Option<LoginName>,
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

    pub(crate) fn from_parts(
        topic: &str,
        properties: &[u8],
        payload: &[u8],
        expires: Deadline,
    ) -> Self {
        let mut bytes = Bytes::from([topic.as_bytes(), properties, payload].concat());
        let topic = bytes
            .split_to(topic.len())
            .try_into()
            .expect("copied from text");
        Self {
            topic,
            properties: bytes.split_to(properties.len()),
            payload: bytes,
            expires,
        }
    }

    pub(crate) fn with_user_properties(&self, added: &[(&str, &str)]) -> Self {
        let mut properties = Vec::with_capacity(self.properties.len() + 32 * added.len());
        properties.extend_from_slice(&self.properties);
        for (key, value) in added {
            put_user_property(&mut properties, key, value);
        }
        Self {
            properties: properties.into(),
            ..self.clone()
        }
    }

    /// Each property's identifier, its name if it is a user property, and its value.
    fn each_property(&self) -> impl Iterator<Item = (u8, &[u8], &[u8])> {
        let mut rest = &self.properties[..];
        std::iter::from_fn(move || match rest.try_get_u8().ok()? {
            PAYLOAD_FORMAT => Some((PAYLOAD_FORMAT, &[][..], rest.split_off(..1)?)),
            USER_PROPERTY => Some((
                USER_PROPERTY,
                take_sized(&mut rest)?,
                take_sized(&mut rest)?,
            )),
            id => Some((id, &[][..], take_sized(&mut rest)?)),
        })
    }

    fn last_text(&self, id: u8, name: &str) -> Option<&str> {
        let (.., value) = self
            .each_property()
            .filter(|it| (it.0, it.1) == (id, name.as_bytes()))
            .last()?;
        str::from_utf8(value).ok()
    }

    pub(crate) fn content_type(&self) -> Option<&str> {
        self.last_text(CONTENT_TYPE, "")
    }

    /// The last of this name.
    pub(crate) fn user_property(&self, name: &str) -> Option<&str> {
        self.last_text(USER_PROPERTY, name)
    }
}

/// Encodes all but the expiry, the alias and the subscription identifiers, which differ from receiver to receiver.
pub(crate) fn pass_through(properties: &PublishProperties) -> Bytes {
    let mut out = Vec::new();
    if properties.is_utf8_payload {
        out.extend_from_slice(&[PAYLOAD_FORMAT, 1]);
    }
    let sized = [
        (
            CONTENT_TYPE,
            properties.content_type.as_ref().map(ByteString::as_bytes),
        ),
        (
            RESPONSE_TOPIC,
            properties.response_topic.as_ref().map(ByteString::as_bytes),
        ),
        (CORRELATION_DATA, properties.correlation_data.as_ref()),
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
    if out.is_empty() {
        Bytes::new()
    } else {
        out.into()
    }
}

fn put_user_property(out: &mut Vec<u8>, key: &str, value: &str) {
    out.push(USER_PROPERTY);
    put_sized(out, key.as_bytes());
    put_sized(out, value.as_bytes());
}

fn take_sized<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = bytes.try_get_u16().ok()?;
    bytes.split_off(..length.into())
}

fn put_sized(out: &mut Vec<u8>, value: &[u8]) {
    out.put_u16(value.len() as u16);
    out.extend_from_slice(value);
}
