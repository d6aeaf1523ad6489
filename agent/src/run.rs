//! Actions: what the config allows, and running one as a process.

pub(crate) mod action;
pub(crate) mod output;
pub(crate) mod runner;
pub(crate) mod running;
