//! Sending one command to some boxes, and following it until there is nothing more to wait for.

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use roost_client::{Accepted, Caller, Event, Message, PublishError};
use roost_proto::{
    Args, Command, CommandId, DEFAULT_TTL, Digest, Encoding, Heartbeat, Name, Reply, Route, Status, Topic,
    verbs::{self, Addressee},
};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::{Instant, interval, sleep},
};

use crate::{
    outcome::{self, Outcome, Reach},
    session::all_pages,
    terminal,
};

/// How long the broker may be gone, or give no clear answer, before `ctl` stops trying.
const BROKER_PATIENCE: Duration = Duration::from_secs(15);
/// How long boxes get to reconnect after `ctl` itself has had to.
const RECONNECT_GRACE: Duration = Duration::from_secs(30);
const RESEND_PAUSE: Duration = Duration::from_millis(250);
const TICK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    UntilStored,
    WhileUp,
    For(Duration),
}

/// What to send.
pub(crate) struct Order<'a> {
    pub(crate) action: &'a Name,
    pub(crate) args: &'a Args,
    pub(crate) ttl: Option<Duration>,
    pub(crate) wait: Wait,
    /// Looks in the history first, so that a job which was cancelled or has expired meanwhile is not revived.
    pub(crate) resume: bool,
}

pub(crate) enum Update<'a> {
    /// A piece of output, with its offsets.
    Progress(&'a Reply),
    /// Given once for each box.
    Settled(&'a Outcome),
}

/// A connection on which commands are sent and followed.
pub(crate) struct Tracker {
    pub(crate) caller: Caller,
    has_fleet: bool,
    interrupt: Signal,
    /// Ctrl-C has been pressed.
    pub(crate) interrupted: bool,
    /// When each box that has been heard on this connection counts as down.
    up_until: HashMap<Name, Instant>,
    resolved: Instant,
}

struct Track {
    outcome: Outcome,
    id: CommandId,
    deadline: Instant,
    /// A publish is under way.
    sending: bool,
}

type Answer = (usize, Result<Accepted, PublishError>);

/// One order under way.
struct Flight<'a> {
    order: &'a Order<'a>,
    digest: Digest,
    tracks: Vec<Track>,
    by_agent: HashMap<Name, usize>,
    answers: FuturesUnordered<LocalBoxFuture<'static, Answer>>,
    /// Since when the broker has been gone or unclear, and how.
    trouble: Option<(Instant, String)>,
    report: &'a mut dyn FnMut(Update<'_>),
}

impl Tracker {
    pub(crate) fn new(caller: Caller, has_fleet: bool) -> Result<Self> {
        let interrupt = signal(SignalKind::interrupt())?;
        Ok(Self {
            caller,
            has_fleet,
            interrupt,
            interrupted: false,
            up_until: HashMap::new(),
            resolved: Instant::now(),
        })
    }

    pub(crate) async fn follow(
        &mut self,
        order: &Order<'_>,
        boxes: &[(&Addressee, CommandId)],
        report: &mut dyn FnMut(Update<'_>),
    ) -> Vec<Outcome> {
        let (started, digest) = (Instant::now(), Digest::of_command(order.action, order.args));
        let track = |(addressee, id): &(&Addressee, CommandId)| {
            let ttl = order
                .ttl
                .or(addressee.ttl_s.map(|seconds| Duration::from_secs(seconds.into())))
                .unwrap_or(DEFAULT_TTL);
            let reply = Reply::new(Status::Queued).about(Some(id), order.action, &digest);
            self.up_until
                .entry(addressee.name.clone())
                .or_insert(self.resolved + Duration::from_millis(addressee.patience_ms));
            Track {
                outcome: Outcome { agent: addressee.name.clone(), reach: Reach::Unsent, reply, hint: None },
                id: id.clone(),
                deadline: started + ttl,
                sending: false,
            }
        };
        let tracks: Vec<Track> = boxes.iter().map(track).collect();
        let by_agent =
            tracks.iter().enumerate().map(|(index, track)| (track.outcome.agent.clone(), index)).collect();
        let mut flight = Flight {
            order,
            digest,
            tracks,
            by_agent,
            answers: FuturesUnordered::new(),
            trouble: None,
            report,
        };
        if order.resume {
            self.recall(&mut flight).await;
        }
        self.interrupted |= self.interrupt.recv().now_or_never().is_some();
        (0..flight.tracks.len())
            .filter(|_| !self.interrupted)
            .for_each(|index| flight.send(&self.caller, index, Duration::ZERO));

        let (mut ticks, mut first_open, mut ending) = (interval(TICK), 0, None);
        while ending.is_none() {
            first_open += flight.tracks[first_open..]
                .iter()
                .take_while(|track| self.is_done(order.wait, track, started))
                .count();
            if first_open == flight.tracks.len() || self.interrupted {
                break;
            }
            tokio::select! {
                biased;
                _ = self.interrupt.recv() => self.interrupted = true,
                Some((index, answer)) = flight.answers.next() => flight.on_answer(&self.caller, index, answer),
                _ = ticks.tick() => {
                    flight.show_progress(started);
                    let patience = if let Wait::For(wait) = order.wait { wait.saturating_sub(started.elapsed()).max(BROKER_PATIENCE) } else { BROKER_PATIENCE };
                    ending = flight.trouble.clone().filter(|(since, _)| since.elapsed() > patience).map(|(_, how)| how);
                }
                event = self.caller.next() => self.on_event(&mut flight, event).await,
            }
        }
        terminal::progress("");
        let why_open = |track: &Track| match &ending {
            Some(trouble) => Some(trouble.clone()),
            None if self.interrupted || order.wait == Wait::UntilStored => None,
            None if self.caller.check_can_hear_replies().is_err() => {
                Some("this login may not subscribe to its replies".into())
            }
            None if self.is_up(track) => Some("there is no result yet".into()),
            None => Some("the box is down, and gets it when it is back".into()),
        };
        for track in flight.tracks.iter_mut().filter(|track| !track.outcome.is_final()) {
            track.outcome.reply.reason = why_open(track);
            if track.sending && track.outcome.reach == Reach::Unsent {
                track.outcome.reach = Reach::Unknown;
            }
            (flight.report)(Update::Settled(&track.outcome));
        }
        flight.tracks.into_iter().map(|track| track.outcome).collect()
    }

    fn is_up(&self, track: &Track) -> bool {
        self.up_until.get(&track.outcome.agent).is_some_and(|until| *until > Instant::now())
    }

    fn is_done(&self, wait: Wait, track: &Track, started: Instant) -> bool {
        let waited_enough = || match wait {
            _ if self.caller.check_can_hear_replies().is_err() => true,
            Wait::UntilStored => true,
            Wait::WhileUp => !self.is_up(track) && self.caller.client.is_connected(),
            Wait::For(wait) => started.elapsed() >= wait,
        };
        track.outcome.is_final() || (track.outcome.reach == Reach::Answered && waited_enough())
    }

    async fn on_event(&mut self, flight: &mut Flight<'_>, event: Event) {
        match event {
            Event::Disconnected(failure) => {
                _ = flight.trouble.get_or_insert((Instant::now(), failure.to_string()))
            }
            // Replies may have passed meanwhile. Sending again under the same id fetches them, and runs nothing twice.
            Event::Connected(_) => {
                flight.trouble = None;
                let grace = Instant::now() + RECONNECT_GRACE;
                self.up_until
                    .values_mut()
                    .filter(|until| **until > self.resolved)
                    .for_each(|until| *until = grace.max(*until));
                self.recall(flight).await;
                (0..flight.tracks.len()).for_each(|index| flight.send(&self.caller, index, Duration::ZERO));
            }
            Event::Message(incoming) => match Topic::parse(&incoming.message.topic) {
                Some(Topic::Heartbeat(name)) => {
                    if let Some(beat) =
                        Heartbeat::decode(&incoming.message.payload).filter(|_| !incoming.message.retain)
                    {
                        self.up_until.insert(name, Instant::now() + beat.patience());
                    }
                }
                Some(Topic::Reply { agent, .. }) => flight.on_reply(agent, &incoming.message),
                _ => {}
            },
        }
    }

    /// Takes the final outcomes that the history has.
    async fn recall(&mut self, flight: &mut Flight<'_>) {
        let mut ids: Vec<_> = flight
            .tracks
            .iter()
            .filter(|track| self.has_fleet && !track.outcome.is_final())
            .map(|track| track.id.clone())
            .collect();
        ids.sort();
        ids.dedup();
        for id in ids {
            let agent = if let [only] = &flight.tracks[..] { Some(only.outcome.agent.clone()) } else { None };
            let request = |after| verbs::Jobs {
                id: Some(id.to_string()),
                agent: agent.clone(),
                after,
                ..Default::default()
            };
            for job in all_pages(&mut self.caller, request).await.unwrap_or_default() {
                let index = job.reply.agent.as_ref().and_then(|agent| flight.by_agent.get(agent)).copied();
                let same = job.sender == self.caller.name
                    && job.reply.digest.as_ref() == Some(&flight.digest)
                    && job.reply.status.is_final();
                if let Some(index) =
                    index.filter(|&index| same && job.reply.id.as_ref() == Some(&flight.tracks[index].id))
                {
                    flight.settle(index, job.reply, None);
                }
            }
        }
    }
}

impl Flight<'_> {
    /// The same for every copy of the command, so that an agent answers them all with one reply.
    fn correlation(&self, track: &Track) -> String {
        format!("{} {}", self.digest.0, track.id)
    }

    /// Publishes after a pause, unless that is under way, pointless or too late.
    fn send(&mut self, caller: &Caller, index: usize, pause: Duration) {
        let track = &self.tracks[index];
        let left = track.deadline.saturating_duration_since(Instant::now() + pause);
        if track.sending || track.outcome.is_final() {
            return;
        } else if left.is_zero() {
            let too_late = (Instant::now(), "its deadline passed before the broker answered".into());
            self.trouble =
                self.trouble.take().or((track.outcome.reach != Reach::Answered).then_some(too_late));
            return;
        }
        let route = Route {
            agent: track.outcome.agent.clone(),
            action: self.order.action.clone(),
            sender: caller.name.clone(),
        };
        let command = Command { id: Some(track.id.clone()), args: self.order.args.clone(), progress: true };
        let message = Message {
            response_topic: Some(route.reply_topic().to_string()),
            correlation: Some(self.correlation(track).into()),
            expiry: Some(left),
            ..Message::encoded(Topic::Command(route), Encoding::Cbor, &command)
        };
        let client = caller.client.clone();
        self.answers.push(match pause {
            Duration::ZERO => client.publish(message).map(move |answer| (index, answer)).boxed_local(),
            _ => sleep(pause)
                .then(move |()| client.publish(message))
                .map(move |answer| (index, answer))
                .boxed_local(),
        });
        self.tracks[index].sending = true;
    }

    fn on_answer(&mut self, caller: &Caller, index: usize, answer: Result<Accepted, PublishError>) {
        let track = &mut self.tracks[index];
        track.sending = false;
        let (reason, hint) = match answer {
            Ok(Accepted::Taken) => {
                track.outcome.reach = Reach::Answered;
                self.trouble.take_if(|_| caller.client.is_connected() && self.answers.is_empty());
                return;
            }
            Ok(Accepted::NobodyListens) => {
                ("no such agent: the broker has no session that takes its commands".into(), None)
            }
            Err(PublishError::Refused { reason, hint, .. }) => (reason, hint),
            Err(unclear) => {
                if track.outcome.reach == Reach::Unsent && unclear != PublishError::Offline {
                    track.outcome.reach = Reach::Unknown;
                }
                self.trouble.get_or_insert((Instant::now(), unclear.to_string()));
                return self.send(caller, index, RESEND_PAUSE);
            }
        };
        // The refusal of a repeat says nothing about the copy before it.
        match track.outcome.reach {
            Reach::Unsent => self.settle(index, Reply::because(Status::Refused, reason), hint),
            Reach::Unknown => {
                _ = self.trouble.get_or_insert((
                    Instant::now(),
                    format!("the broker's answer was lost, and it refused the repeat: {reason}"),
                ))
            }
            _ => {}
        }
    }

    fn on_reply(&mut self, from: Name, message: &Message) {
        let Ok(reply) = message.encoding().decode::<Reply>(&message.payload) else { return };
        // An agent speaks only for itself. The fleet service speaks for the broker, of any box.
        let agent = reply.agent.clone().filter(|_| from.is_fleet()).unwrap_or(from);
        let Some(&index) = self.by_agent.get(&agent) else { return };
        let track = &self.tracks[index];
        let is_ours = match &message.correlation {
            Some(correlation) => *correlation == self.correlation(track),
            None => reply.id.as_ref() == Some(&track.id) && reply.digest.as_ref() == Some(&self.digest),
        };
        if is_ours && reply.status.is_final() {
            self.settle(index, reply, None);
        } else if is_ours && !track.outcome.is_final() {
            let outcome = &mut self.tracks[index].outcome;
            (outcome.reach, outcome.reply.status) = (Reach::Answered, reply.status);
            (self.report)(Update::Progress(&reply));
        }
    }

    fn settle(&mut self, index: usize, reply: Reply, hint: Option<String>) {
        let Track { outcome, id, .. } = &mut self.tracks[index];
        if !outcome.is_final() {
            (outcome.reach, outcome.reply, outcome.hint) =
                (Reach::Answered, reply.about(Some(id), self.order.action, &self.digest), hint);
            (self.report)(Update::Settled(outcome));
        }
    }

    /// One box's own output is its progress.
    fn show_progress(&self, started: Instant) {
        if self.tracks.len() > 1 && started.elapsed() >= TICK {
            let outcomes = || self.tracks.iter().map(|track| &track.outcome);
            let open: Vec<_> = outcomes()
                .filter(|outcome| !outcome.is_final())
                .take(40)
                .map(|outcome| &*outcome.agent)
                .collect();
            terminal::progress(&format!(
                "{}s  {}; waiting for {}",
                started.elapsed().as_secs(),
                outcome::summary(outcomes()),
                open.join(" ")
            ));
        }
    }
}
