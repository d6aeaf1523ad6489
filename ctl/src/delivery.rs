//! Taking one shipment to the boxes of a target, batch by batch, and telling how that has gone.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use roost_client::{AskError, Caller};
use roost_host::report;
use roost_proto::{
    Args, Command, CommandId, Encoding, MAX_TTL, Name, Reply, Status, Term,
    live::HOLD,
    verbs::{Addressee, Resolve},
};
use roost_text::time::Span;

use crate::{
    cli::{Batches, JobOptions},
    exit::Exit,
    follow::{Order, Past, Recall, Tracker, Update, Wait},
    outcome::{Outcome, Reach, summary},
    output::{
        framing::Framing,
        outcome,
        terminal::{self, shell_word},
        transcript::Flaw,
        view::{Results, Stream},
    },
    session::Session,
    shipment::Shipment,
};

/// After Ctrl-C, what has come is still printed for this long.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// A command to named boxes goes ahead without a fleet service that takes longer than this.
const FLEET_PATIENCE: Duration = Duration::from_secs(3);

/// Refuses what no agent would take.
pub(crate) fn check(args: &Args, ttl: Option<Duration>) -> Result<()> {
    ensure!(
        ttl.is_none_or(|ttl| (Duration::from_secs(1)..=MAX_TTL).contains(&ttl)),
        "the ttl must be from 1s to 30d"
    );
    let longest = Command {
        id: Some("x".repeat(64).parse()?),
        args: args.clone(),
        progress: true,
    };
    Command::decode(Encoding::Cbor, &Encoding::Cbor.encode(&longest))
        .map(drop)
        .context("the command is too large")
}

/// The boxes, and whether the history can be asked about them.
async fn resolve(
    caller: &mut Caller,
    target: &str,
    terms: &[Term],
    shipment: &Shipment,
) -> Result<(Vec<Addressee>, Recall)> {
    let request = Resolve {
        target: target.into(),
        action: shipment.action.clone(),
        check: Some(shipment.args()).filter(roost_proto::errand::needs_spool),
    };
    let names = terms.iter().map(|term| {
        if let Term::Name(name) = term {
            Some(name.clone())
        } else {
            None
        }
    });
    let names = names.collect::<Option<std::collections::BTreeSet<_>>>();
    let Some(names) = names.filter(|_| !shipment.is_errand()) else {
        return Ok((caller.ask(&request).await?, Recall::Possible));
    };
    let recall = match caller.ask_within(FLEET_PATIENCE, &request).await {
        Ok(boxes) => return Ok((boxes, Recall::Possible)),
        Err(unanswered) => match unanswered.kind {
            AskError::Declined(_) => return Err(unanswered.into()),
            AskError::NoAnswer => Recall::Failing,
            AskError::NoFleet => Recall::Impossible,
            AskError::Denied | AskError::Failed(_) => Recall::Possible,
        },
    };
    let patience_ms = roost_proto::patience(None).as_millis() as u64;
    let unresolved = |name| Addressee {
        name,
        patience_ms,
        ttl_s: None,
        reboot_s: None,
        objection: None,
    };
    Ok((names.into_iter().map(unresolved).collect(), recall))
}

pub(crate) struct Delivery {
    target: String,
    terms: Vec<Term>,
    pub(crate) id: CommandId,
    past: Past,
    ttl: Option<Duration>,
    wait: Wait,
    batches: Batches,
    /// All output is shown, line by line, and Ctrl-C cancels.
    pub(crate) follows: bool,
}

impl Delivery {
    pub(crate) fn new(target: &str, job: JobOptions, batches: Batches) -> Result<Self> {
        let ttl = job.ttl.map(|ttl| ttl.0);
        check(&Args::default(), ttl)?;
        Ok(Self {
            target: target.into(),
            terms: Term::list(target)?,
            past: if job.id.is_some() {
                Past::Retry
            } else {
                Past::Fresh
            },
            id: job.id.unwrap_or_else(CommandId::random),
            ttl,
            wait: match job.wait {
                _ if job.detach => Wait::UntilStored,
                Some(wait) => Wait::For(wait.0),
                None => Wait::WhileUp,
            },
            batches,
            follows: false,
        })
    }

    /// The box, if the target is just its name.
    pub(crate) fn only(&self) -> Option<&Name> {
        match &self.terms[..] {
            [Term::Name(name)] => Some(name),
            _ => None,
        }
    }

    pub(crate) async fn deliver(&self, session: &Session, mut shipment: Shipment) -> Result<Exit> {
        let action = shipment.action.clone();
        let prepare = async {
            let mut caller = session.connect().await?;
            let (boxes, recall) =
                resolve(&mut caller, &self.target, &self.terms, &shipment).await?;
            shipment.check_boxes(&self.terms, &boxes)?;
            anyhow::Ok((Tracker::new(caller, recall)?, boxes))
        };
        let (mut tracker, boxes) = prepare
            .await
            .map_err(|error| self.explain_unsent(session, &action, error))?;
        note_if_ttl_is_cut(self.ttl, &boxes);

        let name_width = boxes.iter().map(|it| it.name.len()).max().unwrap_or(0);
        let framing = match (self.follows, session.json) {
            (true, true) => Some(Framing::Json),
            (true, false) => Some(Framing::Named(name_width)),
            (false, false) if self.only().is_some() => Some(Framing::Raw),
            (false, _) => None,
        };
        let mut stream = framing.map(Stream::start);
        let is_detached = self.wait == Wait::UntilStored;
        let printing = stream
            .as_ref()
            .filter(|_| !is_detached && !shipment.is_errand())
            .map(Stream::backlog);
        let order = Order {
            action: &action,
            ttl: self.ttl,
            wait: self.wait,
            past: self.past,
            patience_if_down: shipment.patience_if_down(printing.is_some()),
            printing,
            cancels_at_ctrl_c: self.follows,
        };
        let results = Results {
            json: session.json,
            name_width,
        };
        let mut show = |update: Update<'_>| match &mut stream {
            Some(stream) => stream.show(update),
            None => results.show(update),
        };
        let mut outcomes = self
            .send_batches(&mut shipment, &mut tracker, &order, &boxes, &mut show)
            .await;
        shipment.release(tracker.caller()).await;
        match &stream {
            Some(stream) => finish_printing(stream, &mut tracker, &mut outcomes).await,
            None => {
                for outcome in outcomes.iter_mut().filter(|it| it.reply.truncated) {
                    outcome.flaw.get_or_insert(Flaw::Gap);
                }
            }
        }
        outcomes.iter().for_each(Outcome::note_if_earlier);
        conclude(
            session,
            &outcomes,
            self.only().is_some() && !self.follows,
            &self.id,
        );
        explain_flaws(&outcomes, stream.is_some());
        if outcomes
            .iter()
            .all(|outcome| outcome.reach == Reach::Skipped)
        {
            return Ok(Exit::NeverRan);
        }
        let counts = |exit: &Exit| !is_detached || matches!(exit, Exit::Unreached | Exit::NeverRan);
        Ok(Exit::worst(
            outcomes.iter().map(Outcome::exit).filter(counts),
        ))
    }

    fn reply(&self, action: &Name, status: Status, reason: impl Into<String>) -> Reply {
        Reply {
            id: Some(self.id.clone()),
            action: Some(action.clone()),
            ..Reply::because(status, reason)
        }
    }

    fn explain_unsent(
        &self,
        session: &Session,
        action: &Name,
        error: anyhow::Error,
    ) -> anyhow::Error {
        match Exit::of_error(&error) {
            Exit::Unreached => error.context(format!(
                "`{action}` was not sent; a retry is safe with --id {}",
                shell_word(&self.id)
            )),
            Exit::NeverRan if session.json => {
                terminal::json_lines([Reply {
                    agent: self.only().cloned(),
                    ..self.reply(action, Status::Refused, report::line(&error))
                }]);
                error
            }
            _ => error,
        }
    }

    async fn send_batches(
        &self,
        shipment: &mut Shipment,
        tracker: &mut Tracker,
        order: &Order<'_>,
        boxes: &[Addressee],
        show: &mut dyn FnMut(Update<'_>),
    ) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        let mut why_stopped = None;
        let mut batch = Vec::new();
        for (addressee, number) in boxes.iter().zip(1..) {
            let is_down = self.batches.skip_down && !tracker.may_be_up(addressee);
            if let Some(why) = why_stopped.or(is_down.then_some("the box is down")) {
                let reply = self.reply(order.action, Status::Queued, why);
                let skipped = Outcome::new(addressee.name.clone(), Reach::Skipped, reply);
                show(Update::Settled(&skipped));
                outcomes.push(skipped);
            } else {
                batch.push((addressee, self.id.clone()));
            }
            let is_full = self
                .batches
                .batch
                .is_some_and(|size| batch.len() == size.get());
            if is_full || (number == boxes.len() && !batch.is_empty()) {
                let results = shipment
                    .send(tracker, order, &std::mem::take(&mut batch), show)
                    .await;
                if results.iter().any(|outcome| outcome.exit() != Exit::Ok) {
                    why_stopped = Some("an earlier batch did not succeed");
                }
                outcomes.extend(results);
            }
        }
        outcomes
    }
}

fn note_if_ttl_is_cut(ttl: Option<Duration>, boxes: &[Addressee]) {
    let shortest = boxes
        .iter()
        .filter_map(|it| it.ttl_s)
        .min()
        .map(|seconds| Duration::from_secs(seconds.into()));
    if let Some(shortest) = shortest.filter(|&shortest| ttl.is_some_and(|ttl| ttl > shortest)) {
        terminal::note(format!(
            "note: --ttl cannot lengthen the action's own `ttl` of {}",
            Span(shortest)
        ));
    }
}

async fn finish_printing(stream: &Stream, tracker: &mut Tracker, outcomes: &mut [Outcome]) {
    let is_printed = if tracker.is_interrupted() {
        tokio::time::timeout(LAST_WORDS, stream.flush())
            .await
            .is_ok()
    } else {
        tracker
            .unless_interrupted(async |_| stream.flush().await)
            .await
            .is_some()
    };
    for outcome in outcomes {
        stream.amend(outcome);
        if !is_printed {
            outcome.flaw.get_or_insert(Flaw::Unprinted);
        }
    }
}

fn explain_flaws(outcomes: &[Outcome], has_streamed: bool) {
    let flawed = || outcomes.iter().filter_map(|it| Some((it, it.flaw?)));
    let Some((first, flaw)) = flawed().next() else {
        return;
    };
    let cause = match flaw {
        Flaw::Gap if first.earlier.is_some() => {
            "the job was over already, and not all of its output was kept".into()
        }
        Flaw::Gap if has_streamed => format!(
            "its box has stopped keeping it for ctl: that happens after {} without contact, and when the action's `timeout` has passed",
            Span(HOLD)
        ),
        Flaw::Gap => "a result has only its start and its end; --follow shows all of it".into(),
        Flaw::Restart => {
            "the action was cut short and started again, so both runs are in it".into()
        }
        Flaw::Uncollected => return,
        Flaw::Unprinted => "ctl was interrupted before it had written all".into(),
    };
    let names = roost_text::listed(flawed().map(|(it, _)| &*it.agent));
    let what = format!(
        "the output of {} is not whole",
        roost_text::clipped(&names, 300)
    );
    terminal::note(report::render(&anyhow::anyhow!(cause).context(what)).trim_end());
}

fn conclude(session: &Session, outcomes: &[Outcome], single: bool, id: &CommandId) {
    if single {
        for outcome in outcomes {
            if !session.json || !matches!(outcome.exit(), Exit::Ok | Exit::NoResultYet) {
                outcome.explain();
            }
        }
        return;
    }
    let any = |exit| outcomes.iter().any(|outcome| outcome.exit() == exit);
    if !session.json {
        terminal::note(format!("{} (job {id})", summary(outcomes)));
        if any(Exit::NoResultYet) {
            terminal::note(outcome::follow_hint(&shell_word(id)));
        }
    }
    if let Some(hint) = outcomes.iter().find_map(|outcome| outcome.hint.as_deref()) {
        terminal::note(format!("hint: {}", roost_text::printable(hint)));
    }
    if any(Exit::Unreached) {
        terminal::note(outcome::retry_hint(&shell_word(id)));
    }
}
