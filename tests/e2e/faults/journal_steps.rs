//! The agent, killed at each step of its journal, and a runner at each of its record.
//!
//! strace sends SIGKILL at the first, second, third… call of one kind, until a command gets through unharmed.

use std::{collections::BTreeSet, fs};

use roost_rig::{Lab, Signal, eventually};

use super::{ACTIONS, traced};

/// Each kind of call, and the stride from one kill to the next.
const STEPS: [(&str, usize); 6] = [
    // Before and during each commit. One that changes a command takes at least this many writes.
    ("pwrite64", 6),
    // After each commit.
    ("fdatasync", 1),
    // Before and after the PUBACK and the reply.
    ("sendto", 1),
    // Before the runner's socket is there, before it is handed over, and before the runner's spawn.
    ("bind", 1),
    ("sendmsg", 1),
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
fn wherever_the_agent_is_killed_an_action_runs_once_and_ends_ok() {
    assert_eq!(kill_at_each_step("once"), [("ok".into(), 1)].into());
}

#[test]
#[ignore = "needs strace"]
fn wherever_the_agent_is_killed_a_repeatable_action_is_not_repeated() {
    assert_eq!(kill_at_each_step("again"), [("ok".into(), 1)].into());
}

/// A runner writes its record before the spawn, after it, and at the end.
#[test]
#[ignore = "needs strace"]
fn wherever_a_runner_is_killed_its_action_runs_at_most_once_and_is_refused_only_if_it_never_ran() {
    let lab = Lab::start();
    let mut pi1 = lab.agent("pi1", ACTIONS);
    let journal = lab.ctl("send pi1 info").ok().stdout;
    let journal: serde_json::Value = serde_json::from_str(&journal).unwrap();
    let runs = pi1.dir.canonicalize().unwrap().join("runs");
    let record = |seq| {
        format!(
            "{}/{}-{seq}.record",
            runs.display(),
            journal["journal"].as_str().unwrap()
        )
    };
    let records: Vec<_> = (1..50).map(record).collect();
    for (nth, exit) in [(1, 3), (2, 5), (3, 5), (4, 0)] {
        pi1.stop();
        let kill = format!("inject=pwrite64:signal=KILL:when={nth}");
        let mut options = vec!["-e", "trace=pwrite64", "-e", &kill];
        options.extend(records.iter().flat_map(|record| ["-P", record]));
        pi1.spawn(traced(&options, &pi1.command()))
            .wait_for("up as");
        for _retry in 0..2 {
            lab.ctl(&format!("send pi1 once n={nth} --id job{nth} --wait 60s"))
                .exits(exit);
        }
    }
    let mut effects = pi1.lines("effects");
    effects.sort();
    assert_eq!(effects, ["2", "3", "4"]);
}
