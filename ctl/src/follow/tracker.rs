//! A connection on which commands are sent and followed.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use roost_client::{Accepted, AskError, Caller, Event, Message, PublishError};
use roost_host::report;
use roost_proto::{
    CommandId, Heartbeat, Reply, Topic,
    verbs::{self, Addressee},
};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::{MissedTickBehavior, interval_at, sleep},
};

use super::{
    flight::{Effect, Ending, Flight, Situation, TrackId},
    order::{Order, Past},
    presences::Presences,
};
use crate::{
    outcome::{Outcome, summary},
    output::progress::Progress,
    session::all_pages,
};

const TICK: Duration = Duration::from_millis(100);
/// More names fit no terminal's line.
const NAMES_SHOWN: usize = 40;

/// Whether the history can be asked about earlier copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Recall {
    Possible,
    /// The fleet service has just failed to answer, and is not waited for again.
    Failing,
    /// There is no fleet service, or this login may not ask it.
    Impossible,
}

pub(crate) enum Update<'a> {
    /// A piece of output, with its offsets.
    Progress(&'a Reply),
    /// Given once for each box.
    Settled(&'a Outcome),
}

type Answer = LocalBoxFuture<'static, (TrackId, Result<Accepted, PublishError>)>;

pub(crate) struct Tracker {
    caller: Caller,
    recall: Recall,
    ctrl_c: Signal,
    is_interrupted: bool,
    presences: Presences,
}

impl Tracker {
    pub(crate) fn new(caller: Caller, recall: Recall) -> Result<Self> {
        let ctrl_c = signal(SignalKind::interrupt())?;
        Ok(Self {
            caller,
            recall,
            ctrl_c,
            is_interrupted: false,
            presences: Presences::new(Instant::now()),
        })
    }

    pub(crate) fn caller(&mut self) -> &mut Caller {
        &mut self.caller
    }

    /// Whether Ctrl-C has been pressed.
    pub(crate) fn is_interrupted(&self) -> bool {
        self.is_interrupted
    }

    pub(crate) async fn follow(
        &mut self,
        order: &Order<'_>,
        boxes: &[(&Addressee, CommandId)],
        show: &mut dyn FnMut(Update<'_>),
    ) -> Vec<Outcome> {
        for (addressee, _) in boxes {
            self.presences.expect(addressee);
        }
        let mut flight = Flight::new(order, self.caller.name.clone(), boxes, Instant::now());
        let recalled = self.recall(&mut flight, order.past).await;
        self.is_interrupted |= self.ctrl_c.recv().now_or_never().is_some();
        if !self.is_interrupted {
            flight.send_all(order.past, recalled, Instant::now());
        }
        let ending = self.wait(&mut flight, show).await;
        flight.conclude(&ending, self.situation());
        self.carry_out(&mut flight, &mut FuturesUnordered::new(), show);
        flight.into_outcomes()
    }

    async fn wait(&mut self, flight: &mut Flight<'_>, show: &mut dyn FnMut(Update<'_>)) -> Ending {
        // One box's own output is its progress.
        let progress = (flight.outcomes().len() > 1).then(Progress::new);
        let mut show = |update: Update<'_>| match &progress {
            Some(progress) if matches!(update, Update::Settled(_)) => {
                progress.make_way_for(|| show(update))
            }
            _ => show(update),
        };
        let mut answers = FuturesUnordered::new();
        let mut ticks = interval_at(tokio::time::Instant::now() + TICK, TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            self.carry_out(flight, &mut answers, &mut show);
            if self.is_interrupted {
                return Ending::Interrupted;
            }
            if flight.is_over(self.situation()) {
                return Ending::WaitedEnough;
            }
            tokio::select! {
                biased;
                _ = self.ctrl_c.recv() => self.is_interrupted = true,
                Some((track, answer)) = answers.next() => flight.on_answer(track, answer, Instant::now()),
                _ = ticks.tick() => {
                    if let Some(trouble) = self.on_tick(flight, progress.as_ref()).await {
                        return Ending::GaveUp(trouble);
                    }
                }
                event = self.caller.next() => self.on_event(flight, event).await,
            }
        }
    }

    fn situation(&self) -> Situation<'_> {
        Situation {
            now: Instant::now(),
            presences: &self.presences,
            is_connected: self.caller.client.is_connected(),
            can_hear_replies: self.caller.check_can_hear_replies().is_ok(),
        }
    }

    fn carry_out(
        &self,
        flight: &mut Flight<'_>,
        answers: &mut FuturesUnordered<Answer>,
        show: &mut dyn FnMut(Update<'_>),
    ) {
        for effect in flight.take_effects() {
            match effect {
                Effect::Publish {
                    track,
                    message,
                    after,
                } => answers.push(self.publish(track, message, after)),
                Effect::Progress(reply) => show(Update::Progress(&reply)),
                Effect::Settled(track) => show(Update::Settled(flight.outcome(track))),
            }
        }
    }

    fn publish(&self, track: TrackId, message: Message, after: Duration) -> Answer {
        let client = self.caller.client.clone();
        if after.is_zero() {
            return client
                .publish(message)
                .map(move |answer| (track, answer))
                .boxed_local();
        }
        Box::pin(async move {
            sleep(after).await;
            (track, client.publish(message).await)
        })
    }

    /// Gives the reason to give up, if there is one.
    async fn on_tick(
        &mut self,
        flight: &mut Flight<'_>,
        progress: Option<&Progress>,
    ) -> Option<String> {
        if let Some(progress) = progress {
            let names: Vec<&str> = flight
                .awaited(self.situation())
                .take(NAMES_SHOWN)
                .map(|name| &**name)
                .collect();
            if !names.is_empty() {
                let so_far = summary(flight.outcomes());
                progress.show(format!("{so_far}; waiting for {}", names.join(" ")));
            }
        }
        if self.caller.client.is_behind() {
            self.presences.excuse_silence(Instant::now());
        }
        if flight.take_due_recall(Instant::now()) {
            self.resume(flight).await;
        }
        flight.reason_to_give_up(self.situation())
    }

    async fn on_event(&mut self, flight: &mut Flight<'_>, event: Event) {
        let now = Instant::now();
        let message = match event {
            Event::Message(incoming) => incoming.message,
            Event::Disconnected(failure) => return flight.note_trouble(failure.to_string(), now),
            // Replies may have passed meanwhile. Sending again under the same id fetches them, and runs nothing twice.
            Event::Connected(_) => {
                flight.on_reconnected();
                self.presences.excuse_outage(now);
                return self.resume(flight).await;
            }
        };
        match Topic::parse(&message.topic) {
            Some(Topic::Heartbeat(name)) if !message.retain => {
                if let Some(beat) = Heartbeat::decode(&message.payload) {
                    self.presences.hear(name, &beat, now);
                }
            }
            Some(Topic::Reply { agent, .. }) => flight.on_reply(agent, &message),
            _ => {}
        }
    }

    async fn resume(&mut self, flight: &mut Flight<'_>) {
        let recalled = self.recall(flight, Past::Resume).await;
        flight.send_all(Past::Resume, recalled, Instant::now());
    }

    /// Gives the flight what the history has of earlier copies. An error is never taken for "nothing".
    async fn recall(&mut self, flight: &mut Flight<'_>, past: Past) -> Result<(), String> {
        match (self.recall, past) {
            (Recall::Failing, Past::Retry) => return Err(AskError::NoAnswer.to_string()),
            (_, Past::Fresh) | (Recall::Failing | Recall::Impossible, _) => return Ok(()),
            (Recall::Possible, _) => {}
        }
        let agent = flight
            .outcomes()
            .next()
            .filter(|_| flight.outcomes().len() == 1)
            .map(|only| only.agent.clone());
        for id in flight.open_ids() {
            let request = |after| verbs::Jobs {
                id: Some(id.to_string()),
                agent: agent.clone(),
                own: true,
                after,
                ..Default::default()
            };
            let jobs = match all_pages(&mut self.caller, request).await {
                Ok(jobs) => jobs,
                Err(unanswered) => match unanswered.kind {
                    // It has no job with that id.
                    AskError::Declined(_) => continue,
                    AskError::Denied | AskError::NoFleet => {
                        self.recall = Recall::Impossible;
                        return Ok(());
                    }
                    AskError::NoAnswer | AskError::Failed(_) => {
                        return Err(report::layers(&unanswered.report).join(": "));
                    }
                },
            };
            for job in jobs {
                flight.on_recalled(job, past, self.situation());
            }
        }
        Ok(())
    }
}
