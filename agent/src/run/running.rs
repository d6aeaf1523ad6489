//! The actions that are running, and who watches each.

use std::collections::HashMap;

use roost_host::report;
use roost_proto::{Incarnation, Name, Reply, Status};
use tokio::sync::{mpsc, watch};

use super::runner::{self, Order, Sign};
use crate::{
    journal::{Journal, Seq, Start},
    reply::address::ReplyTo,
};

/// Further senders of the same command get only its final reply.
const MAX_WATCHERS: usize = 16;

pub(crate) enum News {
    Sign(Seq, Sign),
    /// Without a reply, the outcome is left to the journal's next start.
    Ended(Seq, Option<Reply>),
}

pub(crate) struct Running {
    orders: watch::Sender<Order>,
    /// The reply that says that it is running.
    pub(crate) notice: Reply,
    pub(crate) sender: (Name, Option<Incarnation>),
    /// Those who have asked for progress.
    pub(crate) watchers: Vec<ReplyTo>,
}

pub(crate) struct RunningActions {
    by_seq: HashMap<Seq, Running>,
    /// Bounded by the actions' output limits.
    tell: mpsc::UnboundedSender<News>,
    news: mpsc::UnboundedReceiver<News>,
}

impl RunningActions {
    pub(crate) fn new() -> Self {
        let (tell, news) = mpsc::unbounded_channel();
        Self {
            by_seq: HashMap::new(),
            tell,
            news,
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.by_seq.len()
    }

    pub(crate) fn get(&self, seq: Seq) -> Option<&Running> {
        self.by_seq.get(&seq)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Running> {
        self.by_seq.values()
    }

    /// False if it cannot be spawned. Its end is news in either case.
    pub(crate) fn start(&mut self, start: Start, journal: Journal) -> bool {
        let Start {
            seq,
            invocation,
            running: notice,
            sender,
            watchers,
        } = start;
        let spawned = runner::spawn(&invocation);
        let is_spawned = spawned.is_ok();
        let action = notice.action.as_deref().unwrap_or_default();
        tracing::info!(
            "running `{action}`, id {}",
            notice.id.as_deref().unwrap_or("none")
        );
        let (orders, ordered) = watch::channel(Order::Run);
        self.by_seq.insert(
            seq,
            Running {
                orders,
                notice,
                sender,
                watchers,
            },
        );
        let tell = self.tell.clone();
        tokio::spawn(async move {
            let reply = match spawned {
                Err(error) => Some(Reply::because(Status::Refused, report::line(&error))),
                Ok(child) => {
                    let noted = journal.note_process(seq, child.id().unwrap_or(0) as i32);
                    let followed = runner::follow(child, invocation, ordered, |sign| {
                        _ = tell.send(News::Sign(seq, sign))
                    });
                    let (reply, _) = tokio::join!(followed, noted);
                    reply
                }
            };
            _ = tell.send(News::Ended(seq, reply));
        });
        is_spawned
    }

    pub(crate) async fn next_news(&mut self) -> Option<News> {
        let news = self.news.recv().await?;
        if let News::Ended(seq, _) = &news {
            self.by_seq.remove(seq);
        }
        Some(news)
    }

    pub(crate) fn add_watcher(&mut self, seq: Seq, watcher: ReplyTo) {
        if let Some(Running { watchers, .. }) = self.by_seq.get_mut(&seq)
            && !watchers.contains(&watcher)
            && watchers.len() < MAX_WATCHERS
        {
            watchers.push(watcher);
        }
    }

    pub(crate) fn cancel(&self, seq: Seq) {
        if let Some(running) = self.get(seq) {
            running.orders.send_replace(Order::Cancel);
        }
    }

    /// A cancel stays in force.
    pub(crate) fn order_all(&self, order: Order) {
        for running in self
            .all()
            .filter(|running| *running.orders.borrow() != Order::Cancel)
        {
            running.orders.send_replace(order);
        }
    }
}
