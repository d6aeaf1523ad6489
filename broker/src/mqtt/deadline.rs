//! Moments at which something expires. No jump of the wall clock moves one.

use std::time::Duration;

use roost_store::clock::{Now, Stamp};

/// One word, since a million of them wait in a backlog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Deadline(Stamp);

impl Deadline {
    pub(crate) const NEVER: Self = Self(Stamp(i64::MAX));

    pub(crate) fn after(now: &Now, seconds: Option<u32>) -> Self {
        Self::from_stamp(seconds.map(|seconds| now.after(Duration::from_secs(seconds.into()))))
    }

    pub(crate) fn from_stamp(stamp: Option<Stamp>) -> Self {
        stamp.map_or(Self::NEVER, Self)
    }

    /// `None` for never.
    pub(crate) fn stamp(self) -> Option<Stamp> {
        (self != Self::NEVER).then_some(self.0)
    }

    /// Negative once it has passed.
    pub(crate) fn left_ms(self, now: &Now) -> Option<i64> {
        self.stamp().map(|stamp| now.until(stamp))
    }

    pub(crate) fn has_passed(self, now: &Now) -> bool {
        self.left_ms(now).is_some_and(|left| left <= 0)
    }

    /// Whether it may have passed while the machine was off, which its clock cannot tell yet.
    pub(crate) fn is_in_doubt(self, now: &Now) -> bool {
        now.is_unsure_of(self.0) && !self.has_passed(now)
    }

    /// Rounded up, so 0 only once it has passed.
    pub(crate) fn left_s(self, now: &Now) -> Option<u32> {
        self.left_ms(now)
            .map(|left| u32::try_from((left.max(0) + 999) / 1_000).unwrap_or(u32::MAX))
    }
}
