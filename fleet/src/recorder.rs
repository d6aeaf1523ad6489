//! Takes commands, replies and notices from the session into the history, and acknowledges them once they are there.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::Result;
use roost_client::{Incoming, Message};
use roost_host::report;
use roost_proto::{Blob, Encoding, Reply, Request, Route, Topic, builtin, property};
use roost_store::clock::Now;
use tokio::sync::mpsc;

use crate::{
    history::{Caller, Change, Copy, Entry, History, Pruner, Report, Sighting},
    runs,
    service::{Service, WINDOW},
};

/// Longer Correlation Data is not kept, so the fleet service's own word on such a job comes without it.
const MAX_CORRELATION_BYTES: usize = 1_024;

fn sighting(route: Route, message: &Message, now: &Now) -> Sighting {
    let copy = message.user_property(property::COPY).filter(|copy| copy.parse::<i64>().is_ok());
    let correlation = message.correlation.as_ref().filter(|data| data.len() <= MAX_CORRELATION_BYTES);
    Sighting {
        request: Request::read(&route.action, message.encoding(), &message.payload),
        route,
        incarnation: message.incarnation(),
        is_fresh: message.user_property(property::FRESH).is_some(),
        deadline: now.after(message.ttl().left()),
        copy: copy.map_or(Copy::Untracked, |key| Copy::Queued(key.into())),
        caller: Caller {
            cbor: message.encoding() == Encoding::Cbor,
            correlation: correlation.map(|data| Blob(data.to_vec())),
        },
    }
}

impl Service {
    pub(crate) async fn record(self: Arc<Self>, mut inbox: mpsc::Receiver<Incoming>) {
        let mut batch = Vec::new();
        while inbox.recv_many(&mut batch, WINDOW.into()).await > 0 {
            let (mut entries, mut infos, mut markers) = (Vec::new(), Vec::new(), Vec::new());
            let now = self.now();
            for Incoming { message, .. } in &batch {
                match Topic::parse(&message.topic) {
                    Some(Topic::Command(route)) if !route.sender.is_fleet() => {
                        entries.push(Entry::Command(sighting(route, message, &now)))
                    }
                    Some(Topic::Dropped(why, route)) if !route.sender.is_fleet() && self.broker.is_some() => {
                        let reason =
                            message.user_properties.last().filter(|(key, _)| key == property::REASON);
                        entries.push(Entry::Dropped(
                            sighting(route, message, &now),
                            why,
                            reason.map(|(_, reason)| reason.clone()),
                        ));
                    }
                    Some(Topic::Reply { sender, agent }) if !agent.is_fleet() => {
                        // A box tells the fleet service itself that a command runs, where its sender has not asked.
                        let named = message.user_property(property::SENDER).filter(|_| sender.is_fleet());
                        let sender = named.and_then(roost_proto::Name::exact).unwrap_or(sender);
                        let incarnation = match named {
                            Some(_) => {
                                message.user_property(property::SENDERS_LOGIN).and_then(|it| it.parse().ok())
                            }
                            None => message.incarnation(),
                        };
                        match message.encoding().decode::<Reply>(&message.payload) {
                            Ok(reply) if !sender.is_fleet() => {
                                entries.push(Entry::Reply(Report { sender, incarnation, agent, reply }))
                            }
                            Ok(reply) if reply.action.as_deref() == Some(builtin::INFO) => {
                                infos.push((agent, reply))
                            }
                            _ => {}
                        }
                    }
                    Some(Topic::Request { sender, .. }) if sender.is_fleet() => {
                        markers.push(&message.payload)
                    }
                    _ => {}
                }
            }
            if !entries.is_empty() {
                self.commit_entries(entries.into()).await;
            }
            for (agent, reply) in infos {
                self.on_info(&agent, &reply)
                    .await
                    .unwrap_or_else(|error| tracing::debug!("no info from {agent}: {error:#}"));
            }
            markers.into_iter().for_each(|marker| self.on_marker(marker));
            batch.drain(..).for_each(|incoming| _ = incoming.acknowledged());
        }
    }

    /// Tries until it works. Meanwhile the broker keeps what is unacknowledged, and refuses commands once that queue is full.
    async fn commit_entries(&self, entries: Arc<[Entry]>) {
        loop {
            let entries = entries.clone();
            let record_all = move |history: History<'_>| {
                entries
                    .iter()
                    .filter_map(|entry| history.record(entry).transpose())
                    .collect::<Result<Vec<_>>>()
            };
            let outcome = self.commit(record_all).await.map_err(|error| report::line(&error));
            let known = std::mem::replace(
                &mut *self.problem.lock().expect("not poisoned"),
                outcome.as_ref().err().cloned(),
            );
            match outcome {
                Ok(changes) => {
                    self.withdraw_late_copies(&changes).await;
                    return self.apply(changes);
                }
                Err(problem) if known.is_none() => {
                    tracing::error!("the job history is falling behind: {problem}")
                }
                Err(_) => {}
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn withdraw_late_copies(&self, changes: &[Change]) {
        let Some(broker) = &self.broker else { return };
        for Change { agent, finished, .. } in changes.iter().filter(|change| change.withdraw) {
            if let Some(job) = finished
                && let Some(id) = &job.reply.id
            {
                _ = broker.withdraw(agent.clone(), job.sender.clone(), id.clone()).await;
            }
        }
    }

    /// Passes on what a commit of the history has changed.
    pub(crate) fn apply(&self, changes: impl IntoIterator<Item = Change>) {
        self.history_version.fetch_add(1, Ordering::Relaxed);
        let mut roster = self.roster();
        for Change { agent, before, after, finished, tell, withdraw } in changes {
            if let (Some(job), Some((Caller { cbor, correlation }, incarnation))) = (&finished, tell) {
                let (topic, encoding) = (
                    Topic::reply(&job.sender, &roost_proto::Name::fleet()),
                    if cbor { Encoding::Cbor } else { Encoding::Json },
                );
                let message = Message {
                    correlation: correlation.map(|data| data.0.into()),
                    ..Message::encoded(topic, encoding, &job.reply)
                };
                // A sender that misses this finds the same in the history.
                drop(self.client.publish(message.with_property(property::LOGIN, incarnation)));
            }
            roster.count_job(&agent, before, after, finished.filter(|_| !withdraw));
        }
    }

    pub(crate) async fn prune_history(&self, pruner: &mut Pruner) -> Result<()> {
        let retention = self.retention;
        loop {
            let mut next = *pruner;
            let has_pruned;
            (has_pruned, *pruner) =
                self.commit(move |history| Ok((next.pass(history, retention)?, next))).await?;
            if !has_pruned {
                return self.commit(move |history| runs::prune(history, retention)).await;
            }
            self.apply([]);
        }
    }
}
