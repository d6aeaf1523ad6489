//! End-to-end tests: the real binaries, real sockets and the shipped rules.
//!
//! Those marked `#[ignore]` need installed programs, and fail without them. The README says how to run them.

mod main_job;

// The broker.

// Agents, jobs and ctl.

// Enrolment and packages.

// Home Assistant and the status page.

// Other brokers.

// Faults.
