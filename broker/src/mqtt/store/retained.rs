//! `retained.db`.
//!
//! A commit writes whole pages. Queues need large ones to be fast, and with those each change of a sensor's state would
//! dirty two blocks of an SD card. So retained messages have a file of their own, with small pages.

use std::path::Path;

use anyhow::{Context, Result};
use bytestring::ByteString;
use roost_store::db::{self, Cached, Columns, Format};
use rusqlite::{Connection, Row, params, params_from_iter};

use super::row::{self, Flags, checksum};
use crate::mqtt::message::{Message, RetainedMessage};

pub(super) const FILE: &str = "retained.db";

const FORMAT: Format = Format {
    application: *b"RstR",
    migrations: &[include_str!("retained.sql")],
    page_bytes: 1_024,
    recovery: "put back retained.db from a backup (docs/operations.md); or move it away, to start without retained messages",
};

/// A topic's new message, or `None` to clear it.
pub(super) type Write = (ByteString, Option<RetainedMessage>);

/// Also gives all that it has. `queues` is `broker.db`.
pub(super) fn open(data: &Path, queues: &Connection) -> Result<(Connection, Vec<RetainedMessage>)> {
    let path = data.join(FILE);
    let db = db::open(&path, FORMAT)?;
    take_over(queues, &db).context("cannot move the retained messages into retained.db")?;
    let sql = "SELECT topic, properties, payload, expires, checksum, qos, login FROM retained";
    let all = db
        .rows(sql, [], read)
        .map_err(|error| db::explain(error.into(), FORMAT))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok((db, all.into_iter().flatten().collect()))
}

/// From a `broker.db` that had format 1 or 2. After a crash between the two commits, it is done again.
fn take_over(queues: &Connection, db: &Connection) -> Result<()> {
    let has_moved = db::transact(db, |db| {
        let mut old = queues
            .prepare("SELECT topic, qos, expires, properties, payload, checksum FROM retained")?;
        let mut rows = old.query([])?;
        let mut has_moved = false;
        while let Some(row) = rows.next()? {
            let columns = (0..6).map(|index| row.get_ref(index));
            let columns = columns.collect::<rusqlite::Result<Vec<_>>>()?;
            db.run(
                "REPLACE INTO retained VALUES (?, ?, ?, ?, ?, ?, NULL)",
                params_from_iter(columns),
            )?;
            has_moved = true;
        }
        Ok(has_moved)
    })?;
    if has_moved {
        queues.execute_batch("DELETE FROM retained")?;
    }
    Ok(())
}

pub(super) fn write(db: &Connection, (topic, retained): &Write) -> rusqlite::Result<usize> {
    let Some(RetainedMessage {
        message,
        qos,
        login,
    }) = retained
    else {
        return db.run("DELETE FROM retained WHERE topic = ?1", [&**topic]);
    };
    let Message {
        properties,
        payload,
        expires,
        ..
    } = message;
    let checksum = checksum(expires.stamp(), &[topic.as_bytes(), properties, payload]);
    // Not REPLACE, which would move the row, and so write the index too.
    db.run(
        "INSERT INTO retained VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
         ON CONFLICT DO UPDATE SET qos = ?2, expires = ?3, properties = ?4, payload = ?5, checksum = ?6, login = ?7",
        params![&**topic, qos.value(), expires.stamp(), &**properties, &**payload, checksum, login.as_deref()],
    )
}

fn read(row: &Row<'_>) -> rusqlite::Result<Option<RetainedMessage>> {
    let Some(message) = row::message(row) else {
        let topic = String::from_utf8_lossy(row.get_ref(0)?.as_bytes().unwrap_or_default());
        tracing::error!(
            "the retained message on {} is damaged on disk, and is left out",
            roost_text::quoted(&topic)
        );
        return Ok(None);
    };
    Ok(Some(RetainedMessage {
        message,
        qos: Flags(row.get(5)?).qos(),
        // A damaged name must not keep the broker from starting.
        login: row.parsed(6).ok(),
    }))
}
