//! The boxes, and what must still be stored and announced of them. Nothing here does I/O but the loading.

mod member;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::Result;
use roost_acl::{Directory, Operation};
use roost_proto::{
    Digest, Heartbeat, Name, Status, Topic, Vital,
    verbs::{Job, State},
};
use roost_store::{
    clock::{Now, Stamp},
    db::{Cached, Columns},
};
use rusqlite::Connection;
use tokio::sync::watch;

pub(crate) use self::member::{Courier, Member, Record};

/// How long an agent may take to reconnect after an outage.
const RECONNECT_GRACE: Duration = Duration::from_secs(30);
/// Where no list of logins limits the names, this does.
const MAX_UNLISTED: usize = 100_000;

/// What must still be published for a box, beside its queue and its last outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Due {
    /// Publish its discovery config and its status topics.
    pub(crate) everything: bool,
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
                members.entry(name).or_insert(Member::new(record, true)).expected_until = expected_until;
            }
        }
        for (name, queued, running) in crate::history::open_counts(db)? {
            let member = members.entry(name).or_default();
            member.queued = queued;
            member.running = running;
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
    pub(crate) fn follow_logins(&mut self, embedded: bool, now: impl Fn() -> Stamp) {
        if !self.directory.has_changed().unwrap_or(false) {
            return;
        }
        let mut watched = self.directory.clone();
        self.directory.mark_unchanged();
        let directory = watched.borrow_and_update();
        self.open = !embedded && directory.logins.len() <= 1;
        let gone = self.members.keys().filter(|name| !self.open && !directory.logins.contains_key(*name));
        gone.cloned().collect::<Vec<_>>().iter().for_each(|name| self.remove(name, now()));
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
                Some(member) => {
                    // While its role is missing, a box stays what it was.
                    member.missing_role =
                        directory.rules.role(&login.role).is_err().then(|| login.role.clone());
                    let was_agent = member.record.info.is_some() || !member.record.seen;
                    member.takes_commands = takes_commands || (member.missing_role.is_some() && was_agent);
                }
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
        // A new box under an old name inherits only the duty to remove the old one's entities.
        let retired = self.removed.remove(name).map(|old| old.retired).unwrap_or_default();
        let record = Record { retired, ..Record::default() };
        self.members.insert(name.clone(), Member::new(record, takes_commands));
        self.edit(name, |_| ());
        self.unsaved.insert(name.clone());
        self.due.entry(name.clone()).or_default().everything = true;
    }

    pub(crate) fn remove(&mut self, name: &Name, now: Stamp) {
        if let Some(Member { record, .. }) = self.members.remove(name) {
            let retired = &record.entities | &record.retired;
            self.removed.insert(name.clone(), Record { retired, removed: Some(now), ..Record::default() });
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

    /// The journal of each box that is up with the one that the history knows.
    pub(crate) fn live_journals(&self, now: Instant) -> BTreeMap<Name, String> {
        let live = self.members.iter().filter(|(_, member)| member.state(now) == State::Up);
        let journal = |(name, member): (&Name, &Member)| {
            let known = &member.record.info.as_ref()?.journal;
            (member.beat.as_ref()?.journal.as_ref() == Some(known)).then(|| (name.clone(), known.clone()))
        };
        live.filter_map(journal).collect()
    }

    /// Notes that one of a box's jobs has changed its status.
    pub(crate) fn count_job(
        &mut self,
        name: &Name,
        before: Option<Status>,
        after: Status,
        finished: Option<Job>,
    ) {
        if let Some(member) = self.members.get_mut(name) {
            let change =
                |counts: fn(Status) -> bool| i64::from(counts(after)) - i64::from(before.is_some_and(counts));
            member.queued = member.queued.saturating_add_signed(change(|status| !status.is_final()));
            member.running = member.running.saturating_add_signed(change(|status| status == Status::Running));
            self.version += 1;
            member.version = self.version;
            member.last_job = finished.map(Box::new).or(member.last_job.take());
            self.due.entry(name.clone()).or_default();
        }
    }

    /// Notes a heartbeat or a will. Gives whether the box was up before and is now, unless the message counts for nothing.
    pub(crate) fn hear(
        &mut self,
        name: &Name,
        beat: Heartbeat,
        now: Instant,
        time: &Now,
    ) -> Option<(bool, bool)> {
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
            member.heard = if beat.status == Vital::Lost { member.heard } else { Some(time.stamp()) };
            if is_up {
                return member.go_up(beat, now, time);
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
        let haunted =
            self.members.iter().filter(|(_, member)| !member.record.retired.is_empty()).map(|(name, _)| name);
        for name in haunted.chain(self.removed.keys()) {
            self.due.insert(name.clone(), Due { everything: true, ghosts: true });
        }
    }

    /// For a clean stop: the time is otherwise not stored while a box is up.
    pub(crate) fn note_last_heard(&mut self) {
        for (name, member) in self.members.iter_mut().filter(|(_, member)| member.up_until.is_some()) {
            member.record.last_heard = member.heard;
            self.unsaved.insert(name.clone());
        }
    }
}
