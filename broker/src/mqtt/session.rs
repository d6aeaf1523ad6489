//! Sessions: their subscriptions, their queues and what they have in flight.

mod queue;
mod registry;
mod room;
mod state;
mod subscriptions;
mod targets;

pub(super) use self::{
    queue::{Body, InFlight, Stage, Waiting},
    registry::{SessionRef, Sessions},
    room::Room,
    state::Session,
    subscriptions::Subscriptions,
    targets::{Target, Targets},
};
