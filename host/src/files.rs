//! Data directories, and files that survive a power cut whole.

use std::{
    fs::{self, File, TryLockError},
    io::{Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use etcetera::{BaseStrategy, base_strategy::Xdg};

use crate::report::Hinted;

/// Room for 10,000 roles or logins. Parsing takes many times a file's size in memory.
pub const MAX_TEXT_BYTES: u64 = 2 * 1024 * 1024;

/// Where a service keeps its data if nobody says: `/var/lib/<name>` for root, else under the user's home.
pub fn default_data_dir(name: &str) -> PathBuf {
    if rustix::process::geteuid().is_root() {
        system_data_dir(name)
    } else {
        user_data_dir(name)
    }
}

pub fn system_data_dir(name: &str) -> PathBuf {
    Path::new("/var/lib").join(name)
}

pub fn user_data_dir(name: &str) -> PathBuf {
    Xdg::new()
        .map(|xdg| xdg.data_dir())
        .unwrap_or_default()
        .join(name)
}

pub fn user_config_dir(name: &str) -> PathBuf {
    Xdg::new()
        .map(|xdg| xdg.config_dir())
        .unwrap_or_default()
        .join(name)
}

/// Creates a directory that only its owner can enter, and makes its name durable.
pub fn create_dir(dir: &Path) -> Result<()> {
    let create = || {
        let missing: Vec<_> = dir
            .ancestors()
            .take_while(|dir| !dir.as_os_str().is_empty() && !dir.exists())
            .collect();
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(dir)?;
        missing.into_iter().try_for_each(sync_parent)
    };
    create().with_context(|| format!("cannot create {}", dir.display()))
}

fn parent(path: &Path) -> &Path {
    path.parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

/// Makes a file's name durable.
pub fn sync_parent(path: &Path) -> std::io::Result<()> {
    File::open(parent(path))?.sync_all()
}

/// Replaces a file at once and durably. Only its owner can read it.
pub fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    replace(path, content.as_ref(), 0o600, None)
}

/// The same for a file that the directory's group can read too.
pub fn write_for_group(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    replace(path, content.as_ref(), 0o640, None)
}

/// The same for a file that a person keeps. If it exists, it keeps its owner, its permissions and any link to it.
pub fn rewrite(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    replace(&path, content.as_ref(), 0o600, path.metadata().ok())
}

fn replace(path: &Path, content: &[u8], mode: u32, like: Option<fs::Metadata>) -> Result<()> {
    let write = || {
        let mut file = tempfile::Builder::new()
            .permissions(fs::Permissions::from_mode(0o600))
            .tempfile_in(parent(path))?;
        match like {
            Some(old) => {
                _ = fchown(file.as_file(), Some(old.uid()), Some(old.gid()));
                file.as_file().set_permissions(old.permissions())?;
            }
            None => {
                give_to_owner_of_dir(file.path())?;
                // Whatever the umask is. FAT has no permissions.
                _ = file
                    .as_file()
                    .set_permissions(fs::Permissions::from_mode(mode));
            }
        }
        file.as_file_mut().write_all(content)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        sync_parent(path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// What root makes in a service's directory must stay usable for the service.
pub fn give_to_owner_of_dir(path: &Path) -> std::io::Result<()> {
    if rustix::process::geteuid().is_root() {
        let dir = fs::metadata(parent(path))?;
        // FAT has no owners.
        _ = lchown(path, Some(dir.uid()), Some(dir.gid()));
    }
    Ok(())
}

/// Removes a file durably.
pub fn remove(path: &Path) -> Result<()> {
    fs::remove_file(path)
        .and_then(|()| sync_parent(path))
        .with_context(|| format!("cannot remove {}", path.display()))
}

/// Reads a file of at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= limit,
            "it is larger than the limit of {limit} bytes"
        );
        Ok(bytes)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Reads a file that a person wrote: UTF-8, or whatever its byte-order mark says.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = read(path, MAX_TEXT_BYTES)?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        let line = text
            .lines()
            .take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER))
            .count()
            + 1;
        let error = anyhow::anyhow!("line {line} is not UTF-8")
            .context(format!("cannot read {}", path.display()));
        return Err(error.hint("save the file as UTF-8"));
    }
    // TOML would keep the carriage returns of a multi-line string, and a shell takes them for part of a word.
    Ok(text.replace("\r\n", "\n"))
}

/// Sole use of a data directory. The kernel ends it with the process, however that ends.
#[derive(Debug)]
pub struct Lock {
    _file: File,
}

impl Lock {
    /// False for a new directory, and for a backup.
    pub fn was_ever_taken(dir: &Path) -> bool {
        dir.join("lock").exists()
    }

    /// Creates the directory if need be. `None` if another process holds it.
    pub fn try_take(dir: &Path) -> Result<Option<Self>> {
        let take = || {
            create_dir(dir)?;
            let file = File::options()
                .create(true)
                .truncate(false)
                .write(true)
                .mode(0o600)
                .open(dir.join("lock"))?;
            match file.try_lock() {
                Ok(()) => anyhow::Ok(Some(Self { _file: file })),
                Err(TryLockError::WouldBlock) => Ok(None),
                Err(TryLockError::Error(error)) => Err(error.into()),
            }
        };
        (take().with_context(|| format!("cannot use {} for data", dir.display())))
            .hint("check that its disk is writable and that this user owns it, or name another with --data")
    }

    /// Waits a little first: a process that was killed while it started a child leaves the lock with that child, until
    /// the child has loaded its own program.
    pub fn take(dir: &Path, program: &str) -> Result<Self> {
        for _ in 0..150 {
            if let Some(lock) = Self::try_take(dir)? {
                return Ok(lock);
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Err(anyhow::anyhow!("another {program} is using it")
            .context(format!("cannot use {} for data", dir.display()))
            .hint("stop the other one, or name another directory with --data"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_that_a_child_still_shares_is_waited_for_and_a_held_one_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let Lock { _file } = Lock::take(dir.path(), "agent").unwrap();
        let mut child = std::process::Command::new("sleep")
            .arg("0.2")
            .stdin(_file)
            .spawn()
            .unwrap();
        let _lock = Lock::take(dir.path(), "agent").unwrap();
        child.wait().unwrap();
        assert!(
            format!("{:#}", Lock::take(dir.path(), "agent").unwrap_err()).contains("another agent")
        );
    }
}
