//! What a client hears of.

use std::{sync::Arc, time::Duration};

use rumqttc::v5::mqttbytes::{
    QoS,
    v5::{Packet, PubAck, Publish},
};

use crate::{Connected, Failure, Message, link::Link};

#[derive(Debug)]
pub enum Event {
    /// Connected and subscribed. Queued messages may arrive before this.
    Connected(Connected),
    Message(Incoming),
    /// The connection has ended, or every address has been tried in vain. The client goes on trying.
    Disconnected(Failure),
}

#[derive(Debug)]
pub struct Incoming {
    pub message: Message,
    /// Present for QoS 1.
    pub receipt: Option<Receipt>,
    /// How long a slow link may have held it up since the broker sent it.
    pub transit: Duration,
}

impl Incoming {
    pub(crate) fn new(publish: Publish, link: &Arc<Link>) -> Self {
        let properties = publish.properties.unwrap_or_default();
        let message = Message {
            topic: String::from_utf8_lossy(&publish.topic).into_owned(),
            payload: publish.payload,
            retain: publish.retain,
            content_type: properties.content_type,
            response_topic: properties.response_topic,
            correlation: properties.correlation_data,
            expiry: properties
                .message_expiry_interval
                .map(|seconds| Duration::from_secs(seconds.into())),
            user_properties: properties.user_properties,
        };
        let receipt = (publish.qos != QoS::AtMostOnce).then(|| Receipt {
            link: link.clone(),
            id: publish.pkid,
        });
        let transit = link.liveness().transit(tokio::time::Instant::now());
        Self {
            message,
            receipt,
            transit,
        }
    }

    /// Acknowledges the message at once, for a reader that has nothing to save first.
    pub fn acknowledged(self) -> Message {
        if let Some(receipt) = self.receipt {
            receipt.acknowledge();
        }
        self.message
    }
}

/// The duty to acknowledge a message. The broker delivers it again, on the next connection, until that is done.
#[derive(Debug)]
pub struct Receipt {
    link: Arc<Link>,
    id: u16,
}

impl Receipt {
    /// MQTT wants acknowledgements in the order of arrival. It does nothing once its own connection has ended.
    pub fn acknowledge(self) {
        self.link.send(&Packet::PubAck(PubAck::new(self.id, None)));
    }
}
