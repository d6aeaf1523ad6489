//! The program around the library: its directories, its login, and obeying signals.

mod fallback;
pub(crate) mod home;
pub(crate) mod supervisor;
