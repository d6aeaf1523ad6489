//! Reading the store back.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use bytestring::ByteString;
use rmqtt_codec::types::QoS;
use roost_acl::Login;
use roost_proto::{Incarnation, Name};
use roost_store::db::{self, Cached, Columns};

use super::{RowId, SessionKey, SessionRecord, Store, SubscriptionRecord, batch};
use crate::{deadline::Deadline, message::Message};

/// All but the queued messages, which [`Store::scan`] passes one by one.
pub(crate) struct Restored {
    pub(crate) logins: BTreeMap<Name, Login>,
    pub(crate) sessions: Vec<SessionRecord>,
    pub(crate) subscriptions: Vec<(SessionKey, ByteString, SubscriptionRecord)>,
    pub(crate) received: Vec<(SessionKey, u16)>,
    pub(crate) retained: Vec<(Message, QoS)>,
}

/// A queued message without its content.
pub(crate) struct RowSummary<'a> {
    pub(crate) id: RowId,
    pub(crate) session: SessionKey,
    /// 0 if it has never been sent.
    pub(crate) packet_id: u16,
    pub(crate) released: bool,
    pub(crate) vouched: bool,
    pub(crate) qos: QoS,
    pub(crate) expires: Deadline,
    pub(crate) topic: &'a str,
    pub(crate) size: usize,
}

/// Reads a row that starts with the topic, the properties, the payload, the expiry and the checksum.
/// `None` if that is not what was stored.
pub(super) fn message(row: &rusqlite::Row<'_>) -> Option<Message> {
    let bytes = |index: usize| row.get_ref(index).ok()?.as_bytes().ok();
    let (topic, properties, payload) = (bytes(0)?, bytes(1)?, bytes(2)?);
    let expires = row.get(3).ok()?;
    let stored: Option<u32> = row.get(4).ok()?;
    if stored.is_some_and(|stored| stored != batch::checksum(expires, &[topic, properties, payload])) {
        return None;
    }
    Some(Message::from_parts(str::from_utf8(topic).ok()?, properties, payload, Deadline::from_stamp(expires)))
}

const RETAINED: &str = "SELECT topic, properties, payload, expires, checksum, qos FROM retained";

fn retained(row: &rusqlite::Row<'_>) -> rusqlite::Result<Option<(Message, QoS)>> {
    let Some(message) = message(row) else {
        let topic = String::from_utf8_lossy(row.get_ref(0)?.as_bytes().unwrap_or_default());
        tracing::error!(
            "the retained message on {} is damaged on disk, and is left out",
            roost_text::quoted(&topic)
        );
        return Ok(None);
    };
    Ok(Some((message, batch::qos(row.get(5)?))))
}

/// The logins and their roles, also while a broker has the store.
pub(crate) fn stored_logins(data: &Path) -> Result<BTreeMap<Name, Login>> {
    let path = data.join(super::FILE);
    if !path.exists() {
        return Ok(BTreeMap::new());
    }
    let read = || {
        let login = |row: &rusqlite::Row<'_>| Ok((row.parsed(0)?, Login::of_role(row.parsed(1)?)));
        anyhow::Ok(db::connect(&path)?.rows("SELECT name, role FROM login", [], login)?.into_iter().collect())
    };
    read().map_err(|error| super::explain(&path, error))
}

impl Store {
    pub(crate) fn retained(&self, topic: &str) -> Result<Option<(Message, QoS)>> {
        Ok(self.reader.first(&format!("{RETAINED} WHERE topic = ?1"), [topic], retained)?.flatten())
    }

    pub(crate) fn restore(&self) -> Result<Restored> {
        let db = &self.reader;
        let text = |row: &rusqlite::Row<'_>, index: usize| row.get::<_, String>(index).map(ByteString::from);
        let read = || {
            let login = |row: &rusqlite::Row<'_>| {
                let hash = row.parsed(2)?;
                let incarnation = row.parsed_or_null(3)?.unwrap_or_else(|| Incarnation::of(&hash));
                Ok((
                    row.parsed(0)?,
                    Login { role: row.parsed(1)?, hash: Some(hash), incarnation: Some(incarnation) },
                ))
            };
            anyhow::Ok(Restored {
                logins: db
                    .rows("SELECT name, role, hash, incarnation FROM login", [], login)?
                    .into_iter()
                    .collect(),
                sessions: db.rows(
                    "SELECT key, login, client_id, expiry_s, ends, unclaimed FROM session",
                    [],
                    |row| {
                        let (key, login, client_id) = (row.get(0)?, row.parsed(1)?, text(row, 2)?);
                        Ok(SessionRecord {
                            key,
                            login,
                            client_id,
                            expiry_s: row.get(3)?,
                            ends: row.get(4)?,
                            unclaimed: row.get(5)?,
                        })
                    },
                )?,
                subscriptions: db.rows(
                    "SELECT session, filter, qos, no_local, retain_as_published, id FROM subscription",
                    [],
                    |row| {
                        let (qos, no_local, retain_as_published, id) =
                            (batch::qos(row.get(2)?), row.get(3)?, row.get(4)?, row.get(5)?);
                        Ok((
                            row.get(0)?,
                            text(row, 1)?,
                            SubscriptionRecord { qos, no_local, retain_as_published, id },
                        ))
                    },
                )?,
                received: db.rows("SELECT session, packet_id FROM received", [], |row| row.try_into())?,
                retained: db.rows(RETAINED, [], retained)?.into_iter().flatten().collect(),
            })
        };
        read().map_err(|error| super::explain(&self.path, error))
    }

    /// Passes each queued message that is on disk, oldest first. No payload is read.
    pub(crate) fn scan(&self, mut visit: impl FnMut(RowSummary<'_>)) -> Result<()> {
        let sql = "SELECT id, session, progress, flags, expires, topic, length(properties) + length(payload) FROM message";
        let mut read = || {
            let mut statement = self.reader.prepare(sql)?;
            let mut rows = statement.query([])?;
            while let Some(row) = rows.next()? {
                let (packet_id, released) = batch::read_progress(row.get(2)?);
                let expires = Deadline::from_stamp(row.get(4)?);
                // A damaged topic must not keep the other messages from being found.
                let topic = str::from_utf8(row.get_ref(5)?.as_bytes()?).unwrap_or_default();
                let flags: u8 = row.get(3)?;
                let size = Message::size_of(topic.len() + row.get::<_, usize>(6)?);
                visit(RowSummary {
                    id: row.get(0)?,
                    session: row.get(1)?,
                    packet_id,
                    released,
                    vouched: flags & 8 != 0,
                    qos: batch::qos(flags),
                    expires,
                    topic,
                    size,
                });
            }
            anyhow::Ok(())
        };
        read().map_err(|error| super::explain(&self.path, error))
    }
}
