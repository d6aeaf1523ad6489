//! How a job's status follows from what is heard of it. No I/O.
//!
//! A job is one command to one box, and a retry is another copy of it. The history says that a job never ran only on
//! its box's word, or when the broker has given up every copy unsent.

use roost_proto::Status;
use serde::{Deserialize, Serialize};

use crate::broker::CopyKey;

/// Past this many tracked copies, further ones are untracked.
const MAX_COPIES: usize = 64;

/// A way in which the command may yet reach its box, or may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Copy {
    /// The broker will never tell its fate: it is on a drive, in another broker's queue, or older than a backup.
    Untracked,
    /// It could not be withdrawn, and its box has been asked to cancel it.
    Cancelled,
    /// In the broker's queue under this key, unless it has been sent.
    #[serde(untagged)]
    Queued(CopyKey),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Event {
    /// The broker has accepted a copy.
    Sent(Copy),
    /// The broker has given up a copy unsent, which would end the job with this status.
    Dropped(Copy, Status),
    /// The box has replied.
    Said {
        status: Status,
        never_started: bool,
    },
    /// The box can no longer tell: it has lost its journal, or has been removed.
    Lost,
    /// It may reach its box by a way that is not tracked.
    Untracked,
    CancelAsked,
}

/// What an event means beyond the change in the standing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    /// There is no new outcome.
    None,
    /// The event's own account is the job's outcome.
    Finished,
    /// The box denies a start that it had reported, so the outcome is that nobody knows.
    Contradicted,
    /// The copy is of a job that is over, and must not reach the box.
    TooLate,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Standing {
    status: Status,
    /// The outcome is the box's own word, which nothing corrects.
    from_agent: bool,
    copies: Vec<Copy>,
}

impl Standing {
    pub(crate) fn new() -> Self {
        Self {
            status: Status::Queued,
            from_agent: false,
            copies: Vec::new(),
        }
    }

    pub(crate) fn restored(status: Status, from_agent: bool, copies: Vec<Copy>) -> Self {
        Self {
            status,
            from_agent,
            copies,
        }
    }

    pub(crate) fn status(&self) -> Status {
        self.status
    }

    pub(crate) fn is_from_agent(&self) -> bool {
        self.from_agent
    }

    pub(crate) fn copies(&self) -> &[Copy] {
        &self.copies
    }

    pub(crate) fn is_cancel_asked(&self) -> bool {
        self.copies.contains(&Copy::Cancelled)
    }

    pub(crate) fn apply(&mut self, event: Event) -> Effect {
        if self.from_agent {
            return Effect::None;
        }
        let is_open = !self.status.is_final();
        match event {
            // A refusal by the broker leaves the id free.
            Event::Sent(copy) if self.status == Status::Refused => {
                self.status = Status::Queued;
                self.add(copy)
            }
            Event::Sent(_) if !is_open => Effect::TooLate,
            Event::Sent(copy) => self.add(copy),
            Event::Dropped(copy, status) => self.give_up(&copy, status),
            Event::Said {
                status,
                never_started,
            } => self.hear(status, never_started),
            Event::Lost if is_open => self.finish(Status::Interrupted, Effect::Finished),
            Event::Untracked if is_open => self.add(Copy::Untracked),
            Event::CancelAsked if is_open => self.add(Copy::Cancelled),
            Event::Lost | Event::Untracked | Event::CancelAsked => Effect::None,
        }
    }

    fn add(&mut self, copy: Copy) -> Effect {
        let is_too_many = matches!(copy, Copy::Queued(_)) && self.copies.len() >= MAX_COPIES;
        let copy = if is_too_many { Copy::Untracked } else { copy };
        if !self.copies.contains(&copy) {
            self.copies.push(copy);
        }
        Effect::None
    }

    fn give_up(&mut self, copy: &Copy, status: Status) -> Effect {
        if matches!(copy, Copy::Queued(_)) {
            self.copies.retain(|known| known != copy);
        }
        if self.copies.is_empty() && self.status == Status::Queued {
            self.finish(status, Effect::Finished)
        } else {
            Effect::None
        }
    }

    fn hear(&mut self, said: Status, never_started: bool) -> Effect {
        match (self.status, said) {
            // Only a box that has lost its journal says that it never started what it may have run.
            (Status::Running, _) if never_started => {
                self.finish(Status::Interrupted, Effect::Contradicted)
            }
            (Status::Interrupted, _) if never_started => Effect::None,
            (Status::Interrupted, Status::Interrupted | Status::Running) | (_, Status::Queued) => {
                Effect::None
            }
            (known, _) if known == said && never_started => Effect::None,
            (_, Status::Running) => {
                self.status = Status::Running;
                Effect::None
            }
            _ => {
                self.from_agent = true;
                self.finish(said, Effect::Finished)
            }
        }
    }

    fn finish(&mut self, status: Status, effect: Effect) -> Effect {
        self.status = status;
        effect
    }
}

#[cfg(test)]
mod model;

#[cfg(test)]
mod tests {
    use roost_proto::Encoding;

    use super::*;

    fn queued(key: i64) -> Copy {
        Copy::Queued(CopyKey(key))
    }

    #[test]
    fn copies_are_stored_as_in_format_1() {
        let stored = Encoding::Cbor.encode(&["untracked", "cancelled", "7"]);
        let copies = vec![Copy::Untracked, Copy::Cancelled, queued(7)];
        assert_eq!(Encoding::Cbor.encode(&copies), stored);
        assert_eq!(Encoding::Cbor.decode(&stored), Ok(copies));
    }

    #[test]
    fn a_copy_of_a_job_that_is_over_does_not_revive_it_unless_the_broker_had_refused_it() {
        for (status, revived) in [
            (Status::Cancelled, false),
            (Status::Expired, false),
            (Status::Refused, true),
        ] {
            let mut job = Standing::new();
            job.apply(Event::Sent(queued(1)));
            assert_eq!(
                job.apply(Event::Dropped(queued(1), status)),
                Effect::Finished
            );
            assert_eq!(
                job.apply(Event::Sent(queued(2))) != Effect::TooLate,
                revived
            );
            assert_eq!(job.status, if revived { Status::Queued } else { status });
        }
    }
}
