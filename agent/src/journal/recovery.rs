//! What becomes of a started command: when its runner has gone, and when an earlier agent has left it.

use anyhow::Result;
use roost_proto::{
    Reply, Status,
    errand::{self, Errand},
};
use roost_store::clock::BOOT_ID;

use super::{
    rows::{AfterCrash, Entry, Pending},
    step::{Start, Turn, Work},
};
use crate::run::{
    orphan,
    outcome::{Origin, Outcome},
};

/// A repeatable action that takes the box down each time is not tried more often.
const MAX_STARTS: u32 = 5;

impl Turn<'_> {
    pub(super) fn settle(&self, mut entry: Entry, outcome: Outcome) -> Result<()> {
        let pending = &entry.pending;
        let is_repeatable = pending.after_crash == AfterCrash::Repeat;
        let may_repeat = is_repeatable && pending.starts < MAX_STARTS && !pending.is_cancelled;
        match outcome {
            Outcome::Lost(_) if may_repeat => {}
            Outcome::Ended(reply) | Outcome::Lost(reply) => return self.finish(&entry, reply),
            Outcome::Fetched if pending.is_cancelled => {
                return self.finish(
                    &entry,
                    Reply::withdrawn("it was cancelled on the box before it started"),
                );
            }
            Outcome::Fetched => entry.pending.starts -= 1,
            // The blank record of a repeatable action may have replaced that of a real start.
            Outcome::NeverStarted if pending.is_cancelled => {
                let reply = Reply {
                    started: Some(is_repeatable),
                    ..Reply::because(
                        Status::Cancelled,
                        "it was cancelled on the box, and is not running",
                    )
                };
                return self.finish(&entry, reply);
            }
            Outcome::NeverStarted if is_repeatable => {}
            Outcome::NeverStarted => entry.pending.starts -= 1,
        }
        entry.started = false;
        entry.save(self.db)
    }

    fn work_to_resume(&self, entry: &Entry, is_same_boot: bool) -> Work {
        let Pending {
            args, is_cancelled, ..
        } = &entry.pending;
        if let Some(Ok(errand)) = Errand::of(&entry.action, args) {
            return Work::Errand {
                errand: errand.into(),
                is_resumed: true,
                is_cancelled: *is_cancelled,
            };
        }
        Work::Adopt {
            origin: if is_same_boot {
                Origin::EarlierAgent
            } else {
                Origin::EarlierBoot
            },
            is_cancelled: *is_cancelled,
            input: errand::content_for(args),
        }
    }

    pub(super) fn recover(&mut self, mut entry: Entry) -> Result<()> {
        let is_same_boot = entry.pending.boot.as_ref() == Some(&BOOT_ID);
        if entry.pending.has_runner {
            // A courier's pass leaves it to the agent, which has a broker.
            if self.step.login.is_some() || !errand::needs_spool(&entry.pending.args) {
                let work = self.work_to_resume(&entry, is_same_boot);
                self.effects
                    .starts
                    .push(Start::new(entry, work, &self.step.agent));
            }
            return Ok(());
        }
        if let Some(process) = entry.pending.process.take().filter(|_| is_same_boot) {
            orphan::end(process);
        }
        let outcome = if entry.pending.after_crash == AfterCrash::Rebooted && !is_same_boot {
            Outcome::Ended(Reply::because(Status::Ok, "the box has rebooted"))
        } else {
            let reason = "the agent stopped while it ran, so its outcome is unknown";
            Outcome::Lost(Reply::because(Status::Interrupted, reason))
        };
        self.settle(entry, outcome)
    }
}
