//! Takes commands, replies and notices from the session into the history, and acknowledges them once they are there.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::Result;
use roost_client::{Incoming, Message};
use roost_host::report;
use roost_proto::{
    Blob, DEFAULT_TTL, Encoding, MAX_TTL, Reply, Request, Route, Topic, builtin, time::now_ms, topic,
};
use tokio::sync::mpsc;

use crate::{
    history::{self, Caller, Change, Entry, Sighting},
    runs,
    service::{Service, WINDOW},
};

/// Longer Correlation Data is not kept, so the fleet service's own word on such a job comes without it.
const MAX_CORRELATION_BYTES: usize = 1_024;

fn sighting(route: Route, message: &Message) -> Sighting {
    let correlation = message.correlation.as_ref().filter(|data| data.len() <= MAX_CORRELATION_BYTES);
    Sighting {
        request: Request::read(&route.action, message.encoding(), &message.payload),
        route,
        deadline: now_ms() + message.expiry.unwrap_or(DEFAULT_TTL).min(MAX_TTL).as_millis() as i64,
        copy: message.user_property(topic::COPY_PROPERTY).filter(|copy| copy.len() < 24).map(Into::into),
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
            for Incoming { message, .. } in &batch {
                match Topic::parse(&message.topic) {
                    Some(Topic::Command(route)) if !route.sender.is_fleet() => {
                        entries.push(Entry::Command(sighting(route, message)))
                    }
                    Some(Topic::Dropped(why, route)) if !route.sender.is_fleet() && self.broker.is_some() => {
                        let reason =
                            message.user_properties.last().filter(|(key, _)| key == topic::REASON_PROPERTY);
                        entries.push(Entry::Dropped(
                            sighting(route, message),
                            why,
                            reason.map(|(_, reason)| reason.clone()),
                        ));
                    }
                    Some(Topic::Reply { sender, agent }) if !agent.is_fleet() => {
                        match message.encoding().decode::<Reply>(&message.payload) {
                            Ok(reply) if !sender.is_fleet() => {
                                entries.push(Entry::Reply { sender, agent, reply })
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
            let record_all = move |db: &rusqlite::Connection| {
                entries
                    .iter()
                    .filter_map(|entry| history::record(db, entry).transpose())
                    .collect::<Result<Vec<_>>>()
            };
            let outcome = self.db.commit(record_all).await.map_err(|error| report::line(&error));
            let known = std::mem::replace(
                &mut *self.problem.lock().expect("not poisoned"),
                outcome.as_ref().err().cloned(),
            );
            match outcome {
                Ok(changes) => return self.apply(changes),
                Err(problem) if known.is_none() => {
                    tracing::error!("the job history is falling behind: {problem}")
                }
                Err(_) => {}
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Passes on what a commit of the history has changed.
    pub(crate) fn apply(&self, changes: impl IntoIterator<Item = Change>) {
        self.history_version.fetch_add(1, Ordering::Relaxed);
        let mut roster = self.roster();
        for Change { agent, opened, finished, tell } in changes {
            if let (Some(job), Some(Caller { cbor, correlation })) = (&finished, tell) {
                let (topic, encoding) = (
                    Topic::reply(&job.sender, &roost_proto::Name::fleet()),
                    if cbor { Encoding::Cbor } else { Encoding::Json },
                );
                let message = Message {
                    correlation: correlation.map(|data| data.0.into()),
                    ..Message::encoded(topic, encoding, &job.reply)
                };
                // A sender that misses this finds the same in the history.
                drop(self.client.publish(message));
            }
            roster.count_jobs(&agent, opened, finished);
        }
    }

    pub(crate) async fn prune_history(&self) -> Result<()> {
        let retention = self.retention;
        while let Some(open) = self.db.call(move |db| history::prune(db, retention)).await? {
            self.apply(open.into_iter().map(|agent| Change {
                agent,
                opened: -1,
                finished: None,
                tell: None,
            }));
        }
        self.db.call(move |db| runs::prune(db, retention)).await
    }
}
