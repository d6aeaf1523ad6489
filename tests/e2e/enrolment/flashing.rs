//! Cards that carry their token in a file.

use std::{collections::BTreeSet, fs};

use roost_rig::{Agent, Lab, Signal, run};

use super::{assert_answers, blank, boxes, enroll, joined, saved_login};

/// A box whose boot partition holds a join file with these bytes.
fn card(lab: &Lab, dir: &str, join_file: impl AsRef<[u8]>) -> Agent {
    lab.write(&format!("{dir}/boot/roost-join.txt"), join_file);
    Agent::new(
        lab.path(dir),
        None,
        "join_file = '$DIR/boot/roost-join.txt'",
    )
}

fn has_join_file(agent: &Agent) -> bool {
    agent.dir.join("boot/roost-join.txt").exists()
}

#[test]
fn one_image_on_ten_cards_gives_ten_boxes_with_their_own_names_and_logins() {
    let lab = Lab::start();
    let token = enroll(&lab, "--reusable --tag shelf").encode();
    let mut cards: Vec<_> = (0..10)
        .map(|n| card(&lab, &format!("card{n}"), &token))
        .collect();
    cards
        .iter_mut()
        .for_each(|card| _ = card.spawn(card.command()));
    cards
        .iter_mut()
        .for_each(|card| _ = card.process().wait_for("up as"));
    assert!(!cards.iter().any(has_join_file));
    let (names, passwords): (BTreeSet<_>, BTreeSet<_>) = cards
        .iter()
        .map(saved_login)
        .map(|login| (login.name.to_string(), login.password.0))
        .unzip();
    assert_eq!((names.len(), passwords.len()), (10, 10));
    assert_eq!(names, boxes(&lab).into_iter().collect());
    assert_eq!(
        lab.ctl("--json send @shelf ping --wait 60s")
            .ok()
            .json()
            .len(),
        10
    );
}

#[test]
fn the_join_file_works_in_each_way_that_notepad_saves_it() {
    let lab = Lab::start();
    let line = lab.ctl("enroll pi --reusable").ok().stdout;
    let text = format!("\u{feff}{}  \r\n\r\n", line.trim_end());
    let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    let ways = [
        text.clone().into_bytes(),
        line.trim_end().into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ];
    for (n, bytes) in ways.iter().enumerate() {
        let mut card = card(&lab, &format!("card{n}"), bytes);
        card.start();
        assert!(!has_join_file(&card));
    }
    let doubled = lab.write("hidden/roost-join.txt.txt", &text);
    blank(&lab, "hidden").start();
    assert!(!doubled.exists());
}

#[test]
fn a_card_that_boots_before_its_broker_keeps_the_file_writes_nothing_and_joins_later() {
    let mut lab = Lab::start();
    let mut pi1 = card(&lab, "pi1", enroll(&lab, "pi1").encode());
    lab.broker.end(Signal::TERM).ok();
    pi1.spawn(pi1.command())
        .wait_for("no connection to the broker");
    let files: BTreeSet<_> = fs::read_dir(&pi1.dir)
        .unwrap()
        .map(|file| file.unwrap().file_name())
        .collect();
    assert_eq!(
        files,
        ["agent.toml".into(), "boot".into()].into(),
        "its clones would share a secret"
    );
    assert!(has_join_file(&pi1));
    lab.start_broker();
    pi1.process().wait_for("up as `pi1`");
    assert!(!has_join_file(&pi1));
}

#[test]
fn a_file_that_outlives_its_join_makes_no_second_box() {
    let lab = Lab::start();
    let token = enroll(&lab, "pi --reusable").encode();
    for _ in 0..2 {
        let mut pi = card(&lab, "pi", &token);
        pi.start();
        assert!(!has_join_file(&pi));
    }
    assert_eq!(boxes(&lab), ["pi"]);
}

#[test]
fn a_bad_file_is_named_and_kept_and_costs_a_joined_box_nothing() {
    let lab = Lab::start();
    let mut pi1 = card(&lab, "pi1", "paste the token here");
    run(&mut pi1.command())
        .exits(1)
        .says("roost-join.txt")
        .says("there is no join token");
    joined(&lab, "pi1", &enroll(&lab, "pi1")).stop();
    pi1 = card(&lab, "pi1", "paste the token here");
    pi1.start();
    pi1.process().wait_for("there is no join token");
    assert!(has_join_file(&pi1));
}

#[test]
fn a_joined_card_with_a_new_file_takes_the_new_login_even_if_the_network_comes_late() {
    let mut lab = Lab::start();
    joined(&lab, "box", &enroll(&lab, "old")).stop();
    let mut card = card(&lab, "box", enroll(&lab, "new").encode());
    lab.broker.end(Signal::TERM).ok();
    card.spawn(card.command()).wait_for("cannot join");
    lab.start_broker();
    card.process().wait_for("up as `new`");
    assert_answers(&lab, "new");
}
