//! Actions: what the config allows, and the agent's side of running one under a [runner](crate::runner).

pub(crate) mod action;
mod follow;
pub(crate) mod launch;
pub(crate) mod orphan;
pub(crate) mod outcome;
mod readers;
pub(crate) mod running;
pub(crate) mod runs;
