//! Making the history and the boxes agree on jobs that one of them has given up.
//!
//! A job that is past its deadline without a result is put to its box, which answers from its journal. A job that the
//! history has closed by itself is entered in that journal, so that no later copy can start it.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use roost_proto::{Name, Status, builtin::cancel_arg};

use crate::{
    history::{self, Untold},
    service::Service,
};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// The pause is this many times as long as a search took, so that a large backlog costs a fixed share of the time.
const PAUSE_FACTOR: u32 = 50;
const AT_ONCE: usize = 256;

impl Service {
    pub(crate) async fn keep_reconciling(self: Arc<Self>) {
        loop {
            let started = Instant::now();
            let journals = self.roster().live_journals(started);
            let untold = self.read(move |history| {
                let untold = history::untold(history, |agent| journals.contains_key(agent), AT_ONCE)?;
                Ok((untold, journals, started.elapsed()))
            });
            let mut pause = SHORTEST_PAUSE;
            if let Ok((untold, journals, took)) = untold.await {
                pause = (PAUSE_FACTOR * took).clamp(SHORTEST_PAUSE, 30 * SHORTEST_PAUSE);
                if let Err(error) = self.tell_boxes(untold, &journals).await {
                    tracing::debug!("cannot reconcile: {error:#}");
                }
            }
            tokio::time::sleep(pause).await;
        }
    }

    async fn tell_boxes(&self, untold: Vec<Untold>, journals: &BTreeMap<Name, String>) -> Result<()> {
        let tell = async |Untold { job, incarnation, is_ancient }| {
            let agent = job.reply.agent.clone()?;
            if job.reply.id.is_none() {
                self.give_up(agent, job.number).await.ok()?;
                return None;
            }
            let question = match job.reply.status {
                status if status.is_final() => (cancel_arg::CLOSED, status),
                _ if is_ancient => (cancel_arg::OVERDUE, Status::Interrupted),
                _ => (cancel_arg::OVERDUE, Status::Expired),
            };
            let args =
                [(question.0, question.1.to_string()), (cancel_arg::JOURNAL, journals[&agent].clone())];
            self.send_cancel(&job, incarnation, args).await.ok().map(|()| job.number)
        };
        let told = futures_util::future::join_all(untold.into_iter().map(tell)).await;
        let told: Vec<u64> = told.into_iter().flatten().collect();
        if !told.is_empty() {
            self.commit(move |history| told.into_iter().try_for_each(|number| history.note_box_told(number)))
                .await?;
        }
        Ok(())
    }

    async fn give_up(&self, agent: Name, number: u64) -> Result<()> {
        let reason = "its box has not reported on it, and without an id it cannot be asked";
        self.apply(
            self.commit(move |history| history.interrupt(&agent, reason, |job, _, _| job == number)).await?,
        );
        Ok(())
    }
}
