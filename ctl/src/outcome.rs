//! What became of a command on one box, and how that is shown.

use std::{collections::BTreeMap, time::Duration};

use anstyle::Style;
use anyhow::anyhow;
use jiff::Timestamp;
use roost_host::report::{self, Hinted};
use roost_proto::{Name, Reply, Status};
use roost_text::{printable, time::Span};

use crate::{
    exit::Exit,
    terminal::{self, BAD, GOOD, OPEN, shell_word},
};

/// How far the command is known to have got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// It has not left this machine.
    Unsent,
    /// It was held back, because an earlier batch did not succeed.
    Skipped,
    /// It has left, and the broker's answer was lost.
    Unknown,
    /// The broker has answered for it. The reply's status says the rest.
    Answered,
}

#[derive(Clone, Debug)]
pub(crate) struct Outcome {
    pub(crate) agent: Name,
    pub(crate) reach: Reach,
    pub(crate) reply: Reply,
    /// The broker's advice, if it refused.
    pub(crate) hint: Option<String>,
    /// Set if this is the result of an earlier send under the same id: when that finished, if it is known.
    pub(crate) earlier: Option<Option<Timestamp>>,
}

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
    let exit = reply.exit_code.filter(|code| *code != 0).map(|code| format!("exit code {code}"));
    let parts: Vec<_> = exit
        .into_iter()
        .chain(reply.reason.as_deref().map(|reason| printable(reason).into_owned()))
        .collect();
    (!parts.is_empty()).then(|| parts.join("; "))
}

impl Outcome {
    /// Of a job in the history.
    pub(crate) fn known(reply: Reply) -> Option<Self> {
        Some(Self::new(reply.agent.clone()?, Reach::Answered, reply))
    }

    pub(crate) fn new(agent: Name, reach: Reach, reply: Reply) -> Self {
        Self { agent, reach, reply, hint: None, earlier: None }
    }

    /// Says that nothing has run now, if that is so.
    pub(crate) fn note_if_earlier(&self) {
        let Some(finished) = self.earlier else { return };
        let when =
            finished.map(|time| format!(", from {time:.0} ({})", terminal::ago(time))).unwrap_or_default();
        let id = shell_word(self.reply.id.as_deref().unwrap_or_default());
        terminal::note(format!(
            "note: nothing has run on {} now: this is the earlier result under the id {id}{when}; a new run needs a new id",
            self.agent
        ));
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
            Reach::Answered => Exit::of_status(self.reply.status),
        }
    }

    pub(crate) fn to_json(&self) -> serde_json::Value {
        let mut object =
            serde_json::json!(Reply { agent: Some(self.agent.clone()), offsets: None, ..self.reply.clone() });
        object["status"] = self.label().into();
        if let Some(finished) = self.earlier {
            object["earlier"] = true.into();
            object["finished"] = serde_json::json!(finished);
        }
        object
    }

    /// One line, with the output behind it if that is one short line too, and else below it.
    pub(crate) fn print_line(&self, name_width: usize) {
        let (reply, style) =
            (&self.reply, if self.exit() == Exit::Unreached { BAD } else { style_of(self.reply.status) });
        let outputs = [&reply.stdout.0, &reply.stderr.0].map(|output| terminal::harmless(output));
        let mut lines: Vec<_> = outputs.iter().flat_map(|output| output.lines()).collect();
        let took = took(reply).map(|span| span.to_string()).unwrap_or_default();
        let (label, padding) = (self.label(), Status::Interrupted.as_str().len() - self.label().len());
        let head = |style: Style| {
            format!("{:name_width$}  {style}{label}{style:#}{:padding$}  {took:>5}  ", self.agent, "")
        };
        let room = terminal::size().0.saturating_sub(head(Style::new()).len()).min(100);
        let fits = matches!(lines[..], [only] if terminal::width_of(only) <= room);
        let head =
            head(style) + &why(reply).or_else(|| fits.then(|| lines.remove(0).into())).unwrap_or_default();
        let below: String = lines.iter().map(|line| format!("\n    {line}")).collect();
        terminal::progress("");
        terminal::say(head.trim_end().to_owned() + &below);
    }

    /// For a command to one box: says on stderr what its own output does not.
    pub(crate) fn explain(&self) {
        let Self { agent, reply, .. } = self;
        let (action, id) = (
            reply.action.as_deref().unwrap_or("the command"),
            shell_word(reply.id.as_deref().unwrap_or_default()),
        );
        let (what, hint) = match (self.reach, reply.status) {
            (Reach::Unsent | Reach::Skipped, _) => {
                (format!("`{action}` was not sent to {agent}"), Some(retry_hint(&id)))
            }
            (Reach::Unknown, _) => {
                (format!("`{action}` may or may not have been queued for {agent}"), Some(retry_hint(&id)))
            }
            (_, Status::Ok) => {
                return why(reply).into_iter().for_each(|why| terminal::note(format!("note: {why}")));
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
        let error =
            why(reply).map_or_else(|| anyhow!(what.clone()), |why| anyhow!(why).context(what.clone()));
        terminal::note(report::render(&hint.into_iter().fold(error, Hinted::hint)).trim_end());
    }
}

pub(crate) fn retry_hint(id: &str) -> String {
    format!("send it again with --id {id}: under that id it runs at most once")
}

pub(crate) fn follow_hint(id: &str) -> String {
    format!("follow it with `ctl job {id} --wait`,\nor end it with `ctl cancel {id}`")
}

/// Such as `3 ok, 1 failed`.
pub(crate) fn summary<'a>(outcomes: impl IntoIterator<Item = &'a Outcome>) -> String {
    let mut counts = BTreeMap::new();
    outcomes
        .into_iter()
        .for_each(|outcome| *counts.entry((outcome.reply.status, outcome.label())).or_insert(0) += 1);
    counts.iter().map(|((_, label), count)| format!("{count} {label}")).collect::<Vec<_>>().join(", ")
}
