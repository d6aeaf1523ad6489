//! A disk that fails on demand.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use roost_rig::Lab;

use super::{replace_broker, traced};

/// How a disk fails, and the cause that SQLite then gives.
pub(super) type Failure = (&'static str, &'static str);
pub(super) const FULL: Failure = ("pwrite64:error=ENOSPC", "disk is full");
pub(super) const READ_ONLY: Failure = ("pwrite64:error=EROFS", "disk I/O error");
pub(super) const BAD_FSYNC: Failure = ("fdatasync:error=EIO", "disk I/O error");

pub(super) const BROKER_STORES: &[&str] = &["broker/broker.db", "broker/retained.db"];

/// The disk under some stores. strace makes calls fail only while their open logs have other names.
pub(super) struct Disk {
    logs: Vec<PathBuf>,
}

fn failing(log: &Path) -> PathBuf {
    log.with_added_extension("failing")
}

impl Disk {
    pub(super) fn under(lab: &Lab, stores: &[&str]) -> Self {
        let dir = lab.path("").canonicalize().unwrap();
        let logs = stores.iter().map(|store| dir.join(format!("{store}-wal")));
        Self {
            logs: logs.collect(),
        }
    }

    pub(super) fn prone_to(&self, fault: &str, inner: &Command) -> Command {
        let inject = format!("inject={fault}");
        let paths: Vec<_> = self.logs.iter().map(|log| failing(log)).collect();
        let mut options = vec!["-e", "trace=pwrite64,fdatasync", "-e", &inject];
        for path in &paths {
            options.extend(["-P", path.to_str().unwrap()]);
        }
        traced(&options, inner)
    }

    pub(super) fn under_broker(lab: &mut Lab, stores: &[&str], fault: &str) -> Self {
        let disk = Self::under(lab, stores);
        replace_broker(lab, disk.prone_to(fault, &lab.broker_command()));
        disk
    }

    pub(super) fn fail(&self) {
        for log in &self.logs {
            fs::rename(log, failing(log)).unwrap();
        }
    }

    pub(super) fn mend(&self) {
        for log in &self.logs {
            fs::rename(failing(log), log).unwrap();
        }
    }
}
