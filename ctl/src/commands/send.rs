//! `ctl send`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use roost_client::{AskError, Caller};
use roost_host::report::{self, Hinted};
use roost_proto::{
    Args, Command, CommandId, Encoding, MAX_TTL, Name, Reply, Status, Term,
    verbs::{Addressee, Resolve},
};
use roost_text::{quoted, time::Span};

use crate::{
    cli::Send,
    exit::Exit,
    follow::{Order, Past, Recall, Tracker, Update, Wait},
    outcome::summary,
    outcome::{Outcome, Reach},
    output::relay::Relay,
    output::{
        outcome,
        terminal::{self, shell_word},
    },
    session::Session,
};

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
    let order = Order {
        action: &action,
        args: &args,
        ttl,
        wait,
        past,
    };
    let mut relay = Relay::default();
    let name_width = boxes.iter().map(|it| it.name.len()).max().unwrap_or(0);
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
    let mut show = |update: Update<'_>| match update {
        Update::Settled(outcome) if session.json => terminal::json_lines([outcome.to_json()]),
        Update::Settled(outcome) if only.is_none() => outcome.print_line(name_width),
        Update::Settled(Outcome { reply, .. }) | Update::Progress(reply)
            if only.is_some() && !session.json =>
        {
            relay.print(reply)
        }
        _ => {}
    };
    let mut tracker = Tracker::new(caller, recall)?;
    let mut outcomes = Vec::<Outcome>::new();
    let mut batches = boxes.chunks(batch.map_or(usize::MAX, Into::into));
    for batch in batches.by_ref() {
        let batch: Vec<_> = batch
            .iter()
            .map(|addressee| (addressee, id.clone()))
            .collect();
        let results = tracker.follow(&order, &batch, &mut show).await;
        let all_ok = results.iter().all(|outcome| outcome.exit() == Exit::Ok);
        outcomes.extend(results);
        if !all_ok {
            break;
        }
    }
    for addressee in batches.flatten() {
        let reply = Reply {
            id: Some(id.clone()),
            action: Some(action.clone()),
            ..Reply::because(Status::Queued, "an earlier batch did not succeed")
        };
        outcomes.push(Outcome::new(addressee.name.clone(), Reach::Skipped, reply));
        show(Update::Settled(&outcomes[outcomes.len() - 1]));
    }
    outcomes.iter().for_each(Outcome::note_if_earlier);
    conclude(session, &outcomes, only.is_some(), &id);
    let counts = |exit: &Exit| !detach || matches!(exit, Exit::Unreached | Exit::NeverRan);
    Ok(Exit::worst(
        outcomes.iter().map(Outcome::exit).filter(counts),
    ))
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
