//! Stores that are damaged, newer, backed up or from the first release.

use std::{fs, path::Path, process::Command};

use roost_rig::{Agent, Lab, Process, Signal, run};
use rusqlite::Connection;

use super::{ACTIONS, Mailbox};

/// A stopped broker and agent that have something in each store.
fn stopped() -> (Lab, Agent, Mailbox) {
    let mut lab = Lab::start();
    let mut pi1 = lab.agent("pi1", ACTIONS);
    let mailbox = Mailbox::new(&lab);
    lab.ctl("send pi1 once n=1 --id done").ok();
    mailbox.post("kept");
    pi1.stop();
    lab.broker.end(Signal::TERM).ok();
    (lab, pi1, mailbox)
}

/// Spoils each store in turn. Its program must refuse it, say this, and leave it as it is.
fn assert_refused_untouched(spoil: impl Fn(&Path), says: &str) {
    let (mut lab, mut pi1, mailbox) = stopped();
    let stores: [(&str, Command); 3] = [
        ("broker/broker.db", lab.broker_command()),
        ("broker/fleet.db", lab.broker_command()),
        ("pi1/journal.db", pi1.command()),
    ];
    for (store, mut start) in stores {
        let path = lab.path(store);
        // The last connection to close moves the log into the file.
        Connection::open(&path)
            .unwrap()
            .execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")
            .unwrap();
        let good = fs::read(&path).unwrap();
        spoil(&path);
        let spoilt = fs::read(&path).unwrap();
        run(&mut start)
            .exits(1)
            .says(store)
            .says(says)
            .says("hint:");
        assert!(fs::read(&path).unwrap() == spoilt, "{store} was changed");
        fs::write(&path, good).unwrap();
    }
    lab.start_broker();
    pi1.start();
    assert_eq!(mailbox.empty(), ["kept"]);
    assert_eq!(
        lab.ctl("send pi1 once n=1 --id done --wait 60s")
            .ok()
            .stdout,
        "did-1\n"
    );
    assert_eq!(pi1.lines("effects"), ["1"]);
}

fn damage(edit: impl Fn(&mut Vec<u8>)) {
    let spoil = |path: &Path| {
        let mut bytes = fs::read(path).unwrap();
        edit(&mut bytes);
        fs::write(path, bytes).unwrap();
    };
    assert_refused_untouched(spoil, "is damaged");
}

#[test]
fn a_store_of_zeros_is_refused_and_kept() {
    damage(|bytes| bytes.fill(0));
}

#[test]
fn an_empty_store_is_not_taken_for_a_new_one() {
    damage(Vec::clear);
}

#[test]
fn a_store_that_is_cut_short_is_refused_and_kept() {
    damage(|bytes| bytes.truncate(bytes.len() / 2));
}

#[test]
fn a_store_with_a_good_header_and_bad_pages_is_refused_and_kept() {
    damage(|bytes| bytes[4_096..].fill(0x5a));
}

#[test]
fn a_store_from_a_newer_version_is_refused_untouched() {
    let upgrade = |path: &Path| {
        Connection::open(path)
            .unwrap()
            .pragma_update(None, "user_version", 1_000)
            .unwrap()
    };
    assert_refused_untouched(upgrade, "from a newer Roost");
}

#[test]
fn with_damaged_stores_moved_away_the_programs_start_afresh() {
    let (mut lab, mut pi1, _) = stopped();
    lab.start_broker();
    pi1.start();
    pi1.kill();
    lab.broker.end(Signal::KILL);
    for store in ["broker/fleet.db", "pi1/journal.db"] {
        fs::remove_file(lab.path(store)).unwrap();
    }
    lab.start_broker();
    pi1.start();
    lab.ctl("send pi1 once n=2 --wait 60s").ok();
    assert_eq!(lab.ctl("--json jobs").ok().json().len(), 1);

    lab.broker.end(Signal::KILL);
    fs::remove_file(lab.path("broker/broker.db")).unwrap();
    lab.start_broker();
    let logins = lab.ctl("user list").ok().stdout;
    assert!(
        logins.contains("admin") && !logins.contains("pi1"),
        "{logins}"
    );
}

#[test]
fn a_backup_of_a_busy_broker_restores_its_logins_queues_and_history() {
    let mut lab = Lab::start();
    let mut pi1 = lab.agent("pi1", ACTIONS);
    let mailbox = Mailbox::new(&lab);
    lab.ctl("send pi1 once n=1 --id done").ok();
    pi1.stop();
    lab.ctl("send pi1 once n=2 --id queued --detach").ok();
    mailbox.post("0");
    let mut backup = Process::spawn(&mut lab.command("roost-broker", "--data broker backup copy"));
    for n in (1..5_000).take_while(|_| !backup.has_ended()) {
        mailbox.post(&n.to_string());
    }
    backup.wait().ok();
    // The queued command runs after the backup, so the restored broker sends it a second time.
    pi1.start();
    lab.ctl("job queued --wait").ok();
    pi1.stop();

    lab.broker.end(Signal::KILL);
    fs::remove_dir_all(lab.path("broker"))
        .and_then(|()| fs::rename(lab.path("copy"), lab.path("broker")))
        .unwrap();
    lab.start_broker();
    pi1.start();
    let mail = mailbox.empty();
    assert_eq!(
        mail,
        (0..mail.len().max(1))
            .map(|n| n.to_string())
            .collect::<Vec<_>>()
    );
    assert_eq!(lab.ctl("job done").ok().stdout, "did-1\n");
    assert_eq!(lab.ctl("job queued --wait").ok().stdout, "did-2\n");
    assert_eq!(pi1.lines("effects"), ["1", "2"]);
}
