//! The directory `runs/`, with a record and a socket for each started command, and what it has fetched.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::{
        fd::AsRawFd,
        unix::{fs::OpenOptionsExt, net::UnixListener},
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use roost_host::files;
use tokio::{
    net::UnixStream,
    time::{sleep, timeout},
};

use crate::{
    journal::Seq,
    runner::{
        record::{self, Found},
        wire::Handover,
    },
};

const RECORD: &str = "record";
const SOCKET: &str = "socket";
/// While a command has this, its action has certainly not started.
const DRAFT: &str = "draft";
const INPUT: &str = "input";
const KINDS: [&str; 4] = [RECORD, SOCKET, DRAFT, INPUT];

#[derive(Clone, Debug)]
pub(crate) struct Runs {
    path: PathBuf,
    dir: Arc<File>,
    /// Another journal counts its commands from 1 again.
    journal_id: String,
}

impl Runs {
    pub(crate) fn open(data: &Path, journal_id: &str) -> Result<Self> {
        let path = data.join("runs");
        if !path.try_exists()? {
            files::create_dir(&path)?;
            files::give_to_owner_of_dir(&path)?;
        }
        let dir = File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self {
            path,
            dir: dir.into(),
            journal_id: journal_id.into(),
        })
    }

    fn name(&self, seq: Seq, kind: &str) -> String {
        format!("{}-{seq}.{kind}", self.journal_id)
    }

    fn record(&self, seq: Seq) -> PathBuf {
        self.path.join(self.name(seq, RECORD))
    }

    /// A socket's path has at most 107 bytes, and the data directory's may be longer.
    fn socket(&self, seq: Seq) -> PathBuf {
        self.short_path().join(self.name(seq, SOCKET))
    }

    fn short_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.dir.as_raw_fd()).into()
    }

    /// Has the runners of a journal that is lost end their actions, so that those overlap nothing.
    pub(crate) async fn end_those_of_other_journals(&self) {
        let entries = self.short_path().read_dir().into_iter().flatten().flatten();
        let is_foreign = |entry: &fs::DirEntry| {
            !entry
                .file_name()
                .as_encoded_bytes()
                .starts_with(self.journal_id.as_bytes())
        };
        let foreign: Vec<_> = entries
            .filter(is_foreign)
            .map(|entry| entry.path())
            .collect();
        for path in &foreign {
            _ = fs::remove_file(path.with_extension(RECORD));
        }
        let all_gone = async {
            for path in &foreign {
                while UnixStream::connect(path).await.is_ok() {
                    sleep(Duration::from_millis(100)).await;
                }
            }
        };
        _ = timeout(Duration::from_secs(5), all_gone).await;
    }

    /// Makes a blank record. It must be there before the journal says that the command has started.
    pub(crate) fn reserve(&self, seq: Seq) -> Result<()> {
        self.remove_kinds(seq, &[RECORD, SOCKET]);
        let made = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(self.record(seq));
        made.map(drop)
            .with_context(|| format!("cannot write to {}", self.path.display()))
    }

    /// For a command's content, with what has been fetched of it.
    pub(crate) fn open_draft(&self, seq: Seq) -> io::Result<File> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        options.open(self.path.join(self.name(seq, DRAFT)))
    }

    pub(super) fn draft_bytes(&self, seq: Seq) -> Option<u64> {
        Some(self.path.join(self.name(seq, DRAFT)).metadata().ok()?.len())
    }

    /// Makes the finished draft an action's input, durably.
    pub(super) fn take_input(&self, seq: Seq) -> io::Result<File> {
        let [draft, input] = [DRAFT, INPUT].map(|kind| self.path.join(self.name(seq, kind)));
        fs::rename(draft, &input)?;
        self.dir.sync_all()?;
        File::open(input)
    }

    pub(super) fn prepare(&self, seq: Seq, input: Option<File>) -> io::Result<Handover> {
        Ok(Handover {
            input,
            record: File::options().write(true).open(self.record(seq))?,
            listener: UnixListener::bind(self.socket(seq))?,
        })
    }

    /// `None` if its runner has gone, or never was.
    pub(super) async fn connect(&self, seq: Seq) -> io::Result<Option<UnixStream>> {
        match UnixStream::connect(self.socket(seq)).await {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused
                ) =>
            {
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    pub(super) fn read(&self, seq: Seq) -> Found {
        record::read(File::open(self.record(seq)))
    }

    /// What this fails to remove goes at the next start.
    pub(super) fn remove(&self, seq: Seq) {
        self.remove_kinds(seq, &KINDS);
    }

    fn remove_kinds(&self, seq: Seq, kinds: &[&str]) {
        for kind in kinds {
            _ = fs::remove_file(self.path.join(self.name(seq, kind)));
        }
    }

    /// A runner whose record goes ends its action.
    pub(super) fn remove_all_but(&self, kept: &[Seq]) {
        let names = kept
            .iter()
            .flat_map(|&seq| KINDS.map(|kind| self.name(seq, kind)));
        let names: Vec<_> = names.collect();
        for entry in self.path.read_dir().into_iter().flatten().flatten() {
            if !names.iter().any(|name| entry.file_name() == **name) {
                _ = fs::remove_file(entry.path());
            }
        }
    }
}
