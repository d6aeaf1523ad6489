//! The jobs whose boxes have just been asked to cancel them. No I/O.
//!
//! The question goes under the fleet service's name, so no share would stop a script that cancels in a loop.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use roost_proto::JobNumber;

const PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct RecentCancels(HashMap<JobNumber, Instant>);

impl RecentCancels {
    pub(crate) fn has(&self, job: JobNumber, now: Instant) -> bool {
        self.0.get(&job).is_some_and(|&sent| now < sent + PAUSE)
    }

    /// Once the broker has stored the question.
    pub(crate) fn note(&mut self, job: JobNumber, now: Instant) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, sent| now < *sent + PAUSE);
        }
        self.0.insert(job, now);
    }
}
