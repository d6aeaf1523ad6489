//! A plan: steps that run in order, each with an optional way back.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use roost_client::{AskError, Caller};
use roost_host::{files, report::Hinted};
use roost_proto::{
    Args, Digest, Name, Term, errand,
    verbs::{Addressee, Resolve},
};
use roost_text::{listed, printable, time::Span};
use serde::Deserialize;

use crate::{
    delivery,
    output::terminal,
    shipment::{Shipment, Signer},
};

const MAX_STEPS: usize = 1_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    steps: Vec<WrittenStep>,
}

/// It repeats the keys of [`WrittenCall`], since serde cannot both flatten and refuse unknown keys.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenStep {
    target: String,
    action: Option<Name>,
    args: Option<Args>,
    put: Option<Copy>,
    get: Option<Copy>,
    config: Option<PathBuf>,
    upgrade: Option<PathBuf>,
    undo: Option<WrittenCall>,
    #[serde(default)]
    no_undo: bool,
    batch: Option<NonZeroUsize>,
    ttl: Option<Span>,
    wait: Option<Span>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenCall {
    action: Option<Name>,
    args: Option<Args>,
    put: Option<Copy>,
    get: Option<Copy>,
    config: Option<PathBuf>,
    upgrade: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Copy {
    from: String,
    to: String,
}

pub(crate) struct Call {
    pub(crate) shipment: Shipment,
    /// Filled in when the plan is checked.
    pub(crate) boxes: Vec<Addressee>,
}

impl std::fmt::Display for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let args: String = self
            .shipment
            .args()
            .iter()
            .filter_map(|(key, value)| terminal::argument(key, value))
            .collect();
        write!(f, "{}{}", self.shipment.action, printable(&args))
    }
}

pub(crate) struct Step {
    target: String,
    pub(crate) call: Call,
    pub(crate) undo: Option<Call>,
    /// It needs none, so undoing goes on past it.
    pub(crate) no_undo: bool,
    pub(crate) pace: Pace,
}

/// For a step and its undo alike.
#[derive(Clone, Copy)]
pub(crate) struct Pace {
    pub(crate) batch: usize,
    pub(crate) ttl: Option<Duration>,
    pub(crate) wait: Option<Duration>,
}

impl WrittenCall {
    /// Paths on this machine are relative to `dir`.
    fn into_call(self, dir: &Path) -> Result<Call> {
        ensure!(
            self.args.is_none() || self.action.is_some(),
            "`args` needs an `action`"
        );
        let shipment = match (self.action, self.put, self.get, self.config, self.upgrade) {
            (Some(action), None, None, None, None) => {
                Shipment::command(action, self.args.unwrap_or_default())?
            }
            (None, Some(put), None, None, None) => Shipment::put(&dir.join(put.from), &put.to)?,
            (None, None, Some(get), None, None) => Shipment::get(&get.from, &dir.join(get.to))?,
            (None, None, None, Some(file), None) => {
                Shipment::push_config(&dir.join(file), Signer::load(None)?)?
            }
            (None, None, None, None, Some(from)) => {
                Shipment::upgrade(Some(&dir.join(from)), Signer::load(None)?)?
            }
            _ => bail!("it must have just one of `action`, `put`, `get`, `config` and `upgrade`"),
        };
        delivery::check(&shipment.args(), None)?;
        Ok(Call {
            shipment,
            boxes: Vec::new(),
        })
    }
}

impl WrittenStep {
    fn into_step(self, dir: &Path) -> Result<Step> {
        let Self {
            action,
            args,
            put,
            get,
            config,
            upgrade,
            ..
        } = self;
        let ttl = self.ttl.map(|ttl| ttl.0);
        Term::list(&self.target)?;
        delivery::check(&Args::default(), ttl)?;
        ensure!(
            !self.no_undo || self.undo.is_none(),
            "it has both `undo` and `no_undo`"
        );
        Ok(Step {
            target: self.target,
            call: WrittenCall {
                action,
                args,
                put,
                get,
                config,
                upgrade,
            }
            .into_call(dir)?,
            undo: self.undo.map(|undo| undo.into_call(dir)).transpose()?,
            no_undo: self.no_undo,
            pace: Pace {
                batch: self.batch.map_or(usize::MAX, Into::into),
                ttl,
                wait: self.wait.map(|wait| wait.0),
            },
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
            let dir = std::path::absolute(path)?.with_file_name("");
            let steps = steps.into_iter().zip(1..).map(|(written, number)| {
                written
                    .into_step(&dir)
                    .with_context(|| format!("in step {number}"))
            });
            let steps: Vec<_> = steps.collect::<Result<_>>()?;
            let shipments = || {
                steps
                    .iter()
                    .flat_map(|step| [&step.call].into_iter().chain(&step.undo))
                    .map(|call| &call.shipment)
            };
            let written: Vec<_> = shipments().filter_map(Shipment::file_written).collect();
            if let Some(file) = shipments()
                .filter_map(Shipment::file_read)
                .find(|file| written.contains(file))
            {
                bail!(
                    "it both gets and sends {}, and a plan reads what it sends before it starts; make two plans of it",
                    file.display()
                );
            }
            Ok(Self { steps })
        };
        read()
            .with_context(|| format!("cannot use the plan {}", path.display()))
            .hint("docs/plans.md lists the keys of a step")
    }

    /// Finds every step's boxes, and fails if the rules or a box's actions would refuse any step or any undo.
    pub(crate) async fn check(&mut self, caller: &mut Caller) -> Result<()> {
        let mut objections = Vec::new();
        // A config may bring actions that the boxes do not list yet.
        let mut reconfigured = Vec::new();
        for (step, number) in self.steps.iter_mut().zip(1..) {
            let undo = step.undo.iter_mut().map(|undo| (undo, "the undo of step"));
            for (Call { shipment, boxes }, kind) in
                [(&mut step.call, "step")].into_iter().chain(undo)
            {
                let request = Resolve {
                    target: step.target.clone(),
                    action: shipment.action.clone(),
                    check: Some(shipment.args()),
                };
                *boxes = caller
                    .ask(&request)
                    .await
                    .with_context(|| format!("cannot check {kind} {number}"))?;
                shipment.check_boxes(&Term::list(&step.target)?, boxes)?;
                let is_errand = |action| shipment.is_errand() && &*shipment.action == action;
                ensure!(
                    !is_errand(errand::GET) || boxes.len() == 1,
                    "{kind} {number} gets a file, so its target must be one box"
                );
                let mut judged = boxes
                    .iter()
                    .filter(|it| shipment.is_errand() || !reconfigured.contains(&it.name));
                let first = judged.find_map(|it| Some((&it.name, it.objection.as_ref()?)));
                objections.extend(first.map(|(name, objection)| {
                    format!("{kind} {number}, on {name}: {}", printable(objection))
                }));
                if is_errand(errand::PUSH_CONFIG) {
                    reconfigured.extend(boxes.iter().map(|it| it.name.clone()));
                }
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
        let content = |Call { shipment, boxes }: &Call| {
            let names: Vec<_> = boxes.iter().map(|it| it.name.clone()).collect();
            (
                Digest::of_command(&shipment.action, &shipment.args()),
                names,
            )
        };
        let step = |step: &Step| {
            let no_undo = step.no_undo.then(|| (Digest(String::new()), Vec::new()));
            (
                content(&step.call),
                step.undo.as_ref().map(content).or(no_undo),
                step.pace.batch as u64,
            )
        };
        Digest::of(&self.steps.iter().map(step).collect::<Vec<_>>())
    }
}

impl Step {
    pub(crate) fn describe(&self) -> String {
        let batches = if self.pace.batch < self.call.boxes.len() {
            format!(", {} at a time", self.pace.batch)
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
