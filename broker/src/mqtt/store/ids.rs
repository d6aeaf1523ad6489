//! The numbers of commits, and the keys of what they store.

use std::{fmt, num::NonZeroU64};

/// Commits are numbered from 1 in each run. `None` sorts before them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Commit(NonZeroU64);

impl Commit {
    pub(crate) fn after(earlier: Option<Self>) -> Self {
        Self(earlier.map_or(NonZeroU64::MIN, |earlier| earlier.0.saturating_add(1)))
    }

    pub(crate) fn number(self) -> u64 {
        self.0.get()
    }
}

/// The key of a queued message. Keys only grow, even across restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RowId(pub(super) i64);

#[cfg(test)]
impl RowId {
    pub(crate) fn for_test(key: i64) -> Self {
        Self(key)
    }
}

impl From<RowId> for i64 {
    fn from(row: RowId) -> Self {
        row.0
    }
}

impl fmt::Display for RowId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The key of a stored session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SessionKey(pub(super) i64);
