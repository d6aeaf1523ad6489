//! What the broker keeps on disk, and when it may say that it has.
//!
//! Writes gather in one numbered batch while the store's thread commits the one before. Whoever needs a write to be
//! durable gets the number of its commit, and waits for that.

mod batch;
mod change;
mod fetcher;
mod ids;
mod import;
mod reader;
mod retained;
mod row;
mod will;
mod writer;

pub(super) use self::{
    batch::Unstored,
    change::{Change, SessionRecord, SubscriptionOptions},
    fetcher::Fetcher,
    reader::{ReadError, Reader, RowSummary},
    row::{NewRow, bytes_on_disk},
    will::WillRecord,
    writer::{Opened, Outcome, Store},
};
pub(crate) use self::{
    ids::{Commit, RowId, SessionKey},
    import::{Import, Imported, ImportedLogin, retained_topics},
    reader::{FILE, stored_logins},
};

/// The files of the store, in the data directory.
pub(crate) const FILES: [&str; 2] = [FILE, retained::FILE];
