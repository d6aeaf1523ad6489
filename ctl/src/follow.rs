//! Sending one command to some boxes, and following it until there is nothing more to wait for.
//!
//! `flight` decides, without I/O. `tracker` gives it the events and the time, and does what it asks for.

mod flight;
mod order;
mod presences;
mod tracker;

pub(crate) use self::{
    order::{Order, Past, Wait},
    tracker::{Recall, Tracker, Update},
};
