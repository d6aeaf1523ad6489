//! How full a listed disk is, and whether it can still be written.

use std::path::{Path, PathBuf};

use roost_proto::sensor::{Reading, State};
use tokio::{sync::oneshot, time::timeout};

use super::PATIENCE;
use crate::{heartbeat::measures::disk_used_pct, system::read};

const NEVER_WRITABLE: [&str; 5] = ["squashfs", "erofs", "iso9660", "cramfs", "udf"];

/// A network share can hang for good. So a disk is asked on a thread of its own, and never twice at once.
#[derive(Default)]
pub(super) struct Watcher(Option<oneshot::Receiver<Reading>>);

impl Watcher {
    pub(super) async fn measure(&mut self, path: &str) -> Reading {
        let answer = self.0.get_or_insert_with(|| {
            let (tell, answer) = oneshot::channel();
            let path = PathBuf::from(path);
            _ = std::thread::Builder::new().spawn(move || tell.send(measure(&path)));
            answer
        });
        let Ok(answer) = timeout(PATIENCE, answer).await else {
            return Reading::unknown("the disk does not answer");
        };
        self.0 = None;
        answer.unwrap_or(Reading::unknown("the agent cannot start a thread"))
    }
}

fn measure(path: &Path) -> Reading {
    let path = match path.canonicalize() {
        Ok(path) => path,
        Err(error) => return Reading::unknown(&error.to_string()),
    };
    let tables = Tables::read();
    if tables.as_ref().is_some_and(|it| it.is_missing(&path)) {
        return Reading::default()
            .judged(State::Critical, "it is in /etc/fstab, and is not mounted");
    }
    let Some(used) = disk_used_pct(&path) else {
        return Reading::unknown("it does not tell its size");
    };
    let reading = Reading::of_number(used, Some("%"));
    if tables.and_then(|it| it.has_turned_read_only(&path)) == Some(true) {
        reading.judged(State::Critical, "it cannot be written")
    } else if used > roost_proto::sensor::FULL_DISK_PCT {
        reading.judged(State::Critical, "it is nearly full")
    } else {
        reading
    }
}

/// The path must have no link in it.
pub(super) fn has_turned_read_only(path: &Path) -> Option<bool> {
    Tables::read()?.has_turned_read_only(path)
}

struct Tables {
    mountinfo: String,
    fstab: String,
}

/// Both tables write a space so.
fn unescaped(field: &str) -> PathBuf {
    field.replace(r"\040", " ").into()
}

impl Tables {
    fn read() -> Option<Self> {
        Some(Self {
            mountinfo: read("/proc/self/mountinfo")?,
            fstab: read("/etc/fstab").unwrap_or_default(),
        })
    }

    /// The mount point, the type and the file system's own options. Those of the mount may be a sandbox's.
    fn mount_of(&self, path: &Path) -> Option<(PathBuf, &str, &str)> {
        let mounts = self.mountinfo.lines().filter_map(|line| {
            let (mount, file_system) = line.split_once(" - ")?;
            let mut fields = file_system.split(' ');
            Some((
                unescaped(mount.split(' ').nth(4)?),
                fields.next()?,
                fields.nth(1)?,
            ))
        });
        // Of equals this is the last, which lies on top.
        mounts
            .filter(|(point, ..)| path.starts_with(point))
            .max_by_key(|(point, ..)| point.as_os_str().len())
    }

    fn options_in_fstab(&self, point: &Path) -> Option<&str> {
        self.fstab
            .lines()
            .filter(|line| !line.trim_start().starts_with('#'))
            .find_map(|line| {
                let mut fields = line.split_whitespace();
                (unescaped(fields.nth(1)?) == point).then(|| fields.nth(1).unwrap_or_default())
            })
    }

    /// Its directory would show the size of the disk that it lies on.
    fn is_missing(&self, path: &Path) -> bool {
        self.options_in_fstab(path).is_some()
            && self.mount_of(path).is_some_and(|(point, ..)| point != path)
    }

    fn has_turned_read_only(&self, path: &Path) -> Option<bool> {
        let has = |options: &str, wanted| options.split(',').any(|option| option == wanted);
        let (point, kind, options) = self.mount_of(path)?;
        let is_meant = NEVER_WRITABLE.contains(&kind)
            || self
                .options_in_fstab(&point)
                .is_some_and(|it| has(it, "ro"));
        // Newer kernels leave an ext4 that has failed `rw`, and add this.
        Some(has(options, "emergency_ro") || (has(options, "ro") && !is_meant))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_system_that_should_be_writable_has_turned_read_only() {
        let tables = Tables {
            mountinfo: r"1 0 179:2 / / rw,noatime shared:1 - ext4 /dev/mmcblk0p2 ro,errors=remount-ro
2 1 8:1 / /home ro,relatime - ext4 /dev/sda1 rw,errors=remount-ro
3 1 8:2 / /mnt/my\040disk rw - ext4 /dev/sda2 rw,emergency_ro
4 1 8:3 / /archive ro - ext4 /dev/sda3 ro
5 1 7:0 / /rom ro - squashfs /dev/loop0 ro"
                .into(),
            fstab: "# /dev/x / ext4 ro\nUUID=1 / ext4 errors=remount-ro 0 1\nUUID=3 /archive ext4 ro 0 0\nUUID=4 /usb vfat nofail".into(),
        };
        let paths = ["/", "/home/ana", "/mnt/my disk", "/archive", "/rom"];
        assert_eq!(
            paths.map(|it| tables.has_turned_read_only(it.as_ref()).unwrap()),
            [true, false, true, false, false]
        );
        assert_eq!(
            ["/usb", "/archive", "/var"].map(|it| tables.is_missing(it.as_ref())),
            [true, false, false]
        );
    }
}
