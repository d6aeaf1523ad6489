//! The spool's files. Every call may wait for the disk.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use roost_host::files;
use roost_proto::content::MAX_PIECE_BYTES;
use roost_transfer::{Damaged, Partial, check_room, free_bytes};

use super::{
    key::Key,
    stock::{Needs, Stock},
};
use crate::config::FileLimits;

/// Past this many of one login, one of them is closed, and has to be read again when it goes on.
const MAX_OPEN_UPLOADS: usize = 32;

/// `None` until it has been opened.
type Upload = Arc<Mutex<Option<Partial>>>;

struct State {
    stock: Stock,
    uploads: BTreeMap<Key, Upload>,
}

pub(crate) struct Spool {
    dir: PathBuf,
    state: Mutex<State>,
}

impl Spool {
    pub(crate) fn load(data: &Path, limits: FileLimits) -> Result<Self> {
        let dir = data.join("spool/1");
        let mut stock = Stock::new(limits);
        for account in dir.read_dir().into_iter().flatten().flatten() {
            for file in account.path().read_dir().into_iter().flatten().flatten() {
                let names = [account.file_name(), file.file_name()];
                let Some((key, is_whole)) =
                    Key::of_path(&names[0].to_string_lossy(), &names[1].to_string_lossy())
                else {
                    continue;
                };
                let found = file
                    .metadata()
                    .with_context(|| format!("cannot read {}", file.path().display()))?;
                let age = found.modified()?.elapsed().unwrap_or_default();
                stock.restore(key, (!is_whole).then_some(found.len()), age, Instant::now());
            }
        }
        let uploads = BTreeMap::new();
        Ok(Self {
            dir,
            state: Mutex::new(State { stock, uploads }),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("not poisoned")
    }

    /// Gives how much of the content is there now.
    pub(crate) fn write(&self, key: &Key, offset: u64, data: &[u8]) -> Result<u64> {
        let upload = self.admit(key)?;
        let mut upload = upload.lock().expect("not poisoned");
        if self.state().stock.is_whole(key) {
            self.state().uploads.remove(key);
            return Ok(key.content.bytes);
        }
        let written = self.append(key, &mut upload, offset, data);
        let mut state = self.state();
        match &written {
            // Another of its job has taken its place meanwhile.
            _ if !state.stock.has(key) => self.remove_from(&mut state, key),
            Ok(stored) if *stored < key.content.bytes => {
                state.stock.note_stored(key, Some(*stored))
            }
            Ok(_) => {
                state.stock.note_stored(key, None);
                state.uploads.remove(key);
            }
            Err(_) => self.remove_from(&mut state, key),
        }
        written
    }

    fn admit(&self, key: &Key) -> Result<Upload> {
        let mut state = self.state();
        let now = Instant::now();
        if !state.stock.has(key) {
            let is_crowded = self.check_room(&state.stock, key).is_err();
            for old in state.stock.in_the_way_of(key, is_crowded, now) {
                self.remove_from(&mut state, &old);
            }
            self.check_room(&state.stock, key)?;
        }
        state.stock.hold(key, now);
        let is_own = |other: &Key| other.account == key.account;
        let open = state.uploads.keys().filter(|other| is_own(other)).count();
        if open >= MAX_OPEN_UPLOADS && !state.uploads.contains_key(key) {
            state
                .uploads
                .extract_if(.., |other, it| is_own(other) && Arc::strong_count(it) == 1)
                .next();
        }
        Ok(state.uploads.entry(key.clone()).or_default().clone())
    }

    fn check_room(&self, stock: &Stock, key: &Key) -> Result<()> {
        files::create_dir(&self.dir)?;
        let dir = File::open(&self.dir)?;
        check_room(&dir, key.content.bytes).context("the broker cannot keep the file")?;
        stock.check_room(key, free_bytes(&dir)?)
    }

    fn append(
        &self,
        key: &Key,
        upload: &mut Option<Partial>,
        offset: u64,
        data: &[u8],
    ) -> Result<u64> {
        let path = self.dir.join(key.path(false));
        let mut append = || {
            let partial = match upload {
                Some(partial) => partial,
                None => {
                    files::create_dir(path.parent().expect("a login's directory"))?;
                    let mut options = File::options();
                    options.read(true).write(true).create(true).mode(0o600);
                    upload.insert(Partial::open(options.open(&path)?, key.content)?)
                }
            };
            if offset == partial.bytes() {
                partial.append(data)?;
            }
            if partial.is_full() {
                partial.finish()?;
                fs::rename(&path, self.dir.join(key.path(true)))?;
                files::sync_parent(&path)?;
            }
            anyhow::Ok(partial.bytes())
        };
        append().map_err(|error| match error.is::<Damaged>() {
            true => error,
            false => error.context("the broker cannot keep the file"),
        })
    }

    pub(crate) fn read(&self, key: &Key, offset: u64, max_bytes: usize) -> Result<Vec<u8>> {
        let why = match key.get {
            Some(_) => {
                "it has been collected, or is over seven days old; get it again under a new id"
            }
            None => "send it again under a new id",
        };
        ensure!(
            self.state().stock.is_whole(key),
            "the broker does not have the file: {why}"
        );
        let left = key.content.bytes.saturating_sub(offset);
        let mut data = vec![0; left.min(max_bytes.min(MAX_PIECE_BYTES) as u64) as usize];
        let read = File::open(self.dir.join(key.path(true)))
            .and_then(|file| file.read_exact_at(&mut data, offset));
        read.context("the broker cannot read its copy of the file")?;
        Ok(data)
    }

    pub(crate) fn release(&self, key: &Key) {
        self.state().stock.release(key);
    }

    pub(crate) fn remove(&self, key: &Key) {
        self.remove_from(&mut self.state(), key);
    }

    /// What this fails to delete is found again at the next start.
    fn remove_from(&self, state: &mut State, key: &Key) {
        state.stock.remove(key);
        state.uploads.remove(key);
        let paths = [true, false].map(|is_whole| self.dir.join(key.path(is_whole)));
        for path in &paths {
            _ = fs::remove_file(path);
        }
    }

    pub(super) fn unclaimed(&self, now: Instant) -> Vec<Key> {
        self.state().stock.unclaimed(now)
    }

    /// `unclaimed` is as of `looked`, and `needs` later than that.
    pub(super) fn sweep(&self, unclaimed: &[Key], needs: &Needs, looked: Instant) {
        for key in unclaimed {
            let mut state = self.state();
            if state.stock.may_go(key, needs, looked) {
                self.remove_from(&mut state, key);
            }
        }
    }
}
