//! All that one commit writes.

use std::{num::NonZeroU32, ops::Range, sync::LazyLock};

use bytestring::ByteString;
use rmqtt_codec::types::QoS;
use roost_acl::Login;
use roost_proto::Name;
use roost_store::{
    clock::{Boot, Stamp},
    db::{self, Cached},
};
use rusqlite::{Connection, params, types::ValueRef};

use super::{RowId, SessionKey};
use crate::message::{Manner, Message};

/// Rows go in this many to a statement, which halves their cost.
const ROWS_PER_INSERT: usize = 32;
const COLUMNS: usize = 10;
/// An emptied batch keeps its buffers up to this size.
const KEPT_BYTES: usize = 1 << 20;

#[derive(Clone, Debug)]
pub(crate) struct SessionRecord {
    pub(crate) key: SessionKey,
    pub(crate) login: Name,
    pub(crate) client_id: ByteString,
    pub(crate) expiry_s: u32,
    pub(crate) ends: Option<Stamp>,
    pub(crate) unclaimed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SubscriptionRecord {
    pub(crate) qos: QoS,
    pub(crate) no_local: bool,
    pub(crate) retain_as_published: bool,
    pub(crate) id: Option<NonZeroU32>,
}

/// A write other than a queued message. Where there is an `Option`, `None` removes.
#[derive(Clone, Debug)]
pub(crate) enum Change {
    Boot(Boot),
    KeyFloor(RowId),
    Login(Name, Option<Login>),
    Session(SessionRecord),
    /// Its messages are removed one by one.
    EndSession(SessionKey),
    Subscription(SessionKey, ByteString, Option<SubscriptionRecord>),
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
    Retained(ByteString, Option<(Message, QoS)>),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    pub(crate) session: SessionKey,
    /// 0 for a message that has not been sent.
    pub(crate) packet_id: u16,
    /// Its publisher waits for this commit, and is refused if it fails. Any other row is tried again.
    pub(crate) refusable: bool,
    /// A command that was published by the login which its topic names as the sender.
    pub(crate) vouched: bool,
}

/// What a failed commit gave up.
#[derive(Debug, Default)]
pub(crate) struct Unstored {
    /// In ascending order.
    pub(crate) rows: Vec<RowId>,
    /// Topics whose retained message is now whatever the disk says.
    pub(crate) retained: Vec<ByteString>,
}

#[derive(Debug)]
struct Pending {
    id: RowId,
    row: Row,
    flags: u8,
    expires: Option<Stamp>,
    /// Where its subscription identifiers, topic, properties and payload start in the batch's bytes, and where they end.
    bounds: [usize; 5],
}

#[derive(Debug, Default)]
pub(super) struct Batch {
    rows: Vec<Pending>,
    bytes: Vec<u8>,
    changes: Vec<Change>,
    /// What the retained messages among `changes` take up.
    retained_bytes: usize,
    pub(super) removed: Vec<RowId>,
    /// Once this is committed, all rows below this key are.
    pub(super) next_row: RowId,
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

fn progress(packet_id: u16, released: bool) -> i64 {
    1 << 24 | i64::from(released) << 16 | i64::from(packet_id)
}

/// The packet id, and whether its PUBREC has come.
pub(super) fn read_progress(progress: i64) -> (u16, bool) {
    (progress as u16, progress & 1 << 16 != 0)
}

pub(super) fn qos(flags: u8) -> QoS {
    (flags & 3).try_into().unwrap_or(QoS::AtLeastOnce)
}

pub(super) fn manner(flags: u8, subscription_ids: &[u8]) -> Manner {
    let subscription_ids = subscription_ids.as_chunks().0.iter().map(|id| u32::from_be_bytes(*id)).collect();
    Manner { qos: qos(flags), retain: flags & 4 != 0, subscription_ids }
}

impl Batch {
    pub(super) fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.changes.is_empty() && self.removed.is_empty()
    }

    pub(super) fn changes(&self) -> usize {
        self.changes.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes.len()
            + self.retained_bytes
            + self.rows.len() * size_of::<Pending>()
            + self.changes.len() * size_of::<Change>()
    }

    pub(super) fn insert(&mut self, id: RowId, row: Row, message: &Message, manner: &Manner) {
        let mut bounds = [self.bytes.len(); 5];
        self.bytes.extend(manner.subscription_ids.iter().flat_map(|id| id.to_be_bytes()));
        for (bound, part) in
            bounds[1..].iter_mut().zip([message.topic.as_bytes(), &message.properties, &message.payload])
        {
            *bound = self.bytes.len();
            self.bytes.extend_from_slice(part);
        }
        bounds[4] = self.bytes.len();
        let flags = manner.qos.value() | u8::from(manner.retain) << 2 | u8::from(row.vouched) << 3;
        self.rows.push(Pending { id, row, flags, expires: message.expires.stamp(), bounds });
    }

    pub(super) fn change(&mut self, change: Change) {
        if let Change::Retained(_, Some((message, ..))) = &change {
            self.retained_bytes += message.size();
        }
        self.changes.push(change);
    }

    pub(super) fn clear(&mut self) {
        if self.bytes.capacity() + self.removed.capacity() * 8 + self.changes.capacity() * size_of::<Change>()
            > KEPT_BYTES
        {
            *self = Self::default();
        }
        self.rows.clear();
        self.bytes.clear();
        self.changes.clear();
        self.retained_bytes = 0;
        self.removed.clear();
    }

    /// Takes on what a failed batch must try again, and gives the rest.
    pub(super) fn take_over(&mut self, failed: &mut Self) -> Unstored {
        let mut unstored = Unstored::default();
        unstored.retained.extend(failed.changes.iter().filter_map(Change::retained_topic).cloned());
        let rewritten: foldhash::HashSet<_> =
            self.changes.iter().filter_map(Change::retained_topic).collect();
        unstored.retained.retain(|topic| !rewritten.contains(topic));
        self.changes.splice(..0, failed.changes.drain(..).filter(|change| change.retained_topic().is_none()));
        self.removed.append(&mut failed.removed);
        // No row has this key. It keeps the batch from being empty, so that the store is tried again.
        self.removed.extend(self.is_empty().then_some(0));
        for pending in failed.rows.drain(..) {
            if pending.row.refusable {
                unstored.rows.push(pending.id);
            } else {
                let (from, to) = (pending.bounds[0], self.bytes.len());
                self.bytes.extend_from_slice(&failed.bytes[from..pending.bounds[4]]);
                self.rows.push(Pending { bounds: pending.bounds.map(|bound| bound - from + to), ..pending });
            }
        }
        unstored.rows.sort_unstable();
        unstored
    }

    pub(super) fn write(&mut self, db: &Connection) -> rusqlite::Result<()> {
        static INSERTS: LazyLock<[String; 2]> = LazyLock::new(|| {
            let row = format!("({})", ["?"; COLUMNS].join(","));
            [ROWS_PER_INSERT, 1].map(|rows| {
                format!("INSERT OR REPLACE INTO message VALUES {}", vec![row.as_str(); rows].join(","))
            })
        });
        let (full, rest) = self.rows.split_at(self.rows.len() / ROWS_PER_INSERT * ROWS_PER_INSERT);
        for (sql, rows, per_insert) in [(&INSERTS[0], full, ROWS_PER_INSERT), (&INSERTS[1], rest, 1)] {
            for chunk in rows.chunks(per_insert) {
                let mut insert = db.prepare_cached(sql)?;
                for (index, value) in chunk.iter().flat_map(|row| self.columns(row)).enumerate() {
                    insert.raw_bind_parameter(index + 1, value)?;
                }
                insert.raw_execute()?;
            }
        }
        self.changes.iter().try_for_each(|change| change.write(db))?;
        self.removed.sort_unstable();
        let mut delete = db.prepare_cached("DELETE FROM message WHERE id BETWEEN ?1 AND ?2")?;
        for run in self.removed.chunk_by(|a, b| a + 1 == *b) {
            delete.execute([run[0], run[run.len() - 1]])?;
        }
        Ok(())
    }

    fn columns(&self, pending: &Pending) -> [ValueRef<'_>; COLUMNS] {
        let part = |index: usize| {
            &self.bytes[Range { start: pending.bounds[index], end: pending.bounds[index + 1] }]
        };
        [
            ValueRef::Integer(pending.id),
            ValueRef::Integer(pending.row.session),
            ValueRef::Integer(progress(pending.row.packet_id, false)),
            ValueRef::Integer(pending.flags.into()),
            pending.expires.map_or(ValueRef::Null, |stamp| ValueRef::Integer(stamp.0)),
            ValueRef::Blob(part(0)),
            ValueRef::Text(part(1)),
            ValueRef::Blob(part(2)),
            ValueRef::Blob(part(3)),
            ValueRef::Integer(
                checksum(pending.expires, &[&self.bytes[pending.bounds[1]..pending.bounds[4]]]).into(),
            ),
        ]
    }
}

impl Change {
    fn retained_topic(&self) -> Option<&ByteString> {
        if let Self::Retained(topic, _) = self { Some(topic) } else { None }
    }

    fn write(&self, db: &Connection) -> rusqlite::Result<()> {
        match self {
            Self::Boot(boot) => db::save_boot(db, boot),
            Self::KeyFloor(key) => db.run("UPDATE key_floor SET key = ?1", [key]),
            Self::Login(name, Some(Login { role, hash, incarnation })) => db.run(
                "REPLACE INTO login VALUES (?1, ?2, ?3, ?4)",
                params![&**name, &**role, hash.as_deref(), incarnation.as_deref()],
            ),
            Self::Login(name, None) => db.run("DELETE FROM login WHERE name = ?1", [&**name]),
            Self::Session(it) => db.run(
                "REPLACE INTO session VALUES (?1, ?2, ?3, ?4, ?5, ?6)",
                params![it.key, &*it.login, &*it.client_id, it.expiry_s, it.ends, it.unclaimed],
            ),
            Self::EndSession(key) => {
                db.run("DELETE FROM subscription WHERE session = ?1", [key])?;
                db.run("DELETE FROM received WHERE session = ?1", [key])?;
                db.run("DELETE FROM session WHERE key = ?1", [key])
            }
            Self::Subscription(session, filter, Some(it)) => db.run(
                "REPLACE INTO subscription VALUES (?1, ?2, ?3, ?4, ?5, ?6)",
                params![session, &**filter, it.qos.value(), it.no_local, it.retain_as_published, it.id],
            ),
            Self::Subscription(session, filter, None) => db.run(
                "DELETE FROM subscription WHERE session = ?1 AND filter = ?2",
                params![session, &**filter],
            ),
            Self::Received { session, packet_id, held: true } => {
                db.run("REPLACE INTO received VALUES (?1, ?2)", params![session, packet_id])
            }
            Self::Received { session, packet_id, held: false } => db.run(
                "DELETE FROM received WHERE session = ?1 AND packet_id = ?2",
                params![session, packet_id],
            ),
            Self::Sent { row, packet_id, released } => db.run(
                "UPDATE message SET progress = ?2 WHERE id = ?1",
                [*row, progress(*packet_id, *released)],
            ),
            Self::Retained(topic, Some((Message { properties, payload, expires, .. }, qos))) => {
                let checksum = checksum(expires.stamp(), &[topic.as_bytes(), properties, payload]);
                db.run(
                    "REPLACE INTO retained VALUES (?1, ?2, ?3, ?4, ?5, ?6)",
                    params![&**topic, qos.value(), expires.stamp(), &**properties, &**payload, checksum],
                )
            }
            Self::Retained(topic, None) => db.run("DELETE FROM retained WHERE topic = ?1", [&**topic]),
        }
        .map(drop)
    }
}
