//! Stores that have lost something without a sign: a restored backup, and a flipped bit.

use std::fs;

use roost_rig::{Lab, Signal, eventually, let_pass, run};

use super::{absent_box, status};

#[test]
fn a_restored_backup_never_says_never_ran_of_what_has_run_since() {
    let mut lab = Lab::start();
    let mut pi1 = absent_box(&lab);
    lab.ctl("send pi1 once n=1 --id expires --ttl 8s --detach")
        .ok();
    lab.ctl("send pi1 once n=2 --id cancelled --detach").ok();
    assert_eq!(status(&lab, "cancelled"), "queued");
    run(&mut lab.command("roost-broker", "--data broker backup copy")).ok();
    pi1.start();
    lab.ctl("send pi1 once n=3 --id unknown --wait 60s").ok();
    pi1.stop();

    lab.broker.end(Signal::KILL);
    fs::remove_dir_all(lab.path("broker")).unwrap();
    fs::rename(lab.path("copy"), lab.path("broker")).unwrap();
    lab.start_broker();
    lab.ctl("send pi1 once n=3 --id unknown --ttl 1s --detach")
        .ok();
    lab.ctl("cancel cancelled");
    let_pass(10);
    let ids = ["expires", "cancelled", "unknown"];
    assert_eq!(ids.map(|id| status(&lab, id)), ["queued"; 3]);

    pi1.start();
    eventually("the box has told the truth", || {
        (ids.map(|id| status(&lab, id)) == ["ok"; 3]).then_some(())
    });
    assert_eq!(pi1.lines("effects"), ["1", "2", "3"]);
}

/// Turns each 4444 in a store into 4445.
fn flip_a_bit(lab: &Lab, store: &str) {
    rusqlite::Connection::open(lab.path(store))
        .unwrap()
        .execute_batch("VACUUM")
        .unwrap();
    let mut bytes = fs::read(lab.path(store)).unwrap();
    let ends: Vec<_> = (4..bytes.len())
        .filter(|&end| &bytes[end - 4..end] == b"4444")
        .collect();
    assert!(!ends.is_empty());
    ends.into_iter().for_each(|end| bytes[end - 1] ^= 1);
    lab.write(store, bytes);
}

#[test]
fn a_command_with_a_flipped_bit_in_the_brokers_store_never_runs_and_says_so() {
    let mut lab = Lab::start();
    let mut pi1 = absent_box(&lab);
    lab.ctl("send pi1 once n=4444 --id damaged --detach").ok();
    lab.ctl("send pi1 once n=2 --id whole --detach").ok();
    assert_eq!(status(&lab, "whole"), "queued");
    lab.broker.end(Signal::TERM).ok();
    flip_a_bit(&lab, "broker/broker.db");
    lab.start_broker();
    pi1.start();
    lab.ctl("job whole --wait").ok();
    assert_eq!(pi1.lines("effects"), ["2"]);
    lab.ctl("job damaged --wait").exits(3).says("damaged");
}

#[test]
fn a_command_with_a_flipped_bit_in_the_journal_never_runs_and_says_so() {
    let lab = Lab::start();
    let slow = "[actions.slow]\nrun = ['sleep', '60']";
    let mut pi1 = lab.agent("pi1", &format!("{}{slow}", super::ACTIONS));
    lab.ctl("send pi1 slow --id ahead --detach").ok();
    lab.ctl("send pi1 once n=4444 --id damaged --detach").ok();
    lab.ctl("send pi1 ping").ok();
    pi1.stop();
    flip_a_bit(&lab, "pi1/journal.db");
    pi1.start();
    lab.ctl("job damaged --wait").exits(3).says("damaged");
    assert_eq!(pi1.lines("effects"), [""; 0]);
}
