//! Commands as they come in, by the network or by drive, and their deadlines.

pub(crate) mod arrival;
pub(crate) mod courier;
pub(crate) mod deadline;
pub(crate) mod question;
