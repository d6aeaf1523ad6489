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
/// With more requests than this, a lane goes one at a time, and rests for as long as it has worked.
const CROWD: usize = 32;
/// A request that took longer has been waiting for something, not working.
const LONGEST_REST: Duration = Duration::from_millis(100);
/// Past this many refusals on their way, further requests go unanswered.
const MAX_REFUSALS: usize = 8_192;

struct Lane {
    places: Arc<Semaphore>,
    refusals: Arc<Semaphore>,
    workers: Semaphore,
}

#[derive(Default)]
pub(crate) struct Lanes(HashMap<Name, Arc<Lane>>);

pub(crate) enum Entry {
    Admitted(Place),
    /// It is to be told so.
    Refused(OwnedSemaphorePermit),
    Ignored,
}

pub(crate) struct Place {
    lane: Arc<Lane>,
    _permit: OwnedSemaphorePermit,
}

impl Lanes {
    pub(crate) fn enter(&mut self, login: &Name, payload_bytes: usize) -> Entry {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, lane| Arc::strong_count(lane) > 1);
        }
        let lane = self.0.entry(login.clone()).or_insert_with(|| {
            Arc::new(Lane {
                places: Arc::new(Semaphore::new(PLACES)),
                refusals: Arc::new(Semaphore::new(MAX_REFUSALS)),
                workers: Semaphore::new(AT_ONCE as usize),
            })
        });
        let places = (1 + payload_bytes / PLACE_BYTES).min(PLACES) as u32;
        match lane.places.clone().try_acquire_many_owned(places) {
            Ok(_permit) => Entry::Admitted(Place {
                lane: lane.clone(),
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
        // The map has one reference to the lane, and each request another.
        let is_crowded = Arc::strong_count(&self.lane) > CROWD;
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
    fn a_full_lane_refuses_and_then_ignores_its_own_login_and_no_other() {
        let [script, ana] = ["script", "ana"].map(Name::known);
        let mut lanes = Lanes::default();
        let entries: Vec<_> = (0..=PLACES + MAX_REFUSALS)
            .map(|_| lanes.enter(&script, 10))
            .collect();
        assert!(matches!(
            [PLACES - 1, PLACES, PLACES + MAX_REFUSALS].map(|index| &entries[index]),
            [Entry::Admitted(_), Entry::Refused(_), Entry::Ignored]
        ));
        assert!(matches!(lanes.enter(&ana, 8 << 20), Entry::Admitted(_)));
        drop(entries);
        assert!(matches!(lanes.enter(&script, 10), Entry::Admitted(_)));
    }
}
