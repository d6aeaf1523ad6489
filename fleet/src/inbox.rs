//! Hands each message from the broker to the part that wants it.

use std::{sync::Arc, time::Instant};

use futures_util::FutureExt;
use roost_client::{Event, Events, Message, Profile};
use roost_host::report;
use roost_proto::{
    Encoding, Heartbeat, Name, Topic, live, topic,
    verbs::{self, Verb},
};

use crate::{
    api::{self, Entry, Lanes},
    home_assistant::Announcer,
    jobs::{self, RecorderInbox},
    parts::Parts,
};

struct Inbox {
    parts: Arc<Parts>,
    announcer: Arc<Announcer>,
    lanes: Lanes,
    /// Pieces of files are large, and must not crowd their login's other requests.
    file_lanes: Lanes,
}

pub(crate) async fn listen(
    parts: Arc<Parts>,
    announcer: Arc<Announcer>,
    mut events: Events,
    recorder: RecorderInbox,
    profile: Profile,
) {
    let mut inbox = Inbox {
        parts,
        announcer,
        lanes: Lanes::default(),
        file_lanes: Lanes::default(),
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
    fn dispatch(&mut self, message: &Message) -> bool {
        match Topic::parse(&message.topic) {
            Some(Topic::Heartbeat(name)) => self.on_heartbeat(name, message),
            Some(Topic::Request { verb, sender }) => self.on_request(verb, sender, message),
            Some(Topic::Reply { agent, .. }) if message.is_live() => self.on_live(agent, message),
            Some(Topic::Command(route)) if message.is_live() && route.sender.is_fleet() => {}
            // Another broker passes on any message that has the property, and an older agent would run a command.
            Some(Topic::Command(_)) if message.is_live() => {
                return Encoding::Cbor
                    .decode::<live::Ask>(&message.payload)
                    .is_err();
            }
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

    fn on_live(&mut self, agent: Name, message: &Message) {
        let is_for_fleet = topic::reply_recipient(&message.topic) == Some(&Name::fleet());
        if !is_for_fleet || self.parts.awaited.deliver(message) {
            return;
        }
        if let Entry::Admitted(place) =
            self.file_lanes
                .enter(&agent, message.payload.len(), Instant::now())
        {
            let (parts, message) = (self.parts.clone(), message.clone());
            tokio::spawn(place.run(async move {
                if let Ok(live::Answer::Files(asked)) = Encoding::Cbor.decode(&message.payload) {
                    api::answer_box(&parts, &agent, asked, message.correlation).await;
                }
            }));
        }
    }

    fn enter(&mut self, verb: &Name, sender: &Name, message: &Message) -> Entry {
        if &**verb == verbs::Files::NAME {
            return self
                .file_lanes
                .enter(sender, message.payload.len(), Instant::now());
        }
        let entry = self
            .lanes
            .enter(sender, message.payload.len(), Instant::now());
        if entry.is_over_share() {
            self.parts
                .link
                .note_excess(sender, api::REQUESTS, &self.parts.store.now());
        }
        entry
    }

    fn on_request(&mut self, verb: Name, sender: Name, message: &Message) {
        if &*verb == verbs::SYNC || message.retain {
            return;
        }
        let entry = self.enter(&verb, &sender, message);
        let parts = self.parts.clone();
        let message = message.clone();
        // Boxed, since its kilobytes are needed only once it is its turn.
        let answer = |is_refused| async move {
            Box::pin(api::answer(&parts, &verb, &sender, message, is_refused)).await
        };
        match entry {
            Entry::Admitted(place) => _ = tokio::spawn(place.run(answer(false))),
            Entry::Refused(permit) => _ = tokio::spawn(answer(true).map(|()| drop(permit))),
            Entry::Ignored => {}
        }
    }
}
