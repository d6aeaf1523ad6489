//! What the broker and the fleet service both need to let somebody in: the check of a password, and the rules file.

pub mod hash;
pub mod password;
mod rules;

pub use rules::load_rules;
