//! Moments at which something expires.
//!
//! A deadline set in this process counts on the monotonic clock. One read from disk can only be a wall-clock time, and
//! stays one, so that it follows a clock that is corrected after the start.

use std::time::Instant;

/// Both clocks, in milliseconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Now {
    pub(crate) monotonic: i64,
    pub(crate) wall: i64,
}

impl Now {
    pub(crate) fn since(start: Instant) -> Self {
        Self { monotonic: start.elapsed().as_millis() as i64, wall: roost_proto::time::now_ms() }
    }
}

/// One word, since a million of them wait in a backlog: monotonic if positive, a negated wall-clock time if negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Deadline(i64);

impl Deadline {
    pub(crate) const NEVER: Self = Self(i64::MAX);

    pub(crate) fn after(now: Now, seconds: Option<u32>) -> Self {
        seconds.map_or(Self::NEVER, |seconds| Self(now.monotonic + 1_000 * i64::from(seconds)))
    }

    pub(crate) fn restored(wall: Option<i64>) -> Self {
        wall.map_or(Self::NEVER, |wall| Self(-wall.max(1)))
    }

    /// Negative once it has passed.
    pub(crate) fn left_ms(self, now: Now) -> Option<i64> {
        match self.0 {
            i64::MAX => None,
            wall @ ..0 => Some(-wall - now.wall),
            monotonic => Some(monotonic - now.monotonic),
        }
    }

    pub(crate) fn has_passed(self, now: Now) -> bool {
        self.left_ms(now).is_some_and(|left| left <= 0)
    }

    /// Rounded up, so 0 only once it has passed.
    pub(crate) fn left_s(self, now: Now) -> Option<u32> {
        self.left_ms(now).map(|left| u32::try_from((left.max(0) + 999) / 1_000).unwrap_or(u32::MAX))
    }

    pub(crate) fn to_wall(self, now: Now) -> Option<i64> {
        self.left_ms(now).map(|left| now.wall + left)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_restored_deadline_follows_a_jump_of_the_wall_clock() {
        let start = Now { monotonic: 0, wall: 1_000_000 };
        let live = Deadline::after(start, Some(60));
        let restored = Deadline::restored(live.to_wall(start));
        let jumped = Now { monotonic: 1_500, wall: 90_000_000 };
        assert_eq!((live.left_s(jumped), restored.left_s(jumped)), (Some(59), Some(0)));
        assert!(restored.has_passed(jumped) && !Deadline::NEVER.has_passed(jumped));
    }
}
