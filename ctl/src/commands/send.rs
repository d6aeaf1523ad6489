//! `ctl send`.

use std::{num::NonZeroUsize, time::Duration};

use anyhow::{Context, Result, ensure};
use roost_client::{AskError, Caller};
use roost_host::report::{self, Hinted};
use roost_proto::{
    Args, Command, CommandId, Encoding, MAX_TTL, Name, Reply, Status, Term,
    live::HOLD,
    verbs::{Addressee, Resolve},
};
use roost_text::{quoted, time::Span};

use crate::{
    cli::Send,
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
};

/// After Ctrl-C, what has come is still printed for this long.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// A command to named boxes goes ahead without a fleet service that takes longer than this.
const FLEET_PATIENCE: Duration = Duration::from_secs(3);

fn parse_args(typed: &[String]) -> Result<Args> {
    let mut args = Args::default();
    for pair in typed {
        let (key, value) = pair
            .split_once('=')
            .with_context(|| format!("{} is not KEY=VALUE", quoted(pair)))
            .hint("`ctl actions BOX` lists the keys")?;
        ensure!(
            args.0.insert(key.into(), value.into()).is_none(),
            "the argument {} is given twice",
            quoted(key)
        );
    }
    Ok(args)
}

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
    action: &Name,
) -> Result<(Vec<Addressee>, Recall)> {
    let request = Resolve {
        target: target.into(),
        action: action.clone(),
        check: None,
    };
    let names = terms.iter().map(|term| {
        if let Term::Name(name) = term {
            Some(name.clone())
        } else {
            None
        }
    });
    let Some(names) = names.collect::<Option<std::collections::BTreeSet<_>>>() else {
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

pub(crate) async fn send(
    session: &Session,
    Send {
        target,
        action,
        args,
        id,
        ttl,
        wait,
        detach,
        batch,
        skip_down,
        follow,
    }: Send,
) -> Result<Exit> {
    let args = parse_args(&args)?;
    let terms = Term::list(&target)?;
    let ttl = ttl.map(|ttl| ttl.0);
    check(&args, ttl)?;
    let (id, past) = id.map_or_else(
        || (CommandId::random(), Past::Fresh),
        |id| (id, Past::Retry),
    );
    let only = if let [Term::Name(name)] = &terms[..] {
        Some(name.clone())
    } else {
        None
    };
    let prepare = async {
        let mut caller = session.connect().await?;
        resolve(&mut caller, &target, &terms, &action)
            .await
            .map(|resolved| (caller, resolved))
    };
    let (caller, (boxes, recall)) =
        prepare
            .await
            .map_err(|error| match Exit::of_error(&error) {
                Exit::Unreached => error.context(format!(
                    "`{action}` was not sent; a retry is safe with --id {}",
                    shell_word(&id)
                )),
                Exit::NeverRan if session.json => {
                    let reply = Reply {
                        id: Some(id.clone()),
                        action: Some(action.clone()),
                        agent: only.clone(),
                        ..Reply::because(Status::Refused, report::line(&error))
                    };
                    terminal::json_lines([reply]);
                    error
                }
                _ => error,
            })?;

    let wait = if detach {
        Wait::UntilStored
    } else {
        wait.map_or(Wait::WhileUp, |wait| Wait::For(wait.0))
    };
    note_if_ttl_is_cut(ttl, &boxes);
    let name_width = boxes.iter().map(|it| it.name.len()).max().unwrap_or(0);
    let framing = match (follow, session.json) {
        (true, true) => Some(Framing::Json),
        (true, false) => Some(Framing::Named(name_width)),
        (false, false) if only.is_some() => Some(Framing::Raw),
        (false, _) => None,
    };
    let mut stream = framing.map(Stream::start);
    let order = Order {
        action: &action,
        args: &args,
        ttl,
        wait,
        past,
        printing: stream.as_ref().filter(|_| !detach).map(Stream::backlog),
        cancels_at_ctrl_c: follow,
    };
    let results = Results {
        json: session.json,
        name_width,
    };
    let mut show = |update: Update<'_>| match &mut stream {
        Some(stream) => stream.show(update),
        None => results.show(update),
    };
    let mut tracker = Tracker::new(caller, recall)?;
    let rolling = Rolling {
        id: &id,
        batch,
        skip_down,
    };
    let mut outcomes = rolling.send(&mut tracker, &order, &boxes, &mut show).await;
    match &stream {
        Some(stream) => finish_printing(stream, &mut tracker, &mut outcomes).await,
        None => {
            for outcome in &mut outcomes {
                outcome.flaw = outcome.reply.truncated.then_some(Flaw::Gap);
            }
        }
    }
    outcomes.iter().for_each(Outcome::note_if_earlier);
    conclude(session, &outcomes, only.is_some() && !follow, &id);
    explain_flaws(&outcomes, stream.is_some());
    if outcomes
        .iter()
        .all(|outcome| outcome.reach == Reach::Skipped)
    {
        return Ok(Exit::NeverRan);
    }
    let counts = |exit: &Exit| !detach || matches!(exit, Exit::Unreached | Exit::NeverRan);
    Ok(Exit::worst(
        outcomes.iter().map(Outcome::exit).filter(counts),
    ))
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

/// Which boxes get a command when.
struct Rolling<'a> {
    id: &'a CommandId,
    batch: Option<NonZeroUsize>,
    skip_down: bool,
}

impl Rolling<'_> {
    async fn send(
        &self,
        tracker: &mut Tracker,
        order: &Order<'_>,
        boxes: &[Addressee],
        show: &mut dyn FnMut(Update<'_>),
    ) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        let mut why_stopped = None;
        let mut batch = Vec::new();
        for (addressee, number) in boxes.iter().zip(1..) {
            let is_down = self.skip_down && !tracker.may_be_up(addressee);
            if let Some(why) = why_stopped.or(is_down.then_some("the box is down")) {
                let reply = Reply {
                    id: Some(self.id.clone()),
                    action: Some(order.action.clone()),
                    ..Reply::because(Status::Queued, why)
                };
                let skipped = Outcome::new(addressee.name.clone(), Reach::Skipped, reply);
                show(Update::Settled(&skipped));
                outcomes.push(skipped);
            } else {
                batch.push((addressee, self.id.clone()));
            }
            let is_full = self.batch.is_some_and(|size| batch.len() == size.get());
            if is_full || (number == boxes.len() && !batch.is_empty()) {
                let results = tracker
                    .follow(order, &std::mem::take(&mut batch), show)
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

async fn finish_printing(stream: &Stream, tracker: &mut Tracker, outcomes: &mut [Outcome]) {
    let is_printed = if tracker.is_interrupted() {
        tokio::time::timeout(LAST_WORDS, stream.flush())
            .await
            .is_ok()
    } else {
        tracker.unless_interrupted(stream.flush()).await.is_some()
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
