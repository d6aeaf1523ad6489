//! What the broker, the fleet service and the agent store: SQLite files with versions, and times that no wrong clock
//! can move.

pub mod clock;
pub mod db;
