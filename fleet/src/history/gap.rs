//! Noticing that the history may lack what has run: it is a restored copy, or the last one was lost.
//!
//! Until the boxes have forgotten those ids too, an id that the history does not have may still have run. Only its box
//! can then say that it has not.

use std::{os::unix::fs::MetadataExt, path::Path};

use anyhow::Result;
use roost_proto::ID_MEMORY;
use roost_store::{clock::Stamp, db::Cached};

use super::{Event, History, OPEN};

/// Differs for each copy of a file, however it was made.
pub(crate) fn identity_of(path: &Path) -> Result<String> {
    let file = path.metadata()?;
    Ok(format!("{} {:?}", file.ino(), file.created().ok()))
}

/// At the start. `is_suspect` decides for a store that has no identity yet. True if a gap begins.
pub(crate) fn note_origin(history: History<'_>, identity: &str, is_suspect: bool) -> Result<bool> {
    let known =
        history.db.first("SELECT identity FROM store", [], |row| row.get::<_, Option<String>>(0))?.flatten();
    if known.as_deref() == Some(identity) {
        return Ok(false);
    }
    history.db.run("UPDATE store SET identity = ?1", [identity])?;
    if known.is_none() && !is_suspect {
        return Ok(false);
    }
    history.begin_gap()?;
    let sql = format!("SELECT number FROM job INDEXED BY job_not_ok WHERE {OPEN}");
    for number in history.db.rows(&sql, [], |row| row.get(0))? {
        history.mark(number, Event::Untracked)?;
    }
    Ok(true)
}

impl History<'_> {
    pub(super) fn begin_gap(self) -> Result<()> {
        self.db.run("UPDATE store SET gap = ?1", [self.now.stamp()])?;
        Ok(())
    }

    pub(super) fn has_gap(self) -> Result<bool> {
        let gap = self.db.first("SELECT gap FROM store", [], |row| row.get::<_, Option<Stamp>>(0))?.flatten();
        Ok(gap.is_some_and(|gap| gap >= self.now.certainly_ago(ID_MEMORY)))
    }
}
