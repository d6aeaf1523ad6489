//! Putting another broker's logins and retained messages into a store that no broker has open.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use anyhow::{Context, Result, anyhow};
use foldhash::HashMap;
use rmqtt_codec::types::Publish;
use roost_acl::Login;
use roost_proto::{LoginName, SecretHash};
use roost_store::{
    clock::Now,
    db::{self, Cached, Columns},
};
use rusqlite::{Connection, Row};

use super::{change::Change, reader, retained};
use crate::mqtt::{message::RetainedMessage, publication::read_message};

#[derive(Debug)]
pub(crate) struct ImportedLogin {
    pub(crate) name: LoginName,
    pub(crate) login: Login,
    /// What the other broker has. It tells a later import whether the password has been changed there.
    pub(crate) found_hash: SecretHash,
}

pub(crate) struct Import<'a> {
    pub(crate) logins: &'a [ImportedLogin],
    /// They belong to no login, until one publishes there.
    pub(crate) retained: &'a [Publish],
}

impl Import<'_> {
    /// All of it, or nothing.
    pub(crate) fn write(&self, data: &Path) -> Result<()> {
        let queues = db::open(&data.join(reader::FILE), reader::FORMAT)?;
        let (retained, old) = retained::open(data, &queues)?;
        let mut old: HashMap<_, _> = old
            .into_iter()
            .map(|it| (it.message.topic.clone(), it))
            .collect();
        let clock = db::load_clock(&queues)?;
        let now = clock.now();
        let new: Vec<_> = self
            .retained
            .iter()
            .map(|publish| as_write(publish, now))
            .collect::<Result<_>>()?;
        let written =
            write_retained(&retained, &new).and_then(|()| self.write_logins(&queues, now));
        if written.is_err() {
            let undo: Vec<_> = new
                .into_iter()
                .map(|(topic, _)| (topic.clone(), old.remove(&topic)))
                .collect();
            // If the first step has failed, this has nothing to take back.
            _ = write_retained(&retained, &undo);
        }
        written.with_context(|| format!("cannot write the stores in {}", data.display()))
    }

    fn write_logins(&self, db: &Connection, now: &Now) -> Result<()> {
        db::transact(db, |db| {
            // The expiries refer to it.
            db::save_boot(db, now.boot())?;
            for ImportedLogin {
                name,
                login,
                found_hash,
            } in self.logins
            {
                Change::Login(name.clone(), Some(login.clone())).write(db)?;
                db.run(
                    "UPDATE login SET imported = ?2 WHERE name = ?1",
                    [&**name, &**found_hash],
                )?;
            }
            Ok(())
        })
    }
}

fn as_write(publish: &Publish, now: &Now) -> Result<retained::Write> {
    let properties = publish.properties.clone().unwrap_or_default();
    let message = read_message(
        publish.topic.clone(),
        &properties,
        publish.payload.clone(),
        now,
    );
    let message = message.map_err(|fault| {
        anyhow!(
            "cannot keep {}: {}",
            roost_text::quoted(&publish.topic),
            fault.reason
        )
    })?;
    Ok((
        publish.topic.clone(),
        Some(RetainedMessage {
            message,
            qos: publish.qos,
            login: None,
        }),
    ))
}

fn write_retained(db: &Connection, writes: &[retained::Write]) -> Result<()> {
    db::transact(db, |db| {
        for write in writes {
            retained::write(db, write)?;
        }
        Ok(())
    })
}

/// What earlier imports have found, by login.
pub(crate) fn imported_hashes(data: &Path) -> Result<BTreeMap<LoginName, SecretHash>> {
    let sql = "SELECT name, imported FROM login WHERE imported IS NOT NULL";
    let hashes = rows_if_there(
        &data.join(reader::FILE),
        ["login", "imported"],
        sql,
        |row| Ok((row.parsed(0)?, row.parsed(1)?)),
    )?;
    Ok(hashes.into_iter().collect())
}

/// Those on which a client of this broker has retained something.
pub(crate) fn owned_retained_topics(data: &Path) -> Result<BTreeSet<String>> {
    let sql = "SELECT topic FROM retained WHERE login IS NOT NULL";
    let topics = rows_if_there(
        &data.join(retained::FILE),
        ["retained", "login"],
        sql,
        |row| row.get(0),
    )?;
    Ok(topics.into_iter().collect())
}

/// Neither makes nor migrates the store, so the file or the table's column may be missing.
fn rows_if_there<T>(
    path: &Path,
    column: [&str; 2],
    sql: &str,
    read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
) -> Result<Vec<T>> {
    if !path.try_exists()? {
        return Ok(Vec::new());
    }
    let rows = || {
        let db = db::connect(path)?;
        let found = db.first(
            "SELECT 1 FROM pragma_table_info(?1) WHERE name = ?2",
            column,
            |_| Ok(()),
        )?;
        anyhow::Ok(if found.is_some() {
            db.rows(sql, [], read)?
        } else {
            Vec::new()
        })
    };
    rows().with_context(|| format!("cannot read {}", path.display()))
}
