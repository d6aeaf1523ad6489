//! A disk that fails on demand.

use std::{fs, path::PathBuf, process::Command};

use roost_rig::Lab;

use super::{replace_broker, traced};

/// How a disk fails, and the cause that SQLite then gives.
pub(super) type Failure = (&'static str, &'static str);
pub(super) const FULL: Failure = ("pwrite64:error=ENOSPC", "disk is full");
pub(super) const READ_ONLY: Failure = ("pwrite64:error=EROFS", "disk I/O error");
pub(super) const BAD_FSYNC: Failure = ("fdatasync:error=EIO", "disk I/O error");

/// The disk under one store. strace makes calls fail only while the store's open log has another name.
pub(super) struct Disk {
    log: PathBuf,
    failing: PathBuf,
}

impl Disk {
    pub(super) fn under(lab: &Lab, store: &str) -> Self {
        let log = lab
            .path("")
            .canonicalize()
            .unwrap()
            .join(format!("{store}-wal"));
        Self {
            failing: log.with_added_extension("failing"),
            log,
        }
    }

    pub(super) fn prone_to(&self, fault: &str, inner: &Command) -> Command {
        let calls = "trace=pwrite64,fdatasync";
        let inject = format!("inject={fault}");
        traced(
            &[
                "-P",
                self.failing.to_str().unwrap(),
                "-e",
                calls,
                "-e",
                &inject,
            ],
            inner,
        )
    }

    pub(super) fn under_broker(lab: &mut Lab, store: &str, fault: &str) -> Self {
        let disk = Self::under(lab, store);
        replace_broker(lab, disk.prone_to(fault, &lab.broker_command()));
        disk
    }

    pub(super) fn fail(&self) {
        fs::rename(&self.log, &self.failing).unwrap();
    }

    pub(super) fn mend(&self) {
        fs::rename(&self.failing, &self.log).unwrap();
    }
}
