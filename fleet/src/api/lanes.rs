//! Each login's requests wait in a lane of their own, so that a script in a loop holds up only itself.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use roost_proto::Name;
use roost_share::Limit;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(crate) const REQUESTS: Limit = Limit {
    resource: "requests",
    effect: "its requests to the fleet service are slowed or refused",
};

/// How many of one login's requests are worked on at once.
const AT_ONCE: u32 = 8;
/// How many can wait. A large one counts once more for each [`PLACE_BYTES`].
const PLACES: usize = 1_024;
const PLACE_BYTES: usize = 4 << 10;
/// With more places taken than this, a lane goes one at a time, and rests for as long as it has worked.
const CROWD: usize = 32;
/// A lane that has been crowded for so long counts as over its share.
const LASTING: Duration = Duration::from_secs(3);
/// A request that took longer has been waiting for something, not working.
const LONGEST_REST: Duration = Duration::from_millis(100);
/// Past this many refusals on their way, further requests go unanswered.
const MAX_REFUSALS: usize = 8_192;

struct Lane {
    places: Arc<Semaphore>,
    refusals: Arc<Semaphore>,
    workers: Semaphore,
}

impl Lane {
    fn new() -> Self {
        Self {
            places: Arc::new(Semaphore::new(PLACES)),
            refusals: Arc::new(Semaphore::new(MAX_REFUSALS)),
            workers: Semaphore::new(AT_ONCE as usize),
        }
    }

    fn places_taken(&self) -> usize {
        PLACES - self.places.available_permits()
    }
}

/// Each with the time since which it has been crowded.
#[derive(Default)]
pub(crate) struct Lanes(HashMap<Name, (Arc<Lane>, Option<Instant>)>);

pub(crate) enum Entry {
    Admitted(Place),
    /// It is to be told so.
    Refused(OwnedSemaphorePermit),
    Ignored,
}

pub(crate) struct Place {
    lane: Arc<Lane>,
    /// For how long its lane has been crowded, if it is.
    crowded_for: Option<Duration>,
    _permit: OwnedSemaphorePermit,
}

impl Entry {
    pub(crate) fn is_over_share(&self) -> bool {
        match self {
            Self::Admitted(place) => place.crowded_for >= Some(LASTING),
            Self::Refused(_) | Self::Ignored => true,
        }
    }
}

impl Lanes {
    pub(crate) fn enter(&mut self, login: &Name, payload_bytes: usize, now: Instant) -> Entry {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, (lane, _)| lane.places_taken() > 0);
        }
        let new = || (Arc::new(Lane::new()), None);
        let (lane, crowded_since) = self.0.entry(login.clone()).or_insert_with(new);
        *crowded_since = (lane.places_taken() > CROWD).then(|| crowded_since.unwrap_or(now));
        let places = (1 + payload_bytes / PLACE_BYTES).min(PLACES) as u32;
        match lane.places.clone().try_acquire_many_owned(places) {
            Ok(_permit) => Entry::Admitted(Place {
                lane: lane.clone(),
                crowded_for: crowded_since.map(|since| now - since),
                _permit,
            }),
            Err(_) => lane
                .refusals
                .clone()
                .try_acquire_owned()
                .map_or(Entry::Ignored, Entry::Refused),
        }
    }
}

impl Place {
    /// Does the work in its turn.
    pub(crate) async fn run(self, work: impl Future<Output = ()>) {
        let is_crowded = self.crowded_for.is_some();
        let _turn = self
            .lane
            .workers
            .acquire_many(if is_crowded { AT_ONCE } else { 1 })
            .await;
        let started = Instant::now();
        work.await;
        if is_crowded {
            tokio::time::sleep(started.elapsed().min(LONGEST_REST)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lane_is_over_its_share_once_it_has_been_crowded_for_three_seconds() {
        let script = Name::known("script");
        let now = Instant::now();
        let mut lanes = Lanes::default();
        let entries: Vec<_> = (0..2 * CROWD)
            .map(|_| lanes.enter(&script, 0, now))
            .collect();
        assert!(!entries.iter().any(Entry::is_over_share));
        assert!(lanes.enter(&script, 0, now + LASTING).is_over_share());
        drop(entries);
        assert!(!lanes.enter(&script, 0, now + LASTING).is_over_share());
    }

    #[test]
    fn a_full_lane_refuses_and_then_ignores_its_own_login_and_no_other() {
        let [script, ana] = ["script", "ana"].map(Name::known);
        let now = Instant::now();
        let mut lanes = Lanes::default();
        let entries: Vec<_> = (0..=PLACES + MAX_REFUSALS)
            .map(|_| lanes.enter(&script, 10, now))
            .collect();
        assert!(matches!(
            [PLACES - 1, PLACES, PLACES + MAX_REFUSALS].map(|index| &entries[index]),
            [Entry::Admitted(_), Entry::Refused(_), Entry::Ignored]
        ));
        assert!(matches!(
            lanes.enter(&ana, 8 << 20, now),
            Entry::Admitted(_)
        ));
        drop(entries);
        assert!(matches!(lanes.enter(&script, 10, now), Entry::Admitted(_)));
    }
}
