//! `ctl run`. Each step's id derives from the run's, and the fleet service keeps each outcome, so a run can be resumed.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, ensure};
use roost_proto::{
    CommandId, Digest, Name, Status,
    verbs::{self, Note},
};
use roost_text::listed;
use serde_json::json;

use super::plan::{Call, Pace, Plan, Step};
use crate::{
    cli::{Run, Verdict},
    exit::Exit,
    follow::{Order, Past, Recall, Tracker, Update, Wait},
    outcome::Outcome,
    output::{
        terminal::{self, shell_word},
        view::Results,
    },
    session::Session,
};

/// Leaves room for the step in a command id.
const MAX_ID_LEN: usize = 40;

/// The run that a command id belongs to: `<run>.<step>[.undo][.retry<n>]`.
pub(crate) fn run_of(id: &CommandId) -> Option<Name> {
    let mut parts = id.split('.');
    Name::exact(parts.next()?)
        .filter(|_| parts.next().is_some_and(|step| step.parse::<u16>().is_ok()))
}

struct Runner<'a> {
    session: &'a Session,
    tracker: Tracker,
    id: Name,
    plan: Digest,
    wait: Option<Duration>,
    verdict: Option<(Verdict, Option<Name>)>,
    /// The command line that resumes this run.
    resume: String,
}

/// How one step, or its undo, stands.
struct Standing {
    succeeded: Vec<Name>,
    /// `Ok` if it is done everywhere, `Failed` if it cannot be, and otherwise why the run must pause.
    exit: Exit,
}

pub(crate) async fn run(
    session: &Session,
    Run {
        plan: path,
        id,
        dry_run,
        wait,
        interrupted,
        agent,
    }: Run,
) -> Result<Exit> {
    let id = id.map_or_else(
        || format!("run-{:.8}", roost_proto::random_id()).parse(),
        Ok,
    )?;
    ensure!(
        id.len() <= MAX_ID_LEN,
        "a run's id has at most {MAX_ID_LEN} characters"
    );
    let mut plan = Plan::load(&path)?;
    let mut caller = session.connect().await?;
    plan.check(&mut caller).await?;
    if dry_run {
        for (step, number) in plan.steps.iter().zip(1..) {
            let call = |call: &Call| json!({ "action": call.shipment.action, "args": call.shipment.args(), "agents": call.boxes.iter().map(|it| &it.name).collect::<Vec<_>>() });
            match session.json {
                true => terminal::json_lines([
                    json!({ "step": number, "do": call(&step.call), "undo": step.undo.as_ref().map(call) }),
                ]),
                false => terminal::say(format!("{number}. {}", step.describe())),
            }
        }
        return Ok(Exit::Ok);
    }
    let resume = format!("ctl run {} --id {id}", shell_word(&path.to_string_lossy()));
    let tracker = Tracker::new(caller, Recall::Possible)?;
    let verdict = interrupted.map(|verdict| (verdict, agent));
    let mut runner = Runner {
        session,
        tracker,
        id,
        plan: plan.digest(),
        wait: wait.map(|wait| wait.0),
        verdict,
        resume,
    };
    runner.notes("1", BTreeMap::new()).await?;
    terminal::note(format!(
        "run {}; if it stops, `{}` resumes it",
        runner.id, runner.resume
    ));
    // From here on steps may have run, so no error may read as "nothing was sent".
    Ok(runner
        .forward(&mut plan.steps)
        .await
        .unwrap_or_else(|error| {
            terminal::note(roost_host::report::render(&error).trim_end());
            terminal::note(format!("the run is paused; `{}` resumes it", runner.resume));
            Exit::Unreached
        }))
}

impl Runner<'_> {
    async fn forward(&mut self, steps: &mut [Step]) -> Result<Exit> {
        let mut succeeded = Vec::new();
        for number in 1..=steps.len() {
            terminal::note(format!(
                "step {number} of {}: {}",
                steps.len(),
                steps[number - 1].call
            ));
            let Step { call, pace, .. } = &mut steps[number - 1];
            let standing = self.carry_out(&number.to_string(), *pace, call).await?;
            succeeded.push(standing.succeeded);
            match standing.exit {
                Exit::Ok => {}
                Exit::Failed => return self.back(steps, succeeded).await,
                pause => return Ok(pause),
            }
        }
        terminal::note(format!("run {} is done", self.id));
        Ok(Exit::Ok)
    }

    /// Undoes each step where it succeeded, the last one first.
    async fn back(&mut self, steps: &mut [Step], succeeded: Vec<Vec<Name>>) -> Result<Exit> {
        let failed = succeeded.len();
        terminal::note(format!("step {failed} has failed"));
        for (index, (step, names)) in steps
            .iter_mut()
            .zip(succeeded)
            .enumerate()
            .rev()
            .filter(|(_, (_, names))| !names.is_empty())
        {
            let number = index + 1;
            let on = listed(names.iter().map(|name| &**name));
            if step.no_undo {
                continue;
            }
            let Some(undo) = &mut step.undo else {
                terminal::note(format!(
                    "undoing stops here: step {number} has no undo. It stays in effect on {on}, and so do the steps before it"
                ));
                return Ok(Exit::Failed);
            };
            terminal::note(format!("undoing step {number}: {undo}"));
            undo.boxes.retain(|it| names.contains(&it.name));
            match self
                .carry_out(&format!("{number}.undo"), step.pace, undo)
                .await?
                .exit
            {
                Exit::Ok => {}
                Exit::Failed => {
                    terminal::note(format!(
                        "undoing stops here: the undo of step {number} has failed. The steps before it stay in effect"
                    ));
                    return Ok(Exit::Failed);
                }
                pause => return Ok(pause),
            }
        }
        terminal::note(format!(
            "run {} failed at step {failed}, and all that had succeeded is undone{}",
            self.id,
            if steps[..failed].iter().any(|step| step.no_undo) {
                ", or needs no undo"
            } else {
                ""
            }
        ));
        Ok(Exit::Failed)
    }

    /// Adds notes to a step, and gives all that it has.
    async fn notes(
        &mut self,
        step: &str,
        notes: BTreeMap<Name, Note>,
    ) -> Result<BTreeMap<Name, Note>> {
        self.tracker
            .caller()
            .ask(&verbs::Run {
                id: self.id.clone(),
                plan: self.plan.clone(),
                step: step.into(),
                notes,
            })
            .await
    }

    /// A verdict applies to what was interrupted before this invocation, never to what is interrupted during it.
    async fn notes_after_verdict(&mut self, key: &str) -> Result<BTreeMap<Name, Note>> {
        let notes = self.notes(key, BTreeMap::new()).await?;
        let judged = notes
            .iter()
            .filter(|(_, note)| note.outcome == Some(Status::Interrupted))
            .filter_map(|(name, &Note { retries, .. })| {
                let note = match self
                    .verdict
                    .as_ref()
                    .filter(|(_, only)| only.as_ref().is_none_or(|only| only == name))?
                    .0
                {
                    Verdict::Done => Note {
                        retries,
                        outcome: Some(Status::Ok),
                    },
                    Verdict::Failed => Note {
                        retries,
                        outcome: Some(Status::Failed),
                    },
                    Verdict::Retry => Note {
                        retries: retries + 1,
                        outcome: None,
                    },
                };
                Some((name.clone(), note))
            });
        match judged.collect::<BTreeMap<_, _>>() {
            judged if judged.is_empty() => Ok(notes),
            judged => self.notes(key, judged).await,
        }
    }

    async fn carry_out(&mut self, key: &str, pace: Pace, call: &mut Call) -> Result<Standing> {
        let standing = self.send_batches(key, pace, call).await;
        call.shipment.release(self.tracker.caller()).await;
        standing
    }

    async fn send_batches(&mut self, key: &str, pace: Pace, call: &mut Call) -> Result<Standing> {
        let mut notes = self.notes_after_verdict(key).await?;
        let wait = self.wait.or(pace.wait).map_or(Wait::WhileUp, Wait::For);
        let what = call.to_string();
        let Call { shipment, boxes } = call;
        let order = Order {
            action: &shipment.action.clone(),
            patience_if_down: shipment.patience_if_down(false),
            ttl: pace.ttl,
            wait,
            past: Past::Resume,
            printing: None,
            cancels_at_ctrl_c: false,
        };
        let json = self.session.json;
        let name_width = boxes.iter().map(|it| it.name.len()).max().unwrap_or(0);
        let results = Results { json, name_width };
        let mut show = |update: Update<'_>| results.show(update);
        let mut standing = Standing {
            succeeded: Vec::new(),
            exit: Exit::Ok,
        };
        for batch in boxes.chunks(pace.batch) {
            let note = |notes: &BTreeMap<Name, Note>, name: &Name| {
                notes.get(name).copied().unwrap_or_default()
            };
            let mut to_send = Vec::new();
            for addressee in batch {
                match note(&notes, &addressee.name) {
                    Note {
                        outcome: Some(status),
                        ..
                    } => terminal::note(format!(
                        "{:name_width$}  {status} (earlier)",
                        addressee.name
                    )),
                    Note { retries: 0, .. } => {
                        to_send.push((addressee, format!("{}.{key}", self.id).parse()?))
                    }
                    Note { retries, .. } => to_send.push((
                        addressee,
                        format!("{}.{key}.retry{retries}", self.id).parse()?,
                    )),
                }
            }
            let outcomes = shipment
                .send(&mut self.tracker, &order, &to_send, &mut show)
                .await;
            ensure!(
                outcomes.iter().all(|it| it.flaw.is_none()),
                "`{what}` is not done until its file has been collected"
            );
            let finished = outcomes.iter().filter(|outcome| outcome.is_final());
            let finished: BTreeMap<_, _> = finished
                .map(|it| {
                    (
                        it.agent.clone(),
                        Note {
                            outcome: Some(it.reply.status),
                            ..note(&notes, &it.agent)
                        },
                    )
                })
                .collect();
            if !finished.is_empty() {
                notes = self.notes(key, finished).await?;
            }
            let having = |status| {
                batch
                    .iter()
                    .map(|it| &it.name)
                    .filter(|name| note(&notes, name).outcome == Some(status))
                    .collect::<Vec<_>>()
            };
            let succeeded = having(Status::Ok);
            let interrupted = having(Status::Interrupted);
            let open = Exit::worst(
                outcomes
                    .iter()
                    .filter(|outcome| !outcome.is_final())
                    .map(Outcome::exit),
            );
            standing.exit = if !interrupted.is_empty() {
                let on = listed(interrupted.iter().map(|name| &***name));
                terminal::note(format!(
                    "nobody knows how `{what}` ended on {on}. Check there, then run\n  {} --interrupted done|failed|retry",
                    self.resume
                ));
                Exit::Interrupted
            } else if open != Exit::Ok {
                terminal::note(format!("the run is paused; `{}` resumes it", self.resume));
                if self.tracker.is_interrupted() {
                    Exit::NoResultYet
                } else {
                    open
                }
            } else if succeeded.len() < batch.len() {
                Exit::Failed
            } else {
                Exit::Ok
            };
            standing.succeeded.extend(succeeded.into_iter().cloned());
            if standing.exit != Exit::Ok {
                break;
            }
        }
        Ok(standing)
    }
}
