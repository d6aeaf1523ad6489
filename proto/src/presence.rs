//! Whether a box is up, going by its heartbeats. The fleet service and `ctl` both work that out here.

use std::time::{Duration, Instant};

use crate::heartbeat::{Heartbeat, Vital};

/// It starts as down.
#[derive(Clone, Debug, Default)]
pub struct Presence {
    /// When it is known to be down, if nothing more is heard.
    until: Option<Instant>,
    /// Only a heartbeat lights a box.
    is_lit: bool,
    /// Of the agent whose heartbeat came last.
    instance: Option<String>,
}

impl Presence {
    /// A box that has not been heard yet, and is given time before it counts as down.
    pub fn expected(until: Instant) -> Self {
        Self {
            until: Some(until),
            ..Self::default()
        }
    }

    /// Notes a heartbeat or a will. False if it counts for nothing.
    pub fn hear(&mut self, beat: &Heartbeat, now: Instant) -> bool {
        let is_up = beat.status == Vital::Up;
        // In a cluster, the will of an old connection can arrive after the new one's first heartbeat.
        let is_anothers = self
            .instance
            .as_ref()
            .zip(beat.instance.as_ref())
            .is_some_and(|(known, its)| known != its);
        if !is_up && is_anothers {
            return false;
        }
        if is_up {
            self.instance.clone_from(&beat.instance);
        }
        self.is_lit = is_up;
        self.until = Some(now + beat.patience());
        true
    }

    /// As of the last heartbeat or [`Presence::lapse`].
    pub fn is_lit(&self) -> bool {
        self.is_lit
    }

    pub fn is_up(&self, now: Instant) -> bool {
        self.is_lit && !self.patience(now).is_zero()
    }

    /// How much longer it may be silent before it is known to be down.
    pub fn patience(&self, now: Instant) -> Duration {
        self.until
            .map_or(Duration::ZERO, |until| until.saturating_duration_since(now))
    }

    /// Gives it more time, if it was not known to be down at `since`. For silence that is the listener's own fault.
    pub fn excuse(&mut self, since: Instant, until: Instant) {
        if !self.patience(since).is_zero() {
            self.until = self.until.max(Some(until));
        }
    }

    /// True once, when its time has run out.
    pub fn lapse(&mut self, now: Instant) -> bool {
        let has_lapsed = self.until.take_if(|until| *until <= now).is_some();
        self.is_lit &= !has_lapsed;
        has_lapsed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn beat(status: Vital, instance: &str) -> Heartbeat {
        Heartbeat {
            status,
            instance: Some(instance.into()),
            ..Heartbeat::default()
        }
    }

    #[test]
    fn a_box_is_up_for_three_intervals_and_lapses_once() {
        let start = Instant::now();
        let mut presence = Presence::default();
        presence.hear(&beat(Vital::Up, "a"), start);
        assert!(presence.is_up(start + 29 * SECOND) && !presence.lapse(start + 29 * SECOND));
        assert!(!presence.is_up(start + 30 * SECOND));
        assert_eq!(
            [30, 31].map(|seconds| presence.lapse(start + seconds * SECOND)),
            [true, false]
        );
        assert!(!presence.is_lit());
    }

    #[test]
    fn a_will_darkens_a_box_at_once_unless_it_is_an_earlier_agents() {
        let now = Instant::now();
        let mut presence = Presence::default();
        presence.hear(&beat(Vital::Up, "new"), now);
        assert!(!presence.hear(&beat(Vital::Lost, "old"), now) && presence.is_up(now));
        assert!(presence.hear(&beat(Vital::Lost, "new"), now) && !presence.is_up(now));
    }

    #[test]
    fn neither_being_expected_nor_an_excuse_lights_a_box() {
        let start = Instant::now();
        let mut presence = Presence::expected(start + SECOND);
        presence.excuse(start, start + 9 * SECOND);
        assert_eq!(
            (presence.is_up(start), presence.patience(start)),
            (false, 9 * SECOND)
        );
        presence.excuse(start + 9 * SECOND, start + 99 * SECOND);
        assert_eq!(presence.patience(start), 9 * SECOND);
    }
}
