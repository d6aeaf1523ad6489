//! What to send, and how long to wait for it.

use std::{rc::Rc, time::Duration};

use roost_proto::{Args, CommandId, Name, live::Follow, verbs::Addressee};
use tokio::sync::watch;

use crate::output::printer::Backlog;

pub(crate) struct Order<'a> {
    pub(crate) action: &'a Name,

    pub(crate) ttl: Option<Duration>,
    pub(crate) wait: Wait,
    pub(crate) past: Past,
    /// With this, all output is read from the boxes, as fast as it is printed.
    pub(crate) printing: Option<watch::Receiver<Backlog>>,
    pub(crate) cancels_at_ctrl_c: bool,
    /// How long a box is waited for that drops out while the command runs.
    pub(crate) patience_if_down: Duration,
}

/// One box's command.
#[derive(Clone)]
pub(crate) struct Part<'a> {
    pub(crate) addressee: &'a Addressee,
    pub(crate) id: CommandId,
    pub(crate) args: Rc<Args>,
}

impl Order<'_> {
    pub(super) fn follow(&self) -> Follow {
        match self.printing {
            Some(_) => Follow::Output,
            None => Follow::Status,
        }
    }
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
