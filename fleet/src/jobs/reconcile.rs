//! Making the history and the boxes agree on jobs that one of them has given up.
//!
//! A job that is past its deadline without a result is put to its box, which answers from its journal. A job that the
//! history has closed by itself is entered in that journal, so that no later copy can start it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::future::join_all;
use roost_proto::{JobNumber, Name, Status, builtin::cancel_arg};

use super::{
    entry::Report,
    journals::{number_in, numbered_id},
    ledger::Jobs,
    query::{self, Untold},
    record, rows,
};
use crate::{
    boxes::Boxes,
    store::{Store, Tx},
};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The pause is this many times as long as a search took, so that a large backlog costs a fixed share of the time.
const PAUSE_FACTOR: u32 = 50;
const AT_ONCE: usize = 256;

/// A box that is up with the journal that the history knows.
#[derive(Clone, Default)]
struct Listener {
    journal: String,
    instance: Option<String>,
    /// The jobs that this start of its agent has been asked about. One that does not know the question is asked again
    /// after its next start, which may be an upgrade.
    asked: BTreeSet<JobNumber>,
}

pub(crate) struct Reconciler {
    store: Store,
    boxes: Arc<Boxes>,
    jobs: Arc<Jobs>,
    listeners: BTreeMap<Name, Listener>,
}

impl Reconciler {
    pub(crate) fn new(store: Store, boxes: Arc<Boxes>, jobs: Arc<Jobs>) -> Self {
        Self {
            store,
            boxes,
            jobs,
            listeners: BTreeMap::new(),
        }
    }

    pub(crate) async fn run(mut self) {
        loop {
            let started = Instant::now();
            self.update_listeners(started);
            let untold = self.find_untold().await;
            let pause = (PAUSE_FACTOR * started.elapsed()).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            match untold {
                Ok(untold) => self.ask_boxes(untold).await,
                Err(error) => tracing::debug!("cannot reconcile: {error:#}"),
            }
            tokio::time::sleep(pause).await;
        }
    }

    fn update_listeners(&mut self, now: Instant) {
        let mut old = std::mem::take(&mut self.listeners);
        for (name, member) in self.boxes.roster().iter() {
            let Some((journal, instance)) = member.live_journal(now) else {
                continue;
            };
            let same = old.remove(name).filter(|known| known.instance == instance);
            self.listeners.insert(
                name.clone(),
                Listener {
                    journal,
                    instance,
                    ..same.unwrap_or_default()
                },
            );
        }
    }

    async fn find_untold(&mut self) -> Result<Vec<Untold>> {
        let old: BTreeMap<_, _> = self
            .listeners
            .iter()
            .map(|(name, it)| (name.clone(), it.asked.clone()))
            .collect();
        let search = move |tx: Tx<'_>| {
            let mut still_asked = BTreeSet::new();
            let is_to_ask = |agent: &str, number| match old.get(agent) {
                Some(asked) if asked.contains(&number) => {
                    still_asked.insert(number);
                    false
                }
                listener => listener.is_some(),
            };
            let untold = query::untold(tx, is_to_ask, AT_ONCE)?;
            Ok((untold, still_asked))
        };
        let (untold, still_asked) = self.store.read(search).await?;
        // A search that has stopped at its limit has not seen all that is still unanswered.
        if untold.len() < AT_ONCE {
            for listener in self.listeners.values_mut() {
                listener.asked.retain(|number| still_asked.contains(number));
            }
        }
        Ok(untold)
    }

    async fn ask_boxes(&mut self, untold: Vec<Untold>) {
        let asked = join_all(untold.into_iter().map(|untold| self.ask_box(untold))).await;
        for (agent, number) in asked.into_iter().flatten() {
            self.listeners
                .entry(agent)
                .or_default()
                .asked
                .insert(number);
        }
    }

    /// Gives the box and the job's number, if the broker has taken the question.
    async fn ask_box(
        &self,
        Untold {
            job,
            incarnation,
            is_ancient,
        }: Untold,
    ) -> Option<(Name, JobNumber)> {
        let agent = job.reply.agent.clone()?;
        let number = job.number;
        if job.reply.id.is_none() {
            let reason = "its box has not reported on it, and without an id it cannot be asked";
            _ = self
                .jobs
                .change(move |tx| {
                    record::interrupt(tx, &agent, reason, |open| open.number == number)
                })
                .await;
            return None;
        }
        let (question, status) = match job.reply.status {
            status if status.is_final() => (cancel_arg::CLOSED, status),
            _ if is_ancient => (cancel_arg::OVERDUE, Status::Interrupted),
            _ => (cancel_arg::OVERDUE, Status::Expired),
        };
        let args = [
            (question, status.to_string()),
            (
                cancel_arg::JOURNAL,
                self.listeners.get(&agent)?.journal.clone(),
            ),
        ];
        self.jobs
            .send_cancel(numbered_id(number), &job, incarnation, args)
            .await
            .ok()?;
        Some((agent, number))
    }
}

/// Notes the jobs that their boxes' journals now have. A box that had finished one sends its result instead.
pub(super) async fn on_answers(store: &Store, jobs: &Jobs, answers: Vec<Report>) -> Result<()> {
    let understood = answers
        .into_iter()
        .filter(|answer| answer.reply.status == Status::Ok);
    let told: Vec<_> = understood
        .filter_map(|answer| Some((number_in(&answer.reply)?, answer)))
        .collect();
    if told.is_empty() {
        return Ok(());
    }
    let note = move |tx: Tx<'_>| {
        let mut now_known = Vec::new();
        for (number, answer) in told {
            if rows::note_box_told(tx.db, number, &answer.agent)? {
                now_known.push(query::by_number(tx, number)?);
            }
        }
        Ok(now_known)
    };
    for job in store.commit(note).await? {
        jobs.unbar(&job);
    }
    Ok(())
}
