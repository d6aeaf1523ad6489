//! Putting another broker's logins and retained messages into a store that no broker has open.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use anyhow::{Context, Result, anyhow};
use foldhash::HashMap;
use rmqtt_codec::types::Publish;
use roost_acl::Login;
use roost_proto::{Blob, Digest, LoginName, SecretHash};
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
            write_retained(&retained, &new).and_then(|()| self.write_records(&queues, now));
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

    fn write_records(&self, db: &Connection, now: &Now) -> Result<()> {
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
                    "INSERT OR REPLACE INTO imported_login VALUES (?1, ?2)",
                    [&**name, &**found_hash],
                )?;
            }
            for publish in self.retained {
                let Digest(digest) = Imported::digest_of(publish);
                db.run(
                    "INSERT OR REPLACE INTO imported_retained VALUES (?1, ?2)",
                    [&*publish.topic, &*digest],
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

/// What earlier imports have found.
pub(crate) struct Imported {
    pub(crate) hashes: BTreeMap<LoginName, SecretHash>,
    retained: BTreeMap<String, Digest>,
}

impl Imported {
    pub(crate) fn read(data: &Path) -> Result<Self> {
        let path = data.join(reader::FILE);
        let hashes = rows_if_there(&path, "imported_login", "name, hash", |row| {
            Ok((row.parsed(0)?, row.parsed(1)?))
        })?;
        let retained = rows_if_there(&path, "imported_retained", "topic, digest", |row| {
            Ok((row.get(0)?, Digest(row.get(1)?)))
        })?;
        Ok(Self {
            hashes: hashes.into_iter().collect(),
            retained: retained.into_iter().collect(),
        })
    }

    pub(crate) fn has_retained(&self, publish: &Publish) -> bool {
        self.retained.get(&*publish.topic) == Some(&Self::digest_of(publish))
    }

    fn digest_of(publish: &Publish) -> Digest {
        Digest::of(&Blob(publish.payload.to_vec()))
    }
}

pub(crate) fn retained_topics(data: &Path) -> Result<BTreeSet<String>> {
    let topics = rows_if_there(&data.join(retained::FILE), "retained", "topic", |row| {
        row.get(0)
    })?;
    Ok(topics.into_iter().collect())
}

/// Neither makes nor migrates the store, so the file or the table may be missing.
fn rows_if_there<T>(
    path: &Path,
    table: &str,
    columns: &str,
    read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
) -> Result<Vec<T>> {
    if !path.try_exists()? {
        return Ok(Vec::new());
    }
    let rows = || {
        let db = db::connect(path)?;
        anyhow::Ok(if db.table_exists(None, table)? {
            db.rows(&format!("SELECT {columns} FROM {table}"), [], read)?
        } else {
            Vec::new()
        })
    };
    rows().with_context(|| format!("cannot read {}", path.display()))
}
