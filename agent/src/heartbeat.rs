//! Heartbeats, and what they measure.

pub(crate) mod heart;
mod measures;
mod temperature;
