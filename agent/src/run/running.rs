//! The actions that are running, and who watches each.

use std::{collections::HashMap, sync::Arc};

use roost_proto::{Incarnation, Name, Reply};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};

pub(crate) use super::follow::Sign;
use super::{
    follow::{Ending, Follower},
    outcome::Outcome,
    readers::Readers,
    runs::Runs,
};
use crate::{
    Config,
    errand::Errands,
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
    /// The next agent goes on with it as well as this one would.
    can_be_left: bool,
    /// The reply that says that it is running.
    pub(crate) notice: Reply,
    pub(crate) sender: (Name, Option<Incarnation>),
    /// Those who have asked for progress.
    pub(crate) watchers: Vec<ReplyTo>,
}

pub(crate) struct RunningActions {
    errands: Option<Errands>,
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
    pub(crate) fn new(runs: Runs, errands: Option<Errands>) -> Self {
        let (tell, signs) = mpsc::unbounded_channel();
        Self {
            errands,
            runs,
            by_seq: HashMap::new(),
            followers: JoinSet::new(),
            ended: Vec::new(),
            tell,
            signs,
        }
    }

    /// Whether each only waits for the box to go down, or moves a file.
    pub(crate) fn can_all_be_left(&self) -> bool {
        self.all().all(|running| running.can_be_left)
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

    pub(crate) fn start(&mut self, start: Start, config: Arc<Config>) {
        let Start {
            seq,
            work,
            running: notice,
            sender,
            watchers,
        } = start;
        let action = notice.action.as_deref().unwrap_or_default();
        let id = notice.id.as_deref().unwrap_or("none");
        let (is_new, is_cancelled) = match work {
            Work::Launch(_) => (true, false),
            Work::Adopt { is_cancelled, .. } => (false, is_cancelled),
            Work::Errand {
                is_resumed,
                is_cancelled,
                ..
            } => (!is_resumed, is_cancelled),
        };
        tracing::info!(
            "{} `{action}`, id {id}",
            if is_new { "running" } else { "taking over" }
        );
        let can_be_left = matches!(work, Work::Errand { .. });
        let (cancel, cancelled) = watch::channel(is_cancelled);
        let tell = self.tell.clone();
        let (questions, readers) =
            Readers::new(self.errands.as_ref().map(|it| it.awaited.client().clone()));
        let follower = Follower {
            readers,
            config,
            errands: self
                .errands
                .clone()
                .zip(notice.id.clone())
                .map(|(errands, id)| (errands, sender.0.clone(), id)),
            runs: self.runs.clone(),
            seq,
            cancel: cancelled,
            tell: move |sign| _ = tell.send((seq, sign)),
        };
        self.followers
            .spawn(async move { (seq, follower.work(work).await) });
        let running = Running {
            questions,
            cancel,
            has_started: false,
            can_be_left,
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
                    running.has_started |= !matches!(sign, Sign::Moved { .. });
                    running.can_be_left |= matches!(sign, Sign::Rebooting);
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
