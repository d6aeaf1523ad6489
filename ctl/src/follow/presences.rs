//! Which boxes are worth waiting for. No I/O.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use roost_proto::{Heartbeat, Name, Presence, verbs::Addressee};

/// How long boxes get to reconnect after `ctl` itself has had to.
const RECONNECT_GRACE: Duration = Duration::from_secs(30);
const SILENCE_EXCUSED: Duration = Duration::from_secs(3);

pub(super) struct Presences {
    by_name: HashMap<Name, Presence>,
    /// When the fleet service told how long each box may be silent.
    resolved: Instant,
}

impl Presences {
    pub(super) fn new(resolved: Instant) -> Self {
        Self {
            by_name: HashMap::new(),
            resolved,
        }
    }

    pub(super) fn expect(&mut self, addressee: &Addressee) {
        let until = self.resolved + Duration::from_millis(addressee.patience_ms);
        self.by_name
            .entry(addressee.name.clone())
            .or_insert(Presence::expected(until));
    }

    pub(super) fn hear(&mut self, name: Name, beat: &Heartbeat, now: Instant) {
        self.by_name.entry(name).or_default().hear(beat, now);
    }

    /// Whether it is not known to be down.
    pub(super) fn may_be_up(&self, name: &Name, now: Instant) -> bool {
        self.by_name
            .get(name)
            .is_some_and(|presence| !presence.patience(now).is_zero())
    }

    /// While something large crosses `ctl`'s own link, the heartbeats behind it are not missing.
    pub(super) fn excuse_silence(&mut self, now: Instant) {
        for presence in self.by_name.values_mut() {
            presence.excuse(now, now + SILENCE_EXCUSED);
        }
    }

    pub(super) fn excuse_outage(&mut self, now: Instant) {
        for presence in self.by_name.values_mut() {
            presence.excuse(self.resolved, now + RECONNECT_GRACE);
        }
    }
}
