//! What is known of each box. Nothing here does I/O but the loading.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use anyhow::Result;
use jiff::Timestamp;
use roost_acl::{Directory, Operation};
use roost_host::db::{Cached, Columns};
use roost_proto::{
    Blob, Digest, Heartbeat, Info, Name, Topic, Vital,
    courier::Key,
    time::{from_ms, now_ms},
    verbs::{Agent, Job, State},
};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// Ten minutes at the default interval.
const LOADS_KEPT: usize = 60;
/// Longer than the two clones' longest turns.
const USED_TWICE_FOR: Duration = Duration::from_secs(600);
/// How long an agent may take to reconnect after an outage.
const RECONNECT_GRACE: Duration = Duration::from_secs(30);
/// Where no list of logins limits the names, this does.
const MAX_UNLISTED: usize = 100_000;

/// What is stored of a box. It changes when the box comes or goes, never with a mere heartbeat.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    pub(crate) tags: BTreeSet<Name>,
    pub(crate) seen: bool,
    /// Whether it was up when this was written.
    was_up: bool,
    /// `None` while it is up.
    last_heard: Option<i64>,
    pub(crate) boot: Option<i64>,
    pub(crate) patience_s: Option<u64>,
    /// The heartbeat fields that it has ever sent.
    pub(crate) measures: BTreeSet<String>,
    /// Its last answer to `info`, and the digest of its actions at the time.
    pub(crate) info: Option<Info>,
    pub(crate) actions: Option<Digest>,
    pub(crate) courier: Option<Courier>,
    /// The actions that Home Assistant has buttons for, and those for which it may have them still.
    pub(crate) buttons: BTreeSet<Name>,
    pub(crate) retired_buttons: BTreeSet<Name>,
    /// When its login was removed. The record stays until Home Assistant has been told.
    pub(crate) removed: Option<i64>,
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
    pub(crate) queued: u64,
    pub(crate) beat: Option<Heartbeat>,
    pub(crate) loads: VecDeque<f32>,
    /// The last finished job, until it has been announced.
    pub(crate) last_job: Option<Box<Job>>,
    pub(crate) asked_for_info: Option<Instant>,
    /// The roster's version at its last change.
    pub(crate) version: u64,
    up_until: Option<Instant>,
    /// It was up when this service stopped, so it is given time to reconnect before anybody is told that it is down.
    expected_until: Option<Instant>,
    heard: Option<i64>,
    skew_s: Option<i64>,
    earlier_instance: Option<String>,
    used_twice_until: Option<Instant>,
}

impl Member {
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

    pub(crate) fn describe(&self, name: &Name, now: Instant) -> Agent {
        let twice = self
            .used_twice_until
            .is_some_and(|until| until > now)
            .then(|| "its login is used twice: is a card cloned?".into());
        let state = self.state(now);
        Agent {
            name: name.clone(),
            state,
            takes_commands: self.takes_commands,
            last_heard: self.heard.or(self.record.last_heard).map(from_ms),
            skew_s: self.skew_s,
            tags: self.record.tags.clone(),
            queued: self.queued,
            warning: twice.or_else(|| self.beat.as_ref()?.problem.clone()),
            heartbeat: self.beat.clone().filter(|_| state == State::Up),
        }
    }

    fn go_down(&mut self) {
        (self.up_until, self.expected_until) = (None, None);
        (self.record.was_up, self.record.last_heard) = (false, self.heard.or(self.record.last_heard));
    }

    /// Notes an `up` heartbeat. True if the agent has started or come back.
    fn go_up(&mut self, beat: Heartbeat, now: Instant) -> bool {
        let (wall, record) = (now_ms(), &mut self.record);
        let old_instance = self.beat.as_ref().and_then(|old| old.instance.clone());
        let arrived = self.up_until.is_none() || old_instance != beat.instance;
        if old_instance != beat.instance {
            if beat.instance.is_some() && self.earlier_instance == beat.instance {
                self.used_twice_until = Some(now + USED_TWICE_FOR);
            }
            self.earlier_instance = old_instance;
        }
        (self.up_until, self.expected_until) = (Some(now + beat.patience()), None);
        self.skew_s = beat.time.map(|time| (time.as_millisecond() - wall) / 1_000);
        (record.seen, record.was_up, record.last_heard) = (true, true, None);
        record.patience_s = Some(beat.patience().as_secs_f64().ceil() as u64);
        record.courier.iter_mut().for_each(|courier| courier.settled = true);
        // Each heartbeat gives a slightly different boot time, and Home Assistant would record them all.
        let boot = beat.uptime_s.map(|uptime| {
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

/// What must still be done for a box.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Due {
    /// Publish its discovery config and its status topics.
    pub(crate) everything: bool,
    /// Publish its queue and its last outcome.
    pub(crate) jobs: bool,
    /// First show Home Assistant what was removed while it was away, since it removes only what it has discovered.
    pub(crate) ghosts: bool,
}

pub(crate) struct Roster {
    pub(crate) members: BTreeMap<Name, Member>,
    /// Boxes whose login is gone.
    pub(crate) removed: BTreeMap<Name, Record>,
    pub(crate) unsaved: BTreeSet<Name>,
    pub(crate) due: BTreeMap<Name, Due>,
    /// Grows with every change that the status page shows.
    pub(crate) version: u64,
    /// The version at which a box or a login last came or went.
    pub(crate) membership_version: u64,
    pub(crate) clock_wanted: bool,
    /// The login whose role decides Home Assistant's buttons.
    pub(crate) home_assistant: Option<Name>,
    directory: watch::Receiver<Directory>,
    rules_digest: Option<Digest>,
    /// There is no list of logins, so whatever beats is a box.
    open: bool,
}

impl std::fmt::Debug for Roster {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Roster of {}", self.members.len())
    }
}

impl Roster {
    pub(crate) fn load(db: &Connection, mut directory: watch::Receiver<Directory>) -> Result<Self> {
        directory.mark_changed();
        let (mut members, mut removed, now) =
            (BTreeMap::<Name, Member>::new(), BTreeMap::new(), Instant::now());
        for (name, record) in
            db.rows("SELECT name, record FROM box", [], |row| Ok((row.parsed(0)?, row.cbor::<Record>(1)?)))?
        {
            if record.removed.is_some() {
                removed.insert(name, record);
            } else {
                let expected_until = record
                    .was_up
                    .then(|| now + RECONNECT_GRACE.max(Duration::from_secs(record.patience_s.unwrap_or(0))));
                members.insert(
                    name,
                    Member { record, expected_until, takes_commands: true, ..Member::default() },
                );
            }
        }
        for (name, queued) in crate::history::open_counts(db)? {
            members.entry(name).or_default().queued = queued;
        }
        let (unsaved, due) = Default::default();
        Ok(Self {
            members,
            removed,
            unsaved,
            due,
            version: 0,
            membership_version: 0,
            clock_wanted: true,
            home_assistant: None,
            directory,
            rules_digest: None,
            open: false,
        })
    }

    /// Makes a box of each login that may beat or take commands, and removes those whose login is gone.
    pub(crate) fn follow_logins(&mut self, embedded: bool) {
        if !self.directory.has_changed().unwrap_or(false) {
            return;
        }
        let mut watched = self.directory.clone();
        self.directory.mark_unchanged();
        let directory = watched.borrow_and_update();
        self.open = !embedded && directory.logins.len() <= 1;
        let gone = self.members.keys().filter(|name| !self.open && !directory.logins.contains_key(*name));
        gone.cloned().collect::<Vec<_>>().iter().for_each(|name| self.remove(name));
        let agent_roles: BTreeSet<&str> =
            directory.rules.roles().filter(|role| role.takes_commands()).map(|role| &*role.name).collect();
        for (name, login) in &directory.logins {
            let takes_commands = agent_roles.contains(&*login.role);
            let beats = || {
                directory.role_of(name).is_some_and(|role| {
                    role.allows(Operation::Publish, name, &Topic::Heartbeat(name.clone()).to_string())
                })
            };
            match self.members.get_mut(name) {
                Some(member) => member.takes_commands = takes_commands,
                None if takes_commands || beats() => self.admit(name, takes_commands),
                None => {}
            }
        }
        let home_assistant = directory
            .logins
            .iter()
            .find(|(_, login)| &*login.role == "homeassistant")
            .map(|(name, _)| name.clone());
        let digest = Digest::of(&(directory.rules.text(), &home_assistant));
        self.home_assistant = home_assistant;
        if self.rules_digest.replace(digest.clone()) != Some(digest) {
            self.announce_all();
        }
        self.version += 1;
        self.membership_version = self.version;
    }

    fn admit(&mut self, name: &Name, takes_commands: bool) {
        // A new box under an old name inherits only the duty to remove the old one's buttons.
        let retired_buttons =
            self.removed.remove(name).map(|old| &old.buttons | &old.retired_buttons).unwrap_or_default();
        let record = Record { retired_buttons, ..Record::default() };
        self.members.insert(name.clone(), Member { record, takes_commands, ..Member::default() });
        self.edit(name, |_| ());
        self.unsaved.insert(name.clone());
        self.due.entry(name.clone()).or_default().everything = true;
    }

    pub(crate) fn remove(&mut self, name: &Name) {
        if let Some(Member { record: Record { buttons, retired_buttons, measures, .. }, .. }) =
            self.members.remove(name)
        {
            self.removed.insert(
                name.clone(),
                Record { buttons, retired_buttons, measures, removed: Some(now_ms()), ..Record::default() },
            );
            self.unsaved.insert(name.clone());
            self.due.entry(name.clone()).or_default().everything = true;
        }
    }

    /// Changes a box. If its record changes, it is stored and announced.
    pub(crate) fn edit<T>(&mut self, name: &Name, change: impl FnOnce(&mut Member) -> T) -> Option<T> {
        let member = self.members.get_mut(name)?;
        let before = member.record.clone();
        let value = change(member);
        self.version += 1;
        member.version = self.version;
        if member.record != before {
            self.unsaved.insert(name.clone());
            self.due.entry(name.clone()).or_default().everything = true;
        }
        Some(value)
    }

    /// Notes a change in a box's open jobs.
    pub(crate) fn count_jobs(&mut self, name: &Name, opened: i64, finished: Option<Job>) {
        if let Some(member) = self.members.get_mut(name) {
            self.version += 1;
            (member.queued, member.version) = (member.queued.saturating_add_signed(opened), self.version);
            member.last_job = finished.map(Box::new).or(member.last_job.take());
            self.due.entry(name.clone()).or_default().jobs = true;
        }
    }

    /// Notes a heartbeat or a will. Gives whether the box was up before and is now, unless the message counts for nothing.
    pub(crate) fn hear(&mut self, name: &Name, beat: Heartbeat, now: Instant) -> Option<(bool, bool)> {
        if self.open && !self.members.contains_key(name) && self.members.len() < MAX_UNLISTED {
            self.admit(name, beat.journal.is_some());
            self.membership_version = self.version;
        }
        let member = self.members.get(name)?;
        let was_up = member.up_until.is_some();
        // In a cluster, the will of an old connection can arrive after the new one's first heartbeat.
        let stale = |known: &Heartbeat| {
            known.instance.is_some() && beat.instance.is_some() && known.instance != beat.instance
        };
        if beat.status != Vital::Up && member.beat.as_ref().is_some_and(stale) {
            return None;
        }
        let is_up = beat.status == Vital::Up;
        let arrived = self.edit(name, |member| {
            // A will is the broker's word, not the box's.
            member.heard = if beat.status == Vital::Lost { member.heard } else { Some(now_ms()) };
            if is_up {
                return member.go_up(beat, now);
            }
            member.go_down();
            false
        });
        self.clock_wanted |= arrived?;
        Some((was_up, is_up))
    }

    /// Marks the boxes that have been silent for too long.
    pub(crate) fn expire(&mut self, now: Instant) {
        let silent = self.members.iter().filter(|(_, member)| {
            member.up_until.or(member.expected_until).is_some_and(|until| until <= now)
        });
        for name in silent.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.edit(&name, Member::go_down);
        }
    }

    pub(crate) fn announce_all(&mut self) {
        for name in self.members.keys().chain(self.removed.keys()) {
            self.due.entry(name.clone()).or_default().everything = true;
        }
    }

    /// Home Assistant has started.
    pub(crate) fn revisit_ghosts(&mut self) {
        let haunted = self
            .members
            .iter()
            .filter(|(_, member)| !member.record.retired_buttons.is_empty())
            .map(|(name, _)| name);
        for name in haunted.chain(self.removed.keys()) {
            self.due.insert(name.clone(), Due { everything: true, jobs: false, ghosts: true });
        }
    }

    /// For a clean stop: the time is otherwise not stored while a box is up.
    pub(crate) fn note_last_heard(&mut self) {
        for (name, member) in self.members.iter_mut().filter(|(_, member)| member.up_until.is_some()) {
            member.record.last_heard = member.heard;
            self.unsaved.insert(name.clone());
        }
    }

    pub(crate) fn boot_of(record: &Record) -> Option<Timestamp> {
        record.boot.map(|boot| from_ms(boot / 1_000 * 1_000))
    }
}
