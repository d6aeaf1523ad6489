//! Noticing that the history may lack what has run: it is a restored copy, or the last one was lost.
//!
//! Until the boxes have forgotten those ids too, an id that the history does not have may still have run. Only its box
//! can then say that it has not.

use std::{os::unix::fs::MetadataExt, path::PathBuf};

use anyhow::Result;
use roost_proto::{ID_MEMORY, JobNumber};
use roost_store::{clock::Stamp, db::Cached};

use super::{
    rows::{self, OPEN},
    standing::Event,
};
use crate::{
    config::Config,
    store::{FILE, Store, Tx},
};

/// Where the store comes from, as far as that shows before it is opened.
pub(crate) struct Origin {
    path: PathBuf,
    /// This decides for a store that has not noted its file yet.
    is_suspect: bool,
}

impl Origin {
    pub(crate) fn of(config: &Config) -> Result<Self> {
        let path = config.data.join(FILE);
        let directory = config.directory.borrow();
        let may_be_box = |login| {
            directory
                .role_of(login)
                .is_none_or(|role| role.takes_commands())
        };
        let has_boxes = directory
            .logins
            .keys()
            .any(|login| !login.is_fleet() && may_be_box(login));
        let may_lack_jobs = if path.try_exists()? {
            config.was_copied
        } else {
            has_boxes
        };
        Ok(Self {
            path,
            is_suspect: config.broker.is_some() && may_lack_jobs,
        })
    }

    /// At the start.
    pub(crate) async fn note(self, store: &Store) -> Result<()> {
        let note = move |tx: Tx<'_>| {
            // This differs for each new file. It does not show one that is written over, or a snapshot of the disk.
            let file = self.path.metadata()?;
            let identity = format!("{} {:?}", file.ino(), file.created().ok());
            let known: Option<String> =
                tx.db
                    .query_row("SELECT identity FROM store", [], |row| row.get(0))?;
            if known.as_ref() == Some(&identity) {
                return Ok(());
            }
            tx.db.run("UPDATE store SET identity = ?1", [identity])?;
            if known.is_some() || self.is_suspect {
                let path = self.path.display();
                tracing::warn!(
                    "{path} is a copy or is new, so only a box can say that one of its commands never ran"
                );
                begin(tx)?;
                untrack_open_jobs(tx)?;
            }
            Ok(())
        };
        store.commit(note).await
    }
}

fn untrack_open_jobs(Tx { db, .. }: Tx<'_>) -> Result<()> {
    let sql = format!("SELECT number FROM job INDEXED BY job_not_ok WHERE {OPEN}");
    for number in db.rows(&sql, [], |row| row.get(0).map(JobNumber))? {
        if let Some(mut job) = rows::find_by_number(db, number)? {
            job.standing.apply(Event::Untracked);
            rows::save_open(db, number, &job.standing)?;
        }
    }
    Ok(())
}

pub(super) fn begin(Tx { db, now }: Tx<'_>) -> Result<()> {
    db.run("UPDATE store SET gap = ?1", [now.stamp()])?;
    Ok(())
}

pub(super) fn is_open(Tx { db, now }: Tx<'_>) -> Result<bool> {
    let began: Option<Stamp> = db
        .prepare_cached("SELECT gap FROM store")?
        .query_row([], |row| row.get(0))?;
    Ok(began.is_some_and(|began| began >= now.certainly_ago(ID_MEMORY)))
}
