//! Reading and writing a courier's drive.

use std::{fs, io::ErrorKind, os::unix::fs::PermissionsExt, path::Path};

use anyhow::{Context, Result, anyhow};
use roost_host::{files, report::Hinted};
use roost_proto::{JobNumber, Name};
use rustix::fs::{Mode, OFlags};

use crate::file::{self, Queue, Slot};

const WRITE_HINT: &str = "check that the drive is mounted, writable and not full";

/// A drive is never created: on a mount point with nothing mounted, that would look like success.
pub fn require(drive: &Path) -> Result<()> {
    let found = fs::read_dir(drive)
        .map(drop)
        .map_err(|error| anyhow!(error));
    found
        .with_context(|| format!("no drive at {}", drive.display()))
        .hint("mount the drive, and name a directory on it")
}

/// Fails unless a file can be written to the drive.
pub fn check_writable(drive: &Path) -> Result<()> {
    require(drive)?;
    let probe = drive.join("roost.tmp");
    files::write(&probe, "probe")
        .and_then(|()| files::remove(&probe))
        .hint(WRITE_HINT)
}

/// The boxes that have a directory on the drive.
pub fn agents(drive: &Path) -> Result<Vec<Name>> {
    list(drive, file::agent_of_dir).map(|names| {
        names
            .into_iter()
            .filter(|name| has_queue(drive, name))
            .collect()
    })
}

fn has_queue(drive: &Path, agent: &Name) -> bool {
    [Queue::Commands, Queue::Results]
        .iter()
        .any(|queue| queue.dir(drive, agent).is_dir())
}

/// The jobs that have a file in one queue, oldest first.
pub fn jobs(drive: &Path, agent: &Name, queue: Queue) -> Result<Vec<JobNumber>> {
    list(&queue.dir(drive, agent), file::job_of_file)
}

fn list<T: Ord>(dir: &Path, read_name: fn(&str) -> Option<T>) -> Result<Vec<T>> {
    let names =
        fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let names: Vec<_> = match names {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        other => other.with_context(|| format!("cannot list {}", dir.display()))?,
    };
    let mut found: Vec<T> = names
        .iter()
        .filter_map(|name| read_name(name.to_str()?))
        .collect();
    found.sort();
    Ok(found)
}

pub fn read(drive: &Path, slot: Slot<'_>) -> Result<Vec<u8>> {
    let path = slot.queue.file(drive, slot.agent, slot.job);
    // Opening a pipe or a device could block for ever.
    anyhow::ensure!(path.is_file(), "{} is not a plain file", path.display());
    files::read(&path, file::MAX_FILE_BYTES)
}

pub fn write(drive: &Path, slot: Slot<'_>, file: &[u8]) -> Result<()> {
    require(drive)?;
    let path = slot.queue.file(drive, slot.agent, slot.job);
    // The files are sealed, and the next machine reads, adds and removes them as another user.
    for queue in [Queue::Commands, Queue::Results] {
        let dir = queue.dir(drive, slot.agent);
        files::create_dir(&dir).hint(WRITE_HINT)?;
        for dir in dir.ancestors().take(2) {
            open_to_all(dir, 0o777);
        }
    }
    files::write(&path, file).hint(WRITE_HINT)?;
    open_to_all(&path, 0o644);
    Ok(())
}

/// Whatever the umask. It fails on FAT, which has no modes, and on what another user has made and opened already.
fn open_to_all(path: &Path, mode: u32) {
    // Somebody else has had the drive, so a link on it is not followed.
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    if let Ok(file) = rustix::fs::open(path, flags, Mode::empty()).map(fs::File::from) {
        _ = file
            .set_permissions(fs::Permissions::from_mode(mode))
            .and_then(|()| file.sync_all());
    }
}

/// Removes a file if it is there.
pub fn remove(drive: &Path, slot: Slot<'_>) -> Result<()> {
    let path = slot.queue.file(drive, slot.agent, slot.job);
    if path.exists() {
        files::remove(&path)
    } else {
        Ok(())
    }
}
