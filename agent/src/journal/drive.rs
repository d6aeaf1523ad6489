//! Taking in the commands that have come by drive. Their deadlines are dates, and the box may not know the date.

use std::time::Duration;

use anyhow::Result;
use roost_courier::PackedCommand;
use roost_proto::{Digest, Reply, Request, Route, Status, Ttl};
use roost_store::db::{Cached, Columns};

use super::{
    rows::{self, Entry, ID_KEPT_MS},
    step::Turn,
};
use crate::intake::arrival::Arrival;

/// A clock that is behind by no more has only drifted.
const DRIFT_MS: i64 = 60_000;

impl Turn<'_> {
    pub(super) fn take_submissions(&mut self) -> Result<()> {
        for command in self
            .db
            .rows("SELECT command FROM inbox ORDER BY key", [], |row| {
                row.cbor(0)
            })?
        {
            self.take_packed(command)?;
        }
        self.db.run("DELETE FROM inbox WHERE key > 0", [])?;
        Ok(())
    }

    /// The time since 1970, and whether that is only the least that it can be.
    fn date_after(&self, packed: i64) -> Result<(i64, bool)> {
        let sql = "UPDATE journal SET epoch = max(epoch, ?1 - ?2) RETURNING epoch + ?2";
        let at_least: i64 = self
            .db
            .first(sql, [packed, self.age], |row| row.get(0))?
            .unwrap_or(0);
        let now = self.step.now;
        Ok(match now.broker {
            Some(date) => (date, false),
            None => (
                now.own.wall.max(at_least),
                !now.own.is_credible(at_least - DRIFT_MS),
            ),
        })
    }

    fn take_packed(&mut self, command: PackedCommand) -> Result<()> {
        let PackedCommand {
            sender,
            action,
            id,
            args,
            sent,
            deadline,
            packed,
            cancelled,
            incarnation,
        } = command;
        let (date, is_guess) = self.date_after(packed.as_millisecond())?;
        let sent = sent.unwrap_or(packed).as_millisecond();
        let since_sent = |later: i64| Duration::from_millis((later - sent).max(0) as u64);
        let ttl = Ttl::asked(Some(since_sent(deadline.as_millisecond()))).after(since_sent(date));

        let known = rows::known(self.db, &sender, incarnation.as_ref(), &id)?;
        let request = Request {
            id: Some(id),
            digest: Digest::of_command(&action, &args),
            progress: false,
            args: Ok(args),
        };
        let route = Route {
            agent: self.step.agent.clone(),
            action,
            sender,
        };
        let arrival = Arrival::unheard(route, request, incarnation, ttl, self.step.now.own.uptime);
        let mut entry = self.entry(&arrival, is_guess);
        entry.pending.by_drive = true;
        let withdrawn = Reply::withdrawn("it was cancelled before it started");

        let Some(known) = known else {
            if self.age > ID_KEPT_MS && date - packed.as_millisecond() > ID_KEPT_MS {
                let reason = "the drive is older than the box's memory of ids, so it was not run now, and may have been long ago";
                return self.answer(entry, true, Reply::because(Status::Interrupted, reason));
            }
            return if cancelled {
                self.answer(entry, true, withdrawn)
            } else {
                self.take_new(entry, &arrival)
            };
        };
        match Entry::open_by_seq(self.db, known.seq)?
            .filter(|first| !first.started && first.digest == entry.digest)
        {
            None => Ok(()),
            Some(first) if cancelled => self.finish(&first, withdrawn),
            // Somebody has carried it here, so the broker and its clock are not to be waited for.
            Some(mut first) => {
                if first.pending.deadline.timing(self.step.now)
                    == crate::intake::deadline::Timing::Undecided
                {
                    first.pending.deadline = entry.pending.deadline;
                }
                first.pending.by_drive = true;
                first.save(self.db)
            }
        }
    }
}
