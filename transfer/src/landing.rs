//! Where a file is to appear. It grows under a hidden name beside that, and then takes its place in one step.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
};

use anyhow::{Context, Result, ensure};
use roost_proto::{Content, Digest};
use roost_text::size;
use rustix::{
    fs::{
        AtFlags, Dir, FileType, Gid, Mode, OFlags, Stat, Uid, fchmod, fchown, fstatvfs, openat,
        renameat, statat, unlinkat,
    },
    io::Errno,
};

/// A transfer leaves as much of a disk to spare as it takes, up to this. What is small may be the very thing that makes room.
const SPARE_BYTES: u64 = 64 << 20;

/// Of the file system that this is on. Some do not tell their size, and count as endless.
pub fn free_bytes(on: &File) -> Result<u64> {
    let disk = fstatvfs(on)?;
    Ok(if disk.f_blocks == 0 {
        u64::MAX
    } else {
        disk.f_bavail.saturating_mul(disk.f_frsize)
    })
}

/// Fails unless that can take so much more.
pub fn check_room(on: &File, bytes: u64) -> Result<()> {
    let (free, spare) = (free_bytes(on)?, SPARE_BYTES.min(bytes));
    ensure!(
        bytes.saturating_add(spare) <= free,
        "the disk is too full: it has {} free, and this needs {} and {} to spare",
        size(free),
        size(bytes),
        size(spare)
    );
    Ok(())
}

/// All names are relative to an open directory, so no change of a path can lead it elsewhere.
#[derive(Debug)]
pub struct Landing {
    dir: File,
    name: OsString,
    content: Content,
}

impl Landing {
    pub fn new(dir: File, name: &OsStr, content: Content) -> Self {
        Self {
            dir,
            name: name.into(),
            content,
        }
    }

    /// Of all drafts for this name.
    fn draft_prefix(&self) -> String {
        format!(".roost-{:.8}-", Digest::of(&self.name.as_bytes()).0)
    }

    fn draft_name(&self) -> String {
        format!(
            "{}{:.16}.part",
            self.draft_prefix(),
            self.content.to_string()
        )
    }

    /// The file that it would replace.
    pub fn present(&self) -> Result<Option<Stat>> {
        match statat(&self.dir, &self.name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            found => {
                let found = found.map_err(std::io::Error::from)?;
                let kind = FileType::from_raw_mode(found.st_mode);
                ensure!(
                    !kind.is_dir(),
                    "it is not a regular file, but a directory; end the path with / to put a file there"
                );
                ensure!(kind.is_file(), "it is not a regular file");
                Ok(Some(found))
            }
        }
    }

    /// Whether that has the content already.
    pub fn has_arrived(&self) -> Result<bool> {
        if self
            .present()?
            .is_none_or(|it| it.st_size as u64 != self.content.bytes)
        {
            return Ok(false);
        }
        let found = self
            .open(&self.name, OFlags::RDONLY)
            .and_then(|file| crate::content_of(&file));
        Ok(found.is_ok_and(|found| found == self.content))
    }

    fn open(&self, name: impl AsRef<OsStr>, flags: OFlags) -> std::io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(openat(&self.dir, name.as_ref(), flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// Others may be able to write to the directory, and to have put something under the draft's name.
    fn open_own_draft(&self, flags: OFlags) -> Result<File> {
        let draft = self.open(self.draft_name(), OFlags::RDWR | flags)?;
        let found = draft.metadata()?;
        // On FAT every file has the directory's owner, who can replace the file in any case.
        let owners = [
            rustix::process::geteuid().as_raw(),
            self.dir.metadata()?.uid(),
        ];
        let is_own = found.is_file() && found.nlink() == 1 && owners.contains(&found.uid());
        ensure!(
            is_own,
            "another user's file {} is in the way",
            self.draft_name()
        );
        Ok(draft)
    }

    /// With what an earlier try has left of the same content. What one has left of another goes.
    pub fn open_draft(&self) -> Result<File> {
        self.present()?;
        let (prefix, own) = (self.draft_prefix(), self.draft_name());
        for entry in Dir::read_from(&self.dir)?.flatten() {
            let name = entry.file_name().to_bytes();
            if name.starts_with(prefix.as_bytes()) && name != own.as_bytes() {
                _ = unlinkat(&self.dir, name, AtFlags::empty());
            }
        }
        let draft = self.open_own_draft(OFlags::CREATE)?;
        let missing = self.content.bytes.saturating_sub(draft.metadata()?.len());
        check_room(&draft, missing).inspect_err(|_| self.discard())?;
        Ok(draft)
    }

    pub fn discard(&self) {
        _ = unlinkat(&self.dir, self.draft_name(), AtFlags::empty());
    }

    /// Puts the finished draft in place, durably. It keeps the old file's owner where it may, and its permissions
    /// unless a `mode` is given. A new file gets `mode_if_new`.
    pub fn commit(&self, mode: Option<u32>, mode_if_new: u32) -> Result<()> {
        let draft = self
            .open_own_draft(OFlags::empty())
            .context("the new copy has gone")?;
        ensure!(
            draft.metadata()?.len() == self.content.bytes,
            "the new copy has been changed"
        );
        let old = self.present()?;
        let mode = mode
            .or(old.map(|old| old.st_mode & 0o777))
            .unwrap_or(mode_if_new);
        if let Some(old) = old {
            _ = fchown(&draft, None, Some(Gid::from_raw(old.st_gid)));
            _ = fchown(&draft, Some(Uid::from_raw(old.st_uid)), None);
        }
        // FAT has no permissions.
        _ = fchmod(&draft, Mode::from_raw_mode(mode));
        draft.sync_all()?;
        renameat(&self.dir, self.draft_name(), &self.dir, &self.name)
            .map_err(std::io::Error::from)?;
        Ok(self.dir.sync_all()?)
    }
}
