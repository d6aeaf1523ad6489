//! The hub, as the tasks of its thread share it.

use std::{cell::RefCell, path::Path, sync::Arc};

use anyhow::Result;
use roost_acl::Directory;
use roost_store::clock;
use tokio::sync::{Notify, watch};

use super::{hub::Hub, limits::Limits, policy::Policy};

pub(super) struct SharedHub {
    hub: RefCell<Hub>,
    /// Notified when a batch is due or a commit has ended.
    store_news: Arc<Notify>,
    crash: Notify,
}

/// Notifies when it is dropped, as it is by a panic.
struct Alarm<'a>(&'a Notify);

impl Drop for Alarm<'_> {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

impl SharedHub {
    pub(super) fn open(
        data: &Path,
        limits: Limits,
        directory: watch::Sender<Directory>,
        policy: Box<dyn Policy>,
    ) -> Result<Self> {
        let store_news = Arc::new(Notify::new());
        let hub = Hub::open(data, limits, directory, policy, store_news.clone())?;
        Ok(Self {
            hub: RefCell::new(hub),
            store_news,
            crash: Notify::new(),
        })
    }

    /// Runs one step at the present time, then whatever it has set off.
    pub(super) fn step<T>(&self, step: impl FnOnce(&mut Hub) -> T) -> T {
        let mut hub = self.hub.borrow_mut();
        let alarm = Alarm(&self.crash);
        hub.begin_step(clock::uptime_ms());
        let value = step(&mut hub);
        if hub.end_step() {
            self.store_news.notify_one();
        }
        std::mem::forget(alarm);
        value
    }

    /// For what needs no clock and sets nothing off.
    pub(super) fn peek<T>(&self, look: impl FnOnce(&mut Hub) -> T) -> T {
        look(&mut self.hub.borrow_mut())
    }

    pub(super) async fn keep_committing(&self) {
        loop {
            self.store_news.notified().await;
            self.step(Hub::tend_store);
        }
    }

    /// Returns if a step has panicked. The state in memory can then not be trusted; the store can.
    pub(super) async fn crashed(&self) {
        self.crash.notified().await;
    }
}
