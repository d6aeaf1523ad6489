//! Reading the store back.

use std::collections::BTreeMap;

use anyhow::Result;
use bytestring::ByteString;
use rmqtt_codec::types::QoS;
use roost_acl::Login;
use roost_host::db::{Cached, Columns};
use roost_proto::Name;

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

/// Reads a row whose first columns are the topic, the properties and the payload.
pub(super) fn message(row: &rusqlite::Row<'_>, expires: Deadline) -> rusqlite::Result<Message> {
    Ok(Message::from_parts(
        row.get_ref(0)?.as_str()?,
        row.get_ref(1)?.as_blob()?,
        row.get_ref(2)?.as_blob()?,
        expires,
    ))
}

const RETAINED: &str = "SELECT topic, properties, payload, qos, expires FROM retained";

fn retained(row: &rusqlite::Row<'_>) -> rusqlite::Result<(Message, QoS)> {
    Ok((message(row, Deadline::restored(row.get(4)?))?, batch::qos(row.get(3)?)))
}

impl Store {
    pub(crate) fn retained(&self, topic: &str) -> Result<Option<(Message, QoS)>> {
        Ok(self.reader.first(&format!("{RETAINED} WHERE topic = ?1"), [topic], retained)?)
    }

    pub(crate) fn restore(&self) -> Result<Restored> {
        let db = &self.reader;
        let text = |row: &rusqlite::Row<'_>, index: usize| row.get::<_, String>(index).map(ByteString::from);
        let read = || {
            let login = |row: &rusqlite::Row<'_>| {
                Ok((row.parsed(0)?, Login { role: row.parsed(1)?, hash: Some(row.parsed(2)?) }))
            };
            anyhow::Ok(Restored {
                logins: db.rows("SELECT name, role, hash FROM login", [], login)?.into_iter().collect(),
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
                retained: db.rows(RETAINED, [], retained)?,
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
                let (topic, expires) = (row.get_ref(5)?.as_str()?, Deadline::restored(row.get(4)?));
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
