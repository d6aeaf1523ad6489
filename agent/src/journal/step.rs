//! One transaction of the journal: what has happened goes in, and what may happen now comes out.

use std::sync::Arc;

use anyhow::Result;
use roost_host::db::{self, Cached, Columns};
use roost_proto::{Digest, Name, Reply, Request, Route, Status, builtin, courier::PackedCommand};
use rusqlite::Connection;

use super::rows::{self, AfterCrash, Entry, ID_KEPT_MS, Pending, Seq};
use crate::{
    Config,
    action::Invocation,
    arrival::{Arrival, Caller},
    clock::{Deadline, Moment},
    runner,
    system::BOOT_ID,
};

/// Past this, commands stay in the broker's queue. It holds some 700,000 ids.
const MAX_JOURNAL_BYTES: u64 = 256 << 20;
/// Past this, nothing starts until the broker has taken results.
const MAX_WITH_RESULTS_BYTES: u64 = 320 << 20;
const MAX_PARALLEL: usize = 16;
/// A repeatable action that takes the agent down each time is not tried more often.
const MAX_STARTS: u32 = 5;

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
    /// The keys of replies that the broker has taken.
    pub(crate) delivered: Vec<i64>,
    pub(crate) results: Vec<(Seq, Reply)>,
    pub(crate) arrivals: Vec<Arrival>,
}

#[derive(Debug)]
pub(crate) struct Start {
    pub(crate) seq: Seq,
    pub(crate) invocation: Invocation,
    /// `running`, about this command.
    pub(crate) running: Reply,
    pub(crate) watchers: Vec<Caller>,
}

#[derive(Debug, Default)]
pub(crate) struct Effects {
    /// The journal is at its limit, and took none of the arrivals.
    pub(crate) full: bool,
    pub(crate) starts: Vec<Start>,
    pub(crate) kills: Vec<Seq>,
    /// New callers of running commands that asked for progress.
    pub(crate) watchers: Vec<(Seq, Caller)>,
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
    age: i64,
}

impl Step {
    pub(super) fn run(&self, db: &Connection, journal_id: &str, age: i64) -> Result<Effects> {
        let (mut turn, changes) =
            (Turn { db, step: self, journal_id, effects: Effects::default(), age }, db.total_changes());
        if self.recover {
            Entry::open_where(db, "state = 1", [])?.into_iter().try_for_each(|entry| turn.recover(entry))?;
        }
        if self.anchor {
            turn.anchor_deadlines()?;
        }
        for (seq, reply) in &self.results {
            Entry::open_by_seq(db, *seq)?
                .into_iter()
                .try_for_each(|entry| turn.finish(&entry, reply.clone()))?;
        }
        rows::delivered(db, &self.delivered)?;
        let mut used = db::used_bytes(db)?;
        if used > MAX_JOURNAL_BYTES {
            rows::prune(db, age)?;
            used = db::used_bytes(db)?;
        }
        turn.effects.full = used > MAX_JOURNAL_BYTES;
        if !turn.effects.full {
            self.arrivals.iter().try_for_each(|arrival| turn.take(arrival))?;
            turn.take_submissions()?;
        }
        if self.may_start && used <= MAX_WITH_RESULTS_BYTES {
            turn.start(false, 1)?;
            turn.start(true, MAX_PARALLEL)?;
        }
        turn.expire_waiting()?;
        // A step with nothing to do writes nothing.
        if db.total_changes() != changes {
            db.run("UPDATE journal SET age = ?1, epoch = ifnull(?2 - ?1, epoch)", (age, self.now.broker))?;
            rows::prune(db, age)?;
        }
        turn.effects.waiting |= turn.effects.full;
        Ok(turn.effects)
    }
}

impl Turn<'_> {
    pub(super) fn finish(&self, entry: &Entry, mut reply: Reply) -> Result<()> {
        // A repeatable action that crashed and cannot start again has not "never run".
        if !entry.started && entry.pending.starts > 0 {
            match reply.status {
                Status::Refused | Status::Expired => {
                    let why = reply.reason.unwrap_or_default();
                    reply = Reply::because(
                        Status::Interrupted,
                        format!("the agent died while it ran, and it was not repeated: {why}"),
                    );
                }
                _ => reply.started = reply.started.and(Some(true)),
            }
        }
        entry.finish(self.db, reply, self.age)
    }

    fn recover(&self, mut entry: Entry) -> Result<()> {
        let same_boot = entry.pending.boot.as_ref() == Some(&BOOT_ID);
        if let Some((pid, started)) = entry.pending.process.take().filter(|_| same_boot) {
            runner::end_orphan(pid, started);
        }
        match entry.pending.after_crash {
            AfterCrash::Rebooted if !same_boot => {
                self.finish(&entry, Reply::because(Status::Ok, "the box has rebooted"))
            }
            AfterCrash::Repeat if entry.pending.starts < MAX_STARTS => {
                Entry { started: false, ..entry }.save(self.db)
            }
            _ => self.finish(
                &entry,
                Reply::because(
                    Status::Interrupted,
                    "the agent stopped while it ran, so its outcome is unknown",
                ),
            ),
        }
    }

    /// In pages, since a backlog's arguments may not fit in memory.
    fn anchor_deadlines(&self) -> Result<()> {
        let seqs: Vec<Seq> = self.db.rows("SELECT seq FROM command WHERE state < 2", [], |row| row.get(0))?;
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

    pub(super) fn entry(&self, Arrival { route, request, expires, caller }: &Arrival) -> Entry {
        let pending = Pending {
            args: request.args.clone().unwrap_or_default(),
            deadline: Deadline::after(expires - self.step.now.uptime, self.step.now),
            callers: caller.iter().cloned().collect(),
            starts: 0,
            after_crash: AfterCrash::Interrupted,
            boot: None,
            process: None,
        };
        let (sender, action) = (route.sender.clone(), route.action.clone());
        Entry {
            seq: 0,
            sender,
            id: request.id.clone(),
            action,
            digest: request.digest.clone(),
            started: false,
            pending,
        }
    }

    /// Journals a command that is finished as soon as it has come.
    pub(super) fn answer(&self, mut entry: Entry, owns_id: bool, reply: Reply) -> Result<()> {
        entry.insert(self.db, owns_id, false)?;
        self.finish(&entry, reply)
    }

    fn take(&mut self, arrival: &Arrival) -> Result<()> {
        let mut entry = self.entry(arrival);
        if let Some(known) =
            entry.id.as_ref().map(|id| rows::known(self.db, &entry.sender, id)).transpose()?.flatten()
        {
            return match (&arrival.caller, Entry::open_by_seq(self.db, known.seq)?) {
                (None, _) => Ok(()),
                _ if known.digest != entry.digest => self.answer(entry, false, id_taken()),
                (Some(caller), None) => rows::owe(self.db, known.seq, caller),
                (Some(caller), Some(mut first)) => {
                    self.effects
                        .watchers
                        .extend((first.started && caller.progress).then(|| (first.seq, caller.clone())));
                    first.add_caller(caller.clone());
                    first.save(self.db)
                }
            };
        }
        let reply = match &arrival.request.args {
            Err(error) => Reply::because(Status::Refused, &error.0),
            Ok(_) if arrival.expires <= self.step.now.uptime => expired(),
            Ok(_) if builtin::ALL.contains(&&*entry.action) => self.run_builtin(&entry)?,
            Ok(_) => match self.invocation(&entry) {
                Ok(invocation) => return entry.insert(self.db, true, invocation.action.parallel),
                Err(refusal) => Reply::because(Status::Refused, refusal),
            },
        };
        self.answer(entry, true, reply)
    }

    /// Takes in the commands that came by drive. Their deadlines are wall-clock times.
    fn take_submissions(&mut self) -> Result<()> {
        let submitted: Vec<PackedCommand> =
            self.db.rows("SELECT command FROM inbox ORDER BY key", [], |row| row.cbor(0))?;
        for PackedCommand { sender, action, id, args, deadline, packed, cancelled } in submitted {
            let sql = "UPDATE journal SET epoch = max(epoch, ?1 - ?2) RETURNING epoch + ?2";
            let at_least: i64 =
                self.db.first(sql, [packed.as_millisecond(), self.age], |row| row.get(0))?.unwrap_or(0);
            let now = self.step.now.broker.unwrap_or(self.step.now.own.max(at_least));
            let is_new = rows::known(self.db, &sender, &id)?.is_none();
            let request = Request {
                id: Some(id),
                digest: Digest::of_command(&action, &args),
                progress: false,
                args: Ok(args),
            };
            let route = Route { agent: self.step.agent.clone(), action, sender };
            let arrival = Arrival {
                route,
                request,
                expires: self.step.now.uptime + deadline.as_millisecond() - now,
                caller: None,
            };
            if is_new && self.age > ID_KEPT_MS && now - packed.as_millisecond() > ID_KEPT_MS {
                let reason = "the drive is older than the box's memory of ids, so it was not run now, and may have been long ago";
                self.answer(self.entry(&arrival), true, Reply::because(Status::Interrupted, reason))?;
            } else if is_new && cancelled {
                self.answer(
                    self.entry(&arrival),
                    true,
                    Reply::withdrawn("it was cancelled before it reached the box"),
                )?;
            } else {
                self.take(&arrival)?;
            }
        }
        Ok(self.db.run("DELETE FROM inbox WHERE key > 0", []).map(drop)?)
    }

    /// It is judged on arrival, so that a refusal does not queue, and again at the start, since the config may have changed.
    fn invocation(&self, entry: &Entry) -> Result<Invocation, String> {
        let action = roost_proto::find_action(&self.step.config.actions, &entry.action)?;
        if !action.repeatable && entry.id.is_none() {
            return Err("the command has no `id`, and without one this action could run twice".into());
        } else if !action.repeatable && entry.pending.starts > 0 {
            return Err("the action is no longer repeatable".into());
        }
        action.invoke(&entry.pending.args)
    }

    /// Tells the next few commands in the queue of their deadline without making them wait for their turn. A step
    /// that has other work looks at just one, so a busy agent pays little for it.
    fn expire_waiting(&mut self) -> Result<()> {
        let is_idle = self.step.arrivals.is_empty() && self.step.results.is_empty();
        for entry in Entry::open_where(self.db, "state = 0 LIMIT ?1", [if is_idle { 32 } else { 1 }])? {
            self.effects.waiting = true;
            if entry.pending.deadline.has_passed(self.step.now) == Some(true) {
                self.finish(&entry, expired())?;
            }
        }
        Ok(())
    }

    /// Marks the next commands of one lane as started, up to `limit` at a time.
    fn start(&mut self, parallel: bool, limit: usize) -> Result<()> {
        let sql = "SELECT count(*) FROM command WHERE state < 2 AND state = 1 AND parallel = ?1";
        let mut running: usize = self.db.first(sql, [parallel], |row| row.get(0))?.unwrap_or(0);
        while running < limit
            && let Some(mut entry) =
                Entry::open_where(self.db, "state = 0 AND parallel = ?1 ORDER BY seq LIMIT 1", [parallel])?
                    .pop()
        {
            match (entry.pending.deadline.has_passed(self.step.now), self.invocation(&entry)) {
                (None, _) => break,
                (Some(true), _) => self.finish(&entry, expired())?,
                (_, Err(refusal)) => self.finish(&entry, Reply::because(Status::Refused, refusal))?,
                (_, Ok(invocation)) => {
                    let pending = &mut entry.pending;
                    (entry.started, pending.starts, pending.boot) =
                        (true, pending.starts + 1, Some(BOOT_ID.clone()));
                    pending.after_crash = match (invocation.action.reboots, invocation.action.repeatable) {
                        (true, _) => AfterCrash::Rebooted,
                        (_, true) => AfterCrash::Repeat,
                        _ => AfterCrash::Interrupted,
                    };
                    entry.save(self.db)?;
                    let watchers =
                        entry.pending.callers.iter().filter(|caller| caller.progress).cloned().collect();
                    self.effects.starts.push(Start {
                        seq: entry.seq,
                        invocation,
                        running: entry.sign(Reply::new(Status::Running)),
                        watchers,
                    });
                    running += 1;
                }
            }
        }
        Ok(())
    }
}

fn expired() -> Reply {
    Reply::because(Status::Expired, "its deadline passed before the box could start it")
}
