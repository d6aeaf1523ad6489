//! What is known of one box.

use std::{
    collections::{BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use roost_courier::Key;
use roost_proto::{
    Blob, Digest, Heartbeat, Info, Name,
    verbs::{Agent, Job, State},
};
use roost_store::clock::{Now, Stamp};
use serde::{Deserialize, Serialize};

/// Ten minutes at the default interval.
const LOADS_KEPT: usize = 60;
/// Longer than the two clones' longest turns.
const USED_TWICE_FOR: Duration = Duration::from_secs(600);

/// What is stored of a box. It changes when the box comes or goes, never with a mere heartbeat.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    pub(crate) tags: BTreeSet<Name>,
    pub(crate) seen: bool,
    /// Whether it was up when this was written.
    pub(super) was_up: bool,
    /// `None` while it is up.
    pub(super) last_heard: Option<Stamp>,
    /// In milliseconds since 1970.
    pub(crate) boot: Option<i64>,
    pub(crate) patience_s: Option<u64>,
    /// The heartbeat fields that it has ever sent.
    pub(crate) measures: BTreeSet<String>,
    /// Its last answer to `info`, and the digest of its actions at the time.
    pub(crate) info: Option<Info>,
    pub(crate) actions: Option<Digest>,
    pub(crate) courier: Option<Courier>,
    /// The keys of its entities in Home Assistant, and of former ones that may be there still.
    pub(crate) entities: BTreeSet<String>,
    pub(crate) retired: BTreeSet<String>,
    /// When its login was removed. The record stays until Home Assistant has been told.
    pub(crate) removed: Option<Stamp>,
    /// Whether its retained messages have been cleared since then.
    pub(crate) cleared: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Courier {
    pub(crate) key: Key,
    /// The two public halves, for a join that is repeated.
    pub(crate) offers: (Blob, Blob),
    /// Set by the box's first heartbeat. From then on no repeated join changes the key.
    pub(crate) settled: bool,
}

#[derive(Default)]
pub(crate) struct Member {
    pub(crate) record: Record,
    pub(crate) takes_commands: bool,
    /// Its open jobs, and those of them that have started.
    pub(crate) queued: u64,
    pub(crate) running: u64,
    pub(crate) beat: Option<Heartbeat>,
    pub(crate) loads: VecDeque<f32>,
    /// The last finished job, until it has been announced.
    pub(crate) last_job: Option<Box<Job>>,
    pub(crate) asked_for_info: Option<Instant>,
    /// The roster's version at its last change.
    pub(crate) version: u64,
    pub(super) up_until: Option<Instant>,
    /// It was up when this service stopped, so it is given time to reconnect before anybody is told that it is down.
    pub(super) expected_until: Option<Instant>,
    pub(super) heard: Option<Stamp>,
    pub(super) missing_role: Option<Name>,
    skew_s: Option<i64>,
    earlier_instance: Option<String>,
    used_twice_until: Option<Instant>,
}

impl Member {
    pub(super) fn new(record: Record, takes_commands: bool) -> Self {
        Self { record, takes_commands, ..Self::default() }
    }

    pub(crate) fn state(&self, now: Instant) -> State {
        match self.up_until {
            Some(until) if until > now => State::Up,
            _ if self.record.seen => State::Down,
            _ => State::Never,
        }
    }

    /// How much longer it may be silent before it is known to be down.
    pub(crate) fn patience(&self, now: Instant) -> Duration {
        self.up_until
            .or(self.expected_until)
            .map_or(Duration::ZERO, |until| until.saturating_duration_since(now))
    }

    pub(crate) fn describe(&self, name: &Name, now: Instant, time: &Now) -> Agent {
        let locked_out =
            self.missing_role.as_ref().map(|role| format!("its role `{role}` is missing from the rules"));
        let twice = self
            .used_twice_until
            .is_some_and(|until| until > now)
            .then(|| "its login is used twice: is a card cloned?".into());
        let state = self.state(now);
        Agent {
            name: name.clone(),
            state,
            takes_commands: self.takes_commands,
            last_heard: self.heard.or(self.record.last_heard).map(|heard| time.show(heard)),
            skew_s: self.skew_s,
            tags: self.record.tags.clone(),
            queued: self.queued,
            running: self.running,
            warning: locked_out.or(twice).or_else(|| self.beat.as_ref()?.problem.clone()),
            heartbeat: self.beat.clone().filter(|_| state == State::Up),
        }
    }

    pub(super) fn go_down(&mut self) {
        (self.up_until, self.expected_until) = (None, None);
        (self.record.was_up, self.record.last_heard) = (false, self.heard.or(self.record.last_heard));
    }

    /// Notes an `up` heartbeat. True if the agent has started or come back.
    pub(super) fn go_up(&mut self, beat: Heartbeat, now: Instant, time: &Now) -> bool {
        let (wall, record) = (time.date().map(|date| date.as_millisecond()), &mut self.record);
        let old_instance = self.beat.as_ref().and_then(|old| old.instance.clone());
        let arrived = self.up_until.is_none() || old_instance != beat.instance;
        if old_instance != beat.instance {
            if beat.instance.is_some() && self.earlier_instance == beat.instance {
                self.used_twice_until = Some(now + USED_TWICE_FOR);
            }
            self.earlier_instance = old_instance;
        }
        (self.up_until, self.expected_until) = (Some(now + beat.patience()), None);
        self.skew_s = beat.time.zip(wall).map(|(time, wall)| (time.as_millisecond() - wall) / 1_000);
        (record.seen, record.was_up, record.last_heard) = (true, true, None);
        record.patience_s = Some(beat.patience().as_secs_f64().ceil() as u64);
        record.courier.iter_mut().for_each(|courier| courier.settled = true);
        // Each heartbeat gives a slightly different boot time, and Home Assistant would record them all.
        let boot = beat.uptime_s.zip(wall).map(|(uptime, wall)| {
            wall.saturating_sub(i64::try_from(uptime).unwrap_or(0).saturating_mul(1_000)).max(0)
        });
        if boot.is_some_and(|boot| record.boot.is_none_or(|known| known.abs_diff(boot) > 15_000)) {
            record.boot = boot;
        }
        let measures = [
            ("load1", beat.load1),
            ("mem_used_pct", beat.mem_used_pct),
            ("disk_used_pct", beat.disk_used_pct),
            ("temp_c", beat.temp_c),
        ];
        for (key, _) in measures.into_iter().filter(|(_, value)| value.is_some()) {
            if !record.measures.contains(key) {
                record.measures.insert(key.into());
            }
        }
        self.loads.extend(beat.load1.map(|load| load as f32));
        self.loads.drain(..self.loads.len().saturating_sub(LOADS_KEPT));
        self.beat = Some(beat);
        arrived
    }
}
