//! What is known of one box. No I/O.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use roost_proto::{
    Digest, Heartbeat, Info, Name, Presence, Status, Vital,
    sensor::FULL_DISK_PCT,
    verbs::{Agent, Job, State},
};
use roost_store::clock::{Now, Stamp};

use super::{
    record::{Measure, Record},
    sensors::Changes,
};

/// How long a box has to answer `info`, before it is asked again.
pub(crate) const INFO_PATIENCE: Duration = Duration::from_secs(30);
/// How long an agent may take to reconnect after an outage.
const RECONNECT_GRACE: Duration = Duration::from_secs(30);
/// Ten minutes at the default interval.
const LOADS_KEPT: usize = 60;
/// Longer than the two clones' longest turns.
const USED_TWICE_FOR: Duration = Duration::from_secs(600);
/// Each heartbeat gives a slightly different boot time, and Home Assistant would record them all.
const BOOT_JITTER_MS: u64 = 15_000;

/// Why a box is to be asked for its `info`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InfoQuery {
    Changed,
    /// It has another journal than before, so it must also list what that holds.
    NewJournal,
}

#[derive(Default)]
pub(crate) struct Member {
    record: Record,
    takes_commands: bool,
    missing_role: Option<Name>,
    presence: Presence,
    /// The last that said `up`.
    beat: Option<Heartbeat>,
    heard: Option<Stamp>,
    loads: VecDeque<f32>,
    skew_s: Option<i64>,
    earlier_instance: Option<String>,
    used_twice_until: Option<Instant>,
    asked_for_info: Option<Instant>,
    /// Its open jobs, and those of them that have started.
    open_jobs: u64,
    running_jobs: u64,
    /// The last finished job, until it has been announced.
    last_job: Option<Box<Job>>,
    sensor_changes: Changes,
    /// As they were when they were last due to be announced.
    noted_problems: Option<Vec<String>>,
}

impl Member {
    pub(super) fn new(record: Record, takes_commands: bool) -> Self {
        Self {
            record,
            takes_commands,
            ..Self::default()
        }
    }

    /// One that was up when this service stopped is given time to reconnect, before anybody is told that it is down.
    pub(super) fn restored(record: Record, now: Instant) -> Self {
        let grace = RECONNECT_GRACE.max(Duration::from_secs(record.patience_s.unwrap_or(0)));
        let presence = if record.was_up {
            Presence::expected(now + grace)
        } else {
            Presence::default()
        };
        Self {
            presence,
            ..Self::new(record, true)
        }
    }

    pub(crate) fn record(&self) -> &Record {
        &self.record
    }

    pub(super) fn record_mut(&mut self) -> &mut Record {
        &mut self.record
    }

    pub(crate) fn info(&self) -> Option<&Info> {
        self.record.info.as_ref()
    }

    pub(crate) fn takes_commands(&self) -> bool {
        self.takes_commands
    }

    pub(crate) fn open_jobs(&self) -> u64 {
        self.open_jobs
    }

    pub(crate) fn loads(&self) -> Vec<f32> {
        self.loads.iter().copied().collect()
    }

    pub(crate) fn state(&self, now: Instant) -> State {
        if self.presence.is_up(now) {
            State::Up
        } else if self.record.seen {
            State::Down
        } else {
            State::Never
        }
    }

    pub(crate) fn presence(&self) -> &Presence {
        &self.presence
    }

    /// `None` unless it is up.
    pub(crate) fn has_live_feature(&self, feature: &str, now: Instant) -> Option<bool> {
        let beat = self.beat.as_ref().filter(|_| self.presence.is_up(now))?;
        Some(beat.has_feature(feature))
    }

    /// Its journal and its running agent, if it is up with the journal that the history knows.
    pub(crate) fn live_journal(&self, now: Instant) -> Option<(String, Option<String>)> {
        let beat = self.beat.as_ref().filter(|_| self.presence.is_up(now))?;
        let journal = beat.journal.clone()?;
        (self.info()?.journal == journal).then(|| (journal, beat.instance.clone()))
    }

    /// The `ttl` of each action that has one.
    pub(crate) fn deadlines(&self) -> BTreeMap<Name, Duration> {
        let actions = self.info().into_iter().flat_map(|info| &info.actions);
        actions
            .filter_map(|(name, action)| Some((name.clone(), action.ttl()?)))
            .collect()
    }

    pub(crate) fn describe(&self, name: &Name, now: Instant, time: &Now) -> Agent {
        let state = self.state(now);
        Agent {
            name: name.clone(),
            state,
            takes_commands: self.takes_commands,
            last_heard: self
                .heard
                .or(self.record.last_heard)
                .map(|heard| time.show(heard)),
            skew_s: self.skew_s,
            tags: self.record.tags.clone(),
            queued: self.open_jobs,
            running: self.running_jobs,
            warning: self.warning(now),
            heartbeat: self.beat.clone().filter(|_| state == State::Up),
        }
    }

    fn warning(&self, now: Instant) -> Option<String> {
        if let Some(role) = &self.missing_role {
            return Some(format!("its role `{role}` is missing from the rules"));
        }
        if self.used_twice_until.is_some_and(|until| until > now) {
            return Some("its login is used twice: is a card cloned?".into());
        }
        self.beat.as_ref()?.problem.clone()
    }

    /// All that is wrong, in words that do not change with each heartbeat. `None` while the box is expected back.
    pub(crate) fn problems(&self, now: Instant) -> Option<Vec<String>> {
        let Some(beat) = self.beat.as_ref().filter(|_| self.presence.is_up(now)) else {
            return self
                .presence
                .patience(now)
                .is_zero()
                .then(|| vec!["it is down".into()]);
        };
        let is_full = beat.disk_used_pct.is_some_and(|used| used > FULL_DISK_PCT);
        let disk = is_full.then(|| "its disk is nearly full".into());
        Some(
            self.warning(now)
                .into_iter()
                .chain(disk)
                .chain(beat.sensors.troubles())
                .collect(),
        )
    }

    /// True if they have changed since the last call.
    pub(super) fn note_problems(&mut self, now: Instant) -> bool {
        let problems = self.problems(now);
        std::mem::replace(&mut self.noted_problems, problems) != self.noted_problems
    }

    /// While its role is missing, a box stays what it was.
    pub(super) fn set_role(&mut self, takes_commands: bool, missing_role: Option<Name>) {
        let was_agent = self.record.info.is_some() || !self.record.seen;
        self.takes_commands = takes_commands || (missing_role.is_some() && was_agent);
        self.missing_role = missing_role;
    }

    pub(super) fn set_job_counts(&mut self, open: u64, running: u64) {
        self.open_jobs = open;
        self.running_jobs = running;
    }

    /// Notes that one of its jobs has changed its status.
    pub(super) fn count_job(
        &mut self,
        before: Option<Status>,
        after: Status,
        finished: Option<Job>,
    ) {
        let change = |counts: fn(Status) -> bool| {
            i64::from(counts(after)) - i64::from(before.is_some_and(counts))
        };
        self.open_jobs = self
            .open_jobs
            .saturating_add_signed(change(|status| !status.is_final()));
        self.running_jobs = self
            .running_jobs
            .saturating_add_signed(change(|status| status == Status::Running));
        if let Some(job) = finished {
            self.last_job = Some(Box::new(job));
        }
    }

    pub(super) fn take_last_job(&mut self) -> Option<Box<Job>> {
        self.last_job.take()
    }

    /// Notes a heartbeat or a will. Gives whether its agent has just started or come back, unless it counts for nothing.
    pub(super) fn hear(&mut self, beat: Heartbeat, now: Instant, time: &Now) -> Option<bool> {
        let was_lit = self.presence.is_lit();
        if !self.presence.hear(&beat, now) {
            return None;
        }
        // A will is the broker's word, not the box's.
        if beat.status != Vital::Lost {
            self.heard = Some(time.stamp());
        }
        if beat.status != Vital::Up {
            self.record_down();
            return Some(false);
        }
        let is_new_instance = self.note_instance(&beat, now);
        self.record_up(&beat);
        self.sensor_changes
            .update(&mut self.record.sensors, &beat.sensors, now);
        if let Some(date) = time.date() {
            self.compare_clocks(&beat, date.as_millisecond());
        }
        self.loads.extend(beat.load1.map(|load| load as f32));
        self.loads
            .drain(..self.loads.len().saturating_sub(LOADS_KEPT));
        self.beat = Some(beat);
        Some(!was_lit || is_new_instance)
    }

    /// True if it has just been silent for too long.
    pub(super) fn lapse(&mut self, now: Instant) -> bool {
        self.presence.lapse(now)
    }

    pub(super) fn record_down(&mut self) {
        self.record.was_up = false;
        self.record_last_heard();
    }

    pub(super) fn record_last_heard(&mut self) {
        self.record.last_heard = self.heard.or(self.record.last_heard);
    }

    fn record_up(&mut self, beat: &Heartbeat) {
        self.record.cannot_be_renamed = !beat.has_feature(Heartbeat::RENAME);
        let record = &mut self.record;
        record.seen = true;
        record.was_up = true;
        record.known_as = None;
        record.last_heard = None;
        record.patience_s = Some(beat.patience().as_secs_f64().ceil() as u64);
        record.measures.extend(
            Measure::ALL
                .into_iter()
                .filter(|measure| measure.of(beat).is_some()),
        );
        if let Some(courier) = &mut record.courier {
            courier.settled = true;
        }
    }

    /// True if it is another agent than last time. Two that take turns share one login.
    fn note_instance(&mut self, beat: &Heartbeat, now: Instant) -> bool {
        let last = self.beat.as_ref().and_then(|last| last.instance.clone());
        if last == beat.instance {
            return false;
        }
        if beat.instance.is_some() && self.earlier_instance == beat.instance {
            self.used_twice_until = Some(now + USED_TWICE_FOR);
        }
        self.earlier_instance = last;
        true
    }

    fn compare_clocks(&mut self, beat: &Heartbeat, date_ms: i64) {
        self.skew_s = beat
            .time
            .map(|time| (time.as_millisecond() - date_ms) / 1_000);
        let Some(uptime_s) = beat.uptime_s else {
            return;
        };
        let uptime_ms = i64::try_from(uptime_s).unwrap_or(0).saturating_mul(1_000);
        let boot = date_ms.saturating_sub(uptime_ms).max(0);
        if self
            .record
            .boot
            .is_none_or(|known| known.abs_diff(boot) > BOOT_JITTER_MS)
        {
            self.record.boot = Some(boot);
        }
    }

    /// Whether its last heartbeat shows that its `info` is out of date, and it has not just been asked.
    pub(super) fn take_info_query(&mut self, now: Instant) -> Option<InfoQuery> {
        let Heartbeat {
            journal,
            actions,
            version,
            problem,
            ..
        } = self.beat.as_ref()?;
        let journal = journal.as_ref()?;
        // A box that cannot read its config does not know its actions, and those that it told last are kept.
        let has_no_config = actions.is_none() && problem.is_some();
        let was_just_asked = self
            .asked_for_info
            .is_some_and(|asked| now <= asked + INFO_PATIENCE);
        if has_no_config || was_just_asked || !self.takes_commands {
            return None;
        }
        let query = match self.info() {
            Some(info) if info.journal != *journal => InfoQuery::NewJournal,
            info if self.record.actions != *actions
                || info.map(|info| &info.version) != version.as_ref() =>
            {
                InfoQuery::Changed
            }
            _ => return None,
        };
        self.asked_for_info = Some(now);
        Some(query)
    }

    pub(super) fn set_info(&mut self, info: Info) {
        self.asked_for_info = None;
        self.record.actions = Some(Digest::of(&info.actions));
        self.record.info = Some(Info { open: None, ..info });
    }
}

#[cfg(test)]
mod tests {
    use roost_store::clock::{Clock, Reading};

    use super::*;

    fn hear(member: &mut Member, status: Vital, instance: &str, now: Instant) -> Option<bool> {
        let clock = Clock::resume(
            Vec::new(),
            "boot",
            Reading {
                uptime: 0,
                wall: 0,
                is_set: false,
            },
        );
        let beat = Heartbeat {
            status,
            instance: Some(instance.into()),
            ..Heartbeat::default()
        };
        member.hear(beat, now, clock.now())
    }

    #[test]
    fn a_box_that_was_up_before_a_restart_is_waited_for_but_not_lit() {
        let now = Instant::now();
        let mut member = Member::default();
        assert_eq!(member.state(now), State::Never);
        hear(&mut member, Vital::Up, "a", now);
        let restored = Member::restored(member.record.clone(), now);
        assert_eq!(
            (restored.state(now), restored.presence.patience(now)),
            (State::Down, RECONNECT_GRACE)
        );
    }

    #[test]
    fn a_restart_is_an_arrival_and_only_two_agents_that_take_turns_are_a_warning() {
        let now = Instant::now();
        let mut member = Member::default();
        let arrivals =
            ["a", "a", "b", "c"].map(|instance| hear(&mut member, Vital::Up, instance, now));
        assert_eq!(
            (arrivals, member.warning(now)),
            ([true, false, true, true].map(Some), None)
        );
        hear(&mut member, Vital::Up, "b", now);
        assert!(member.warning(now).unwrap().contains("used twice"));
        assert_eq!(member.warning(now + USED_TWICE_FOR), None);
    }

    #[test]
    fn a_mere_heartbeat_changes_nothing_that_is_stored() {
        let now = Instant::now();
        let mut member = Member::default();
        hear(&mut member, Vital::Up, "a", now);
        let stored = member.record.clone();
        hear(&mut member, Vital::Up, "a", now + Duration::from_secs(10));
        assert!(member.record == stored);
    }
}
