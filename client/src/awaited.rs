//! Live requests that wait for their answers, for a program that reads its own events.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use bytes::Bytes;
use tokio::sync::oneshot;

use crate::{Client, Message};

/// Clones share them.
#[derive(Clone, Debug)]
pub struct Awaited {
    client: Client,
    by_correlation: Arc<Mutex<HashMap<Bytes, oneshot::Sender<Message>>>>,
}

impl Awaited {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            by_correlation: Arc::default(),
        }
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Bytes, oneshot::Sender<Message>>> {
        self.by_correlation.lock().expect("not poisoned")
    }

    /// Asks once. `None` if no answer comes [within](Client::within) that time.
    pub async fn ask(&self, request: Message, patience: Duration) -> Option<Message> {
        let correlation = Bytes::from(roost_proto::random_id());
        let (answer, answered) = oneshot::channel();
        self.lock().retain(|_, answer| !answer.is_closed());
        self.lock().insert(correlation.clone(), answer);
        let request = Message {
            correlation: Some(correlation),
            ..request
        };
        self.client.announce(request.live());
        // Otherwise a lost request would count as one that is still crossing a slow link.
        drop(self.client.flush());
        self.client.within(patience, answered).await?.ok()
    }

    /// False if nobody waits for it.
    pub fn deliver(&self, message: &Message) -> bool {
        let answer = message
            .correlation
            .as_ref()
            .and_then(|it| self.lock().remove(it));
        answer.is_some_and(|answer| answer.send(message.clone()).is_ok())
    }
}
