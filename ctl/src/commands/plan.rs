//! A plan: steps that run in order, each with an optional way back.

use std::{num::NonZeroUsize, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use roost_client::{AskError, Caller};
use roost_host::{files, report::Hinted};
use roost_proto::{
    Args, Digest, Name, Term,
    verbs::{Addressee, Resolve},
};
use roost_text::{listed, printable, time::Span};
use serde::Deserialize;

use super::send;
use crate::output::terminal::shell_word;

const MAX_STEPS: usize = 1_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    steps: Vec<Written>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    target: String,
    action: Name,
    #[serde(default)]
    args: Args,
    undo: Option<Call>,
    #[serde(default)]
    no_undo: bool,
    batch: Option<NonZeroUsize>,
    ttl: Option<Span>,
    wait: Option<Span>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Call {
    pub(crate) action: Name,
    #[serde(default)]
    pub(crate) args: Args,
    /// Filled in when the plan is checked.
    #[serde(skip)]
    pub(crate) boxes: Vec<Addressee>,
}

impl std::fmt::Display for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.action)?;
        self.args.iter().try_for_each(|(key, value)| {
            write!(f, " {}", printable(&format!("{key}={}", shell_word(value))))
        })
    }
}

pub(crate) struct Step {
    target: String,
    pub(crate) call: Call,
    pub(crate) undo: Option<Call>,
    /// It needs none, so undoing goes on past it.
    pub(crate) no_undo: bool,
    pub(crate) batch: usize,
    pub(crate) ttl: Option<Duration>,
    pub(crate) wait: Option<Duration>,
}

impl Written {
    fn into_step(self) -> Result<Step> {
        let ttl = self.ttl.map(|ttl| ttl.0);
        Term::list(&self.target)?;
        send::check(&self.args, ttl)?;
        if let Some(undo) = &self.undo {
            ensure!(!self.no_undo, "it has both `undo` and `no_undo`");
            send::check(&undo.args, ttl)?;
        }
        Ok(Step {
            target: self.target,
            call: Call {
                action: self.action,
                args: self.args,
                boxes: Vec::new(),
            },
            undo: self.undo,
            no_undo: self.no_undo,
            batch: self.batch.map_or(usize::MAX, Into::into),
            ttl,
            wait: self.wait.map(|wait| wait.0),
        })
    }
}

pub(crate) struct Plan {
    pub(crate) steps: Vec<Step>,
}

impl Plan {
    pub(crate) fn load(path: &Path) -> Result<Self> {
        let text = files::read_text(path)?;
        let read = || {
            let File { steps } = toml::from_str(&text)?;
            ensure!(
                (1..=MAX_STEPS).contains(&steps.len()),
                "a plan has from 1 to {MAX_STEPS} [[steps]]"
            );
            let steps = steps.into_iter().zip(1..).map(|(written, number)| {
                written
                    .into_step()
                    .with_context(|| format!("in step {number}"))
            });
            Ok(Self {
                steps: steps.collect::<Result<_>>()?,
            })
        };
        read()
            .with_context(|| format!("cannot use the plan {}", path.display()))
            .hint("docs/plans.md lists the keys of a step")
    }

    /// Finds every step's boxes, and fails if the rules or a box's actions would refuse any step or any undo.
    pub(crate) async fn check(&mut self, caller: &mut Caller) -> Result<()> {
        let mut objections = Vec::new();
        for (step, number) in self.steps.iter_mut().zip(1..) {
            for (call, kind) in [(&mut step.call, "step")]
                .into_iter()
                .chain(step.undo.iter_mut().map(|undo| (undo, "the undo of step")))
            {
                let request = Resolve {
                    target: step.target.clone(),
                    action: call.action.clone(),
                    check: Some(call.args.clone()),
                };
                call.boxes = caller
                    .ask(&request)
                    .await
                    .with_context(|| format!("cannot check {kind} {number}"))?;
                let first = call
                    .boxes
                    .iter()
                    .find_map(|it| Some((&it.name, it.objection.as_ref()?)));
                objections.extend(first.map(|(name, objection)| {
                    format!("{kind} {number}, on {name}: {}", printable(objection))
                }));
            }
        }
        match objections[..] {
            [] => Ok(()),
            _ => Err(anyhow!(AskError::Declined(objections.join("\n")))
                .context("the plan would be refused, so none of it was sent")),
        }
    }

    /// Changes with whatever changes what runs where.
    pub(crate) fn digest(&self) -> Digest {
        let content = |call: &Call| {
            (
                Digest::of_command(&call.action, &call.args),
                call.boxes
                    .iter()
                    .map(|it| it.name.clone())
                    .collect::<Vec<_>>(),
            )
        };
        Digest::of(
            &self
                .steps
                .iter()
                .map(|step| {
                    (
                        content(&step.call),
                        if step.no_undo {
                            Some((Digest(String::new()), Vec::new()))
                        } else {
                            step.undo.as_ref().map(content)
                        },
                        step.batch as u64,
                    )
                })
                .collect::<Vec<_>>(),
        )
    }
}

impl Step {
    pub(crate) fn describe(&self) -> String {
        let batches = if self.batch < self.call.boxes.len() {
            format!(", {} at a time", self.batch)
        } else {
            String::new()
        };
        let undo = match &self.undo {
            Some(undo) => format!("undo: {undo}"),
            None if self.no_undo => "it needs no undo".into(),
            None => "it has no undo".into(),
        };
        format!(
            "{} on {}{batches}; {undo}",
            self.call,
            listed(self.call.boxes.iter().map(|it| &*it.name))
        )
    }
}
