//! What comes back from the thread that reads the store.

use anyhow::Result;

use crate::mqtt::{
    session::{Fetch, SessionRef},
    store::RowSummary,
};

pub(crate) enum Fetched {
    /// The next messages of a backlog.
    Ahead(SessionRef, Vec<Fetch>),
    /// One for each loss that is being reported.
    Lost(Vec<Fetch>),
    /// For the review with this number.
    Scanned(u64, Result<Vec<RowSummary>>),
}
