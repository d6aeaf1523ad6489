//! Reading the store back.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use bytestring::ByteString;
use rmqtt_codec::types::QoS;
use roost_acl::Login;
use roost_proto::{Incarnation, LoginName};
use roost_store::{
    clock::Clock,
    db::{self, Cached, Columns, Format},
};
use rusqlite::{Connection, Row};

use super::{
    change::{SessionRecord, SubscriptionOptions},
    ids::{RowId, SessionKey},
    row::{self, Flags, Progress},
    will::{self, WillRecord},
};
use crate::mqtt::{
    deadline::Deadline,
    message::{Message, Outbound},
};

pub(crate) const FILE: &str = "broker.db";

pub(super) const FORMAT: Format = Format {
    application: *b"RstB",
    migrations: &[
        include_str!("1.sql"),
        include_str!("2.sql"),
        include_str!("3.sql"),
        include_str!("4.sql"),
    ],
    page_bytes: row::PAGE_BYTES,
    recovery: "put back broker.db from a backup (docs/operations.md); or move it away, to start without its logins and queues",
};

/// Judging so many takes the network thread about as long as one login's turn.
const SCANNED_AT_ONCE: usize = 1_000;

/// Why a queued message cannot be had.
#[derive(Debug)]
pub(crate) enum ReadError {
    /// It is not what was stored.
    Damaged,
    Failed(anyhow::Error),
}

/// All but the queued messages, which [`Reader::scan`] gives a few at a time.
pub(crate) struct Restored {
    pub(crate) logins: Vec<(LoginName, Login)>,
    pub(crate) former_names: Vec<(LoginName, LoginName)>,
    pub(crate) wills: Vec<WillRecord>,
    pub(crate) sessions: Vec<SessionRecord>,
    pub(crate) subscriptions: Vec<(SessionKey, ByteString, SubscriptionOptions)>,
    pub(crate) received: Vec<(SessionKey, u16)>,
}

/// A queued message without its content.
pub(crate) struct RowSummary {
    pub(crate) id: RowId,
    pub(crate) session: SessionKey,
    /// `None` if it has never been sent.
    pub(crate) packet_id: Option<u16>,
    pub(crate) is_released: bool,
    pub(crate) is_vouched: bool,
    pub(crate) is_spare: bool,
    pub(crate) qos: QoS,
    pub(crate) expires: Deadline,
    pub(crate) topic: Box<str>,
    pub(crate) size: u32,
}

/// It sees what has been committed.
pub(crate) struct Reader {
    db: Connection,
    path: PathBuf,
}

impl Reader {
    pub(super) fn connect(path: &Path) -> Result<Self> {
        let db = db::connect(path)?;
        db.execute_batch("PRAGMA cache_size = -512; PRAGMA query_only = ON")?;
        Ok(Self {
            db,
            path: path.into(),
        })
    }

    /// For another thread.
    pub(crate) fn another(&self) -> Result<Self> {
        Self::connect(&self.path)
    }

    fn explained<T>(&self, read: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        let outcome = read(&self.db).map_err(|error| db::explain(error.into(), FORMAT));
        outcome.with_context(|| format!("cannot read {}", self.path.display()))
    }

    /// No session or message has ever had a higher key.
    pub(super) fn last_key(&self) -> Result<i64> {
        let sql = "SELECT max(key, (SELECT ifnull(max(id), 0) FROM message), (SELECT ifnull(max(key), 0) FROM session))
                   FROM key_floor";
        self.explained(|db| db.query_row(sql, [], |row| row.get(0)))
    }

    pub(super) fn clock(&self) -> Result<Clock> {
        self.explained(db::load_clock)
    }

    pub(crate) fn restore(&self) -> Result<Restored> {
        let sessions = "SELECT key, login, client_id, expiry_s, ends, unclaimed FROM session";
        let subscriptions =
            "SELECT session, filter, qos, no_local, retain_as_published, id FROM subscription";
        let received = |row: &Row<'_>| Ok((SessionKey(row.get(0)?), row.get(1)?));
        self.explained(|db| {
            Ok(Restored {
                logins: db.rows("SELECT name, role, hash, incarnation FROM login", [], login)?,
                former_names: db.rows("SELECT name, login FROM former_name", [], |row| {
                    Ok((row.parsed(0)?, row.parsed(1)?))
                })?,
                wills: will::read_all(db)?,
                sessions: db.rows(sessions, [], session)?,
                subscriptions: db.rows(subscriptions, [], subscription)?,
                received: db.rows("SELECT session, packet_id FROM received", [], received)?,
            })
        })
    }

    /// The next few queued messages after a row, or from the oldest on. No payload is read.
    pub(crate) fn scan(&self, after: Option<RowId>) -> Result<Vec<RowSummary>> {
        let sql = "SELECT id, session, progress, flags, expires, topic, length(properties) + length(payload)
                   FROM message WHERE id > ?1 LIMIT ?2";
        let after = after.map_or(0, i64::from);
        self.explained(|db| db.rows(sql, (after, SCANNED_AT_ONCE), summary))
    }

    pub(crate) fn messages(&self, rows: Vec<RowId>) -> Vec<(RowId, Result<Outbound, ReadError>)> {
        rows.into_iter()
            .map(|row| (row, self.message(row)))
            .collect()
    }

    /// Reads share one transaction until [`Reader::end_read`].
    pub(crate) fn message(&self, row: RowId) -> Result<Outbound, ReadError> {
        let sql = "SELECT topic, properties, payload, expires, checksum, flags, subscription_ids FROM message WHERE id = ?1";
        let read = || {
            if self.db.is_autocommit() {
                self.db.run("BEGIN", [])?;
            }
            let found = self.db.first(sql, [row.0], outbound)?;
            found.with_context(|| format!("queued message {row} is missing"))
        };
        read().map_err(ReadError::Failed)?.ok_or(ReadError::Damaged)
    }

    pub(super) fn end_read(&self) {
        if !self.db.is_autocommit() {
            _ = self.db.run("COMMIT", []);
        }
    }
}

/// The logins, without their incarnations, from a store of any format. A broker may have it open.
pub(crate) fn stored_logins(data: &Path) -> Result<BTreeMap<LoginName, Login>> {
    let path = data.join(FILE);
    if !path.exists() {
        return Ok(BTreeMap::new());
    }
    let reader =
        Reader::connect(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let logins =
        reader.explained(|db| db.rows("SELECT name, role, hash, NULL FROM login", [], login))?;
    Ok(logins.into_iter().collect())
}

fn login(row: &Row<'_>) -> rusqlite::Result<(LoginName, Login)> {
    let hash = row.parsed(2)?;
    let incarnation = row
        .parsed_or_null(3)?
        .unwrap_or_else(|| Incarnation::of(&hash));
    let login = Login {
        role: row.parsed(1)?,
        hash: Some(hash),
        incarnation: Some(incarnation),
    };
    Ok((row.parsed(0)?, login))
}

fn session(row: &Row<'_>) -> rusqlite::Result<SessionRecord> {
    Ok(SessionRecord {
        key: SessionKey(row.get(0)?),
        login: row.parsed(1)?,
        client_id: row.get::<_, String>(2)?.into(),
        expiry_s: row.get(3)?,
        ends: row.get(4)?,
        is_unclaimed: row.get(5)?,
    })
}

fn subscription(row: &Row<'_>) -> rusqlite::Result<(SessionKey, ByteString, SubscriptionOptions)> {
    let options = SubscriptionOptions {
        qos: Flags(row.get(2)?).qos(),
        no_local: row.get(3)?,
        retain_as_published: row.get(4)?,
        id: row.get(5)?,
    };
    Ok((
        SessionKey(row.get(0)?),
        row.get::<_, String>(1)?.into(),
        options,
    ))
}

fn outbound(row: &Row<'_>) -> rusqlite::Result<Option<Outbound>> {
    let options = Flags(row.get(5)?).options(row.get_ref(6)?.as_blob()?);
    Ok(row::message(row).map(|message| Outbound { message, options }))
}

fn summary(row: &Row<'_>) -> rusqlite::Result<RowSummary> {
    let progress = Progress(row.get(2)?);
    let flags = Flags(row.get(3)?);
    // A damaged topic must not keep the other messages from being found.
    let topic = str::from_utf8(row.get_ref(5)?.as_bytes()?).unwrap_or_default();
    Ok(RowSummary {
        id: RowId(row.get(0)?),
        session: SessionKey(row.get(1)?),
        packet_id: progress.packet_id(),
        is_released: progress.is_released(),
        is_vouched: flags.is_vouched(),
        is_spare: flags.is_spare(),
        qos: flags.qos(),
        expires: Deadline::from_stamp(row.get(4)?),
        topic: topic.into(),
        size: Message::size_of(topic.len() + row.get::<_, usize>(6)?) as u32,
    })
}
