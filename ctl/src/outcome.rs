//! What became of a command on one box.

use std::collections::BTreeMap;

use jiff::Timestamp;
use roost_proto::{Name, Reply, Status};

use crate::{exit::Exit, output::transcript::Flaw};

/// How far the command is known to have got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// It has not left this machine.
    Unsent,
    /// It was held back, because its box is down or an earlier batch did not succeed.
    Skipped,
    /// It has left, and the broker's answer was lost.
    Unknown,
    /// The broker has answered for it. The reply's status says the rest.
    Answered,
}

/// The result is that of an earlier send under the same id.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Earlier {
    pub(crate) finished: Option<Timestamp>,
}

#[derive(Clone, Debug)]
pub(crate) struct Outcome {
    pub(crate) agent: Name,
    pub(crate) reach: Reach,
    pub(crate) reply: Reply,
    /// The broker's advice, if it refused.
    pub(crate) hint: Option<String>,
    pub(crate) earlier: Option<Earlier>,
    /// Of the output that a send has shown.
    pub(crate) flaw: Option<Flaw>,
}

impl Outcome {
    pub(crate) fn new(agent: Name, reach: Reach, reply: Reply) -> Self {
        Self {
            agent,
            reach,
            reply,
            hint: None,
            earlier: None,
            flaw: None,
        }
    }

    /// Of a job in the history.
    pub(crate) fn known(reply: Reply) -> Option<Self> {
        Some(Self::new(reply.agent.clone()?, Reach::Answered, reply))
    }

    pub(crate) fn is_final(&self) -> bool {
        self.reply.status.is_final()
    }

    pub(crate) fn label(&self) -> &'static str {
        match self.reach {
            Reach::Unsent => "unsent",
            Reach::Skipped => "skipped",
            Reach::Unknown => "unknown",
            Reach::Answered => self.reply.status.as_str(),
        }
    }

    pub(crate) fn exit(&self) -> Exit {
        match self.reach {
            Reach::Unsent | Reach::Unknown => Exit::Unreached,
            // The box that stopped the run decides.
            Reach::Skipped => Exit::Ok,
            Reach::Answered if self.reply.status == Status::Ok && self.flaw.is_some() => {
                Exit::Incomplete
            }
            Reach::Answered => Exit::of_status(self.reply.status),
        }
    }
}

/// Such as `3 ok, 1 failed`.
pub(crate) fn summary<'a>(outcomes: impl IntoIterator<Item = &'a Outcome>) -> String {
    let mut counts = BTreeMap::new();
    for outcome in outcomes {
        *counts
            .entry((outcome.reply.status, outcome.label()))
            .or_insert(0) += 1;
    }
    roost_text::listed(
        counts
            .iter()
            .map(|((_, label), count)| format!("{count} {label}")),
    )
}
