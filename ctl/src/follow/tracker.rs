//! A connection on which commands are sent and followed.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use roost_client::{Accepted, AskError, Caller, Event, Message, PublishError};
use roost_host::report;
use roost_proto::{
    Encoding, Heartbeat, Name, Reply, Route, Topic,
    live::{self, Piece},
    verbs::{self, Addressee},
};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::{MissedTickBehavior, interval_at, sleep, timeout},
};

use super::{
    cancel,
    flight::{Effect, Ending, Flight, Situation, TrackId},
    order::{Order, Part, Past},
    presences::Presences,
    readings::Readings,
};
use crate::{
    outcome::{Outcome, summary},
    output::{progress::Progress, terminal},
    session::all_pages,
};

const TICK: Duration = Duration::from_millis(100);
/// So long without a tick means that `ctl` was stopped, as by Ctrl-Z, and could hear no heartbeat.
const ABSENCE: Duration = Duration::from_secs(3);
const FAREWELL_PATIENCE: Duration = Duration::from_secs(1);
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
    /// Its reason says what it waits behind.
    Delayed(&'a Outcome),
    Piece(&'a Name, Piece),
    /// From an agent that cannot be read from: a piece of output, with its offsets.
    Progress(&'a Name, &'a Reply),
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
    readings: Readings,
    reader: u64,
    progress: Progress,
    /// For each box that is moving a file: so many of so many bytes.
    moved: HashMap<Name, (u64, u64)>,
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
            readings: Readings::default(),
            progress: Progress::new(),
            moved: HashMap::new(),
            reader: u64::from_le_bytes(roost_proto::random_bytes()),
        })
    }

    pub(crate) fn caller(&mut self) -> &mut Caller {
        &mut self.caller
    }

    /// Whether Ctrl-C has been pressed.
    pub(crate) fn is_interrupted(&self) -> bool {
        self.is_interrupted
    }

    /// `None` if Ctrl-C comes first.
    pub(crate) async fn unless_interrupted<T>(
        &mut self,
        work: impl AsyncFnOnce(&mut Caller) -> T,
    ) -> Option<T> {
        let started = Instant::now();
        let done = tokio::select! {
            done = work(&mut self.caller) => Some(done),
            _ = self.ctrl_c.recv() => None,
        };
        self.is_interrupted |= done.is_none();
        // No heartbeat has been heard meanwhile.
        if started.elapsed() > TICK {
            self.presences.excuse_outage(Instant::now());
        }
        done
    }

    pub(crate) fn may_be_up(&mut self, addressee: &Addressee) -> bool {
        self.presences.expect(addressee);
        self.presences.may_be_up(&addressee.name, Instant::now())
    }

    pub(crate) async fn follow(
        &mut self,
        order: &Order<'_>,
        boxes: &[Part<'_>],
        show: &mut dyn FnMut(Update<'_>),
    ) -> Vec<Outcome> {
        for part in boxes {
            self.presences.expect(part.addressee);
        }
        self.progress = Progress::new();
        let mut flight = Flight::new(order, self.caller.name.clone(), boxes, Instant::now());
        let recalled = self.recall(&mut flight, order.past).await;
        self.is_interrupted |= self.ctrl_c.recv().now_or_never().is_some();
        if !self.is_interrupted {
            flight.send_all(order.past, recalled, Instant::now());
        }
        let ending = self.wait(order, &mut flight, show).await;
        self.progress.clear();
        flight.conclude(&ending, self.situation());
        self.readings.leave_all();
        if self.send_asks(order) {
            _ = timeout(FAREWELL_PATIENCE, self.caller.client.flush()).await;
        }
        self.carry_out(&mut flight, &mut FuturesUnordered::new(), show);
        flight.into_outcomes()
    }

    async fn wait(
        &mut self,
        order: &Order<'_>,
        flight: &mut Flight<'_>,
        show: &mut dyn FnMut(Update<'_>),
    ) -> Ending {
        let mut printing = order.printing.clone();

        let mut answers = FuturesUnordered::new();
        let mut ticks = interval_at(tokio::time::Instant::now() + TICK, TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // Set once the command has been cancelled.
        let mut leave_at = None;
        let mut last_turn = Instant::now();
        loop {
            self.carry_out(flight, &mut answers, show);
            if std::mem::replace(&mut last_turn, Instant::now()).elapsed() > ABSENCE {
                self.presences.excuse_outage(last_turn);
            }
            if let Some(backlog) = printing.as_mut().map(|it| it.borrow_and_update()) {
                if backlog.has_failed() {
                    self.is_interrupted = true;
                } else if backlog.has_room() {
                    self.readings.ask_for_more(Instant::now());
                }
            }
            self.send_asks(order);
            if self.is_interrupted && leave_at.is_none_or(|at| at <= Instant::now()) {
                return Ending::Interrupted;
            }
            if flight.is_over(self.situation()) {
                return Ending::WaitedEnough;
            }
            tokio::select! {
                biased;
                _ = self.ctrl_c.recv() => {
                    let is_first = !std::mem::replace(&mut self.is_interrupted, true);
                    leave_at = None;
                    if is_first && order.cancels_at_ctrl_c && self.cancel(flight, order.past).await {
                        leave_at = Some(Instant::now() + cancel::PATIENCE);
                    }
                }
                Some((track, answer)) = answers.next() => flight.on_answer(track, answer, Instant::now()),
                _ = ticks.tick() => {
                    if let Some(trouble) = self.on_tick(order, flight).await {
                        return Ending::GaveUp(trouble);
                    }
                }
                event = self.caller.next() => self.on_event(flight, event, show).await,
                Some(()) = async { printing.as_mut()?.changed().await.ok() } => {}
            }
        }
    }

    /// False if that fails, or Ctrl-C is pressed again.
    async fn cancel(&mut self, flight: &mut Flight<'_>, past: Past) -> bool {
        flight.on_cancelled();
        let Some((_, id)) = flight.open().next() else {
            return false;
        };
        let boxes: Vec<_> = flight.open().map(|(agent, _)| agent).collect();
        let cancel_all = cancel::cancel(&mut self.caller, &boxes, id, past == Past::Fresh);
        let cancelled = tokio::select! {
            cancelled = cancel_all => cancelled,
            _ = self.ctrl_c.recv() => return false,
        };
        let complain = |error: anyhow::Error| terminal::note(report::render(&error).trim_end());
        cancelled.map_err(complain).is_ok()
    }

    /// True if there were any.
    fn send_asks(&mut self, order: &Order<'_>) -> bool {
        let asks = self.readings.take_asks();
        for (agent, ask) in &asks {
            let topic = Topic::Command(Route {
                agent: agent.clone(),
                action: order.action.clone(),
                sender: self.caller.name.clone(),
            });
            self.caller
                .client
                .announce(Message::encoded(topic, Encoding::Cbor, ask).live());
        }
        !asks.is_empty()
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
        &mut self,
        flight: &mut Flight<'_>,
        answers: &mut FuturesUnordered<Answer>,
        show: &mut dyn FnMut(Update<'_>),
    ) {
        for effect in flight.take_effects() {
            if !matches!(effect, Effect::Publish { .. }) {
                self.progress.clear();
            }
            match effect {
                Effect::Publish {
                    track,
                    message,
                    after,
                } => answers.push(self.publish(track, message, after)),
                Effect::Delayed(track) => show(Update::Delayed(flight.outcome(track))),
                Effect::Readable(track, id) => {
                    let agent = &flight.outcome(track).agent;
                    self.moved.remove(agent);
                    self.readings
                        .on_running(agent, &id, self.reader, Instant::now());
                }
                Effect::Progress(track, reply) => {
                    show(Update::Progress(&flight.outcome(track).agent, &reply))
                }
                Effect::Settled(track) => {
                    self.readings.on_finished(&flight.outcome(track).agent);
                    self.moved.remove(&flight.outcome(track).agent);
                    show(Update::Settled(flight.outcome(track)));
                }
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

    fn show_progress(&mut self, order: &Order<'_>, flight: &Flight<'_>) {
        let bytes = self
            .moved
            .values()
            .copied()
            .reduce(|(done, all), (bytes, of)| {
                (done.saturating_add(bytes), all.saturating_add(of))
            });
        let names: Vec<&str> = flight
            .awaited(self.situation())
            .take(NAMES_SHOWN)
            .map(|name| &**name)
            .collect();
        let names = names.join(" ");
        let is_one = flight.outcomes().len() == 1;
        // Otherwise the boxes' own output is their progress.
        if is_one && bytes.is_some() {
            self.progress
                .show(format!("between the broker and {names}"), bytes);
        } else if !is_one && order.printing.is_none() && !names.is_empty() {
            self.progress.show(
                format!("{}; waiting for {names}", summary(flight.outcomes())),
                bytes,
            );
        }
    }

    /// Gives the reason to give up, if there is one.
    async fn on_tick(&mut self, order: &Order<'_>, flight: &mut Flight<'_>) -> Option<String> {
        self.show_progress(order, flight);
        self.readings.on_tick(Instant::now());
        flight.on_tick(self.situation());
        if self.caller.client.is_behind() {
            self.presences.excuse_silence(Instant::now());
        }
        if flight.take_due_recall(Instant::now()) {
            self.resume(flight).await;
        }
        flight.reason_to_give_up(self.situation())
    }

    async fn on_event(
        &mut self,
        flight: &mut Flight<'_>,
        event: Event,
        show: &mut dyn FnMut(Update<'_>),
    ) {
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
            Some(Topic::Reply { agent, .. }) if message.is_live() => match Encoding::Cbor
                .decode(&message.payload)
            {
                Ok(live::Answer::Piece(piece)) if self.readings.on_piece(&agent, &piece, now) => {
                    show(Update::Piece(&agent, piece))
                }
                Ok(live::Answer::Moved { bytes, of }) if flight.is_awaiting(&agent, &message) => {
                    self.moved.insert(agent, (bytes, of));
                }
                Ok(live::Answer::Waiting { behind }) => {
                    flight.on_delay(&agent, &message, behind, now)
                }
                _ => {}
            },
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
