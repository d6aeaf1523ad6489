//! The agent, killed at each step of its journal.
//!
//! strace sends SIGKILL at the first, second, third… call of one kind, until a command gets through unharmed.

use std::{collections::BTreeSet, fs};

use roost_rig::{Lab, Signal, eventually};

use super::{ACTIONS, traced};

/// Each kind of call, and the stride from one kill to the next.
const STEPS: [(&str, usize); 4] = [
    // Before and during each commit. One that changes a command takes at least this many writes.
    ("pwrite64", 6),
    // After each commit.
    ("fdatasync", 1),
    // Before and after the PUBACK and the reply.
    ("sendto", 1),
    // Before the spawn.
    ("/^clone", 1),
];

/// Gives each pair of final status and number of effects that a kill has led to.
fn kill_at_each_step(action: &str) -> BTreeSet<(String, usize)> {
    let lab = Lab::start();
    let mut pi1 = lab.agent("pi1", ACTIONS);
    pi1.stop();
    let log = pi1.dir.canonicalize().unwrap().join("journal.db-wal");
    let mut statuses = Vec::new();
    for (call, stride) in STEPS {
        for nth in (1..).step_by(stride) {
            let n = statuses.len();
            let send = format!("--json send pi1 {action} n={n} --id job{n}.");
            lab.ctl(&format!("{send} --detach")).ok();
            let only = format!("trace={call}");
            let kill = format!("inject={call}:signal=KILL:when={nth}");
            let mut options = vec!["--detach-on=execve", "-e", &only, "-e", &kill];
            options.extend(
                ["-P", log.to_str().unwrap()]
                    .into_iter()
                    .filter(|_| call == "pwrite64"),
            );
            pi1.spawn(traced(&options, &pi1.command()));
            eventually("the agent is dead, or the action has run", || {
                (pi1.process().has_ended() || pi1.lines("effects").contains(&n.to_string()))
                    .then_some(())
            });
            // A clean stop still stores and sends the result.
            let killed = pi1.process().end(Signal::TERM).code != Some(0);

            pi1.start();
            let job = lab
                .ctl(&format!("--json job job{n}. --wait"))
                .json()
                .remove(0);
            let retry = lab.ctl(&format!("{send} --wait 60s")).json().remove(0);
            assert_eq!(
                (&job["status"], &job["stdout"]),
                (&retry["status"], &retry["stdout"]),
                "{call} {nth}"
            );
            pi1.stop();
            statuses.push(job["status"].as_str().unwrap().to_owned());
            if !killed {
                assert!(
                    nth > 1,
                    "the agent never calls {call}: {:?}",
                    fs::read_to_string(pi1.dir.join("trace"))
                );
                break;
            }
        }
    }
    let effects = pi1.lines("effects");
    let count = |n: usize| {
        effects
            .iter()
            .filter(|line| **line == n.to_string())
            .count()
    };
    println!("{} kills", statuses.len() - STEPS.len());
    statuses
        .into_iter()
        .enumerate()
        .map(|(n, status)| (status, count(n)))
        .collect()
}

#[test]
#[ignore = "needs strace"]
fn wherever_the_agent_is_killed_an_action_runs_at_most_once_and_is_ok_only_if_it_ran() {
    let expected = [
        ("interrupted".into(), 0),
        ("interrupted".into(), 1),
        ("ok".into(), 1),
    ];
    assert_eq!(kill_at_each_step("once"), expected.into());
}

#[test]
#[ignore = "needs strace"]
fn wherever_the_agent_is_killed_a_repeatable_action_ends_ok_after_at_most_one_repeat() {
    assert_eq!(
        kill_at_each_step("again"),
        [("ok".into(), 1), ("ok".into(), 2)].into()
    );
}
