//! The boxes: which there are, whether each is up, and what is stored of them.

mod clock;
mod keeper;
mod member;
mod record;
mod roster;
pub(crate) mod sensors;
mod target;

pub(crate) use self::{
    clock::keep_time,
    keeper::Boxes,
    member::{INFO_PATIENCE, InfoQuery, Member},
    record::{CourierLink, Measure, Record},
    roster::{Due, Heard, Roster, Version},
    target::{Among, resolve},
};
