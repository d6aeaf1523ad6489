//! How a queued message lies in its row. `1.sql` describes the columns.

use rmqtt_codec::types::QoS;
use roost_store::clock::Stamp;

use super::ids::SessionKey;
use crate::mqtt::message::SendOptions;

const QOS_BITS: u8 = 0b11;
const RETAIN_BIT: u8 = 1 << 2;
const VOUCHED_BIT: u8 = 1 << 3;
const RELEASED_BIT: i64 = 1 << 16;
/// Always set, which keeps the column's width and so lets an update stay in place.
const WIDTH_BIT: i64 = 1 << 24;

#[derive(Clone, Copy, Debug)]
pub(crate) struct NewRow {
    pub(crate) session: SessionKey,
    /// Set if it is sent with its commit.
    pub(crate) packet_id: Option<u16>,
    /// Its publisher waits for this commit, and is refused if it fails. Any other row is tried again.
    pub(crate) is_refusable: bool,
    /// It is addressed, and its author has published it.
    pub(crate) is_vouched: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Flags(pub(super) u8);

impl Flags {
    pub(super) fn new(options: &SendOptions, is_vouched: bool) -> Self {
        let retain = if options.retain { RETAIN_BIT } else { 0 };
        let vouched = if is_vouched { VOUCHED_BIT } else { 0 };
        Self(options.qos.value() | retain | vouched)
    }

    pub(super) fn qos(self) -> QoS {
        (self.0 & QOS_BITS).try_into().unwrap_or(QoS::AtLeastOnce)
    }

    pub(super) fn is_vouched(self) -> bool {
        self.0 & VOUCHED_BIT != 0
    }

    pub(super) fn options(self, subscription_ids: &[u8]) -> SendOptions {
        let (ids, _) = subscription_ids.as_chunks();
        SendOptions {
            qos: self.qos(),
            retain: self.0 & RETAIN_BIT != 0,
            subscription_ids: ids.iter().copied().map(u32::from_be_bytes).collect(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Progress(pub(super) i64);

impl Progress {
    pub(super) fn new(packet_id: Option<u16>, is_released: bool) -> Self {
        let released = if is_released { RELEASED_BIT } else { 0 };
        Self(WIDTH_BIT | released | i64::from(packet_id.unwrap_or(0)))
    }

    /// `None` if it has never been sent.
    pub(super) fn packet_id(self) -> Option<u16> {
        Some(self.0 as u16).filter(|&packet_id| packet_id != 0)
    }

    /// Whether its PUBREC has come.
    pub(super) fn is_released(self) -> bool {
        self.0 & RELEASED_BIT != 0
    }
}

/// SQLite has no checksums of its own, and SD cards flip bits.
pub(super) fn checksum(expires: Option<Stamp>, parts: &[&[u8]]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&expires.map_or(0, |stamp| stamp.0).to_be_bytes());
    for part in parts {
        hasher.update(part);
    }
    hasher.finalize()
}
