//! Commands and results that travel on a drive, to a box that has no network.

pub mod drive;
mod file;

pub use file::*;
