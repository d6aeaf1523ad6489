//! Sole use of the data directory, and putting its files back as they were.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use roost_host::{
    files::{self, Lock},
    report::Hinted,
};

/// Dropping it takes the changes back. The stores that existed look after themselves.
pub(super) struct Undo {
    data: PathBuf,
    /// `None` if there was no such directory.
    old_entries: Option<BTreeSet<PathBuf>>,
    /// `None` for a file that did not exist.
    old_texts: Vec<(PathBuf, Option<Vec<u8>>)>,
    is_kept: bool,
    _lock: Lock,
}

fn entries(dir: &Path) -> Result<BTreeSet<PathBuf>> {
    dir.read_dir()?.map(|entry| Ok(entry?.path())).collect()
}

impl Undo {
    pub(super) fn begin(data: &Path, texts: [PathBuf; 2]) -> Result<Self> {
        let old_entries = data.try_exists()?.then(|| entries(data)).transpose()?;
        let mut old_texts = Vec::new();
        for path in texts {
            let content = path
                .try_exists()?
                .then(|| files::read(&path, u32::MAX.into()))
                .transpose()?;
            old_texts.push((path, content));
        }
        let Some(_lock) = Lock::try_take(data)? else {
            let error = anyhow!("a Roost broker is running on {}", data.display());
            return Err(error.hint(
                "stop it first, as with `systemctl stop roost-broker`; Mosquitto can keep running",
            ));
        };
        Ok(Self {
            data: data.into(),
            old_entries,
            old_texts,
            is_kept: false,
            _lock,
        })
    }

    fn new_entries(&self) -> Result<Vec<PathBuf>> {
        let is_new = |path: &PathBuf| {
            self.old_entries
                .as_ref()
                .is_none_or(|old| !old.contains(path))
        };
        Ok(entries(&self.data)?.into_iter().filter(is_new).collect())
    }

    pub(super) fn keep_changes(mut self) -> Result<()> {
        self.is_kept = true;
        for path in self.new_entries()? {
            files::give_to_owner_of_dir(&path)?;
        }
        Ok(())
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        if self.is_kept {
            return;
        }
        // A log beside an old store may hold its last commits.
        let is_old_stores = |path: &Path| {
            self.old_entries
                .as_ref()
                .is_some_and(|old| old.contains(&path.with_extension("db")))
        };
        let had_stores = is_old_stores(&self.data.join(crate::mqtt::STORE_FILE));
        for path in self.new_entries().unwrap_or_default() {
            // Opening an old `broker.db` may have moved its retained messages into a new file.
            let is_store = path
                .extension()
                .is_some_and(|it| it.as_encoded_bytes().starts_with(b"db"));
            if is_store && (had_stores || is_old_stores(&path)) {
                _ = files::give_to_owner_of_dir(&path);
            } else {
                _ = fs::remove_file(path);
            }
        }
        for (path, old) in &self.old_texts {
            match old {
                Some(old) if fs::read(path).is_ok_and(|now| now == *old) => {}
                Some(old) => _ = files::rewrite(path, old),
                None => _ = fs::remove_file(path),
            }
        }
        if self.old_entries.is_none() {
            _ = fs::remove_dir(&self.data);
        }
    }
}
