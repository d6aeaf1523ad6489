//! What a broker has granted in its CONNACK and SUBACK, held against what Roost relies on.

use std::time::Duration;

use roost_proto::{Incarnation, needs::Interest, property};
use rumqttc::v5::mqttbytes::{
    QoS,
    v5::{ConnAck, ConnAckProperties, SubAck, SubscribeReasonCode},
};

use crate::Options;

/// Room for the largest message that an agent sends: two full outputs in CBOR.
const NEEDED_PACKET_BYTES: u32 = 300 * 1024;

const MQTT_MAX_PACKET_BYTES: u32 = 268_435_455;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Connected {
    /// Each filter that the broker refused, and why.
    pub refused: Vec<(String, String)>,
    /// The broker let the client in only without its will.
    pub will_refused: bool,
    /// What the broker lacks that Roost relies on.
    pub warnings: Vec<String>,
}

impl Connected {
    /// Says in a service's log what is wrong with the connection.
    pub fn log(&self) {
        for (filter, reason) in &self.refused {
            tracing::error!(
                "the broker refused the subscription to {filter}: {}",
                roost_text::printable(reason)
            );
        }
        for warning in &self.warnings {
            tracing::warn!("{warning}");
        }
    }
}

#[derive(Debug)]
pub(crate) struct Granted(pub(crate) ConnAck);

impl Granted {
    fn get<T>(&self, property: impl FnOnce(&ConnAckProperties) -> Option<T>) -> Option<T> {
        self.0.properties.as_ref().and_then(property)
    }

    /// The broker's own choice. It may ask for none, but a client needs its pings to notice a dead link.
    pub(crate) fn keep_alive(&self) -> Option<Duration> {
        let seconds = self
            .get(|it| it.server_keep_alive)
            .filter(|&seconds| seconds > 0)?;
        Some(Duration::from_secs(seconds.into()))
    }

    pub(crate) fn incarnation(&self) -> Option<Incarnation> {
        self.get(|it| {
            it.user_properties
                .iter()
                .find(|(key, _)| key == property::LOGIN)?
                .1
                .parse()
                .ok()
        })
    }

    pub(crate) fn max_packet(&self) -> u32 {
        self.get(|it| it.max_packet_size)
            .unwrap_or(u32::MAX)
            .min(MQTT_MAX_PACKET_BYTES)
    }

    pub(crate) fn receive_max(&self) -> u16 {
        self.get(|it| it.receive_max).unwrap_or(u16::MAX)
    }

    pub(crate) fn retains(&self) -> bool {
        self.get(|it| it.retain_available) != Some(0)
    }

    /// The QoS to subscribe at.
    ///
    /// RabbitMQ gives a session one queue for each QoS, and two of the four kinds live on a single node. While that
    /// node is dead, a lasting session with a QoS 0 queue cannot be resumed, and a passing one with a QoS 1 queue makes
    /// every publish to it fail with 0x83. So a session there has only the other kind.
    pub(crate) fn qos(&self, options: &Options, interest: &Interest) -> QoS {
        // A CONNACK names no product, but RabbitMQ's offers neither QoS 2 nor shared subscriptions.
        let rabbitmq =
            self.get(|it| it.max_qos.zip(it.shared_subscription_available)) == Some((1, 0));
        let confirmed = if rabbitmq {
            options.persistent
        } else {
            interest.confirmed
        };
        if confirmed {
            QoS::AtLeastOnce
        } else {
            QoS::AtMostOnce
        }
    }

    /// `had_session` is whether this client has subscribed before.
    pub(crate) fn judge(
        &self,
        options: &Options,
        had_session: bool,
        sub_ack: Option<SubAck>,
    ) -> Connected {
        let mut connected = Connected::default();
        let mut warn = |warning: &str| connected.warnings.push(format!("the broker {warning}"));
        if options.persistent {
            if let Some(seconds) = self
                .get(|it| it.session_expiry_interval)
                .filter(|it| *it != u32::MAX)
            {
                warn(&format!(
                    "keeps this session for only {seconds} s; what is queued for longer is lost"
                ));
            }
            if had_session && !self.0.session_present {
                warn("has lost this session, and with it whatever was queued");
            }
        }
        if let bytes @ ..NEEDED_PACKET_BYTES = self.max_packet() {
            warn(&format!(
                "takes packets of only {bytes} bytes; long output will be left out"
            ));
        }
        if self.get(|it| it.max_qos) == Some(0) {
            warn("has no QoS 1, so it can neither queue nor confirm a command");
        }
        if self.get(|it| it.wildcard_subscription_available) == Some(0) {
            warn("has no wildcard subscriptions, so neither commands nor replies can arrive");
        }
        if !self.retains() && options.profile.name.is_fleet() {
            warn(
                "has no retained messages, so a dashboard that starts later misses status and discovery",
            );
        }
        let Some(SubAck {
            return_codes,
            properties,
            ..
        }) = sub_ack
        else {
            return connected;
        };
        // It is the reason for the first refusal only.
        let mut reason = properties.and_then(|properties| properties.reason_string);
        for (interest @ Interest { filter, .. }, code) in
            options.subscriptions.iter().zip(return_codes)
        {
            match code {
                SubscribeReasonCode::Success(QoS::AtMostOnce)
                    if self.qos(options, interest) != QoS::AtMostOnce =>
                {
                    warn(&format!(
                        "delivers {filter} at QoS 0 only, so messages can be lost"
                    ));
                }
                SubscribeReasonCode::Success(_) => {}
                code => connected
                    .refused
                    .push((filter.clone(), reason.take().unwrap_or(format!("{code:?}")))),
            }
        }
        connected
    }
}
