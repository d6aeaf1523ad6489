//! Sessions: their subscriptions, their queues and what they have in flight.

mod ahead;
mod authors;
mod entry;
mod queue;
mod registry;
mod room;
mod state;
mod subscriptions;
mod targets;
mod unread;

pub(super) use self::{
    ahead::Fetch,
    entry::{Addressing, Body, Content, HELD_BYTES, HeldMessage, InFlight, Stage, Waiting},
    registry::{SessionRef, Sessions},
    room::{CROWD, check_room, check_room_for_retained, limit_copies, note_crowds},
    state::Session,
    subscriptions::{Subscriptions, check_subscription},
    targets::{Target, Targets},
};
