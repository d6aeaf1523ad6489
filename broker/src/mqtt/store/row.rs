//! How a queued message lies in its row. `1.sql` describes the columns.

use rmqtt_codec::types::QoS;
use roost_store::clock::Stamp;

use rusqlite::Row;

use super::ids::SessionKey;
use crate::mqtt::{
    deadline::Deadline,
    message::{Message, SendOptions},
};

const QOS_BITS: u8 = 0b11;
const RETAIN_BIT: u8 = 1 << 2;
const VOUCHED_BIT: u8 = 1 << 3;
const SPARE_BIT: u8 = 1 << 4;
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
    /// It is addressed, and another session of its addressee has a copy too.
    pub(crate) is_spare: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Flags(pub(super) u8);

impl Flags {
    pub(super) fn new(options: &SendOptions, row: NewRow) -> Self {
        let bit = |is_set: bool, bit: u8| if is_set { bit } else { 0 };
        let retain = bit(options.retain, RETAIN_BIT);
        let addressing = bit(row.is_vouched, VOUCHED_BIT) | bit(row.is_spare, SPARE_BIT);
        Self(options.qos.value() | retain | addressing)
    }

    pub(super) fn qos(self) -> QoS {
        (self.0 & QOS_BITS).try_into().unwrap_or(QoS::AtLeastOnce)
    }

    pub(super) fn is_vouched(self) -> bool {
        self.0 & VOUCHED_BIT != 0
    }

    pub(super) fn is_spare(self) -> bool {
        self.0 & SPARE_BIT != 0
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

pub(super) const PAGE_BYTES: u32 = 4_096;

/// About what a message of this size takes on disk. A row of 2,100 bytes has a page to itself.
pub(crate) fn bytes_on_disk(size: u32) -> u64 {
    let rest = (size % PAGE_BYTES).max(1);
    let whole_pages = size - size % PAGE_BYTES;
    u64::from(whole_pages + PAGE_BYTES / (PAGE_BYTES / rest))
}

/// Reads a row that starts with the topic, the properties, the payload, the expiry and the checksum.
/// `None` if that is not what was stored.
pub(super) fn message(row: &Row<'_>) -> Option<Message> {
    let bytes = |index: usize| row.get_ref(index).ok()?.as_bytes().ok();
    let topic = bytes(0)?;
    let properties = bytes(1)?;
    let payload = bytes(2)?;
    let expires = row.get(3).ok()?;
    let stored: Option<u32> = row.get(4).ok()?;
    if stored.is_some_and(|stored| stored != checksum(expires, &[topic, properties, payload])) {
        return None;
    }
    Some(Message::from_parts(
        str::from_utf8(topic).ok()?,
        properties,
        payload,
        Deadline::from_stamp(expires),
    ))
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
