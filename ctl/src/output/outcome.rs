//! How the outcome of a command is shown.

use std::time::Duration;

use anstyle::Style;
use anyhow::anyhow;
use console::measure_text_width;
use roost_host::report::{self, Hinted};
use roost_proto::{Reply, Status};
use roost_text::{printable, time::Span};

use super::terminal::{self, BAD, GOOD, OPEN, shell_word};
use crate::{
    exit::Exit,
    outcome::{Earlier, Outcome, Reach},
};

pub(crate) fn style_of(status: Status) -> Style {
    match status {
        Status::Ok => GOOD,
        Status::Queued | Status::Running => OPEN,
        _ => BAD,
    }
}

pub(crate) fn took(reply: &Reply) -> Option<Span> {
    reply.duration_ms.map(|ms| Span(Duration::from_millis(ms)))
}

/// Why a command has the status that it has.
pub(crate) fn why(reply: &Reply) -> Option<String> {
    let exit = reply
        .exit_code
        .filter(|code| *code != 0)
        .map(|code| format!("exit code {code}"));
    let parts: Vec<_> = exit
        .into_iter()
        .chain(
            reply
                .reason
                .as_deref()
                .map(|reason| printable(reason).into_owned()),
        )
        .collect();
    (!parts.is_empty()).then(|| parts.join("; "))
}

impl Outcome {
    /// Says that nothing has run now, if that is so.
    pub(crate) fn note_if_earlier(&self) {
        let Some(Earlier { finished }) = self.earlier else {
            return;
        };
        let when = finished
            .map(|time| format!(", from {time:.0} ({})", terminal::ago(time)))
            .unwrap_or_default();
        let id = shell_word(self.reply.id.as_deref().unwrap_or_default());
        terminal::note(format!(
            "note: nothing has run on {} now: this is the earlier result under the id {id}{when}; a new run needs a new id",
            self.agent
        ));
    }

    pub(crate) fn to_json(&self) -> serde_json::Value {
        let mut object = serde_json::json!(Reply {
            agent: Some(self.agent.clone()),
            offsets: None,
            ..self.reply.clone()
        });
        object["status"] = self.label().into();
        if let Some(Earlier { finished }) = self.earlier {
            object["earlier"] = true.into();
            object["finished"] = serde_json::json!(finished);
        }
        object
    }

    /// One line, with the output behind it if that is one short line too, and else below it.
    pub(crate) fn line(&self, name_width: usize) -> String {
        let reply = &self.reply;
        let style = if self.exit() == Exit::Unreached {
            BAD
        } else {
            style_of(reply.status)
        };
        let outputs = [&reply.stdout.0, &reply.stderr.0].map(|output| terminal::harmless(output));
        let mut lines: Vec<_> = outputs.iter().flat_map(|output| output.lines()).collect();
        let took = took(reply).map(|span| span.to_string()).unwrap_or_default();
        let label = self.label();
        let padding = Status::Interrupted.as_str().len() - label.len();
        let head = |style: Style| {
            format!(
                "{:name_width$}  {style}{label}{style:#}{:padding$}  {took:>5}  ",
                self.agent, ""
            )
        };
        let room = terminal::width().map_or(100, |width| {
            width.saturating_sub(head(Style::new()).len()).min(100)
        });
        let fits = matches!(lines[..], [only] if measure_text_width(only) <= room);
        let head = head(style)
            + &why(reply)
                .or_else(|| fits.then(|| lines.remove(0).into()))
                .unwrap_or_default();
        let below: String = lines.iter().map(|line| format!("\n    {line}")).collect();
        head.trim_end().to_owned() + &below
    }

    /// For a command to one box: says on stderr what its own output does not.
    pub(crate) fn explain(&self) {
        let Self { agent, reply, .. } = self;
        let action = reply.action.as_deref().unwrap_or("the command");
        let id = shell_word(reply.id.as_deref().unwrap_or_default());
        let (what, hint) = match (self.reach, reply.status) {
            (Reach::Skipped, _) => (format!("`{action}` was not sent to {agent}"), None),
            (Reach::Unsent, _) => {
                (format!("`{action}` was not sent to {agent}"), Some(retry_hint(&id)))
            }
            (Reach::Unknown, _) => {
                (format!("`{action}` may or may not have been queued for {agent}"), Some(retry_hint(&id)))
            }
            (_, Status::Ok) => {
                if let Some(why) = why(reply) {
                    terminal::note(format!("note: {why}"));
                }
                return;
            }
            (_, Status::Queued | Status::Running) => {
                let why = why(reply).map(|why| format!(": {why}")).unwrap_or_default();
                return terminal::note(format!(
                    "`{action}` is {} on {agent}{why}\n{}",
                    reply.status,
                    follow_hint(&id)
                ));
            }
            (_, Status::Refused) => {
                (format!("`{action}` for {agent} was refused, and has not run"), self.hint.clone())
            }
            (_, Status::Expired) => (
                format!("`{action}` for {agent} expired, and has not run"),
                Some(
                    "send it again under a new id; --ttl can give it longer, up to the action's own `ttl`"
                        .into(),
                ),
            ),
            (_, Status::Interrupted) => (
                format!("nobody knows how `{action}` ended on {agent}"),
                Some("check the box before you send it again".into()),
            ),
            (_, Status::Cancelled) => (format!("`{action}` on {agent} was cancelled"), None),
            (_, Status::Timeout) => (format!("`{action}` timed out on {agent}"), None),
            (_, Status::Failed) => (format!("`{action}` failed on {agent}"), None),
        };
        let mut error = match why(reply) {
            Some(why) => anyhow!(why).context(what),
            None => anyhow!(what),
        };
        if let Some(hint) = hint {
            error = error.hint(hint);
        }
        terminal::note(report::render(&error).trim_end());
    }
}

pub(crate) fn retry_hint(id: &str) -> String {
    format!("send it again with --id {id}: under that id it runs at most once")
}

pub(crate) fn follow_hint(id: &str) -> String {
    format!("follow it with `ctl job {id} --wait`,\nor end it with `ctl cancel {id}`")
}
