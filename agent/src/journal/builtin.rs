//! `ping`, `info` and `cancel`. They run inside the step that takes them in, so they never wait behind an action.

use anyhow::Result;
use roost_proto::{
    Args, Blob, CommandId, Digest, Info, Invalid, Name, Reply, Request, Route, Status, Ttl,
    builtin::{self, cancel_arg},
};
use roost_store::db::{Cached, Columns};
use roost_text::quoted;

use super::{
    rows::{self, Entry},
    share::Standing,
    step::Turn,
};
use crate::{Runners, intake::arrival::Arrival, reply::address::ReplyTo, system};

/// More would not fit a reply. The fleet service asks again later.
const MAX_OPEN_LISTED: usize = 900;

fn printed(text: impl Into<String>) -> Reply {
    Reply {
        exit_code: Some(0),
        duration_ms: Some(0),
        stdout: Blob((text.into() + "\n").into()),
        ..Reply::new(Status::Ok)
    }
}

fn parsed<T: std::str::FromStr<Err = Invalid>>(
    args: &Args,
    key: &str,
) -> Result<Option<T>, Invalid> {
    args.get(key).map(|text| text.parse()).transpose()
}

impl Turn<'_> {
    pub(super) fn run_builtin(&mut self, entry: &Entry, arrival: &Arrival) -> Result<Reply> {
        // Only the fleet service may see or cancel other senders' commands. It checks who has asked it to.
        let allowed: &[&str] = match (&*entry.action, entry.sender.is_fleet()) {
            (builtin::CANCEL, true) => &cancel_arg::ALL,
            (builtin::CANCEL, false) => &[cancel_arg::ID],
            (builtin::INFO, true) => &[builtin::INFO_OPEN],
            _ => &[],
        };
        let args = &entry.pending.args;
        if let Some(unknown) = args.keys().find(|key| !allowed.contains(&key.as_str())) {
            return Ok(Reply::because(
                Status::Refused,
                format!("`{}` has no argument {}", entry.action, quoted(unknown)),
            ));
        }
        match &*entry.action {
            builtin::INFO => self.info(args.contains_key(builtin::INFO_OPEN)),
            builtin::CANCEL => match (
                parsed(args, cancel_arg::ID),
                parsed(args, cancel_arg::SENDER),
            ) {
                (Ok(Some(id)), Ok(sender)) => {
                    self.cancel(entry, arrival, &sender.unwrap_or(entry.sender.clone()), id)
                }
                _ => Ok(Reply::because(
                    Status::Refused,
                    "`cancel` needs the argument `id`, the id of the command to cancel",
                )),
            },
            _ => Ok(printed("pong")),
        }
    }

    fn info(&self, list_open: bool) -> Result<Reply> {
        let sql = "SELECT sender, id FROM command WHERE seq IN (SELECT seq FROM command WHERE state < 2 UNION SELECT seq FROM outbox) LIMIT ?1";
        let open = list_open
            .then(|| {
                self.db.rows(sql, [MAX_OPEN_LISTED + 1], |row| {
                    Ok((row.parsed(0)?, row.parsed_or_null(1)?))
                })
            })
            .transpose()?;
        let info = Info {
            version: env!("CARGO_PKG_VERSION").into(),
            journal: self.journal_id.into(),
            system: system::facts(self.step.config.runners == Runners::Systemd),
            actions: self.step.config.describe(),
            open: open.filter(|open| open.len() <= MAX_OPEN_LISTED),
        };
        Ok(printed(if list_open {
            serde_json::to_string(&info)
        } else {
            serde_json::to_string_pretty(&info)
        }?))
    }

    fn cancel(
        &mut self,
        request: &Entry,
        arrival: &Arrival,
        sender: &Name,
        id: CommandId,
    ) -> Result<Reply> {
        let withdrawn = Reply::withdrawn("it was cancelled on the box before it started");
        let failed = |why: &str| {
            Ok(Reply {
                exit_code: Some(1),
                ..Reply::because(Status::Failed, why)
            })
        };
        if request.sender == *sender && request.id.as_ref() == Some(&id) {
            return failed("a command cannot cancel itself");
        }
        let args = &request.pending.args;
        let incarnation = &arrival.cancels_for;
        let (Ok(overdue), Ok(closed)) = (
            parsed(args, cancel_arg::OVERDUE),
            parsed(args, cancel_arg::CLOSED),
        ) else {
            return failed("`overdue` and `closed` take a status");
        };
        let caller = ReplyTo {
            incarnation: incarnation.clone(),
            ..ReplyTo::plain(sender, &self.step.agent)
        };
        let Some(known) = rows::known(self.db, sender, incarnation.as_ref(), &id)? else {
            // It may yet come, by a drive say. The fleet service tells enough of it to answer for it now.
            if args
                .get(cancel_arg::JOURNAL)
                .is_some_and(|known| known != self.journal_id)
            {
                return failed("this box has lost the journal that may have had that command");
            }
            let (Ok(Some(action)), Some(digest)) = (
                parsed(args, cancel_arg::ACTION),
                args.get(cancel_arg::DIGEST),
            ) else {
                return failed("this box has no command with that id from this sender");
            };
            if closed.is_some() && !Standing::of(self.db, self.used_bytes, sender)?.keeps_ids() {
                return failed("its sender is over its share of this box's journal");
            }
            let route = Route {
                agent: self.step.agent.clone(),
                action,
                sender: sender.clone(),
            };
            let request = Request {
                id: Some(id),
                digest: Digest(digest.clone()),
                progress: false,
                args: Ok(Args::default()),
            };
            let mut absent = Arrival::unheard(
                route,
                request,
                incarnation.clone(),
                Ttl::asked(None),
                arrival.arrived,
            );
            absent.caller = closed.is_none().then_some(caller);
            let reply = match overdue.or(closed) {
                None | Some(Status::Cancelled) => {
                    Reply::withdrawn("it was cancelled before it reached the box")
                }
                Some(Status::Expired) => Reply::because(
                    Status::Expired,
                    "its deadline passed before it reached the box",
                ),
                Some(_) => Reply::because(
                    Status::Interrupted,
                    "it may have run, and the box no longer knows",
                ),
            };
            self.answer(self.entry(&absent, false), true, reply)?;
            return Ok(printed("cancelled before it arrived"));
        };
        match Entry::open_by_seq(self.db, known.seq)? {
            None => {
                // The fleet service asks only about what it has no word of from the box.
                if request.sender.is_fleet() {
                    rows::owe(
                        self.db,
                        known.seq,
                        &ReplyTo {
                            cbor: true,
                            ..caller
                        },
                    )?;
                }
                failed("that command has already finished")
            }
            Some(open) if overdue.is_some() || (closed.is_some() && open.started) => {
                Ok(printed("its result is to come"))
            }
            Some(mut running) if running.started => {
                running.pending.is_cancelled = true;
                self.effects.kills.push(running.seq);
                running
                    .save(self.db)
                    .map(|()| printed("it is being killed"))
            }
            Some(queued) => self
                .finish(&queued, withdrawn)
                .map(|()| printed("cancelled before it started")),
        }
    }
}
