//! What Home Assistant and other dashboards are told: discovery configs, and the facts under `roost/status/`.

mod announce;
mod discovery;
mod fact;

pub(crate) use self::{announce::Announcer, fact::Fact};
