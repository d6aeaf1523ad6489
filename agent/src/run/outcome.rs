//! What a runner's record means for its command. No I/O.

use std::time::Duration;

use roost_proto::{HEAD_BYTES, Reply, Status};
use roost_text::time::Span;

use crate::runner::record::{End, Found, Record};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Outcome {
    Ended(Reply),
    /// It was cut short, so this is `interrupted`. A repeatable action starts again instead.
    Lost(Reply),
    /// The agent died before it had started a runner.
    NeverStarted,
    /// Its input has arrived. That may have taken long, so the command is judged again before it starts.
    Fetched,
}

/// Who has started the runner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    ThisAgent,
    EarlierAgent,
    EarlierBoot,
}

pub(super) fn of(found: Found, origin: Origin) -> Outcome {
    match (found, origin) {
        (Found::Record(record), _) => of_record(*record, origin),
        (Found::Blank, Origin::ThisAgent) => Outcome::Ended(Reply::because(
            Status::Refused,
            "its runner died before it could start it",
        )),
        (Found::Blank, Origin::EarlierAgent) => Outcome::NeverStarted,
        // After a power cut, a blank record proves nothing.
        _ => Outcome::Lost(interrupted(origin)),
    }
}

fn interrupted(origin: Origin) -> Reply {
    let what = match origin {
        Origin::EarlierBoot => "the box went down",
        _ => "its runner was ended",
    };
    Reply::because(
        Status::Interrupted,
        format!("{what} while it ran, so its outcome is unknown"),
    )
}

fn of_record(record: Record, origin: Origin) -> Outcome {
    let limit = Span(Duration::from_millis(record.limit_ms));
    let reply = match &record.end {
        None | Some(End::Stopped) => {
            return Outcome::Lost(with_output(interrupted(origin), record));
        }
        Some(End::NotStarted(why)) => return Outcome::Ended(Reply::because(Status::Refused, why)),
        &Some(End::Exited(code)) => Reply {
            exit_code: Some(code),
            ..Reply::new(if code == 0 {
                Status::Ok
            } else {
                Status::Failed
            })
        },
        Some(End::Signalled(signal)) => {
            Reply::because(Status::Failed, format!("it was ended by signal {signal}"))
        }
        &Some(End::TimedOut { is_gone }) => killed(
            Status::Timeout,
            &format!("at its time limit of {limit}"),
            is_gone,
        ),
        &Some(End::Cancelled { is_gone }) => Reply {
            started: Some(true),
            ..killed(Status::Cancelled, "on request", is_gone)
        },
        Some(End::Rebooting) if origin == Origin::EarlierBoot => {
            Reply::because(Status::Ok, "the box has rebooted")
        }
        Some(End::Rebooting) => Reply::because(
            Status::Timeout,
            format!("it ended, but the box did not reboot within its time limit of {limit}"),
        ),
    };
    Outcome::Ended(with_output(reply, record))
}

/// How much longer the box has for the reboot that the action has asked for, if it has.
pub(super) fn wait_for_reboot(record: &Record, origin: Origin, uptime: i64) -> Option<Duration> {
    let is_waiting = record.end == Some(End::Rebooting) && origin != Origin::EarlierBoot;
    let left_ms = record
        .limit_ms
        .saturating_add_signed(record.started - uptime);
    is_waiting.then(|| Duration::from_millis(left_ms))
}

pub(super) fn of_cancelled_wait(record: Record) -> Outcome {
    let reason = "it had ended, and the box no longer waits for the reboot that it asked for";
    let reply = Reply {
        started: Some(true),
        ..Reply::because(Status::Cancelled, reason)
    };
    Outcome::Ended(with_output(reply, record))
}

fn killed(status: Status, when: &str, is_gone: bool) -> Reply {
    let doubt = if is_gone {
        ""
    } else {
        ", but part of it may still be running"
    };
    Reply::because(status, format!("it was killed {when}{doubt}"))
}

pub(super) fn with_output(mut reply: Reply, record: Record) -> Reply {
    reply.stdout = record.stdout;
    reply.stderr = record.stderr;
    reply.duration_ms = record.end.map(|_| record.duration_ms);
    reply.note_left_out(
        record.bytes_left_out,
        format_args!(", after the first {HEAD_BYTES}"),
    );
    reply
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts(found: impl Fn() -> Found) -> [String; 3] {
        let origins = [Origin::ThisAgent, Origin::EarlierAgent, Origin::EarlierBoot];
        origins.map(|origin| match of(found(), origin) {
            Outcome::Ended(reply) => reply.status.to_string(),
            Outcome::Lost(_) => "lost".into(),
            Outcome::NeverStarted | Outcome::Fetched => "start".into(),
        })
    }

    #[test]
    fn only_a_blank_record_of_this_boot_lets_a_command_start_and_only_a_new_boot_is_a_reboot() {
        let ended = |end: Option<End>| {
            verdicts(|| {
                Found::Record(
                    Record {
                        end: end.clone(),
                        ..Record::default()
                    }
                    .into(),
                )
            })
        };
        assert_eq!(verdicts(|| Found::Blank), ["refused", "start", "lost"]);
        assert_eq!(verdicts(|| Found::Unreadable), ["lost"; 3]);
        assert_eq!(ended(None), ["lost"; 3]);
        assert_eq!(ended(Some(End::Stopped)), ["lost"; 3]);
        assert_eq!(ended(Some(End::Exited(0))), ["ok"; 3]);
        assert_eq!(ended(Some(End::Rebooting)), ["timeout", "timeout", "ok"]);
    }
}
