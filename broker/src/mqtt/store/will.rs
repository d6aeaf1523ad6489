//! A will as it is stored.

use bytestring::ByteString;
use rmqtt_codec::types::QoS;
use roost_proto::{Digest, LoginName};
use roost_store::db::{Cached, Columns};
use rusqlite::{Connection, Row, params};

use super::row::{self, Flags, checksum};
use crate::mqtt::message::Message;

#[derive(Clone, Debug)]
pub(crate) struct WillRecord {
    pub(crate) key: Digest,
    pub(crate) login: LoginName,
    pub(crate) client_id: ByteString,
    pub(crate) message: Message,
    pub(crate) qos: QoS,
    pub(crate) retain: bool,
    /// Counts from when it is published.
    pub(crate) expiry_s: Option<u32>,
    /// How long after a start its client has to come back.
    pub(crate) wait_s: u32,
}

pub(super) fn write(db: &Connection, will: &WillRecord) -> rusqlite::Result<usize> {
    let Message {
        topic,
        properties,
        payload,
        ..
    } = &will.message;
    let checksum = checksum(None, &[topic.as_bytes(), properties, payload]);
    db.run(
        "REPLACE INTO will VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        params![
            will.key.0,
            &*will.login,
            &*will.client_id,
            &**topic,
            &**properties,
            &**payload,
            checksum,
            will.qos.value(),
            will.retain,
            will.expiry_s,
            will.wait_s
        ],
    )
}

/// Leaves out those that are damaged.
pub(super) fn read_all(db: &Connection) -> rusqlite::Result<Vec<WillRecord>> {
    let sql = "SELECT topic, properties, payload, NULL, checksum, key, login, client_id, qos, retain, expiry_s, wait_s FROM will";
    let wills = db.rows(sql, [], |row| Ok(read(row)))?;
    if wills.iter().any(Option::is_none) {
        tracing::error!("a will is damaged on disk, and is left out");
    }
    Ok(wills.into_iter().flatten().collect())
}

fn read(row: &Row<'_>) -> Option<WillRecord> {
    Some(WillRecord {
        message: row::message(row)?,
        key: Digest(row.get(5).ok()?),
        login: row.parsed(6).ok()?,
        client_id: row.get::<_, String>(7).ok()?.into(),
        qos: Flags(row.get(8).ok()?).qos(),
        retain: row.get(9).ok()?,
        expiry_s: row.get(10).ok()?,
        wait_s: row.get(11).ok()?,
    })
}
