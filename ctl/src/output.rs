//! Showing things on a terminal, or in a pipe.

pub(crate) mod outcome;
pub(crate) mod progress;
pub(crate) mod relay;
pub(crate) mod table;
pub(crate) mod terminal;
