//! The thread that reads queued messages, so that the network thread never waits for the disk.

use std::{
    sync::{Arc, mpsc},
    thread,
};

use anyhow::{Context, Result};
use tokio::sync::Notify;

use super::reader::Reader;

type Errand<T> = Box<dyn FnOnce(&Reader) -> Option<T> + Send>;

/// Errands are run in order, and each may bring back a `T`. Whoever sends them has only one under way at a time.
pub(crate) struct Fetcher<T> {
    errands: mpsc::Sender<Errand<T>>,
    fetched: mpsc::Receiver<T>,
}

impl<T: Send + 'static> Fetcher<T> {
    /// `news` is notified whenever there is something to collect.
    pub(crate) fn start(reader: Reader, news: Arc<Notify>) -> Result<Self> {
        let (errands, to_run) = mpsc::channel::<Errand<T>>();
        let (bring_back, fetched) = mpsc::channel();
        let run_each = move || {
            for errand in to_run {
                let found = errand(&reader);
                reader.end_read();
                if let Some(found) = found {
                    _ = bring_back.send(found);
                    news.notify_one();
                }
            }
        };
        thread::Builder::new()
            .name("fetcher".into())
            .spawn(run_each)
            .context("cannot start a thread")?;
        Ok(Self { errands, fetched })
    }

    pub(crate) fn fetch(&self, errand: impl FnOnce(&Reader) -> Option<T> + Send + 'static) {
        _ = self.errands.send(Box::new(errand));
    }

    pub(crate) fn collect(&self) -> Option<T> {
        self.fetched.try_recv().ok()
    }
}
