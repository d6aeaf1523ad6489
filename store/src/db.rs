//! SQLite stores: opened the same way everywhere, versioned, and durable at each commit.

mod boots;
mod file;
mod query;
mod space;
mod tally;
mod thread;

pub use self::{
    boots::{load_clock, save_boot},
    file::{Format, back_up, connect, error_code, explain, open},
    query::{Cached, Columns, cbor},
    space::used_bytes,
    tally::Tally,
    thread::{Db, overwrite_failed_commit, serve, transact},
};
