//! Takes commands, replies and notices from the session into the history, and acknowledges them once they are there.

use std::{sync::Arc, time::Duration};

use roost_client::Message;
use roost_host::report;
use roost_proto::{Topic, builtin};
use tokio::sync::mpsc;

use super::{
    catch_up::Work,
    entry::{Entry, Report},
    journals,
    ledger::Jobs,
    reconcile, record,
};
use crate::{
    boxes::Boxes,
    link::{Link, WINDOW},
    store::{Store, Tx},
};

const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Recorder {
    link: Link,
    store: Store,
    boxes: Arc<Boxes>,
    jobs: Arc<Jobs>,
}

impl Recorder {
    pub(crate) fn new(link: Link, store: Store, boxes: Arc<Boxes>, jobs: Arc<Jobs>) -> Self {
        Self {
            link,
            store,
            boxes,
            jobs,
        }
    }

    pub(crate) async fn run(self, mut inbox: mpsc::Receiver<Work>) {
        let mut batch = Vec::new();
        while inbox.recv_many(&mut batch, WINDOW.into()).await > 0 {
            let messages = batch.iter().filter_map(|work| match work {
                Work::Message(incoming) => Some(&incoming.message),
                Work::Flush(_) => None,
            });
            self.record(messages.collect()).await;
            for work in batch.drain(..) {
                match work {
                    Work::Message(incoming) => _ = incoming.acknowledged(),
                    Work::Flush(done) => _ = done.send(()),
                }
            }
        }
    }

    async fn record(&self, messages: Vec<&Message>) {
        let now = self.store.now();
        let trusts_notices = self.link.own_broker().is_some();
        let mut entries = Vec::new();
        let mut own_answers = Vec::new();
        let mut markers = Vec::new();
        for message in messages {
            match Topic::parse(&message.topic) {
                Some(Topic::Request { sender, .. }) if sender.is_fleet() => {
                    markers.push(&message.payload)
                }
                Some(topic) => match Entry::read(topic, message, trusts_notices, &now) {
                    Some(Entry::Reply(report)) if report.sender.is_fleet() => {
                        own_answers.push(report)
                    }
                    entry => entries.extend(entry),
                },
                None => {}
            }
        }
        if !entries.is_empty() {
            self.commit(entries.into()).await;
        }
        self.take_own_answers(own_answers).await;
        for marker in markers {
            self.jobs.on_marker(marker);
        }
    }

    /// Tries until it works. Meanwhile the broker keeps what is unacknowledged, and refuses commands once that queue is full.
    async fn commit(&self, entries: Arc<[Entry]>) {
        loop {
            let entries = entries.clone();
            let record_all = move |tx: Tx<'_>| {
                entries
                    .iter()
                    .filter_map(|entry| record::record(tx, entry).transpose())
                    .collect()
            };
            let outcome = self.jobs.change(record_all).await;
            let was_failing = self.jobs.set_failing(outcome.is_err());
            match outcome {
                Ok(()) => return,
                Err(error) if !was_failing => {
                    tracing::error!(
                        "the job history is falling behind: {}",
                        report::line(&error)
                    )
                }
                Err(_) => {}
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// The replies to this service's own commands. A box whose answer is lost here is asked again, at the latest after its next start.
    async fn take_own_answers(&self, answers: Vec<Report>) {
        let is_info = |answer: &Report| answer.reply.action.as_deref() == Some(builtin::INFO);
        let (infos, others): (Vec<_>, Vec<_>) = answers.into_iter().partition(is_info);
        for Report { agent, reply, .. } in infos {
            if let Err(error) =
                journals::on_info(&self.link, &self.boxes, &self.jobs, &agent, &reply).await
            {
                tracing::debug!("no info from {agent}: {error:#}");
            }
        }
        if let Err(error) = reconcile::on_answers(&self.store, &self.jobs, others).await {
            tracing::debug!("cannot reconcile: {error:#}");
        }
    }
}
