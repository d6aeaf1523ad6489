//! Sending one command to some boxes, and following it until there is nothing more to wait for.

mod flight;

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use futures_util::{FutureExt, StreamExt};
use roost_client::{AskError, Caller, Event};
use roost_proto::{
    Args, CommandId, Heartbeat, Name, Reply, Status, Topic,
    verbs::{self, Addressee},
};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::{Instant, interval},
};

use self::flight::{Flight, Track};
use crate::{
    outcome::{Outcome, Reach},
    session::all_pages,
    terminal,
};

/// How long boxes get to reconnect after `ctl` itself has had to.
const RECONNECT_GRACE: Duration = Duration::from_secs(30);
const SILENCE_EXCUSED: Duration = Duration::from_secs(3);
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
    pub(crate) past: Past,
}

/// Whether the id may have been sent before, in which case the history is asked first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Past {
    Fresh,
    /// A person sends it again. What the broker had refused gets another chance.
    Retry,
    /// The same send goes on. Nothing is sent until the history has said that the job is not over.
    Resume,
}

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

/// A connection on which commands are sent and followed.
pub(crate) struct Tracker {
    pub(crate) caller: Caller,
    recall: Recall,
    interrupt: Signal,
    /// Ctrl-C has been pressed.
    pub(crate) interrupted: bool,
    /// When each box that has been heard on this connection counts as down.
    up_until: HashMap<Name, Instant>,
    resolved: Instant,
}

impl Tracker {
    pub(crate) fn new(caller: Caller, recall: Recall) -> Result<Self> {
        let interrupt = signal(SignalKind::interrupt())?;
        Ok(Self {
            caller,
            recall,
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
        for (addressee, _) in boxes {
            let until = self.resolved + Duration::from_millis(addressee.patience_ms);
            self.up_until.entry(addressee.name.clone()).or_insert(until);
        }
        let (started, mut flight) = (Instant::now(), Flight::new(order, boxes, report));
        let recalled =
            if order.past == Past::Fresh { Ok(()) } else { self.recall(&mut flight, order.past).await };
        self.interrupted |= self.interrupt.recv().now_or_never().is_some();
        if !self.interrupted {
            flight.send_all(&self.caller, order.past, recalled);
        }

        let (mut ticks, mut first_open, mut ending) = (interval(TICK), 0, None);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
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
                    flight.show_progress(started, |track| self.is_done(order.wait, track, started));
                    self.excuse_silence();
                    if flight.recall_again.take_if(|due| *due <= Instant::now()).is_some() {
                        self.resume(&mut flight).await;
                    }
                    ending = flight.reason_to_give_up(&self.caller, started);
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
            None if track.outcome.reply.status == Status::Running => {
                Some("the box has gone down, and reports when it is back".into())
            }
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

    /// While something large crosses `ctl`'s own link, the heartbeats behind it are not missing.
    fn excuse_silence(&mut self) {
        if self.caller.client.is_behind() {
            let now = Instant::now();
            for until in self.up_until.values_mut().filter(|until| **until > now) {
                *until = (now + SILENCE_EXCUSED).max(*until);
            }
        }
    }

    async fn resume(&mut self, flight: &mut Flight<'_>) {
        let recalled = self.recall(flight, Past::Resume).await;
        flight.send_all(&self.caller, Past::Resume, recalled);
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
                self.resume(flight).await;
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

    /// Takes what the history has of earlier copies. An error is never taken for "nothing".
    async fn recall(&mut self, flight: &mut Flight<'_>, past: Past) -> Result<(), String> {
        if self.recall == Recall::Failing && past == Past::Retry {
            return Err(AskError::NoAnswer.to_string());
        }
        let mut ids: Vec<_> = flight
            .tracks
            .iter()
            .filter(|track| self.recall == Recall::Possible && !track.outcome.is_final())
            .map(|track| track.id.clone())
            .collect();
        ids.sort();
        ids.dedup();
        for id in ids {
            let agent = if let [only] = &flight.tracks[..] { Some(only.outcome.agent.clone()) } else { None };
            let request = |after| verbs::Jobs {
                id: Some(id.to_string()),
                agent: agent.clone(),
                own: true,
                after,
                ..Default::default()
            };
            let jobs = match all_pages(&mut self.caller, request).await {
                Ok(jobs) => jobs,
                Err(error) => match error.downcast_ref() {
                    // It has no job with that id.
                    Some(AskError::Declined(_)) => continue,
                    Some(AskError::Denied | AskError::NoFleet) => {
                        self.recall = Recall::Impossible;
                        return Ok(());
                    }
                    _ => return Err(roost_host::report::layers(&error).join(": ")),
                },
            };
            for job in jobs {
                let Some(index) = flight.index_of(&job.reply) else { continue };
                let (status, track) = (job.reply.status, &mut flight.tracks[index]);
                if past == Past::Retry && status == Status::Refused {
                    continue;
                } else if past == Past::Retry {
                    track.outcome.earlier = job.finished.map(Some);
                }
                // A box that is up answers for itself, unless it may have lost the journal that knew the id, or never had it.
                let box_cannot_say =
                    status == Status::Interrupted || job.reply.never_started() || !self.is_up(track);
                if status.is_final() && (past == Past::Resume || box_cannot_say) {
                    flight.settle(index, job.reply, None);
                } else {
                    track.earlier = Some(job.reply);
                }
            }
        }
        Ok(())
    }
}
