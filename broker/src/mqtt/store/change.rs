//! The writes other than queued and retained messages.

use std::num::NonZeroU32;

use bytestring::ByteString;
use rmqtt_codec::types::QoS;
use roost_acl::Login;
use roost_proto::{Digest, LoginName};
use roost_store::{
    clock::{Boot, Stamp},
    db::{self, Cached},
};
use rusqlite::{Connection, params};

use super::{
    ids::{RowId, SessionKey},
    row::Progress,
    will::{self, WillRecord},
};
use crate::mqtt::message::SendOptions;

#[derive(Clone, Debug)]
pub(crate) struct SessionRecord {
    pub(crate) key: SessionKey,
    pub(crate) login: LoginName,
    pub(crate) client_id: ByteString,
    pub(crate) expiry_s: u32,
    pub(crate) ends: Option<Stamp>,
    pub(crate) is_unclaimed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SubscriptionOptions {
    pub(crate) qos: QoS,
    pub(crate) no_local: bool,
    pub(crate) retain_as_published: bool,
    pub(crate) id: Option<NonZeroU32>,
}

impl SubscriptionOptions {
    /// How its subscriber gets a message that was published so.
    #[inline]
    pub(crate) fn for_message(self, qos: QoS, retain: bool) -> SendOptions {
        let mut options = SendOptions {
            qos: self.qos.min(qos),
            retain: self.retain_as_published && retain,
            subscription_ids: Default::default(),
        };
        if let Some(id) = self.id {
            options.subscription_ids.push(id.get());
        }
        options
    }
}

/// Where there is an `Option`, `None` removes.
#[derive(Clone, Debug)]
pub(crate) enum Change {
    Boot(Boot),
    KeyFloor(i64),
    Login(LoginName, Option<Login>),
    Rename {
        old: LoginName,
        new: LoginName,
    },
    Will(Box<WillRecord>),
    EndWill(Digest),
    Session(SessionRecord),
    /// Its messages are removed one by one.
    EndSession(SessionKey),
    Subscription(SessionKey, ByteString, Option<SubscriptionOptions>),
    Received {
        session: SessionKey,
        packet_id: u16,
        held: bool,
    },
    Sent {
        row: RowId,
        packet_id: u16,
        released: bool,
    },
}

impl Change {
    pub(super) fn write(&self, db: &Connection) -> rusqlite::Result<usize> {
        match self {
            Self::Boot(boot) => db::save_boot(db, boot),
            Self::KeyFloor(key) => db.run("UPDATE key_floor SET key = ?1", [key]),
            Self::Login(
                name,
                Some(Login {
                    role,
                    hash,
                    incarnation,
                }),
            ) => db.run(
                "INSERT INTO login (name, role, hash, incarnation) VALUES (?1, ?2, ?3, ?4)
                 ON CONFLICT DO UPDATE SET role = ?2, hash = ?3, incarnation = ?4",
                params![&**name, &**role, hash.as_deref(), incarnation.as_deref()],
            ),
            Self::Login(name, None) => {
                db.run("DELETE FROM former_name WHERE login = ?1", [&**name])?;
                db.run("DELETE FROM login WHERE name = ?1", [&**name])
            }
            Self::Rename { old, new } => {
                let names = [&**old, &**new];
                db.run(
                    "DELETE FROM former_name WHERE login = ?1 AND name = ?2",
                    names,
                )?;
                db.run("UPDATE former_name SET login = ?2 WHERE login = ?1", names)?;
                db.run("REPLACE INTO former_name VALUES (?1, ?2)", names)?;
                db.run("UPDATE login SET name = ?2 WHERE name = ?1", names)
            }
            Self::Will(record) => will::write(db, record),
            Self::EndWill(key) => db.run("DELETE FROM will WHERE key = ?1", [&key.0]),
            Self::Session(it) => db.run(
                "REPLACE INTO session VALUES (?1, ?2, ?3, ?4, ?5, ?6)",
                params![
                    it.key.0,
                    &*it.login,
                    &*it.client_id,
                    it.expiry_s,
                    it.ends,
                    it.is_unclaimed
                ],
            ),
            Self::EndSession(key) => {
                db.run("DELETE FROM subscription WHERE session = ?1", [key.0])?;
                db.run("DELETE FROM received WHERE session = ?1", [key.0])?;
                db.run("DELETE FROM session WHERE key = ?1", [key.0])
            }
            Self::Subscription(session, filter, Some(it)) => db.run(
                "REPLACE INTO subscription VALUES (?1, ?2, ?3, ?4, ?5, ?6)",
                params![
                    session.0,
                    &**filter,
                    it.qos.value(),
                    it.no_local,
                    it.retain_as_published,
                    it.id
                ],
            ),
            Self::Subscription(session, filter, None) => db.run(
                "DELETE FROM subscription WHERE session = ?1 AND filter = ?2",
                params![session.0, &**filter],
            ),
            Self::Received {
                session,
                packet_id,
                held: true,
            } => db.run(
                "REPLACE INTO received VALUES (?1, ?2)",
                params![session.0, packet_id],
            ),
            Self::Received {
                session,
                packet_id,
                held: false,
            } => db.run(
                "DELETE FROM received WHERE session = ?1 AND packet_id = ?2",
                params![session.0, packet_id],
            ),
            Self::Sent {
                row,
                packet_id,
                released,
            } => {
                let progress = Progress::new(Some(*packet_id), *released);
                db.run(
                    "UPDATE message SET progress = ?2 WHERE id = ?1",
                    [row.0, progress.0],
                )
            }
        }
    }
}
