//! Hands each message from the broker to the part that wants it.

use std::sync::Arc;

use roost_client::{Event, Events, Message, Profile};
use roost_host::report;
use roost_proto::{Heartbeat, Name, Topic, topic, verbs};
use tokio::sync::Semaphore;

use crate::{
    api,
    home_assistant::Announcer,
    jobs::{self, RecorderInbox},
    parts::Parts,
};

/// Requests past this many at once are refused.
const MAX_REQUESTS: usize = 4_096;
/// Past this many refusals on their way, further requests go unanswered.
const MAX_REFUSALS: usize = 16_384;

struct Inbox {
    parts: Arc<Parts>,
    announcer: Arc<Announcer>,
    requests: Arc<Semaphore>,
}

pub(crate) async fn listen(
    parts: Arc<Parts>,
    announcer: Arc<Announcer>,
    mut events: Events,
    recorder: RecorderInbox,
    profile: Profile,
) {
    let inbox = Inbox {
        parts,
        announcer,
        requests: Arc::new(Semaphore::new(MAX_REQUESTS + MAX_REFUSALS)),
    };
    let mut last_failure = None;
    while let Some(event) = events.next().await {
        match event {
            Event::Message(incoming) => {
                let is_history = inbox.dispatch(&incoming.message);
                // The recorder acknowledges everything, which keeps acknowledgements in their order.
                if (is_history || incoming.receipt.is_some()) && !recorder.offer(incoming) {
                    inbox.parts.link.client().reconnect();
                }
            }
            Event::Connected(connected) => {
                last_failure = None;
                connected.log();
                inbox.parts.boxes.roster().announce_all();
            }
            Event::Disconnected(failure) if last_failure.as_ref() != Some(&failure) => {
                last_failure = Some(failure.clone());
                tracing::warn!(
                    "fleet service: {}",
                    report::line(&failure.explain(&profile))
                );
            }
            Event::Disconnected(_) => {}
        }
    }
    std::future::pending().await
}

impl Inbox {
    /// True if the message is for the recorder.
    fn dispatch(&self, message: &Message) -> bool {
        match Topic::parse(&message.topic) {
            Some(Topic::Heartbeat(name)) => self.on_heartbeat(name, message),
            Some(Topic::Request { verb, sender }) => self.on_request(verb, sender, message),
            Some(_) => return true,
            None if message.topic == topic::HOME_ASSISTANT_STATUS
                && message.payload == "online" =>
            {
                self.announcer.on_home_assistant_started();
            }
            None => {}
        }
        false
    }

    fn on_heartbeat(&self, name: Name, message: &Message) {
        let Some(beat) = Heartbeat::decode(&message.payload).filter(|_| !message.retain) else {
            return;
        };
        let Some(heard) = self.parts.boxes.hear(&name, beat) else {
            return;
        };
        self.announcer.on_heard(&name, heard);
        if let Some(query) = heard.info_query {
            let Parts { link, jobs, .. } = &*self.parts;
            tokio::spawn(jobs::ask_for_info(link.clone(), jobs.clone(), name, query));
        }
    }

    fn on_request(&self, verb: Name, sender: Name, message: &Message) {
        if &*verb == verbs::SYNC || message.retain {
            return;
        }
        let Ok(permit) = self.requests.clone().try_acquire_owned() else {
            return;
        };
        let is_busy = self.requests.available_permits() < MAX_REFUSALS;
        let parts = self.parts.clone();
        let message = message.clone();
        tokio::spawn(async move {
            api::answer(&parts, &verb, &sender, message, is_busy).await;
            drop(permit);
        });
    }
}
