//! The way to the recorder, and knowing that it has all that the broker has accepted.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use roost_client::{Incoming, Message};
use roost_proto::needs;
use tokio::sync::{mpsc, oneshot, watch};

use crate::link::{Link, Unavailable, WINDOW};

/// After this, the history counts as behind.
const PATIENCE: Duration = Duration::from_secs(5);

#[expect(clippy::large_enum_variant, reason = "nearly all are messages")]
pub(crate) enum Work {
    Message(Incoming),
    /// To be answered once all before it has been recorded.
    Flush(oneshot::Sender<()>),
}

#[derive(Clone)]
pub(crate) struct RecorderInbox(mpsc::Sender<Work>);

pub(crate) fn recorder_channel() -> (RecorderInbox, mpsc::Receiver<Work>) {
    // Several windows, since those of earlier connections may still be waiting for a disk that has failed.
    let (sender, receiver) = mpsc::channel(16 * usize::from(WINDOW));
    (RecorderInbox(sender), receiver)
}

impl RecorderInbox {
    /// False if it is full.
    pub(crate) fn offer(&self, incoming: Incoming) -> bool {
        self.0.try_send(Work::Message(incoming)).is_ok()
    }

    async fn flush(&self) -> Option<()> {
        let (done, flushed) = oneshot::channel();
        self.0.send(Work::Flush(done)).await.ok()?;
        flushed.await.ok()
    }
}

pub(super) struct CatchUp {
    link: Link,
    recorder: RecorderInbox,
    /// Tells this process's markers from those that an earlier one left in the queue.
    instance: String,
    markers_sent: AtomicU64,
    markers_seen: watch::Sender<u64>,
}

impl CatchUp {
    pub(super) fn new(link: Link, recorder: RecorderInbox) -> Self {
        Self {
            link,
            recorder,
            instance: roost_proto::random_id(),
            markers_sent: AtomicU64::new(0),
            markers_seen: watch::Sender::new(0),
        }
    }

    /// Returns once the history has all that the broker had accepted before the call.
    pub(super) async fn wait(&self) -> Result<(), Unavailable> {
        let wait = async {
            let Some(broker) = self.link.own_broker() else {
                return self.send_marker().await;
            };
            broker.delivered().await.ok()?;
            // A reply at QoS 0 is in no queue of the broker's.
            self.recorder.flush().await
        };
        match tokio::time::timeout(PATIENCE, wait).await {
            Ok(Some(())) => Ok(()),
            _ => Err(Unavailable("the job history is behind the broker")),
        }
    }

    /// Another broker cannot be asked, so a message of this service's own is sent through its queue.
    async fn send_marker(&self) -> Option<()> {
        let marker = self.markers_sent.fetch_add(1, Ordering::Relaxed) + 1;
        let message = Message::new(needs::sync_topic(), format!("{} {marker}", self.instance));
        self.link
            .client()
            .publish(Message {
                expiry: Some(PATIENCE),
                ..message
            })
            .await
            .ok()?;
        self.markers_seen
            .subscribe()
            .wait_for(|seen| *seen >= marker)
            .await
            .ok()?;
        Some(())
    }

    pub(super) fn on_marker(&self, payload: &[u8]) {
        let own = str::from_utf8(payload)
            .ok()
            .and_then(|text| text.strip_prefix(&self.instance));
        if let Some(marker) = own.and_then(|number| number.trim().parse::<u64>().ok()) {
            self.markers_seen
                .send_modify(|seen| *seen = marker.max(*seen));
        }
    }
}
