//! Holds a job's status to what has really happened, in every order in which the history can hear of it.
//!
//! A seeded story says what became of each copy and on the box. Its events come in chains, each in its own order, and
//! every interleaving of the chains is tried.

use fastrand::Rng;
use roost_proto::Status;

use super::{Copy, Event, Standing};
use crate::broker::CopyKey;

#[derive(Debug)]
struct Story {
    /// The broker has accepted these before anything else happens to the job.
    copies: Vec<Copy>,
    chains: Vec<Vec<Event>>,
    has_run: bool,
    /// What the box has said in the end, from the journal that took the command.
    boxs_word: Option<Status>,
    /// Every copy was given up unsent, and none went another way.
    is_given_up: bool,
    is_journal_lost: bool,
}

fn said(status: Status) -> Event {
    let never_started = matches!(status, Status::Expired | Status::Refused);
    Event::Said {
        status,
        never_started,
    }
}

fn story(random: &mut Rng) -> Story {
    let copy = |key| {
        if random.u8(..5) == 0 {
            Copy::Untracked
        } else {
            Copy::Queued(CopyKey(key))
        }
    };
    let copies: Vec<_> = (0..=2).map(copy).collect();
    let copies = copies[..random.usize(1..=3)].to_vec();
    let mut chains = Vec::new();
    let mut has_arrived = false;
    for &copy in &copies {
        match copy {
            Copy::Queued(_) if random.bool() => {
                let why = [Status::Expired, Status::Cancelled, Status::Refused][random.usize(..3)];
                chains.push(vec![Event::Dropped(copy, why)]);
            }
            _ => has_arrived |= random.u8(..4) > 0,
        }
    }
    let is_given_up = chains.len() == copies.len();
    let has_run = has_arrived && random.u8(..4) > 0;
    let outcomes: &[Status] = if has_run {
        &[
            Status::Ok,
            Status::Failed,
            Status::Timeout,
            Status::Interrupted,
        ]
    } else {
        &[Status::Expired, Status::Refused]
    };
    let boxs_word =
        (has_arrived && random.u8(..4) > 0).then(|| outcomes[random.usize(..outcomes.len())]);
    if has_run && random.bool() {
        // Progress is not kept in order with the result.
        chains.push(vec![said(Status::Running)]);
    }
    // A final reply may come more than once.
    chains.extend(boxs_word.map(|status| vec![said(status); random.usize(1..=2)]));
    let is_journal_lost = has_arrived && random.u8(..4) == 0;
    if is_journal_lost {
        // The new journal knows nothing, so to a late copy it says that it never started that.
        let denial = (has_run && random.bool()).then_some(said(Status::Expired));
        chains.push([Event::Lost].into_iter().chain(denial).collect());
    }
    if !is_given_up && random.u8(..4) == 0 {
        chains.push(vec![Event::CancelAsked]);
    }
    Story {
        copies,
        chains,
        has_run,
        boxs_word,
        is_given_up,
        is_journal_lost,
    }
}

/// Plays every order of what is left of the chains. Gives how many there were.
fn play(story: &Story, job: &Standing, chains: &mut [&[Event]]) -> usize {
    let mut orders = 0;
    for index in 0..chains.len() {
        let chain = chains[index];
        let Some((event, rest)) = chain.split_first() else {
            continue;
        };
        let mut next = job.clone();
        next.apply(*event);
        check_step(story, job, &next);
        chains[index] = rest;
        orders += play(story, &next, chains);
        chains[index] = chain;
    }
    if orders == 0 {
        check_end(story, job);
    }
    orders.max(1)
}

fn check_step(story: &Story, before: &Standing, after: &Standing) {
    let says_never_ran = matches!(
        after.status,
        Status::Expired | Status::Refused | Status::Cancelled
    );
    assert!(!(says_never_ran && story.has_run), "{after:?} in {story:?}");
    assert!(
        after.status != Status::Ok || story.boxs_word == Some(Status::Ok),
        "{after:?} in {story:?}"
    );
    if before.from_agent || (before.status.is_final() && before.status != Status::Interrupted) {
        assert_eq!(
            before.status, after.status,
            "a final status has changed in {story:?}"
        );
    }
    assert!(
        !before.status.is_final() || after.status.is_final(),
        "a job has reopened in {story:?}"
    );
}

fn check_end(story: &Story, job: &Standing) {
    match story.boxs_word {
        Some(word) if story.has_run || !story.is_journal_lost => {
            assert_eq!(job.status, word, "{story:?}")
        }
        Some(word) => assert!(
            [word, Status::Interrupted].contains(&job.status),
            "{job:?} in {story:?}"
        ),
        None if story.is_journal_lost => assert_eq!(job.status, Status::Interrupted, "{story:?}"),
        None => assert_eq!(
            job.status.is_final(),
            story.is_given_up,
            "{job:?} in {story:?}"
        ),
    }
}

#[test]
fn in_every_order_of_its_events_a_jobs_status_is_true_and_ends_as_all_that_is_known() {
    let mut random = Rng::with_seed(13);
    let mut orders = 0;
    for _ in 0..3_000 {
        let story = story(&mut random);
        let mut job = Standing::new();
        for &copy in &story.copies {
            job.apply(Event::Sent(copy));
        }
        let mut chains: Vec<_> = story.chains.iter().map(Vec::as_slice).collect();
        orders += play(&story, &job, &mut chains);
    }
    assert!(orders > 20_000, "only {orders} orders were tried");
}
