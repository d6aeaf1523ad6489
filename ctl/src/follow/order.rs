//! What to send, and how long to wait for it.

use std::time::Duration;

use roost_proto::{Args, Name};

pub(crate) struct Order<'a> {
    pub(crate) action: &'a Name,
    pub(crate) args: &'a Args,
    pub(crate) ttl: Option<Duration>,
    pub(crate) wait: Wait,
    pub(crate) past: Past,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    UntilStored,
    WhileUp,
    For(Duration),
}

/// Whether the id may have been sent before, in which case the history is asked first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Past {
    Fresh,
    /// A person sends it again. What the broker had refused gets another chance.
    Retry,
    /// The same send goes on. Nothing is sent until the history has said that the job is not over.
    Resume,
}
