//! End-to-end tests: the real binaries, real sockets and the shipped rules.
//!
//! Those marked `#[ignore]` need installed programs, and fail without them. The README says how to run them.

mod broker;
mod commands;
mod dashboards;
mod enrolment;
mod faults;
mod main_job;
mod manual;
mod other_brokers;
