//! The spool: files on their way between `ctl` and the boxes.
//!
//! It is the directory `spool/1/`, where 1 is its format. Each login has a directory there, and `key` has the names of the files.
//! `stock` decides what may be kept and for how long, and `spool` does the I/O.

mod key;
mod spool;
mod stock;
mod sweep;

pub(crate) use self::{
    key::{Account, Key},
    spool::Spool,
    stock::{OverShare, SPOOL},
    sweep::keep_sweeping,
};
