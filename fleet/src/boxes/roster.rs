//! All boxes, and what must still be stored and announced of them. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    time::Instant,
};

use roost_acl::{Directory, Login, Operation};
use roost_proto::{Digest, Heartbeat, Info, Name, Status, Topic, verbs::Job};
use roost_store::clock::{Now, Stamp};

use super::{
    member::{InfoQuery, Member},
    record::Record,
};

/// Where no list of logins limits the names, this does.
const MAX_UNLISTED: usize = 100_000;
const HOME_ASSISTANT_ROLE: &str = "homeassistant";

/// What must still be published for a box. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Due {
    /// Its queue, its last outcome and its problems.
    Jobs,
    /// Its discovery config and all its status topics.
    Everything,
    /// First its retired entities, since Home Assistant removes only what it has discovered.
    Retirements,
}

/// What a heartbeat or a will has meant.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Heard {
    pub(crate) was_up: bool,
    pub(crate) is_up: bool,
    pub(crate) info_query: Option<InfoQuery>,
}

/// Grows with every change that the status page shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(u64);

/// What one commit must store.
#[derive(Clone)]
pub(super) struct Unsaved {
    /// `None` deletes one.
    pub(super) records: Vec<(Name, Option<Record>)>,
    pub(super) renames: Vec<(Name, Name)>,
}

struct Entry {
    member: Member,
    changed: Version,
}

#[derive(Default)]
pub(crate) struct Roster {
    entries: BTreeMap<Name, Entry>,
    /// Boxes whose login is gone.
    removed: BTreeMap<Name, Record>,
    unsaved: BTreeSet<Name>,
    unsaved_renames: Vec<(Name, Name)>,
    /// Former names whose status topics are still to be cleared.
    vacated: Vec<Name>,
    /// Ids in Home Assistant that are not their box's name, and so are not free for a new box of that name.
    lent_ids: BTreeSet<Name>,
    due: BTreeMap<Name, Due>,
    version: Version,
    /// When a box or a login last came or went.
    membership_changed: Version,
    /// A box has arrived since the time was last sent.
    is_time_wanted: bool,
    /// The login whose role decides Home Assistant's buttons.
    home_assistant: Option<Name>,
    rules_digest: Option<Digest>,
    /// There is no list of logins, so whatever beats is a box.
    is_open: bool,
}

impl Roster {
    pub(super) fn restored(records: Vec<(Name, Record)>, now: Instant) -> Self {
        let mut roster = Self {
            is_time_wanted: true,
            ..Self::default()
        };
        for (name, record) in records {
            roster.lent_ids.extend(record.device_id.clone());
            if record.removed.is_some() {
                roster.removed.insert(name, record);
            } else {
                roster.insert(name, Member::restored(record, now));
            }
        }
        roster
    }

    fn insert(&mut self, name: Name, member: Member) {
        self.version.0 += 1;
        self.membership_changed = self.version;
        self.entries.insert(
            name,
            Entry {
                member,
                changed: self.version,
            },
        );
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Member> {
        self.entries.get(name).map(|entry| &entry.member)
    }

    /// In order of name.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&Name, &Member)> {
        self.after(None)
    }

    pub(crate) fn after(&self, cursor: Option<Name>) -> impl Iterator<Item = (&Name, &Member)> {
        let start = cursor.map_or(Bound::Unbounded, Bound::Excluded);
        self.entries
            .range((start, Bound::Unbounded))
            .map(|(name, entry)| (name, &entry.member))
    }

    pub(crate) fn version(&self) -> Version {
        self.version
    }

    /// `None` if boxes have also come or gone.
    pub(crate) fn changed_since(
        &self,
        seen: Version,
    ) -> Option<impl Iterator<Item = (&Name, &Member)>> {
        let changed = self
            .entries
            .iter()
            .filter(move |(_, entry)| entry.changed > seen);
        (seen >= self.membership_changed)
            .then(|| changed.map(|(name, entry)| (name, &entry.member)))
    }

    pub(crate) fn removed(&self, name: &Name) -> Option<&Record> {
        self.removed.get(name)
    }

    pub(crate) fn home_assistant(&self) -> Option<&Name> {
        self.home_assistant.as_ref()
    }

    /// Makes a box of each login that may beat or take commands, and removes those whose login is gone.
    pub(super) fn follow_logins(
        &mut self,
        directory: &Directory,
        has_all_logins: bool,
        now: Stamp,
    ) {
        self.is_open = !has_all_logins && directory.logins.len() <= 1;
        let gone = self
            .entries
            .keys()
            .filter(|name| !self.is_open && directory.login(name).is_none());
        for name in gone.cloned().collect::<Vec<_>>() {
            match self.new_name_of(&name, directory) {
                Some(new) => self.rename(name, new),
                None => self.remove(&name, now),
            }
        }
        let agent_roles = directory.rules.roles().filter(|role| role.takes_commands());
        let agent_roles: BTreeSet<&str> = agent_roles.map(|role| &*role.name).collect();
        for (name, login) in named_logins(directory) {
            let name = &name;
            let takes_commands = agent_roles.contains(&*login.role);
            let role = directory.role_of(name);
            let beats = || {
                role.is_some_and(|role| {
                    role.allows(
                        Operation::Publish,
                        name,
                        &Topic::Heartbeat(name.clone()).to_string(),
                    )
                })
            };
            match self.entries.get_mut(name) {
                Some(entry) => entry
                    .member
                    .set_role(takes_commands, role.is_none().then(|| login.role.clone())),
                None if takes_commands || beats() => self.admit(name, takes_commands),
                None => {}
            }
        }
        let home_assistant =
            named_logins(directory).find(|(_, login)| &*login.role == HOME_ASSISTANT_ROLE);
        self.home_assistant = home_assistant.map(|(name, _)| name);
        let digest = Some(Digest::of(&(directory.rules.text(), &self.home_assistant)));
        if self.rules_digest != digest {
            self.rules_digest = digest;
            self.announce_all();
        }
        self.version.0 += 1;
        self.membership_changed = self.version;
    }

    fn new_name_of(&self, old: &Name, directory: &Directory) -> Option<Name> {
        let incarnation = self.get(old)?.record().incarnation.as_ref()?;
        let (new, _) = named_logins(directory)
            .find(|(_, login)| login.incarnation.as_ref() == Some(incarnation))?;
        Some(new).filter(|new| !self.entries.contains_key(new))
    }

    fn rename(&mut self, old: Name, new: Name) {
        let Some(Entry { mut member, .. }) = self.entries.remove(&old) else {
            return;
        };
        let id = member.record().device_id(&old).clone();
        self.lent_ids.insert(id.clone());
        member.record_mut().device_id = Some(id);
        member.record_mut().known_as.get_or_insert(old.clone());
        self.removed.remove(&new);
        self.insert(new.clone(), member);
        self.note_new_record(&new);
        self.unsaved.insert(old.clone());
        self.vacated.push(old.clone());
        self.unsaved_renames.push((old, new));
    }

    fn admit(&mut self, name: &Name, takes_commands: bool) {
        // A new box under an old name inherits only the duty to remove the old one's entities.
        let record = match self.removed.remove(name) {
            Some(Record {
                retired, device_id, ..
            }) => Record {
                retired,
                device_id,
                ..Record::default()
            },
            None => Record {
                device_id: self.id_in_place_of(name),
                ..Record::default()
            },
        };
        self.insert(name.clone(), Member::new(record, takes_commands));
        self.note_new_record(name);
    }

    /// For a new box, if Home Assistant knows another by its name.
    fn id_in_place_of(&mut self, name: &Name) -> Option<Name> {
        self.lent_ids.get(name)?;
        let id = Name::exact(&format!("{name:.40}-{}", roost_proto::random_id()))?;
        self.lent_ids.insert(id.clone());
        Some(id)
    }

    pub(crate) fn remove(&mut self, name: &Name, now: Stamp) {
        let Some(Entry { member, .. }) = self.entries.remove(name) else {
            return;
        };
        let retired = &member.record().entities | &member.record().retired;
        self.removed.insert(
            name.clone(),
            Record {
                retired,
                removed: Some(now),
                device_id: member.record().device_id.clone(),
                ..Record::default()
            },
        );
        self.note_new_record(name);
    }

    fn note_new_record(&mut self, name: &Name) {
        self.unsaved.insert(name.clone());
        make_due(&mut self.due, name, Due::Everything);
    }

    /// Changes what is not stored of a box.
    fn touch(&mut self, name: &Name) -> Option<&mut Member> {
        let entry = self.entries.get_mut(name)?;
        self.version.0 += 1;
        entry.changed = self.version;
        Some(&mut entry.member)
    }

    /// If the box's record changes, it is stored and announced.
    fn edit<T>(&mut self, name: &Name, change: impl FnOnce(&mut Member) -> T) -> Option<T> {
        let member = self.touch(name)?;
        let before = member.record().clone();
        let value = change(member);
        if *member.record() != before {
            self.note_new_record(name);
        }
        Some(value)
    }

    pub(crate) fn edit_record<T>(
        &mut self,
        name: &Name,
        change: impl FnOnce(&mut Record) -> T,
    ) -> Option<T> {
        self.edit(name, |member| change(member.record_mut()))
    }

    pub(super) fn set_info(&mut self, name: &Name, info: Info) {
        self.edit(name, |member| member.set_info(info));
    }

    /// At the start, from the history.
    pub(crate) fn set_job_counts(&mut self, name: &Name, open: u64, running: u64) {
        if let Some(member) = self.touch(name) {
            member.set_job_counts(open, running);
        }
    }

    /// Notes that one of a box's jobs has changed its status.
    pub(crate) fn count_job(
        &mut self,
        name: &Name,
        before: Option<Status>,
        after: Status,
        finished: Option<Job>,
    ) {
        let Some(member) = self.touch(name) else {
            return;
        };
        member.count_job(before, after, finished);
        make_due(&mut self.due, name, Due::Jobs);
    }

    /// `None` if the heartbeat or will counts for nothing.
    pub(super) fn hear(
        &mut self,
        name: &Name,
        beat: Heartbeat,
        now: Instant,
        time: &Now,
    ) -> Option<Heard> {
        if self.is_open && !self.entries.contains_key(name) && self.entries.len() < MAX_UNLISTED {
            self.admit(name, beat.journal.is_some());
        }
        let mut has_other_problems = false;
        let (has_arrived, heard) = self.edit(name, |member| {
            let was_up = member.presence().is_lit();
            let has_arrived = member.hear(beat, now, time)?;
            has_other_problems = member.note_problems(now);
            let is_up = member.presence().is_lit();
            let info_query = if is_up {
                member.take_info_query(now)
            } else {
                None
            };
            Some((
                has_arrived,
                Heard {
                    was_up,
                    is_up,
                    info_query,
                },
            ))
        })??;
        self.is_time_wanted |= has_arrived;
        if has_other_problems {
            make_due(&mut self.due, name, Due::Jobs);
        }
        Some(heard)
    }

    /// Marks the boxes that have been silent for too long.
    pub(super) fn expire(&mut self, now: Instant) {
        let silent = self
            .entries
            .iter_mut()
            .filter_map(|(name, entry)| entry.member.lapse(now).then(|| name.clone()));
        for name in silent.collect::<Vec<_>>() {
            self.edit(&name, Member::record_down);
        }
    }

    pub(super) fn is_time_wanted(&self) -> bool {
        self.is_time_wanted
    }

    pub(super) fn note_time_sent(&mut self) {
        self.is_time_wanted = false;
    }

    pub(crate) fn announce_all(&mut self) {
        for name in self.entries.keys().chain(self.removed.keys()) {
            make_due(&mut self.due, name, Due::Everything);
        }
    }

    /// For a Home Assistant that has just started.
    pub(crate) fn announce_retirements(&mut self) {
        let with_retired = self
            .entries
            .iter()
            .filter(|(_, entry)| !entry.member.record().retired.is_empty());
        for name in with_retired
            .map(|(name, _)| name)
            .chain(self.removed.keys())
        {
            make_due(&mut self.due, name, Due::Retirements);
        }
    }

    pub(crate) fn take_due(&mut self) -> Option<(Name, Due)> {
        self.due.pop_first()
    }

    /// Those that no box has taken since.
    pub(crate) fn take_vacated(&mut self) -> Vec<Name> {
        let mut vacated = std::mem::take(&mut self.vacated);
        vacated.retain(|name| !self.entries.contains_key(name));
        vacated
    }

    pub(crate) fn take_last_job(&mut self, name: &Name) -> Option<Box<Job>> {
        self.entries.get_mut(name)?.member.take_last_job()
    }

    /// Stores what Home Assistant has been told of a box, which is no news for it.
    pub(crate) fn note_announced(
        &mut self,
        name: &Name,
        entities: BTreeSet<String>,
        retired: BTreeSet<String>,
    ) {
        let Some(entry) = self.entries.get_mut(name) else {
            return;
        };
        let record = entry.member.record_mut();
        if record.entities != entities || record.retired != retired {
            record.entities = entities;
            record.retired = retired;
            self.unsaved.insert(name.clone());
        }
    }

    /// A removed box's retained messages are gone.
    pub(crate) fn note_cleared(&mut self, name: &Name) {
        if let Some(record) = self.removed.get_mut(name) {
            record.cleared = true;
            self.unsaved.insert(name.clone());
        }
    }

    pub(crate) fn forget_removed(&mut self, name: &Name) {
        self.removed.remove(name);
        self.unsaved.insert(name.clone());
    }

    /// For a clean stop: the time is otherwise not stored while a box is up.
    pub(crate) fn note_last_heard(&mut self) {
        for (name, entry) in self
            .entries
            .iter_mut()
            .filter(|(_, entry)| entry.member.presence().is_lit())
        {
            entry.member.record_last_heard();
            self.unsaved.insert(name.clone());
        }
    }

    pub(super) fn take_unsaved(&mut self) -> Unsaved {
        let renames = std::mem::take(&mut self.unsaved_renames);
        let names = std::mem::take(&mut self.unsaved);
        let with_record = |name: Name| {
            let record = self
                .get(&name)
                .map(Member::record)
                .or(self.removed.get(&name))
                .cloned();
            (name, record)
        };
        Unsaved {
            records: names.into_iter().map(with_record).collect(),
            renames,
        }
    }

    pub(super) fn note_unsaved(&mut self, Unsaved { records, renames }: Unsaved) {
        self.unsaved
            .extend(records.into_iter().map(|(name, _)| name));
        self.unsaved_renames.splice(..0, renames);
    }
}

/// The logins that can stand in Roost's topics.
fn named_logins(directory: &Directory) -> impl Iterator<Item = (Name, &Login)> {
    directory
        .logins
        .iter()
        .filter_map(|(name, login)| Some((name.as_name()?, login)))
}

fn make_due(all: &mut BTreeMap<Name, Due>, name: &Name, due: Due) {
    let known = all.entry(name.clone()).or_insert(due);
    *known = due.max(*known);
}
