//! Bytes to packets, by `rmqtt-codec`.

use std::cell::RefCell;

use bytes::BytesMut;
use bytestring::ByteString;
use rmqtt_codec::{
    error::DecodeError,
    v3,
    v5::{self, Packet},
    version::{ProtocolVersion, VersionCodec},
};
use rumqttc::v5::mqttbytes::{self, v5 as lenient};
use tokio_util::codec::Decoder as _;

use super::fault::{Code, Fault};

/// A CONNECT with a will of 64 KiB fits. Nobody who has not logged in can make the broker hold more.
pub(crate) const MAX_CONNECT_BYTES: usize = 128 * 1024;

/// Set in the protocol level by a Mosquitto bridge that speaks 3.1 or 3.1.1. It asks for what MQTT 5 calls No Local and
/// Retain As Published.
const BRIDGE_BIT: u8 = 0x80;

#[derive(Debug)]
pub(crate) struct Decoder {
    is_bridge: bool,
    /// Known from the first packet.
    v5: Option<bool>,
    /// The start of a packet whose end has not arrived.
    partial: Vec<u8>,
    max_bytes: usize,
}

impl Decoder {
    pub(crate) fn new(max_bytes: u32) -> Self {
        Self {
            is_bridge: false,
            v5: None,
            partial: Vec::new(),
            max_bytes: max_bytes as usize,
        }
    }

    pub(crate) fn is_v5(&self) -> Option<bool> {
        self.v5
    }

    pub(crate) fn bytes_held(&self) -> usize {
        self.partial.capacity()
    }

    /// Of the packet that has begun.
    pub(crate) fn bytes_buffered(&self) -> usize {
        self.partial.len()
    }

    /// The rest of that packet, as far as its length is known.
    #[inline]
    pub(crate) fn bytes_missing(&self) -> usize {
        if self.partial.is_empty() {
            return 0;
        }
        match lenient::check(self.partial.iter(), None) {
            Err(mqttbytes::Error::InsufficientBytes(missing)) => missing,
            _ => 0,
        }
    }

    pub(crate) fn shrink(&mut self) {
        self.partial.shrink_to_fit();
    }

    pub(crate) fn clear(&mut self) {
        self.partial = Vec::new();
    }

    /// Appends each packet that `bytes` completes. On a fault, the packets before it are still appended.
    pub(crate) fn feed(&mut self, bytes: &[u8], packets: &mut Vec<Packet>) -> Result<(), Fault> {
        let missing = self.bytes_missing();
        let mut partial = std::mem::take(&mut self.partial);
        if partial.is_empty() {
            let used = self.decode_all(bytes, packets)?;
            self.partial = bytes[used..].to_vec();
        } else {
            partial.reserve_exact(bytes.len().max(missing));
            partial.extend_from_slice(bytes);
            let used = self.decode_all(&partial, packets)?;
            partial.drain(..used);
            // While one large packet follows another, its buffer is kept. An idle connection has none.
            self.partial = if partial.is_empty() {
                Vec::new()
            } else {
                partial
            };
        }
        Ok(())
    }

    fn decode_all(&mut self, bytes: &[u8], packets: &mut Vec<Packet>) -> Result<usize, Fault> {
        thread_local! {
            /// The packets of a read are slices of this. Once they are dropped, its memory serves the next read.
            static SHARED: RefCell<BytesMut> = RefCell::default();
        }
        SHARED.with_borrow_mut(|shared| {
            let mut used = 0;
            while let Some(length) = self.whole_frame(&bytes[used..])? {
                if used == 0 {
                    shared.clear();
                    // The codec reallocates unless it finds room for another header behind a packet.
                    if !shared.try_reclaim(bytes.len() + 5) {
                        *shared = BytesMut::with_capacity(bytes.len() + 5);
                    }
                    shared.extend_from_slice(bytes);
                }
                // The codec consumes its copy, so the original stays for a second look.
                packets.push(self.decode(&bytes[used..used + length], shared)?);
                used += length;
            }
            Ok(used)
        })
    }

    /// The length of the first packet, once all of it is there.
    fn whole_frame(&self, bytes: &[u8]) -> Result<Option<usize>, Fault> {
        if self.v5.is_none() && bytes.first().is_some_and(|&first| first != 0x10) {
            return Err(Fault::protocol("the first packet is not CONNECT"));
        }
        let limit = if self.v5.is_some() {
            self.max_bytes
        } else {
            self.max_bytes.min(MAX_CONNECT_BYTES)
        };
        match lenient::check(bytes.iter(), Some(limit as u32)) {
            Ok(header) if header.frame_length() <= limit => Ok(Some(header.frame_length())),
            Err(mqttbytes::Error::InsufficientBytes(_)) => Ok(None),
            Ok(_) | Err(mqttbytes::Error::PayloadSizeLimitExceeded { .. }) => Err(Fault::new(
                Code::PacketTooLarge,
                format!("a packet is larger than the limit of {limit} bytes"),
            )),
            Err(_) => Err(Fault::malformed("a packet's length is malformed")),
        }
    }

    fn decode(&mut self, frame: &[u8], shared: &mut BytesMut) -> Result<Packet, Fault> {
        let v5 = match self.v5 {
            Some(v5) => v5,
            None => self.learn_version(frame, shared)?,
        };
        let decoded = match v5 {
            true => decode_v5(shared).or_else(|error| legal_after_all(frame).ok_or(error)),
            false => v3::Codec::default().decode(shared).and_then(|packet| {
                upgrade(packet.ok_or(DecodeError::InvalidLength)?.0, self.is_bridge)
            }),
        };
        let packet = decoded.map_err(|error| match error {
            DecodeError::PacketIdRequired | DecodeError::InvalidTopicFilter => {
                Fault::new(Code::ProtocolError, error.to_string())
            }
            DecodeError::InvalidClientId => {
                Fault::new(Code::BadClientId, "a session needs a client id")
            }
            _ => (v5.then(|| forbidden_zero(frame)).flatten()).unwrap_or_else(|| {
                Fault::malformed(format!(
                    "malformed packet of type {}: {error}",
                    frame[0] >> 4
                ))
            }),
        })?;
        check_strictly(&packet, frame, v5).map(|()| packet)
    }

    /// From the CONNECT, whose copy it leaves in a form that the codec takes. True for MQTT 5.
    fn learn_version(&mut self, frame: &[u8], copy: &mut BytesMut) -> Result<bool, Fault> {
        let header_length = frame.len() - body_of(frame).len();
        let name_length = body_of(frame).get(1).copied().unwrap_or_default();
        let level = copy[..frame.len()].get_mut(header_length + 2 + usize::from(name_length));
        if let Some(level) = level.filter(|level| matches!(**level ^ BRIDGE_BIT, 3 | 4)) {
            *level ^= BRIDGE_BIT;
            self.is_bridge = true;
        }
        match VersionCodec.decode(&mut copy[..frame.len()].into()) {
            Ok(Some(version)) => Ok(*self.v5.insert(version == ProtocolVersion::MQTT5)),
            _ => Err(Fault::new(
                Code::UnsupportedVersion,
                "the protocol is not MQTT 5 or 3.1.1",
            )),
        }
    }
}

fn decode_v5(bytes: &mut BytesMut) -> Result<Packet, DecodeError> {
    Ok(v5::Codec::default()
        .decode(bytes)?
        .ok_or(DecodeError::InvalidLength)?
        .0)
}

/// The codec refuses two things that MQTT 5 allows: a Message Expiry Interval of 0, and an empty client id without
/// Clean Start. rumqttc's codec reads such a packet, which is then put in a form that the first one takes.
#[cold]
fn legal_after_all(frame: &[u8]) -> Option<Packet> {
    let at_least_a_second =
        |expiry: &mut Option<u32>| *expiry == Some(0) && expiry.replace(1).is_some();
    let mut packet = read_leniently(frame)?;
    let changed = match &mut packet {
        lenient::Packet::Publish(publish) => {
            at_least_a_second(&mut publish.properties.as_mut()?.message_expiry_interval)
        }
        lenient::Packet::Connect(connect, will, _) => {
            // An assigned client id has no session yet, so Clean Start changes nothing.
            let assigned =
                connect.client_id.is_empty() && !std::mem::replace(&mut connect.clean_start, true);
            let will = will.as_mut().and_then(|will| will.properties.as_mut());
            will.is_some_and(|will| at_least_a_second(&mut will.message_expiry_interval))
                || assigned
        }
        _ => false,
    };
    let mut rewritten = BytesMut::new();
    changed.then(|| packet.write(&mut rewritten, None).ok())??;
    decode_v5(&mut rewritten).ok()
}

/// The codec calls a packet malformed for a property of 0, where MQTT 5 names another reason code.
#[cold]
fn forbidden_zero(frame: &[u8]) -> Option<Fault> {
    match read_leniently(frame)? {
        lenient::Packet::Publish(publish) => (publish.properties?.topic_alias == Some(0))
            .then(|| Fault::new(Code::BadAlias, "a topic alias is 0")),
        lenient::Packet::Subscribe(subscribe) => (subscribe.properties?.id == Some(0))
            .then(|| Fault::protocol("a subscription identifier is 0")),
        lenient::Packet::Connect(
            lenient::Connect {
                properties: Some(it),
                ..
            },
            ..,
        ) => (it.receive_maximum == Some(0) || it.max_packet_size == Some(0))
            .then(|| Fault::protocol("Receive Maximum or Maximum Packet Size is 0")),
        _ => None,
    }
}

/// A CONNECT, PUBLISH or SUBSCRIBE, by rumqttc's codec.
fn read_leniently(frame: &[u8]) -> Option<lenient::Packet> {
    matches!(frame[0] >> 4, 1 | 3 | 8)
        .then(|| lenient::Packet::read(&mut frame.into(), None).ok())?
}

/// The bytes after the fixed header.
fn body_of(frame: &[u8]) -> &[u8] {
    &frame[2 + frame[1..].iter().take_while(|&&byte| byte >= 0x80).count()..]
}

fn last_field(connect: &v5::Connect) -> &[u8] {
    let password = connect.password.as_deref();
    let username = connect.username.as_deref().map(str::as_bytes);
    let will = connect.last_will.as_ref().map(|will| &*will.message);
    password
        .or(username)
        .or(will)
        .unwrap_or(connect.client_id.as_bytes())
}

/// What MQTT forbids and the codec lets pass.
fn check_strictly(packet: &Packet, frame: &[u8], v5: bool) -> Result<(), Fault> {
    let body = || body_of(frame);
    let broken = match packet {
        Packet::PingRequest => !body().is_empty(),
        Packet::Disconnect(_) => !v5 && !body().is_empty(),
        Packet::Connect(connect) => {
            let flags = body()[usize::from(body()[1]) + 3];
            let will_flags_without_will = flags & 0x04 == 0 && flags & 0x38 != 0;
            let bytes_left_over = !frame.ends_with(last_field(connect));
            will_flags_without_will
                || flags & 1 != 0
                || bytes_left_over
                || (!v5 && connect.password.is_some() && connect.username.is_none())
        }
        Packet::Subscribe(subscribe) if !v5 => {
            let mut options_at = 1;
            subscribe.topic_filters.iter().any(|(filter, _)| {
                options_at += filter.len() + 3;
                body()[options_at] > 2
            })
        }
        _ => false,
    };
    if broken {
        Err(Fault::malformed(
            "a packet has reserved bits set, or bytes left over",
        ))
    } else {
        Ok(())
    }
}

/// The MQTT 5 packet that means the same.
fn upgrade(packet: v3::Packet, is_bridge: bool) -> Result<Packet, DecodeError> {
    let ack = |packet_id| v5::PublishAck {
        packet_id,
        ..Default::default()
    };
    let ack2 = |packet_id| v5::PublishAck2 {
        packet_id,
        reason_code: v5::PublishAck2Reason::Success,
        properties: Vec::new(),
        reason_string: None,
    };
    Ok(match packet {
        v3::Packet::Publish(publish) => Packet::Publish(publish),
        v3::Packet::PublishAck { packet_id } => Packet::PublishAck(ack(packet_id)),
        v3::Packet::PublishReceived { packet_id } => Packet::PublishReceived(ack(packet_id)),
        v3::Packet::PublishRelease { packet_id } => Packet::PublishRelease(ack2(packet_id)),
        v3::Packet::PublishComplete { packet_id } => Packet::PublishComplete(ack2(packet_id)),
        v3::Packet::PingRequest => Packet::PingRequest,
        v3::Packet::Disconnect => Packet::Disconnect(v5::Disconnect::default()),
        v3::Packet::Subscribe {
            packet_id,
            topic_filters,
        } => {
            let options = |(filter, qos): (ByteString, _)| {
                let is_shared = filter.starts_with("$share/");
                (
                    filter,
                    v5::SubscriptionOptions {
                        qos,
                        no_local: is_bridge && !is_shared,
                        retain_as_published: is_bridge,
                        ..Default::default()
                    },
                )
            };
            let topic_filters = topic_filters.into_iter().map(options).collect();
            Packet::Subscribe(v5::Subscribe {
                packet_id,
                id: None,
                user_properties: Vec::new(),
                topic_filters,
            })
        }
        v3::Packet::Unsubscribe {
            packet_id,
            topic_filters,
        } => Packet::Unsubscribe(v5::Unsubscribe {
            packet_id,
            user_properties: Vec::new(),
            topic_filters,
        }),
        v3::Packet::Connect(connect) => Packet::Connect(Box::new(v5::Connect {
            clean_start: connect.clean_session,
            session_expiry_interval_secs: if connect.clean_session { 0 } else { u32::MAX },
            keep_alive: connect.keep_alive,
            last_will: connect.last_will.map(|will| v5::LastWill {
                qos: will.qos,
                retain: will.retain,
                topic: will.topic,
                message: will.message,
                will_delay_interval_sec: None,
                correlation_data: None,
                message_expiry_interval: None,
                content_type: None,
                user_properties: Vec::new(),
                is_utf8_payload: None,
                response_topic: None,
            }),
            client_id: connect.client_id,
            username: connect.username,
            password: connect.password,
            ..Default::default()
        })),
        _ => return Err(DecodeError::UnsupportedPacketType),
    })
}
