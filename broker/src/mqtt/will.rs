//! The will of one connection.

use std::{ops::RangeInclusive, rc::Rc};

use rmqtt_codec::v5::{self, PublishProperties};
use roost_proto::{Blob, Digest};
use roost_store::clock::Now;

use super::{
    deadline::Deadline,
    message::Message,
    publication::{Origin, Publication, read_message},
    shares::Account,
    store::WillRecord,
    wire::Fault,
};

/// After a crash, a client has one and a half keep-alives to come back, within these bounds. Tasmota tries again
/// after two minutes at the latest.
const RETURN_S: RangeInclusive<u32> = 5..=120;

#[derive(Debug)]
pub(crate) struct Will {
    publication: Publication,
    delay_s: u32,
    /// Its expiry starts when it is published.
    expiry_s: Option<u32>,
    /// Holding this keeps it on disk.
    _record: Option<Rc<WillRecord>>,
}

impl Will {
    pub(super) fn read(will: &v5::LastWill, payer: Account, now: &Now) -> Result<Self, Fault> {
        let properties = PublishProperties {
            correlation_data: will.correlation_data.clone(),
            content_type: will.content_type.clone(),
            user_properties: will.user_properties.clone(),
            is_utf8_payload: will.is_utf8_payload.unwrap_or(false),
            response_topic: will.response_topic.clone(),
            ..Default::default()
        };
        let message = read_message(will.topic.clone(), &properties, will.message.clone(), now)?;
        Ok(Self {
            publication: Publication {
                message: message.detached(),
                qos: will.qos,
                retain: will.retain,
                origin: Origin::Broker,
                payer,
            },
            delay_s: will.will_delay_interval_sec.unwrap_or(0),
            expiry_s: will.message_expiry_interval.map(Into::into),
            _record: None,
        })
    }

    /// What a will of the last run publishes now.
    pub(super) fn overdue(record: &WillRecord, payer: Account, now: &Now) -> Publication {
        Publication {
            message: Message {
                expires: Deadline::after(now, record.expiry_s),
                ..record.message.clone()
            },
            qos: record.qos,
            retain: record.retain,
            origin: Origin::Broker,
            payer,
        }
    }

    pub(super) fn record(
        &self,
        client_id: &str,
        keep_alive_s: u16,
        session_expiry_s: u32,
    ) -> WillRecord {
        let Publication {
            message,
            qos,
            retain,
            payer,
            ..
        } = &self.publication;
        let content = [&message.properties, &message.payload].map(|bytes| Blob(bytes.to_vec()));
        let return_s = match u32::from(keep_alive_s) {
            0 => *RETURN_S.end(),
            seconds => (seconds * 3 / 2).clamp(*RETURN_S.start(), *RETURN_S.end()),
        };
        let wait_s = return_s.max(self.delay_s.min(session_expiry_s));
        WillRecord {
            key: Digest::of(&(
                payer.login(),
                &*message.topic,
                content,
                qos.value(),
                retain,
                self.expiry_s,
                wait_s,
            )),
            login: payer.login().clone(),
            client_id: client_id.into(),
            message: message.clone(),
            qos: *qos,
            retain: *retain,
            expiry_s: self.expiry_s,
            wait_s,
        }
    }

    pub(super) fn hold(&mut self, record: Rc<WillRecord>) {
        self._record = Some(record);
    }

    pub(super) fn publication(&self) -> &Publication {
        &self.publication
    }

    pub(super) fn into_publication(self) -> Publication {
        self.publication
    }

    /// For a connection that has just ended. Gives the seconds to wait, which is no longer than its session lasts.
    pub(super) fn trigger(&mut self, session_expiry_s: u32, now: &Now) -> u32 {
        let delay_s = self.delay_s.min(session_expiry_s);
        let lasts_s = self
            .expiry_s
            .map(|expiry_s| expiry_s.saturating_add(delay_s));
        self.publication.message.expires = Deadline::after(now, lasts_s);
        delay_s
    }
}
