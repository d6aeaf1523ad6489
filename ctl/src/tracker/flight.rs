//! One command on its way to some boxes: what the broker and each box have said of it.

use std::{collections::HashMap, time::Duration};

use futures_util::{FutureExt, future::LocalBoxFuture, stream::FuturesUnordered};
use roost_client::{Accepted, Caller, Message, PublishError};
use roost_proto::{
    Command, CommandId, Digest, Encoding, Name, Reply, Route, Status, Topic, Ttl, property, verbs::Addressee,
};
use tokio::time::{Instant, sleep};

use super::{Order, Past, TICK, Update, Wait};
use crate::{
    outcome::{self, Outcome, Reach},
    terminal,
};

/// How long the broker may be gone, or give no clear answer, before `ctl` stops trying.
const BROKER_PATIENCE: Duration = Duration::from_secs(15);
const RESEND_PAUSE: Duration = Duration::from_millis(250);
const RECALL_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Track {
    pub(super) outcome: Outcome,
    pub(super) id: CommandId,
    ttl: Ttl,
    /// How many copies may have left.
    copies: u32,
    /// The deadline counts from the first copy, so that no repeat extends it.
    first_sent: Option<Instant>,
    /// A publish is under way.
    pub(super) sending: bool,
    /// What the history has of an earlier copy that has run, or still may.
    pub(super) earlier: Option<Reply>,
}

type Answer = (usize, Result<Accepted, PublishError>);

/// One order under way.
pub(super) struct Flight<'a> {
    order: &'a Order<'a>,
    digest: Digest,
    pub(super) tracks: Vec<Track>,
    by_agent: HashMap<Name, usize>,
    pub(super) answers: FuturesUnordered<LocalBoxFuture<'static, Answer>>,
    /// Since when the broker has been gone or unclear, and how.
    pub(super) trouble: Option<(Instant, String)>,
    /// When to ask the history again, after it has failed to say whether the job is over.
    pub(super) recall_again: Option<Instant>,
    /// Why it is not known whether the id has run before.
    unknown_past: Option<String>,
    pub(super) report: &'a mut dyn FnMut(Update<'_>),
}

impl<'a> Flight<'a> {
    pub(super) fn new(
        order: &'a Order<'a>,
        boxes: &[(&Addressee, CommandId)],
        report: &'a mut dyn FnMut(Update<'_>),
    ) -> Self {
        let digest = Digest::of_command(order.action, order.args);
        let track = |(addressee, id): &(&Addressee, CommandId)| {
            let own_ttl = addressee.ttl_s.map(|seconds| Duration::from_secs(seconds.into()));
            let reply = Reply::new(Status::Queued).about(Some(id), order.action, &digest);
            Track {
                outcome: Outcome::new(addressee.name.clone(), Reach::Unsent, reply),
                id: id.clone(),
                ttl: Ttl::asked(order.ttl).under(own_ttl),
                copies: 0,
                first_sent: None,
                sending: false,
                earlier: None,
            }
        };
        let tracks = boxes.iter().map(track).collect();
        let by_agent = boxes.iter().enumerate().map(|(index, (it, _))| (it.name.clone(), index)).collect();
        Self {
            order,
            digest,
            tracks,
            by_agent,
            answers: FuturesUnordered::new(),
            trouble: None,
            recall_again: None,
            unknown_past: None,
            report,
        }
    }

    /// The same for every copy of the command, so that an agent answers them all with one reply.
    fn correlation(&self, track: &Track) -> String {
        format!("{} {}", self.digest.0, track.id)
    }

    /// Sends to each box that has no outcome, as far as what the history has said allows that.
    pub(super) fn send_all(&mut self, caller: &Caller, past: Past, recalled: Result<(), String>) {
        match recalled {
            Ok(()) => self.recall_again = None,
            Err(why) if past == Past::Retry => self.unknown_past = Some(why),
            // The job may have been withdrawn meanwhile.
            Err(why) => {
                self.trouble
                    .get_or_insert((Instant::now(), format!("the history cannot be asked about it: {why}")));
                self.recall_again = Some(Instant::now() + RECALL_PAUSE);
                return;
            }
        }
        for index in 0..self.tracks.len() {
            self.send(caller, index, Duration::ZERO);
        }
    }

    /// Publishes after a pause, unless that is under way, pointless or too late.
    pub(super) fn send(&mut self, caller: &Caller, index: usize, pause: Duration) {
        let first_sent = *self.tracks[index].first_sent.get_or_insert_with(Instant::now);
        let track = &self.tracks[index];
        let ttl = track.ttl.after(first_sent.elapsed() + pause);
        if track.sending || track.outcome.is_final() {
            return;
        } else if ttl.left().is_zero() {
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
            ..Message::encoded(Topic::Command(route), Encoding::Cbor, &command)
        };
        let message = message
            .with_ttl(ttl)
            .with_property(property::FRESH, (self.order.past == Past::Fresh).then_some(""));
        let client = caller.client.clone();
        self.answers.push(match pause {
            Duration::ZERO => client.publish(message).map(move |answer| (index, answer)).boxed_local(),
            _ => sleep(pause)
                .then(move |()| client.publish(message))
                .map(move |answer| (index, answer))
                .boxed_local(),
        });
        self.tracks[index].sending = true;
        self.tracks[index].copies += 1;
    }

    pub(super) fn on_answer(
        &mut self,
        caller: &Caller,
        index: usize,
        answer: Result<Accepted, PublishError>,
    ) {
        let track = &mut self.tracks[index];
        track.sending = false;
        let (reason, hint) = match answer {
            Ok(Accepted::Taken) => {
                track.outcome.reach = Reach::Answered;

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
        match (track.outcome.reach, track.earlier.clone()) {
            (_, Some(earlier)) if earlier.status.is_final() => self.settle(index, earlier, None),
            (_, Some(_)) => track.outcome.reach = Reach::Answered,
            (Reach::Unsent, _) if self.unknown_past.is_some() => {
                let why = self.unknown_past.as_deref().unwrap_or_default();
                track.outcome.reach = Reach::Unknown;
                let how = format!(
                    "the broker refused this copy ({reason}), and the history cannot be asked about earlier ones: {why}"
                );
                self.trouble.get_or_insert((Instant::now(), how));
            }
            (Reach::Unsent, _) => self.settle(index, Reply::because(Status::Refused, reason), hint),
            (Reach::Unknown, _) => {
                _ = self.trouble.get_or_insert((
                    Instant::now(),
                    format!("the broker's answer was lost, and it refused the repeat: {reason}"),
                ))
            }
            _ => {}
        }
    }

    pub(super) fn on_reply(&mut self, from: Name, message: &Message) {
        let Ok(reply) = message.encoding().decode::<Reply>(&message.payload) else { return };
        // An agent speaks only for itself. The fleet service speaks for the broker, of any box.
        let agent = reply.agent.clone().filter(|_| from.is_fleet()).unwrap_or(from);
        let Some(&index) = self.by_agent.get(&agent) else { return };
        let track = &self.tracks[index];
        let is_ours = match &message.correlation {
            Some(correlation) => *correlation == self.correlation(track),
            None => self.is_about(track, &reply),
        };
        if is_ours && reply.status.is_final() {
            // To a repeat of this same send, a box gives the same mark.
            let may_be_earlier =
                self.order.past == Past::Retry && track.copies == 1 && track.earlier.is_none();
            if let Some(finished) = message
                .user_property(property::EARLIER)
                .filter(|_| may_be_earlier && !track.outcome.is_final())
            {
                self.tracks[index].outcome.earlier = Some(finished.parse().ok());
            }
            self.settle(index, reply, None);
        } else if is_ours && !track.outcome.is_final() {
            let outcome = &mut self.tracks[index].outcome;
            (outcome.reach, outcome.reply.status) = (Reach::Answered, reply.status);
            (self.report)(Update::Progress(&reply));
        }
    }

    pub(super) fn settle(&mut self, index: usize, reply: Reply, hint: Option<String>) {
        let Track { outcome, id, .. } = &mut self.tracks[index];
        if !outcome.is_final() {
            (outcome.reach, outcome.reply, outcome.hint) =
                (Reach::Answered, reply.about(Some(id), self.order.action, &self.digest), hint);
            (self.report)(Update::Settled(outcome));
        }
    }

    fn is_about(&self, track: &Track, reply: &Reply) -> bool {
        reply.id.as_ref() == Some(&track.id) && reply.digest.as_ref() == Some(&self.digest)
    }

    /// The track that a job from the history belongs to.
    pub(super) fn index_of(&self, job: &Reply) -> Option<usize> {
        self.by_agent
            .get(job.agent.as_ref()?)
            .copied()
            .filter(|&index| self.is_about(&self.tracks[index], job))
    }

    /// Trouble is over only when the broker has answered for every box: one box's answer says nothing of another's.
    pub(super) fn reason_to_give_up(&mut self, caller: &Caller, started: Instant) -> Option<String> {
        let answered = |track: &Track| track.outcome.reach == Reach::Answered && !track.sending;
        self.trouble.take_if(|_| {
            caller.client.is_connected() && self.recall_again.is_none() && self.tracks.iter().all(answered)
        });
        let told_to_wait = matches!(self.order.wait, Wait::For(wait) if started.elapsed() < wait);
        self.trouble
            .clone()
            .filter(|(since, _)| since.elapsed() > BROKER_PATIENCE && !told_to_wait)
            .map(|(_, how)| how)
    }

    /// One box's own output is its progress.
    pub(super) fn show_progress(&self, started: Instant, is_done: impl Fn(&Track) -> bool) {
        if self.tracks.len() > 1 && started.elapsed() >= TICK {
            let open: Vec<_> = self
                .tracks
                .iter()
                .filter(|track| !is_done(track))
                .take(40)
                .map(|track| &*track.outcome.agent)
                .collect();
            terminal::progress(&format!(
                "{}s  {}; waiting for {}",
                started.elapsed().as_secs(),
                outcome::summary(self.tracks.iter().map(|track| &track.outcome)),
                open.join(" ")
            ));
        }
    }
}
