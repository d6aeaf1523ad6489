//! One message in a queue.

use std::rc::Rc;

use rmqtt_codec::types::QoS;

use super::authors::{AuthorId, Cost};
use crate::mqtt::{
    deadline::Deadline,
    message::Outbound,
    shares::{Account, Charge},
    store::{RowId, bytes_on_disk},
};

/// The memory that a message takes in each queue that holds it there, beside its content.
pub(crate) const HELD_BYTES: u64 = 224;

/// A message that waits in memory.
#[derive(Debug)]
pub(crate) struct HeldMessage {
    pub(crate) outbound: Outbound,
    pub(crate) content: Content,
}

/// The sessions of a login share a message's content, and so the charge for it.
#[derive(Debug)]
pub(crate) enum Content {
    Charged(Charge),
    #[expect(dead_code, reason = "it keeps the charge alive")]
    SharedWith(Rc<HeldMessage>),
}

impl HeldMessage {
    pub(super) const COST: Cost = Cost {
        on_disk: 0,
        in_memory: HELD_BYTES,
    };

    pub(crate) fn is_charged_to(&self, account: &Account) -> bool {
        matches!(&self.content, Content::Charged(charge) if charge.account() == account)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Addressing {
    Plain,
    /// It is addressed to this session's login, so the policy is told if it is lost.
    OnlyCopy,
    /// Another session of that login has it too, so losing this one tells nothing.
    Spare,
}

impl Addressing {
    pub(crate) fn new(is_addressed: bool, is_spare: bool) -> Self {
        match (is_addressed, is_spare) {
            (false, _) => Self::Plain,
            (true, false) => Self::OnlyCopy,
            (true, true) => Self::Spare,
        }
    }
}

#[derive(Debug)]
pub(crate) enum Body {
    /// A backlog lives on disk, and costs 24 bytes of memory for each message.
    Stored {
        row: RowId,
        size: u32,
        addressing: Addressing,
        /// Set by the queue, if the session's own login does not pay for it.
        author: Option<AuthorId>,
    },
    Held(Rc<HeldMessage>),
}

/// A message at QoS 1 or 2 that has never been sent.
#[derive(Debug)]
pub(crate) struct Waiting {
    pub(crate) body: Body,
    pub(crate) expires: Deadline,
}

const _: () = assert!(size_of::<Waiting>() <= 24);

impl Waiting {
    pub(crate) fn stored(row: RowId, size: u32, addressing: Addressing, expires: Deadline) -> Self {
        let body = Body::Stored {
            row,
            size,
            addressing,
            author: None,
        };
        Self { body, expires }
    }

    pub(super) fn cost(&self) -> Cost {
        match self.body {
            Body::Stored { size, .. } => Cost {
                on_disk: bytes_on_disk(size),
                in_memory: size_of::<Self>() as u64,
            },
            Body::Held(_) => HeldMessage::COST,
        }
    }

    pub(crate) fn addressing(&self) -> Addressing {
        match self.body {
            Body::Stored { addressing, .. } => addressing,
            Body::Held(_) => Addressing::Plain,
        }
    }
    pub(crate) fn row(&self) -> Option<RowId> {
        match self.body {
            Body::Stored { row, .. } => Some(row),
            Body::Held(_) => None,
        }
    }
    pub(crate) fn size(&self) -> u32 {
        match &self.body {
            Body::Stored { size, .. } => *size,
            Body::Held(held) => held.outbound.message.size() as u32,
        }
    }
}

/// The packet that a sent message waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::enum_variant_names, reason = "MQTT's own names")]
pub(crate) enum Stage {
    PubAck,
    PubRec,
    PubComp,
}

/// A message that may have been sent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct InFlight {
    pub(crate) packet_id: u16,
    pub(crate) stage: Stage,
    /// `None` in a session that ends with its connection, which never sends anything twice.
    pub(crate) row: Option<RowId>,
    pub(crate) size: u32,
    pub(crate) expires: Deadline,
    /// How often this process has sent it again.
    pub(crate) resends: u8,
}

impl InFlight {
    #[inline]
    pub(super) fn cost(&self) -> Cost {
        Cost {
            on_disk: self.row.map_or(0, |_| bytes_on_disk(self.size)),
            in_memory: size_of::<(u64, Self)>() as u64,
        }
    }
    pub(crate) fn new(
        packet_id: u16,
        qos: QoS,
        row: Option<RowId>,
        size: u32,
        expires: Deadline,
    ) -> Self {
        let stage = if qos == QoS::ExactlyOnce {
            Stage::PubRec
        } else {
            Stage::PubAck
        };
        Self {
            packet_id,
            stage,
            row,
            size,
            expires,
            resends: 0,
        }
    }
}
