//! Heartbeats, and what they measure.

mod fit;
pub(crate) mod heart;
pub(crate) mod measures;
mod temperature;
