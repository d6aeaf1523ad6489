//! Showing things on a terminal, or in a pipe.

pub(crate) mod framing;
pub(crate) mod outcome;
pub(crate) mod printer;
pub(crate) mod progress;
pub(crate) mod table;
pub(crate) mod terminal;
pub(crate) mod transcript;
pub(crate) mod view;
