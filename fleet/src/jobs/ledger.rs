//! The history as the rest of the service sees it. Each change is committed, and then passed on.

use std::{
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use roost_proto::{
    Args, CommandId, Incarnation, JOURNAL_SHARE, JobNumber, MAX_TTL, Name, Status,
    builtin::{self, cancel_arg},
    property,
    verbs::{Job, Page},
};
use roost_share::Limit;

use super::{
    cancels::RecentCancels,
    catch_up::{CatchUp, RecorderInbox},
    entry::Report,
    files::{self, OpenJob},
    prune::{HISTORY, Pass, Pruner},
    query::{self, Search},
    record::{self, Change, News},
    rows, runs,
    standing::Event,
};
use crate::{
    boxes::Boxes,
    broker::{Broker, KnownCommand},
    link::{Link, Unavailable, own_command},
    store::{Store, Tx},
};

const JOURNAL: Limit = Limit {
    resource: "journal",
    effect: "a box refuses its commands",
};

/// An open job that has just been left to its box.
pub(crate) struct Marked {
    pub(crate) is_cancel_asked: bool,
    /// Of its sender.
    pub(crate) incarnation: Option<Incarnation>,
}

pub(crate) struct Jobs {
    link: Link,
    store: Store,
    boxes: Arc<Boxes>,
    catch_up: CatchUp,
    /// Grows whenever the history changes.
    version: AtomicU64,
    /// Whether the recorder's last commit has failed.
    is_failing: AtomicBool,
    cancels: Mutex<RecentCancels>,
}

impl Jobs {
    pub(crate) async fn load(
        link: Link,
        store: Store,
        boxes: Arc<Boxes>,
        recorder: RecorderInbox,
    ) -> Result<Self> {
        for (agent, open, running) in store.read(query::open_counts).await? {
            boxes.roster().set_job_counts(&agent, open, running);
        }
        let catch_up = CatchUp::new(link.clone(), recorder);
        let jobs = Self {
            link,
            store,
            boxes,
            catch_up,
            version: AtomicU64::new(0),
            is_failing: AtomicBool::new(false),
            cancels: Mutex::default(),
        };
        for (job, age) in jobs.store.read(query::closed_and_untold).await? {
            jobs.bar(&job, MAX_TTL.saturating_sub(age));
        }
        Ok(jobs)
    }

    pub(crate) fn version(&self) -> u64 {
        self.version.load(Ordering::Relaxed)
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.is_failing.load(Ordering::Relaxed)
    }

    /// Gives whether it was failing before.
    pub(super) fn set_failing(&self, is_failing: bool) -> bool {
        self.is_failing.swap(is_failing, Ordering::Relaxed)
    }

    /// Returns once the history has all that the broker had accepted before the call.
    pub(crate) async fn catch_up(&self) -> Result<(), Unavailable> {
        self.catch_up.wait().await
    }

    pub(super) fn on_marker(&self, payload: &[u8]) {
        self.catch_up.on_marker(payload);
    }

    /// Newest first.
    pub(crate) async fn search(&self, search: Search) -> Result<Page<Job, JobNumber>> {
        self.store.read(move |tx| query::search(tx, &search)).await
    }

    /// The one id that is, or starts with, what was typed: among one sender's jobs, or all.
    pub(crate) async fn resolve_id(
        &self,
        sender: Option<Name>,
        typed: String,
    ) -> Result<CommandId> {
        self.store
            .read(move |tx| query::resolve_id(tx.db, sender.as_ref(), &typed))
            .await
    }

    /// Oldest first.
    pub(crate) async fn queued_after(&self, number: JobNumber) -> Result<Page<Job, JobNumber>> {
        self.store
            .read(move |tx| query::queued_after(tx, number))
            .await
    }

    pub(super) async fn last_number(&self) -> Result<JobNumber> {
        self.store.read(query::last_number).await
    }

    pub(crate) async fn open_with_files(&self) -> Result<Vec<OpenJob>> {
        self.store.read(|tx| files::all(tx.db)).await
    }

    pub(crate) async fn open_with_id(
        &self,
        agent: Name,
        sender: Name,
        id: CommandId,
    ) -> Result<Vec<OpenJob>> {
        self.store
            .read(move |tx| files::with_id(tx.db, &agent, &sender, &id))
            .await
    }

    pub(crate) async fn login_of_sender(&self, number: JobNumber) -> Result<Option<Incarnation>> {
        self.store
            .read(move |tx| Ok(rows::sender_of(tx.db, number)?.1))
            .await
    }

    /// From now on only their boxes can say what has become of these jobs. `None` for each that is over.
    pub(crate) async fn mark_packed(&self, numbers: Vec<JobNumber>) -> Result<Vec<Option<Marked>>> {
        self.mark(numbers, Event::Untracked).await
    }

    /// The same for jobs whose boxes are about to be asked to cancel them.
    pub(crate) async fn mark_cancel_asked(
        &self,
        numbers: Vec<JobNumber>,
    ) -> Result<Vec<Option<Marked>>> {
        self.mark(numbers, Event::CancelAsked).await
    }

    async fn mark(&self, numbers: Vec<JobNumber>, event: Event) -> Result<Vec<Option<Marked>>> {
        let mark = move |tx: Tx<'_>, number| {
            let Some(standing) = record::mark(tx, number, event)? else {
                return Ok(None);
            };
            let (_, incarnation) = rows::sender_of(tx.db, number)?;
            Ok(Some(Marked {
                is_cancel_asked: standing.is_cancel_asked(),
                incarnation,
            }))
        };
        self.store
            .commit(move |tx| numbers.into_iter().map(|number| mark(tx, number)).collect())
            .await
    }

    pub(crate) async fn record_carried(&self, report: Report) -> Result<()> {
        self.change(move |tx| Ok(Vec::from_iter(record::record_carried(tx, &report)?)))
            .await
    }

    /// Closes what a removed login's box has left open, and keeps its jobs from a successor.
    pub(crate) async fn forget_login(&self, name: Name) -> Result<()> {
        // The notices of its unsent commands come first. What is open after them, or without them, may have reached the box.
        _ = self.catch_up().await;
        let reason = "its box was removed before it reported; a box that is out of reach does not learn of that";
        let login = name.clone();
        let forgotten = self.change(move |tx| {
            let changes = record::interrupt(tx, &login, reason, |_| true)?;
            rows::orphan(tx.db, &login)?;
            runs::forget(tx.db, &login)?;
            Ok(changes)
        });
        let outcome = forgotten.await;
        if let Some(broker) = self.link.own_broker() {
            broker.unbar_login(&name);
        }
        outcome
    }

    /// Has the broker keep from a box's new name what it keeps from the old.
    pub(crate) async fn bar_under_new_name(&self, old: &Name, new: &Name) -> Result<()> {
        for (mut job, age) in self.store.read(query::closed_and_untold).await? {
            if job.reply.agent.as_ref() == Some(old) {
                job.reply.agent = Some(new.clone());
                self.bar(&job, MAX_TTL.saturating_sub(age));
            }
        }
        Ok(())
    }

    pub(crate) async fn prune(&self, pruner: &mut Pruner) -> Result<()> {
        loop {
            let mut next = pruner.clone();
            let (pass, next) = self
                .store
                .commit(move |tx| Ok((next.pass(tx)?, next)))
                .await?;
            *pruner = next;
            match pass {
                Pass::Nothing => return Ok(()),
                Pass::Pruned => {}
                Pass::CutShort(sender) => {
                    self.link.note_excess(&sender, HISTORY, &self.store.now())
                }
            }
            self.version.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub(crate) fn recent_cancels(&self) -> MutexGuard<'_, RecentCancels> {
        self.cancels.lock().expect("not poisoned")
    }

    /// Sends a job's box the built-in `cancel`, with these arguments beside those that name the job.
    pub(crate) async fn send_cancel(
        &self,
        id: CommandId,
        job: &Job,
        incarnation: Option<Incarnation>,
        more: impl IntoIterator<Item = (&'static str, String)>,
    ) -> Result<()> {
        let Some(command) = KnownCommand::of(job) else {
            return Ok(());
        };
        let named = [
            (cancel_arg::ID, command.id.to_string()),
            (cancel_arg::SENDER, command.sender.to_string()),
            (cancel_arg::ACTION, command.action.to_string()),
            (cancel_arg::DIGEST, command.digest.0),
        ];
        let args = Args(
            named
                .into_iter()
                .chain(more)
                .map(|(key, value)| (key.into(), value))
                .collect(),
        );
        let cancel = own_command(command.agent, builtin::CANCEL, id, args, MAX_TTL);
        let sent = self
            .link
            .client()
            .publish(cancel.with_property(property::SENDERS_LOGIN, incarnation))
            .await;
        sent.map_err(|error| error.explain())
            .context(Unavailable("the box cannot be asked"))?;
        Ok(())
    }

    /// Commits changes, and passes them on.
    pub(super) async fn change(
        &self,
        work: impl FnOnce(Tx<'_>) -> Result<Vec<Change>> + Send + 'static,
    ) -> Result<()> {
        let changes = self.store.commit(work).await?;
        self.version.fetch_add(1, Ordering::Relaxed);
        for change in changes {
            self.pass_on(change).await;
        }
        Ok(())
    }

    async fn pass_on(
        &self,
        Change {
            agent,
            before,
            after,
            news,
            tell,
        }: Change,
    ) {
        match &news {
            News::Closed(job) => self.bar(job, MAX_TTL),
            News::LateCopy(job) => self.withdraw(job).await,
            // A box that has given its own word needs nobody to keep a repeat from it.
            News::Reported(job) => self.unbar(job),
            News::StillOpen => {}
        }
        if let Some((job, (format, incarnation))) = news.job().zip(tell) {
            let message = format
                .message(&job.sender, &job.reply)
                .with_property(property::LOGIN, incarnation);
            // A sender that misses this finds the same in the history.
            drop(self.link.client().publish(message));
        }
        if let News::Reported(Job { sender, reply, .. }) = &news
            && reply
                .reason
                .as_ref()
                .is_some_and(|reason| reason.contains(JOURNAL_SHARE))
        {
            self.link.note_excess(sender, JOURNAL, &self.store.now());
        }
        let finished = match news {
            News::Reported(job) | News::Closed(job) => Some(job),
            News::LateCopy(_) | News::StillOpen => None,
        };
        self.boxes
            .roster()
            .count_job(&agent, before, after, finished);
    }

    /// Has the broker keep repeats of a closed job from its box, until that box knows better itself.
    fn bar(&self, job: &Job, lasts: Duration) {
        // A refusal by the broker leaves the id free.
        if job.reply.status != Status::Refused
            && !lasts.is_zero()
            && let Some((broker, command)) = self.at_own_broker(job)
        {
            broker.bar(command, lasts);
        }
    }

    pub(super) fn unbar(&self, job: &Job) {
        if let Some((broker, command)) = self.at_own_broker(job) {
            broker.unbar(command);
        }
    }

    fn at_own_broker(&self, job: &Job) -> Option<(&dyn Broker, KnownCommand)> {
        Some((self.link.own_broker()?, KnownCommand::of(job)?))
    }

    /// Takes a job's unsent copies out of the broker's queue.
    pub(crate) async fn withdraw(&self, job: &Job) {
        if let Some((broker, command)) = self.at_own_broker(job) {
            _ = broker.withdraw(command).await;
        }
    }
}
