//! What the `main` of each of Roost's programs needs. A program that only uses `roost-client` needs none of it.

pub mod manual;
pub mod memory;
pub mod service;
