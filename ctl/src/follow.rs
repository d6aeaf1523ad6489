//! Sending one command to some boxes, and following it until there is nothing more to wait for.
//!
//! `flight` and `readings` decide, without I/O. `tracker` gives them the events and the time, and does what they ask for.

mod cancel;
mod flight;
mod order;
mod presences;
mod readings;
mod tracker;

pub(crate) use self::{
    cancel::PATIENCE as CANCEL_PATIENCE,
    order::{Order, Part, Past, Wait},
    tracker::{Recall, Tracker, Update},
};
