//! One command on its way to some boxes: what the broker, the history and each box have said of it. No I/O.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap},
    rc::Rc,
    time::{Duration, Instant},
};

use roost_client::{Accepted, Message, PublishError};
use roost_proto::{
    Args, Command, CommandId, Digest, Encoding, Name, Reply, Route, Status, Topic, Ttl,
    live::Follow, property, verbs::Job,
};

use super::{
    order::{Order, Part, Past, Wait},
    presences::Presences,
};
use crate::outcome::{Earlier, Outcome, Reach};

/// How long the broker may be gone, or give no clear answer, before `ctl` stops trying.
const BROKER_PATIENCE: Duration = Duration::from_secs(15);
const RESEND_PAUSE: Duration = Duration::from_millis(250);
const RECALL_PAUSE: Duration = Duration::from_secs(1);
/// A shorter wait behind another command is not worth a word.
const NOTABLE_WAIT: Duration = Duration::from_secs(1);

/// Names one box's part in a flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TrackId(usize);

/// What the flight asks to be done.
#[derive(Debug)]
pub(super) enum Effect {
    /// The broker's answer goes to [`Flight::on_answer`].
    Publish {
        track: TrackId,
        message: Message,
        after: Duration,
    },
    /// It has been waiting for another command for a while. Once for each box.
    Delayed(TrackId),
    /// Its output can be read from its box.
    Readable(TrackId, CommandId),
    /// From an agent that cannot be read from: a piece of output, with its offsets.
    Progress(TrackId, Reply),
    /// Once for each box.
    Settled(TrackId),
}

/// The world at one moment, as far as waiting depends on it.
#[derive(Clone, Copy)]
pub(super) struct Situation<'a> {
    pub(super) now: Instant,
    pub(super) presences: &'a Presences,

    pub(super) is_connected: bool,
    pub(super) can_hear_replies: bool,
}

pub(super) enum Ending {
    WaitedEnough,
    Interrupted,
    GaveUp(String),
}

struct Track {
    outcome: Outcome,
    id: CommandId,
    args: Rc<Args>,
    digest: Digest,
    ttl: Ttl,
    /// When its box was last not known to be down.
    last_up: Instant,
    /// How long the box is waited for, if the action is meant to take it down.
    reboot_patience: Duration,
    /// How many copies may have left.
    copies: u32,
    /// The deadline counts from the first copy, so that no repeat extends it.
    first_sent: Option<Instant>,
    is_sending: bool,
    /// What the history has of an earlier copy that has run, or still may.
    recalled: Option<Reply>,
    /// When to say what it waits behind.
    tell_delay_at: Option<Instant>,
}

impl Track {
    /// The same for every copy of the command, so that an agent answers them all with one reply.
    fn correlation(&self) -> String {
        format!("{} {}", self.digest.0, self.id)
    }

    fn is_answered_by(&self, reply: &Reply) -> bool {
        reply.id.as_ref() == Some(&self.id) && reply.digest.as_ref() == Some(&self.digest)
    }
}

pub(super) struct Flight<'a> {
    order: &'a Order<'a>,
    sender: Name,
    started: Instant,
    tracks: Vec<Track>,
    by_agent: HashMap<Name, TrackId>,
    /// The tracks before this one need no more waiting.
    first_open: usize,
    /// Since when the broker has been gone or unclear, and how.
    trouble: Option<(Instant, String)>,
    /// When to ask the history again, after it has failed to say whether the job is over.
    recall_again: Option<Instant>,
    /// Why it is not known whether the id has run before.
    unknown_past: Option<String>,
    is_cancelled: bool,
    effects: Vec<Effect>,
}

impl<'a> Flight<'a> {
    pub(super) fn new(
        order: &'a Order<'a>,
        sender: Name,
        boxes: &[Part<'_>],
        now: Instant,
    ) -> Self {
        let track = |Part {
                         addressee,
                         id,
                         args,
                     }: &Part<'_>| {
            let digest = Digest::of_command(order.action, args);
            let own_ttl = addressee
                .ttl_s
                .map(|seconds| Duration::from_secs(seconds.into()));
            let reply = Reply::new(Status::Queued).about(Some(id), order.action, &digest);
            Track {
                outcome: Outcome::new(addressee.name.clone(), Reach::Unsent, reply),
                id: id.clone(),
                args: args.clone(),
                digest,
                last_up: now,
                ttl: Ttl::asked(order.ttl).under(own_ttl),
                reboot_patience: Duration::from_secs(addressee.reboot_s.unwrap_or(0)),
                copies: 0,
                first_sent: None,
                is_sending: false,
                recalled: None,
                tell_delay_at: None,
            }
        };
        Self {
            order,
            sender,
            started: now,
            tracks: boxes.iter().map(track).collect(),
            by_agent: boxes
                .iter()
                .enumerate()
                .map(|(index, it)| (it.addressee.name.clone(), TrackId(index)))
                .collect(),
            first_open: 0,
            trouble: None,
            recall_again: None,
            unknown_past: None,
            is_cancelled: false,
            effects: Vec::new(),
        }
    }

    pub(super) fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    pub(super) fn outcome(&self, track: TrackId) -> &Outcome {
        &self.tracks[track.0].outcome
    }

    pub(super) fn outcomes(&self) -> impl ExactSizeIterator<Item = &Outcome> {
        self.tracks.iter().map(|track| &track.outcome)
    }

    pub(super) fn into_outcomes(self) -> Vec<Outcome> {
        self.tracks.into_iter().map(|track| track.outcome).collect()
    }

    /// Each box that may have the command and has not finished it, with its id there.
    pub(super) fn open(&self) -> impl Iterator<Item = (&Name, &CommandId)> {
        let is_open = |track: &&Track| track.copies > 0 && !track.outcome.is_final();
        self.tracks
            .iter()
            .filter(is_open)
            .map(|track| (&track.outcome.agent, &track.id))
    }

    /// Those to ask the history about.
    pub(super) fn open_ids(&self) -> BTreeSet<CommandId> {
        self.tracks
            .iter()
            .filter(|track| !track.outcome.is_final())
            .map(|track| track.id.clone())
            .collect()
    }

    /// Takes what the history has of an earlier copy.
    pub(super) fn on_recalled(&mut self, job: Job, past: Past, situation: Situation<'_>) {
        let found = job
            .reply
            .agent
            .as_ref()
            .and_then(|agent| self.by_agent.get(agent))
            .copied();
        let Some(id) = found.filter(|id| self.tracks[id.0].is_answered_by(&job.reply)) else {
            return;
        };
        let track = &mut self.tracks[id.0];
        let status = job.reply.status;
        if past == Past::Retry {
            if status == Status::Refused {
                return;
            }
            track.outcome.earlier = job.finished.map(|time| Earlier {
                finished: Some(time),
            });
        }
        // A box that is up answers for itself, unless it may have lost the journal that knew the id, or never had it.
        let box_cannot_say = status == Status::Interrupted
            || job.reply.never_started()
            || !situation
                .presences
                .may_be_up(&track.outcome.agent, situation.now);
        if status.is_final() && (past == Past::Resume || box_cannot_say) {
            self.settle(id, job.reply, None);
        } else {
            if status == Status::Running {
                track.outcome.reply.status = status;
            }
            track.recalled = Some(job.reply);
        }
    }

    /// Sends to each box that has no outcome, as far as the history's answer allows that.
    pub(super) fn send_all(&mut self, past: Past, recalled: Result<(), String>, now: Instant) {
        match recalled {
            Ok(()) => self.recall_again = None,
            Err(why) if past == Past::Retry => self.unknown_past = Some(why),
            // The job may have been withdrawn meanwhile.
            Err(why) => {
                self.note_trouble(format!("the history cannot be asked about it: {why}"), now);
                self.recall_again = Some(now + RECALL_PAUSE);
                return;
            }
        }
        for index in 0..self.tracks.len() {
            self.send(TrackId(index), Duration::ZERO, now);
        }
    }

    /// True once, when the history is to be asked again.
    pub(super) fn take_due_recall(&mut self, now: Instant) -> bool {
        self.recall_again.take_if(|due| *due <= now).is_some()
    }

    /// Nothing more is sent, since that might run. The results are waited for, even of boxes that are down.
    pub(super) fn on_cancelled(&mut self) {
        self.is_cancelled = true;
        self.first_open = 0;
    }

    /// Unless that is under way, pointless or too late.
    fn send(&mut self, id: TrackId, after: Duration, now: Instant) {
        let track = &mut self.tracks[id.0];
        if track.is_sending || track.outcome.is_final() || self.is_cancelled {
            return;
        }
        let ttl = track
            .ttl
            .after(now + after - *track.first_sent.get_or_insert(now));
        if ttl.left().is_zero() {
            if track.outcome.reach != Reach::Answered {
                self.note_trouble("its deadline passed before the broker answered".into(), now);
            }
            return;
        }
        track.is_sending = true;
        track.copies += 1;
        let message = self.message(&self.tracks[id.0]).with_ttl(ttl);
        self.effects.push(Effect::Publish {
            track: id,
            message,
            after,
        });
    }

    fn message(&self, track: &Track) -> Message {
        let Order { action, past, .. } = *self.order;
        let route = Route {
            agent: track.outcome.agent.clone(),
            action: action.clone(),
            sender: self.sender.clone(),
        };
        let command = Command {
            id: Some(track.id.clone()),
            args: Args::clone(&track.args),
            progress: true,
        };
        let message = Message {
            response_topic: Some(route.reply_topic().to_string()),
            correlation: Some(track.correlation().into()),
            ..Message::encoded(Topic::Command(route), Encoding::Cbor, &command)
        };
        message
            .with_property(property::FRESH, (past == Past::Fresh).then_some(""))
            .with_property(property::FOLLOW, Some(self.order.follow().as_str()))
    }

    pub(super) fn on_answer(
        &mut self,
        id: TrackId,
        answer: Result<Accepted, PublishError>,
        now: Instant,
    ) {
        let track = &mut self.tracks[id.0];
        track.is_sending = false;
        match answer {
            Ok(Accepted::Taken) => track.outcome.reach = Reach::Answered,
            Ok(Accepted::NobodyListens) => {
                self.on_refusal(
                    id,
                    "no such agent: the broker has no session that takes its commands".into(),
                    None,
                    now,
                );
            }
            Err(PublishError::Refused { reason, hint, .. }) => {
                self.on_refusal(id, reason, hint, now)
            }
            Err(unclear) => {
                if track.outcome.reach == Reach::Unsent && unclear != PublishError::Offline {
                    track.outcome.reach = Reach::Unknown;
                }
                self.note_trouble(unclear.to_string(), now);
                self.send(id, RESEND_PAUSE, now);
            }
        }
    }

    /// The refusal of a repeat says nothing about the copy before it.
    fn on_refusal(&mut self, id: TrackId, reason: String, hint: Option<String>, now: Instant) {
        let track = &mut self.tracks[id.0];
        match (
            track.outcome.reach,
            track.recalled.clone(),
            &self.unknown_past,
        ) {
            (_, Some(recalled), _) if recalled.status.is_final() => self.settle(id, recalled, None),
            (_, Some(_), _) => track.outcome.reach = Reach::Answered,
            (Reach::Unsent, None, None) => {
                self.settle(id, Reply::because(Status::Refused, reason), hint)
            }
            (Reach::Unsent, None, Some(why)) => {
                track.outcome.reach = Reach::Unknown;
                let how = format!(
                    "the broker refused this copy ({reason}), and the history cannot be asked about earlier ones: {why}"
                );
                self.note_trouble(how, now);
            }
            (Reach::Unknown, None, _) => {
                self.note_trouble(
                    format!("the broker's answer was lost, and it refused the repeat: {reason}"),
                    now,
                );
            }
            (Reach::Answered | Reach::Skipped, None, _) => {}
        }
    }

    pub(super) fn on_reply(&mut self, from: Name, message: &Message) {
        let Ok(reply) = message.encoding().decode::<Reply>(&message.payload) else {
            return;
        };
        // An agent speaks only for itself. The fleet service speaks for the broker, of any box.
        let agent = reply
            .agent
            .clone()
            .filter(|_| from.is_fleet())
            .unwrap_or(from);
        let Some(&id) = self.by_agent.get(&agent) else {
            return;
        };
        let track = &self.tracks[id.0];
        let is_ours = match &message.correlation {
            Some(correlation) => *correlation == track.correlation(),
            None => track.is_answered_by(&reply),
        };
        if !is_ours || track.outcome.is_final() {
            return;
        }
        // To a repeat of this same send, a box gives the same mark.
        let may_be_earlier =
            self.order.past == Past::Retry && track.copies == 1 && track.recalled.is_none();
        let outcome = &mut self.tracks[id.0].outcome;
        if !reply.status.is_final() {
            outcome.reach = Reach::Answered;
            outcome.reply.status = reply.status;
            outcome.reply.reason = None;
            let follow = message.user_property(property::FOLLOW);
            return self.effects.push(match follow.and_then(Follow::named) {
                Some(Follow::Output) => Effect::Readable(id, self.tracks[id.0].id.clone()),
                _ => Effect::Progress(id, reply),
            });
        }
        if let Some(finished) = message
            .user_property(property::EARLIER)
            .filter(|_| may_be_earlier)
        {
            outcome.earlier = Some(Earlier {
                finished: finished.parse().ok(),
            });
        }
        self.settle(id, reply, None);
    }

    /// Whether a live message is about that box's command, which is still open.
    pub(super) fn is_awaiting(&self, from: &Name, message: &Message) -> bool {
        let track = self.by_agent.get(from).map(|id| &self.tracks[id.0]);
        track.is_some_and(|it| {
            !it.outcome.is_final() && message.correlation == Some(it.correlation().into())
        })
    }

    /// A box says that it waits `behind` another command.
    pub(super) fn on_delay(
        &mut self,
        from: &Name,
        message: &Message,
        behind: Option<(Name, CommandId)>,
        now: Instant,
    ) {
        if !self.is_awaiting(from, message) {
            return;
        }
        let track = &mut self.tracks[self.by_agent[from].0];
        let reply = &mut track.outcome.reply;
        if reply.status != Status::Queued {
            return;
        }
        let reason = match behind {
            Some((action, id)) => format!("it waits behind `{action}` (job {id})"),
            None => "it waits behind a command that another login has sent".into(),
        };
        if reply.reason.replace(reason).is_none() {
            track.tell_delay_at = Some(now + NOTABLE_WAIT);
        }
    }

    pub(super) fn on_tick(&mut self, Situation { now, presences, .. }: Situation<'_>) {
        for (index, track) in self.tracks.iter_mut().enumerate() {
            if presences.may_be_up(&track.outcome.agent, now) {
                track.last_up = now;
            }
            let is_due = track.tell_delay_at.take_if(|at| *at <= now).is_some();
            if is_due && track.outcome.reply.status == Status::Queued {
                self.effects.push(Effect::Delayed(TrackId(index)));
            }
        }
    }

    fn settle(&mut self, id: TrackId, reply: Reply, hint: Option<String>) {
        let track = &mut self.tracks[id.0];
        if !track.outcome.is_final() {
            track.outcome.reach = Reach::Answered;
            track.outcome.reply = reply.about(Some(&track.id), self.order.action, &track.digest);
            track.outcome.hint = hint;
            self.effects.push(Effect::Settled(id));
        }
    }

    pub(super) fn note_trouble(&mut self, how: String, now: Instant) {
        self.trouble.get_or_insert((now, how));
    }

    pub(super) fn on_reconnected(&mut self) {
        self.trouble = None;
    }

    /// Trouble is over only when the broker has answered for every box: one box's answer says nothing of another's.
    pub(super) fn reason_to_give_up(&mut self, situation: Situation<'_>) -> Option<String> {
        let is_answered =
            |track: &Track| track.outcome.reach == Reach::Answered && !track.is_sending;
        self.trouble.take_if(|_| {
            situation.is_connected
                && self.recall_again.is_none()
                && self.tracks.iter().all(is_answered)
        });
        let (since, how) = self.trouble.as_ref()?;
        let is_told_to_wait =
            matches!(self.order.wait, Wait::For(wait) if situation.now - self.started < wait);
        (situation.now - *since > BROKER_PATIENCE && !is_told_to_wait).then(|| how.clone())
    }

    fn is_done(&self, track: &Track, situation: Situation<'_>) -> bool {
        let has_waited_enough = || match self.order.wait {
            _ if !situation.can_hear_replies => true,
            _ if self.is_cancelled => false,
            Wait::UntilStored => true,
            Wait::WhileUp => {
                let is_expected_back = track.outcome.reply.status == Status::Running
                    && (situation.now - self.started < track.reboot_patience
                        || situation.now - track.last_up < self.order.patience_if_down);
                situation.is_connected
                    && !is_expected_back
                    && !situation
                        .presences
                        .may_be_up(&track.outcome.agent, situation.now)
            }
            Wait::For(wait) => situation.now - self.started >= wait,
        };
        track.outcome.is_final() || (track.outcome.reach == Reach::Answered && has_waited_enough())
    }

    pub(super) fn is_over(&mut self, situation: Situation<'_>) -> bool {
        let rest = self.tracks[self.first_open..].iter();
        self.first_open += rest
            .take_while(|track| self.is_done(track, situation))
            .count();
        self.first_open == self.tracks.len()
    }

    pub(super) fn awaited(&self, situation: Situation<'_>) -> impl Iterator<Item = &Name> {
        self.tracks
            .iter()
            .filter(move |track| !self.is_done(track, situation))
            .map(|track| &track.outcome.agent)
    }

    /// Gives each box that has no result the reason for that.
    pub(super) fn conclude(&mut self, ending: &Ending, situation: Situation<'_>) {
        for (
            index,
            Track {
                outcome,
                is_sending,
                ..
            },
        ) in self.tracks.iter_mut().enumerate()
        {
            if outcome.is_final() {
                continue;
            }
            let reason = match ending {
                Ending::GaveUp(trouble) => Some(&**trouble),
                Ending::Interrupted => None,
                Ending::WaitedEnough if self.order.wait == Wait::UntilStored => None,
                Ending::WaitedEnough => Some(why_open(outcome, situation)),
            };
            outcome.reply.reason = reason.map(Into::into);
            if *is_sending && outcome.reach == Reach::Unsent {
                outcome.reach = Reach::Unknown;
            }
            self.effects.push(Effect::Settled(TrackId(index)));
        }
    }
}

fn why_open<'a>(outcome: &'a Outcome, situation: Situation<'_>) -> &'a str {
    if !situation.can_hear_replies {
        "this login may not subscribe to its replies"
    } else if situation.presences.may_be_up(&outcome.agent, situation.now) {
        outcome
            .reply
            .reason
            .as_deref()
            .unwrap_or("there is no result yet")
    } else if outcome.reply.status == Status::Running {
        "the box has gone down, and reports when it is back"
    } else {
        "the box is down, and gets it when it is back"
    }
}
