//! Printing on a thread of its own, so that a slow pipe does not hold up the connection.

use std::{io, sync::mpsc};

use tokio::sync::watch;

/// Below this, more is fetched while the rest is written.
const ROOM_BYTES: usize = 512 * 1024;

type Print = Box<dyn FnOnce() -> io::Result<()> + Send>;

/// What has yet to be written.
#[derive(Debug, Default)]
pub(crate) struct Backlog {
    prints: usize,
    bytes: usize,
    failure: Option<io::Error>,
}

impl Backlog {
    pub(crate) fn has_room(&self) -> bool {
        self.bytes < ROOM_BYTES
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }
}

pub(crate) struct Printer {
    queue: mpsc::Sender<(usize, Print)>,
    backlog: watch::Sender<Backlog>,
}

impl Printer {
    pub(crate) fn start() -> Self {
        let (queue, prints) = mpsc::channel::<(usize, Print)>();
        let backlog = watch::Sender::<Backlog>::default();
        let shared = backlog.clone();
        std::thread::spawn(move || {
            for (bytes, print) in prints {
                // After a failure the other stream may still work.
                let failure = print().err();
                shared.send_modify(|backlog| {
                    backlog.failure = backlog.failure.take().or(failure);
                    backlog.prints -= 1;
                    backlog.bytes -= bytes;
                });
            }
        });
        Self { queue, backlog }
    }

    pub(crate) fn backlog(&self) -> watch::Receiver<Backlog> {
        self.backlog.subscribe()
    }

    /// `print` writes about so many bytes.
    pub(crate) fn push(
        &self,
        bytes: usize,
        print: impl FnOnce() -> io::Result<()> + Send + 'static,
    ) {
        self.backlog.send_modify(|backlog| {
            backlog.prints += 1;
            backlog.bytes += bytes;
        });
        _ = self.queue.send((bytes, Box::new(print)));
    }

    /// Until all is written. As any write does, it ends the program if that has failed.
    pub(crate) async fn flush(&self) {
        let mut backlog = self.backlog();
        let ended = backlog.wait_for(|it| it.prints == 0).await;
        if let Some(failure) = ended.as_ref().ok().and_then(|it| it.failure.as_ref()) {
            super::terminal::give_up(failure);
        }
    }
}
