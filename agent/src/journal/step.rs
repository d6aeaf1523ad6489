//! One transaction of the journal: what has happened goes in, and what may happen now comes out.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use roost_proto::{
    Content, Digest, Incarnation, Name, Reply, Status, builtin,
    errand::{self, Errand},
    live::{Answer, Follow},
};
use roost_store::{
    clock::BOOT_ID,
    db::{self, Cached},
};
use roost_text::time::from_ms;
use rusqlite::Connection;

use super::{
    admission::Login,
    rows::{self, AfterCrash, Entry, Pending, Seq},
    share::{self, Standing},
};
use crate::{
    Config,
    intake::{
        arrival::Arrival,
        deadline::{Deadline, Moment, Timing},
    },
    reply::address::ReplyTo,
    run::{
        action::Invocation,
        outcome::{Origin, Outcome},
    },
    runner::wire::Launch,
};

/// Past this, commands stay in the broker's queue. One sender meets its share long before.
const MAX_JOURNAL_BYTES: u64 = 256 << 20;
/// Past this, nothing starts until the broker has taken results.
const MAX_WITH_RESULTS_BYTES: u64 = 320 << 20;
const MAX_PARALLEL: usize = 16;

#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub(crate) agent: Name,
    pub(crate) config: Arc<Config>,
    pub(crate) now: Moment,
    /// The first step of a process, which deals with what the last one left started.
    pub(crate) recover: bool,
    /// The broker's clock has arrived or been corrected.
    pub(crate) anchor: bool,
    pub(crate) may_start: bool,
    /// `None` for a courier's pass, which has no broker.
    pub(crate) login: Option<Login>,
    /// The keys of replies that the broker has taken.
    pub(crate) delivered: Vec<i64>,
    pub(crate) results: Vec<(Seq, Outcome)>,
    pub(crate) arrivals: Vec<Arrival>,
}

#[derive(Debug)]
pub(crate) enum Work {
    Launch(Box<Launch>),
    /// An earlier agent has started it.
    Adopt {
        origin: Origin,
        is_cancelled: bool,
        /// It may still have been fetching this.
        input: Option<Content>,
    },
    Errand {
        errand: Box<Errand>,
        /// An earlier agent has started it.
        is_resumed: bool,
        is_cancelled: bool,
    },
}

/// What a command that may start comes to.
enum Allowed {
    Action(Box<Invocation>),
    Errand(Box<Errand>),
}

impl Allowed {
    fn is_parallel(&self) -> bool {
        match self {
            Self::Action(invocation) => invocation.action.parallel,
            // What is sent after a config or an upgrade must find that in place.
            Self::Errand(errand) => errand.path().is_some(),
        }
    }
}

fn launch_of(entry: &Entry, invocation: Invocation) -> Box<Launch> {
    let mut callers = entry.pending.callers.iter();
    Box::new(Launch {
        action: entry.action.clone(),
        args: entry.pending.args.clone(),
        program: invocation.into_program(),
        awaits_reader: callers.any(|caller| caller.follow == Some(Follow::Output)),
    })
}

#[derive(Debug)]
pub(crate) struct Start {
    pub(crate) seq: Seq,
    pub(crate) work: Work,
    /// `running`, about this command.
    pub(crate) running: Reply,
    pub(crate) sender: (Name, Option<Incarnation>),
    pub(crate) watchers: Vec<ReplyTo>,
}

impl Start {
    pub(super) fn new(entry: Entry, work: Work, agent: &Name) -> Self {
        let callers = entry.pending.callers.iter();
        Self {
            seq: entry.seq,
            work,
            running: entry.sign(Reply::new(Status::Running)),
            watchers: callers
                .filter(|caller| caller.progress && !caller.is_for_another_box_than(agent))
                .cloned()
                .collect(),
            sender: (entry.sender, entry.incarnation),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Effects {
    /// The journal is at its limit, and took none of the arrivals.
    pub(crate) full: bool,
    pub(crate) starts: Vec<Start>,
    pub(crate) kills: Vec<Seq>,
    /// New callers of running commands that asked for progress.
    pub(crate) watchers: Vec<(Seq, ReplyTo)>,
    /// Callers who follow a command that has to wait for another, and what they are told.
    pub(crate) delayed: Vec<(ReplyTo, Answer)>,
    /// Something waits for its turn, for the broker's clock or for room, so another step is due soon.
    pub(crate) waiting: bool,
}

pub(super) fn id_taken() -> Reply {
    Reply::because(
        Status::Refused,
        "this id was already used for a command with another action or other arguments",
    )
}

/// A step under way.
pub(super) struct Turn<'a> {
    pub(super) db: &'a Connection,
    pub(super) step: &'a Step,
    pub(super) journal_id: &'a str,
    pub(super) effects: Effects,
    pub(super) age: i64,
    /// What the journal took up before this step's arrivals.
    pub(super) used_bytes: u64,
}

impl Step {
    /// One with nothing to do.
    pub(crate) fn new(agent: Name, config: Arc<Config>, now: Moment) -> Self {
        Self {
            agent,
            config,
            now,
            recover: false,
            anchor: false,
            may_start: true,
            login: None,
            delivered: Vec::new(),
            results: Vec::new(),
            arrivals: Vec::new(),
        }
    }
    pub(super) fn run(&self, db: &Connection, journal_id: &str, age: i64) -> Result<Effects> {
        let mut turn = Turn {
            db,
            step: self,
            journal_id,
            effects: Effects::default(),
            used_bytes: 0,
            age,
        };
        let changes = db.total_changes();
        if self.recover {
            Entry::open_where(db, "state = 1", [])?
                .into_iter()
                .try_for_each(|entry| turn.recover(entry))?;
        }
        if self.anchor {
            turn.anchor_deadlines()?;
        }
        for (seq, outcome) in &self.results {
            if let Some(entry) = Entry::open_by_seq(db, *seq)? {
                turn.settle(entry, outcome.clone())?;
            }
        }
        let is_welcome = turn.check_login()?;
        rows::delivered(db, &self.delivered)?;
        let mut used = db::used_bytes(db)?;
        if used > MAX_JOURNAL_BYTES {
            rows::prune(db, age)?;
            used = db::used_bytes(db)?;
        }
        turn.used_bytes = used;
        turn.effects.full = used > MAX_JOURNAL_BYTES;
        if !turn.effects.full {
            self.arrivals
                .iter()
                .try_for_each(|arrival| turn.take(arrival))?;
            turn.take_submissions()?;
        }
        if self.may_start && used <= MAX_WITH_RESULTS_BYTES && !self.config.has_mistake() {
            turn.start(false, 1, is_welcome)?;
            turn.start(true, MAX_PARALLEL, is_welcome)?;
        }
        turn.expire_waiting()?;
        if !turn.effects.full {
            self.arrivals
                .iter()
                .try_for_each(|arrival| turn.tell_if_delayed(arrival))?;
        }
        // A step with nothing to do writes nothing.
        if db.total_changes() != changes {
            db.run(
                "UPDATE journal SET age = ?1, epoch = ifnull(?2 - ?1, epoch)",
                (age, self.now.broker),
            )?;
            rows::prune(db, age)?;
        }
        turn.effects.waiting |= turn.effects.full;
        Ok(turn.effects)
    }
}

impl Turn<'_> {
    pub(super) fn finish(&self, entry: &Entry, mut reply: Reply) -> Result<()> {
        // A repeatable action that crashed and cannot start again has not "never run".
        if entry.pending.starts > u32::from(entry.started) {
            match reply.status {
                Status::Refused | Status::Expired => {
                    let why = reply.reason.unwrap_or_default();
                    reply = Reply::because(
                        Status::Interrupted,
                        format!("it was cut short, and was not repeated: {why}"),
                    );
                }
                _ => reply.started = reply.started.and(Some(true)),
            }
        }
        if let Some(caveat) = entry
            .pending
            .caveat
            .as_ref()
            .filter(|_| !reply.never_started())
        {
            reply.reason = Some(
                reply
                    .reason
                    .map_or(caveat.clone(), |reason| format!("{reason}; {caveat}")),
            );
        }
        entry.finish(self.db, reply, self.age, self.step.now.date())
    }

    /// In pages, since a backlog's arguments may not fit in memory.
    fn anchor_deadlines(&self) -> Result<()> {
        let seqs: Vec<Seq> =
            self.db
                .rows("SELECT seq FROM command WHERE state < 2", [], |row| {
                    row.get(0)
                })?;
        for seq in seqs {
            if let Some(mut entry) = Entry::open_by_seq(self.db, seq)?
                && let Some(anchored) = entry.pending.deadline.anchored(self.step.now)
            {
                entry.pending.deadline = anchored;
                entry.save(self.db)?;
            }
        }
        Ok(())
    }

    /// `is_guess`: the command may have waited for longer than it says.
    pub(super) fn entry(&self, arrival: &Arrival, is_guess: bool) -> Entry {
        let Arrival {
            route,
            request,
            caller,
            ..
        } = arrival;
        let held_up =
            Duration::from_millis((self.step.now.own.uptime - arrival.arrived).max(0) as u64);
        let ttl = arrival
            .ttl
            .under(self.step.config.ttl_of(&route.action))
            .after(held_up);
        let pending = Pending {
            args: request.args.clone().unwrap_or_default(),
            deadline: Deadline::new(ttl, is_guess, self.step.now),
            by_drive: false,
            caveat: None,
            callers: caller.iter().cloned().collect(),
            starts: 0,
            after_crash: AfterCrash::Interrupted,
            boot: None,
            has_runner: false,
            process: None,
            is_cancelled: false,
        };
        let sender = route.sender.clone();
        let action = route.action.clone();
        Entry {
            seq: 0,
            sender,
            incarnation: arrival.incarnation.clone(),
            id: request.id.clone(),
            action,
            digest: request.digest.clone(),
            started: false,
            pending,
        }
    }

    /// Journals a command that is finished as soon as it has come.
    pub(super) fn answer(&self, mut entry: Entry, owns_id: bool, reply: Reply) -> Result<()> {
        // They would be written only to be deleted.
        entry.pending.args.0.clear();
        entry.insert(self.db, owns_id, false)?;
        self.finish(&entry, reply)
    }

    fn take(&mut self, arrival: &Arrival) -> Result<()> {
        let entry = self.entry(arrival, false);
        if let Some(id) = &entry.id
            && let Some(known) =
                rows::known(self.db, &entry.sender, entry.incarnation.as_ref(), id)?
        {
            return match (&arrival.caller, Entry::open_by_seq(self.db, known.seq)?) {
                (None, _) => Ok(()),
                _ if known.digest != entry.digest => self.answer(entry, false, id_taken()),
                (Some(caller), None) => {
                    let earlier = known
                        .finished_on
                        .map(|date| from_ms(date).to_string())
                        .unwrap_or_default();
                    rows::owe(
                        self.db,
                        known.seq,
                        &ReplyTo {
                            earlier: Some(earlier),
                            ..caller.clone()
                        },
                    )
                }
                (Some(caller), Some(mut first)) => {
                    self.effects.watchers.extend(
                        (first.started && caller.progress).then(|| (first.seq, caller.clone())),
                    );
                    first.add_caller(caller.clone());
                    first.save(self.db)
                }
            };
        }
        self.take_new(entry, arrival)
    }

    pub(super) fn take_new(&mut self, mut entry: Entry, arrival: &Arrival) -> Result<()> {
        let standing = Standing::of(self.db, self.used_bytes, &entry.sender)?;
        let keeps_id = standing.keeps_id_of(&entry);
        let reply = match &arrival.request.args {
            Err(error) => Reply::because(Status::Refused, &error.0),
            Ok(_) if self.timing(&entry) == Timing::Passed => expired(),
            Ok(_) if builtin::ALL.contains(&&*entry.action) => self.run_builtin(&entry, arrival)?,
            Ok(_) if standing.is_over() => share::refusal(&entry.sender),
            // Whoever sends now is told. What was sent before waits until the config is mended.
            Ok(_) if self.step.config.has_mistake() && arrival.is_backlog => {
                return entry.insert(self.db, true, false);
            }
            Ok(_) => match self.judge(&entry) {
                Ok(allowed) => return entry.insert(self.db, true, allowed.is_parallel()),
                // The config that is on its way may allow it.
                Err(_) if self.first_open_push()?.is_some() => {
                    return entry.insert(self.db, true, false);
                }
                Err(refusal) => Reply::because(Status::Refused, refusal),
            },
        };
        self.answer(entry, keeps_id, reply)
    }

    fn timing(&self, entry: &Entry) -> Timing {
        entry
            .pending
            .deadline
            .under(self.step.config.ttl_of(&entry.action))
            .timing(self.step.now)
    }

    /// It is judged on arrival, so that a refusal does not queue, and again at the start, since the config may have changed.
    fn judge(&self, entry: &Entry) -> Result<Allowed, String> {
        if let Some(mistake) = &self.step.config.mistake {
            return Err(mistake.clone());
        } else if Digest::of_command(&entry.action, &entry.pending.args) != entry.digest {
            return Err("it was damaged on the box's disk".into());
        }
        if entry.id.is_none() && errand::needs_spool(&entry.pending.args) {
            return Err("the command has no `id`, and its file needs one".into());
        } else if let Some(errand) = Errand::of(&entry.action, &entry.pending.args) {
            if self.step.config.actions.contains_key(&entry.action) {
                return Err(format!(
                    "this box has an action of its own called `{}`",
                    entry.action
                ));
            }
            return Ok(Allowed::Errand(errand?.into()));
        }
        let action = roost_proto::find_action(&self.step.config.actions, &entry.action)?;
        if !action.repeatable && entry.id.is_none() {
            return Err(
                "the command has no `id`, and without one this action could run twice".into(),
            );
        } else if !action.repeatable && entry.pending.starts > 0 {
            return Err("the action is no longer repeatable".into());
        }
        Ok(Allowed::Action(action.invoke(&entry.pending.args)?.into()))
    }

    fn first_open_push(&self) -> Result<Option<Seq>> {
        let sql = "SELECT seq FROM command INDEXED BY command_push WHERE state < 2 AND action = 'config-push' ORDER BY seq";
        Ok(self.db.first(sql, [], |row| row.get(0))?)
    }

    /// Tells the next few commands in the queue of their deadline without making them wait for their turn. A step
    /// that has other work looks at just one, so a busy agent pays little for it.
    fn expire_waiting(&mut self) -> Result<()> {
        let is_idle = self.step.arrivals.is_empty() && self.step.results.is_empty();
        for entry in Entry::open_where(
            self.db,
            "state = 0 LIMIT ?1",
            [if is_idle { 32 } else { 1 }],
        )? {
            self.effects.waiting = true;
            if self.timing(&entry) == Timing::Passed {
                self.finish(&entry, expired())?;
            }
        }
        Ok(())
    }

    fn tell_if_delayed(
        &mut self,
        Arrival {
            route,
            request,
            incarnation,
            caller,
            ..
        }: &Arrival,
    ) -> Result<()> {
        let follower = caller.as_ref().filter(|caller| caller.follow.is_some());
        let Some((caller, id)) = follower.zip(request.id.as_ref()) else {
            return Ok(());
        };
        let Some(known) = rows::known(self.db, &route.sender, incarnation.as_ref(), id)? else {
            return Ok(());
        };
        let in_its_lane = "state = 1 AND parallel = (SELECT parallel FROM command WHERE seq = ?1 AND state = 0) LIMIT 1";
        if let Some(ahead) = Entry::open_where(self.db, in_its_lane, [known.seq])?.pop() {
            let is_own = ahead.sender == route.sender && ahead.incarnation == *incarnation;
            let behind = ahead.id.filter(|_| is_own).map(|id| (ahead.action, id));
            self.effects
                .delayed
                .push((caller.clone(), Answer::Waiting { behind }));
        }
        Ok(())
    }

    /// Marks the next commands of one lane as started, up to `limit` at a time. Unless the box `is_welcome` at the
    /// broker, only those that have come by drive start.
    fn start(&mut self, parallel: bool, limit: usize, is_welcome: bool) -> Result<()> {
        let sql = "SELECT count(*) FROM command WHERE state < 2 AND state = 1 AND parallel = ?1";
        let mut running: usize = self
            .db
            .first(sql, [parallel], |row| row.get(0))?
            .unwrap_or(0);
        while running < limit
            && let Some(mut entry) = Entry::open_where(
                self.db,
                "state = 0 AND parallel = ?1 ORDER BY seq LIMIT 1",
                [parallel],
            )?
            .pop()
        {
            match (self.timing(&entry), self.judge(&entry)) {
                (Timing::Passed, _) => self.finish(&entry, expired())?,
                (Timing::Undecided, _) => break,
                // What was sent after a config must find that in force.
                _ if parallel && self.first_open_push()?.is_some_and(|push| push < entry.seq) => {
                    break;
                }
                _ if !is_welcome && !entry.pending.by_drive => break,
                _ if self.step.login.is_none() && errand::needs_spool(&entry.pending.args) => break,
                (_, Err(refusal)) => {
                    self.finish(&entry, Reply::because(Status::Refused, refusal))?
                }
                (Timing::Unknown, Ok(Allowed::Action(invocation)))
                    if invocation.action.ttl().is_some() =>
                {
                    let reason = "the box's clock is not set, so it cannot tell that the action's `ttl` has not passed";
                    self.finish(&entry, Reply::because(Status::Expired, reason))?;
                }
                (timing, Ok(allowed)) => {
                    entry.started = true;
                    let pending = &mut entry.pending;
                    pending.starts += 1;
                    pending.has_runner = true;
                    pending.boot = Some(BOOT_ID.clone());
                    pending.caveat = caveat(timing).map(Into::into);
                    pending.after_crash = match &allowed {
                        Allowed::Action(it) if it.action.repeatable => AfterCrash::Repeat,
                        _ => AfterCrash::Interrupted,
                    };
                    entry.save(self.db)?;
                    let work = match allowed {
                        Allowed::Action(invocation) => Work::Launch(launch_of(&entry, *invocation)),
                        Allowed::Errand(errand) => Work::Errand {
                            errand,
                            is_resumed: false,
                            is_cancelled: false,
                        },
                    };
                    let start = Start::new(entry, work, &self.step.agent);
                    self.effects.starts.push(start);
                    running += 1;
                }
            }
        }
        Ok(())
    }
}

fn caveat(timing: Timing) -> Option<&'static str> {
    match timing {
        Timing::ByOwnClock => {
            Some("only the box's own clock says that it started before its deadline")
        }
        Timing::Unknown => {
            Some("the box's clock was not set, so it may have started after its deadline")
        }
        Timing::InTime | Timing::Passed | Timing::Undecided => None,
    }
}

fn expired() -> Reply {
    Reply::because(
        Status::Expired,
        "its deadline passed before the box could start it",
    )
}
