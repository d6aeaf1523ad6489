//! The actions that are running, and who watches each.

use std::collections::HashMap;

use roost_client::Client;
use roost_proto::{Incarnation, Name, Reply};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};

pub(crate) use super::follow::Sign;
use super::{
    follow::{Ending, Follower},
    launch::Runners,
    outcome::Outcome,
    readers::Readers,
    runs::Runs,
};
use crate::{
    intake::question::Question,
    journal::{Seq, Start, Work},
    reply::address::ReplyTo,
    runner::wire::Channel,
};

/// Further senders of the same command get only its final reply.
const MAX_WATCHERS: usize = 16;

pub(crate) enum News {
    Sign(Seq, Sign),
    Ended(Seq, Box<Outcome>),
}

pub(crate) struct Running {
    cancel: watch::Sender<bool>,
    questions: mpsc::Sender<Question>,
    pub(crate) has_started: bool,
    is_rebooting: bool,
    /// The reply that says that it is running.
    pub(crate) notice: Reply,
    pub(crate) sender: (Name, Option<Incarnation>),
    /// Those who have asked for progress.
    pub(crate) watchers: Vec<ReplyTo>,
}

pub(crate) struct RunningActions {
    client: Option<Client>,
    runs: Runs,
    by_seq: HashMap<Seq, Running>,
    followers: JoinSet<(Seq, Ending)>,
    /// Those whose outcome the journal has yet to store, with their runners.
    ended: Vec<(Seq, Option<Channel>)>,
    /// Each follower bounds what it has in it.
    tell: mpsc::UnboundedSender<(Seq, Sign)>,
    signs: mpsc::UnboundedReceiver<(Seq, Sign)>,
}

impl RunningActions {
    pub(crate) fn new(runs: Runs, client: Option<Client>) -> Self {
        let (tell, signs) = mpsc::unbounded_channel();
        Self {
            client,
            runs,
            by_seq: HashMap::new(),
            followers: JoinSet::new(),
            ended: Vec::new(),
            tell,
            signs,
        }
    }

    /// Whether each only waits for the box to go down.
    pub(crate) fn are_all_rebooting(&self) -> bool {
        self.all().all(|running| running.is_rebooting)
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

    pub(crate) fn start(&mut self, start: Start, runners: Runners) {
        let Start {
            seq,
            work,
            running: notice,
            sender,
            watchers,
        } = start;
        let action = notice.action.as_deref().unwrap_or_default();
        let id = notice.id.as_deref().unwrap_or("none");
        let (cancel, cancelled) = watch::channel(false);
        let tell = self.tell.clone();
        let (questions, readers) = Readers::new(self.client.clone());
        let follower = Follower {
            readers,
            runs: self.runs.clone(),
            seq,
            cancel: cancelled,
            tell: move |sign| _ = tell.send((seq, sign)),
        };
        match work {
            Work::Launch(launch) => {
                tracing::info!("running `{action}`, id {id}");

                self.followers
                    .spawn(async move { (seq, follower.launch(runners, *launch).await) });
            }
            Work::Adopt {
                origin,
                is_cancelled,
            } => {
                tracing::info!("taking over `{action}`, id {id}");
                cancel.send_replace(is_cancelled);
                self.followers
                    .spawn(async move { (seq, follower.follow(None, origin).await) });
            }
        }
        let running = Running {
            questions,
            cancel,
            has_started: false,
            is_rebooting: false,
            notice,
            sender,
            watchers,
        };
        self.by_seq.insert(seq, running);
    }

    pub(crate) async fn next_news(&mut self) -> Option<News> {
        tokio::select! {
            biased;
            Some((seq, sign)) = self.signs.recv() => {
                if let Some(running) = self.by_seq.get_mut(&seq) {
                    // Each sign says so.
                    running.has_started = true;
                    running.is_rebooting |= matches!(sign, Sign::Rebooting);
                }
                Some(News::Sign(seq, sign))
            }
            Some(joined) = self.followers.join_next() => {
                let (seq, (outcome, channel)) = joined.expect("a follower does not panic");
                self.by_seq.remove(&seq);
                self.ended.push((seq, channel));
                Some(News::Ended(seq, outcome.into()))
            }
        }
    }

    /// The journal has all outcomes so far. One that it has started again has a new record, which stays.
    pub(crate) fn release_ended(&mut self) {
        for (seq, _channel) in self.ended.drain(..) {
            if !self.by_seq.contains_key(&seq) {
                self.runs.remove(seq);
            }
        }
    }

    /// What an earlier agent has left of commands that are not open.
    pub(crate) fn clear_leftovers(&self) {
        let open: Vec<_> = self.by_seq.keys().copied().collect();
        self.runs.remove_all_but(&open);
    }

    pub(crate) fn add_watcher(&mut self, seq: Seq, watcher: ReplyTo) {
        if let Some(Running { watchers, .. }) = self.by_seq.get_mut(&seq)
            && !watchers.contains(&watcher)
            && watchers.len() < MAX_WATCHERS
        {
            watchers.push(watcher);
        }
    }

    /// One about a command that is not running gets no answer.
    pub(crate) fn ask(&self, question: Question) {
        if let Some(running) = self
            .all()
            .find(|it| question.is_about(&it.notice, &it.sender))
        {
            _ = running.questions.try_send(question);
        }
    }

    pub(crate) fn cancel(&self, seq: Seq) {
        if let Some(running) = self.get(seq) {
            running.cancel.send_replace(true);
        }
    }
}
