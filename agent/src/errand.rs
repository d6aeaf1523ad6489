//! Carrying out errands: `put`, `get`, a pushed config and an upgrade.
//!
//! None has a runner. Each is a task of the agent that the next agent simply starts again, and that finds how far it had got.

mod channel;
mod files;
mod signed;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
};

use anyhow::Result;
use roost_client::Awaited;
use roost_host::report;
use roost_proto::{Blob, Name, Reply, Status, errand::Errand};
use tokio::{
    sync::{mpsc, watch},
    time::Instant,
};

pub(crate) use self::{channel::Channel, files::needs_content};
use crate::{Config, Request, journal::Seq, run::runs::Runs, runner::cancelled};

/// What all errands of one agent share.
#[derive(Clone, Debug)]
pub(crate) struct Errands {
    pub(crate) agent: Name,
    pub(crate) awaited: Awaited,
    pub(crate) requests: mpsc::Sender<Request>,
    pub(crate) paths: Paths,
}

/// Transfers of one path take turns, in the order sent.
#[derive(Clone, Debug, Default)]
pub(crate) struct Paths(Arc<Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>>);

impl Paths {
    fn of(&self, path: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut all = self.0.lock().expect("not poisoned");
        all.retain(|_, turns| turns.strong_count() > 0);
        let turns = all.get(path).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(path.into(), Arc::downgrade(&turns));
        turns
    }
}

#[derive(Debug, thiserror::Error)]
#[error("it was cancelled, and has changed nothing")]
pub(crate) struct Cancelled;

/// One errand under way.
pub(crate) struct Task<'a> {
    pub(crate) errands: &'a Errands,
    pub(crate) config: Arc<Config>,
    pub(crate) runs: &'a Runs,
    pub(crate) seq: Seq,
    pub(crate) channel: Channel<'a>,
    pub(crate) cancel: watch::Receiver<bool>,
    /// An earlier agent has started it.
    pub(crate) is_resumed: bool,
}

impl Task<'_> {
    pub(crate) async fn carry_out(mut self, errand: Errand) -> Reply {
        let started = Instant::now();
        let printed = self.take_turn_and_run(errand).await;
        // Until its sender has heard that it runs, it can still be refused.
        let has_started = self.channel.has_started() || self.is_resumed;
        let reply = match printed {
            Ok(text) => Reply {
                exit_code: Some(0),
                stdout: Blob(text.into()),
                ..Reply::new(Status::Ok)
            },
            Err(error) if error.is::<Cancelled>() => Reply {
                started: Some(has_started),
                ..Reply::because(Status::Cancelled, error.to_string())
            },
            Err(error) if has_started => Reply::because(Status::Failed, report::line(&error)),
            Err(error) => return Reply::because(Status::Refused, report::line(&error)),
        };
        Reply {
            duration_ms: (!self.is_resumed).then(|| started.elapsed().as_millis() as u64),
            ..reply
        }
    }

    async fn take_turn_and_run(&mut self, errand: Errand) -> Result<String> {
        let turns = errand.path().map(|path| self.errands.paths.of(path));
        let _turn = match &turns {
            Some(turns) => {
                Some(unless_cancelled(&mut self.cancel, async { Ok(turns.lock().await) }).await?)
            }
            None => None,
        };
        match errand {
            Errand::Put(put) => self.put(put).await,
            Errand::Get(path) => self.get(path).await,
            Errand::PushConfig(..) => self.push_config(errand).await,
            Errand::ShowConfig(_) => self.show_config(errand).await,
            Errand::Upgrade(..) => self.upgrade(errand).await,
        }
    }
}

pub(crate) async fn unless_cancelled<T>(
    cancel: &mut watch::Receiver<bool>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        done = work => done,
        true = cancelled(cancel) => Err(Cancelled.into()),
    }
}
