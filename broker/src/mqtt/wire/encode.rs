//! Packets to bytes, in the form that one client takes.

use std::num::{NonZeroU16, NonZeroU32};

use bytes::{BufMut, BytesMut};
use bytestring::ByteString;
use rmqtt_codec::{
    types::QoS,
    v3,
    v5::{self, Packet},
};
use roost_store::clock::Now;
use tokio_util::codec::Encoder;

use super::fault::{Code, Fault};
use crate::mqtt::deadline::Deadline;
use crate::mqtt::message::{Message, SendOptions};

/// The four packets that answer a packet id, by their first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::enum_variant_names, reason = "MQTT's own names")]
pub(crate) enum AckKind {
    PubAck = 0x40,
    PubRec = 0x50,
    PubRel = 0x62,
    PubComp = 0x70,
}

/// How a PUBLISH names its topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TopicForm {
    Whole,
    /// Whole, and with the alias that stands for it from now on.
    Both(u16),
    Alias(u16),
}

/// What differs between two sendings of a message to one subscriber.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub(crate) packet_id: u16,
    pub(crate) dup: bool,
    pub(crate) topic: TopicForm,
}

impl TopicForm {
    #[inline]
    fn split(self, topic: &str) -> (&str, Option<u16>) {
        match self {
            Self::Whole => (topic, None),
            Self::Both(alias) => (topic, Some(alias)),
            Self::Alias(alias) => ("", Some(alias)),
        }
    }
}

/// What one client said that it understands.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dialect {
    pub(crate) v5: bool,
    max_packet: usize,
    wants_reasons: bool,
}

impl Dialect {
    pub(crate) fn new(v5: bool, connect: Option<&v5::Connect>) -> Self {
        let max_packet = connect
            .and_then(|connect| connect.max_packet_size)
            .map_or(u32::MAX, NonZeroU32::get) as usize;
        Self {
            v5,
            max_packet,
            wants_reasons: connect.is_none_or(|connect| connect.request_problem_info),
        }
    }

    /// The lengths of a PUBLISH's properties and of all that follows its fixed header.
    fn publish_lengths(
        self,
        message: &Message,
        options: &SendOptions,
        expires: bool,
        form: TopicForm,
    ) -> (usize, usize) {
        let (topic, alias) = form.split(&message.topic);
        let plain = 2
            + topic.len()
            + if options.qos == QoS::AtMostOnce { 0 } else { 2 }
            + message.payload.len();
        if !self.v5 {
            return (0, plain);
        }
        let ids: usize = options
            .subscription_ids
            .iter()
            .map(|&id| 1 + variable_len(id as usize))
            .sum();
        let properties = message.properties.len()
            + ids
            + 5 * usize::from(expires)
            + 3 * usize::from(alias.is_some());
        (properties, plain + variable_len(properties) + properties)
    }

    /// Whether the PUBLISH is within the client's Maximum Packet Size.
    pub(crate) fn fits(self, message: &Message, options: &SendOptions) -> bool {
        self.fits_as(message, options, TopicForm::Whole)
    }

    pub(crate) fn fits_with_alias(self, message: &Message, options: &SendOptions) -> bool {
        self.fits_as(message, options, TopicForm::Both(1))
    }

    #[inline]
    fn fits_as(self, message: &Message, options: &SendOptions, form: TopicForm) -> bool {
        let expires = message.expires != Deadline::NEVER;
        let (_, length) = self.publish_lengths(message, options, expires, form);
        1 + variable_len(length) + length <= self.max_packet
    }

    /// Written here and not by the codec, which would want an owned copy of the packet for every receiver.
    pub(crate) fn publish(
        self,
        out: &mut Vec<u8>,
        message: &Message,
        options: &SendOptions,
        Header {
            packet_id,
            dup,
            topic: form,
        }: Header,
        now: &Now,
    ) {
        let expiry = message.expires.left_s(now);
        let (properties, length) = self.publish_lengths(message, options, expiry.is_some(), form);
        let (topic, alias) = form.split(&message.topic);
        out.reserve(5 + length);
        out.push(0x30 | u8::from(dup) << 3 | options.qos.value() << 1 | u8::from(options.retain));
        put_variable(out, length);
        out.extend_from_slice(&(topic.len() as u16).to_be_bytes());
        out.extend_from_slice(topic.as_bytes());
        if options.qos != QoS::AtMostOnce {
            out.extend_from_slice(&packet_id.to_be_bytes());
        }
        if self.v5 {
            put_variable(out, properties);
            if let Some(seconds) = expiry {
                out.push(0x02);
                out.put_u32(seconds);
            }
            if let Some(alias) = alias {
                out.push(0x23);
                out.put_u16(alias);
            }
            for &id in &options.subscription_ids {
                out.push(0x0b);
                put_variable(out, id as usize);
            }
            if !message.properties.is_empty() {
                out.extend_from_slice(&message.properties);
            }
        }
        out.extend_from_slice(&message.payload);
    }

    /// An answer with no reason string. 3.1.1 has no room for the code.
    pub(crate) fn ack(self, out: &mut Vec<u8>, kind: AckKind, id: u16, code: u8) {
        let [high, low] = id.to_be_bytes();
        match code {
            1.. if self.v5 => out.extend_from_slice(&[kind as u8, 4, high, low, code, 0]),
            _ => out.extend_from_slice(&[kind as u8, 2, high, low]),
        }
    }

    /// A PUBACK or PUBREC that refuses.
    pub(crate) fn refusal(self, out: &mut Vec<u8>, kind: AckKind, id: u16, fault: &Fault) {
        let Some(packet_id) = NonZeroU16::new(id) else {
            return;
        };
        let reason_code = (fault.code as u8)
            .try_into()
            .unwrap_or(v5::PublishAckReason::UnspecifiedError);
        self.explained(
            out,
            Some(fault).filter(|_| self.wants_reasons),
            |reason_string, properties| {
                let ack = v5::PublishAck {
                    packet_id,
                    reason_code,
                    properties,
                    reason_string,
                };
                if kind == AckKind::PubAck {
                    Packet::PublishAck(ack)
                } else {
                    Packet::PublishReceived(ack)
                }
            },
        );
    }

    pub(crate) fn accept(self, out: &mut Vec<u8>, ack: v5::ConnectAck) {
        let return_code = v3::ConnectAckReason::ConnectionAccepted;
        match self.v5 {
            true => put(out, v5::Codec::default(), Packet::ConnectAck(Box::new(ack))),
            false => put_v3(
                out,
                v3::Packet::ConnectAck(v3::ConnectAck {
                    return_code,
                    session_present: ack.session_present,
                }),
            ),
        }
    }

    /// A CONNACK that refuses.
    pub(crate) fn reject(self, out: &mut Vec<u8>, fault: &Fault) {
        use v3::ConnectAckReason::*;
        let return_code = match fault.code {
            _ if self.v5 => {
                let reason_code = (fault.code as u8)
                    .try_into()
                    .unwrap_or(v5::ConnectAckReason::ServerUnavailable);
                return self.explained(out, Some(fault), |reason_string, user_properties| {
                    Packet::ConnectAck(Box::new(v5::ConnectAck {
                        reason_code,
                        reason_string,
                        user_properties,
                        ..Default::default()
                    }))
                });
            }
            Code::MalformedPacket | Code::ProtocolError | Code::PacketTooLarge | Code::BadTopic => {
                return;
            }
            Code::UnsupportedVersion => UnacceptableProtocolVersion,
            Code::BadClientId => IdentifierRejected,
            Code::BadLogin => BadUserNameOrPassword,
            Code::NotAuthorized => NotAuthorized,
            _ => ServiceUnavailable,
        };
        put_v3(
            out,
            v3::Packet::ConnectAck(v3::ConnectAck {
                return_code,
                session_present: false,
            }),
        );
    }

    /// Its reason is that of the first refusal, or else says what is `withheld`.
    pub(crate) fn sub_ack(
        self,
        out: &mut Vec<u8>,
        packet_id: NonZeroU16,
        outcomes: &[Result<QoS, Fault>],
        withheld: Option<String>,
    ) {
        if !self.v5 {
            let code = |outcome: &Result<QoS, _>| {
                outcome
                    .as_ref()
                    .map_or(v3::SubscribeReturnCode::Failure, |&qos| {
                        v3::SubscribeReturnCode::Success(qos)
                    })
            };
            return put_v3(
                out,
                v3::Packet::SubscribeAck {
                    packet_id,
                    status: outcomes.iter().map(code).collect(),
                },
            );
        }
        let code = |outcome: &Result<QoS, Fault>| {
            let code = outcome
                .as_ref()
                .map_or_else(|fault| fault.code as u8, QoS::value);
            code.try_into()
                .unwrap_or(v5::SubscribeAckReason::UnspecifiedError)
        };
        let first_fault = outcomes.iter().find_map(|outcome| outcome.as_ref().err());
        let caveat = withheld.map(|reason| Fault::new(Code::NotAuthorized, reason));
        let told = first_fault
            .or(caveat.as_ref())
            .filter(|_| self.wants_reasons);
        self.explained(out, told, |reason_string, properties| {
            Packet::SubscribeAck(v5::SubscribeAck {
                packet_id,
                properties,
                reason_string,
                status: outcomes.iter().map(code).collect(),
            })
        });
    }

    pub(crate) fn unsub_ack(
        self,
        out: &mut Vec<u8>,
        packet_id: NonZeroU16,
        status: Vec<v5::UnsubscribeAckReason>,
    ) {
        let ack = v5::UnsubscribeAck {
            packet_id,
            properties: Vec::new(),
            reason_string: None,
            status,
        };
        match self.v5 {
            true => put(out, v5::Codec::default(), Packet::UnsubscribeAck(ack)),
            false => put_v3(out, v3::Packet::UnsubscribeAck { packet_id }),
        }
    }

    pub(crate) fn ping_response(self, out: &mut Vec<u8>) {
        out.extend_from_slice(&[0xd0, 0]);
    }

    /// A 3.1.1 server has no DISCONNECT, and just closes.
    pub(crate) fn disconnect(self, out: &mut Vec<u8>, fault: &Fault) {
        if self.v5 {
            let reason_code = (fault.code as u8)
                .try_into()
                .unwrap_or(v5::DisconnectReasonCode::UnspecifiedError);
            self.explained(out, Some(fault), |reason_string, user_properties| {
                Packet::Disconnect(v5::Disconnect {
                    reason_code,
                    reason_string,
                    user_properties,
                    ..Default::default()
                })
            });
        }
    }

    /// Writes a packet with the fault's reason and hint, or without them if it would be too large for the client.
    fn explained(
        self,
        out: &mut Vec<u8>,
        fault: Option<&Fault>,
        packet: impl Fn(Option<ByteString>, v5::UserProperties) -> Packet,
    ) {
        let start = out.len();
        if let Some(fault) = fault {
            // A hint can hold a whole topic, and so outgrow what a property takes.
            let hint = fault
                .hint
                .as_ref()
                .filter(|hint| hint.len() <= u16::MAX.into());
            let hint = hint.map(|hint| ("hint", hint));
            let detail = fault.detail.as_deref().map(|(key, value)| (*key, value));
            let hint = hint
                .into_iter()
                .chain(detail)
                .map(|(key, value)| (key.into(), value.as_str().into()))
                .collect();
            put(
                out,
                v5::Codec::default(),
                packet(Some((*fault.reason).into()), hint),
            );
        }
        if fault.is_none() || out.len() - start > self.max_packet {
            out.truncate(start);
            put(out, v5::Codec::default(), packet(None, Vec::new()));
        }
    }
}

fn put_v3(out: &mut Vec<u8>, packet: v3::Packet) {
    put(out, v3::Codec::default(), packet);
}

fn put<P>(out: &mut Vec<u8>, mut codec: impl Encoder<P, Error: std::fmt::Display>, packet: P) {
    let mut bytes = BytesMut::new();
    match codec.encode(packet, &mut bytes) {
        Ok(()) => out.extend_from_slice(&bytes),
        Err(error) => tracing::error!("cannot encode a packet: {error}"),
    }
}

fn variable_len(value: usize) -> usize {
    1 + usize::from(value >= 1 << 7) + usize::from(value >= 1 << 14) + usize::from(value >= 1 << 21)
}

/// MQTT's Variable Byte Integer.
fn put_variable(out: &mut Vec<u8>, mut value: usize) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}
