//! Too big for CI: a real Home Assistant core, and a page with 10,000 boxes.

mod home_assistant;
mod large_fleet;
