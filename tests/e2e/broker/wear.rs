//! What the broker writes to its disk, and what it gives back.

use roost_rig::{Signal, eventually};

use super::*;

const TOPICS: usize = 300;

fn state(topic: usize, value: usize) -> Publish {
    retained(&format!("house/{topic:03}"), format!("{value:200}"))
}

fn values(lamp: &Profile) -> Vec<usize> {
    let payloads = rest(&mut subscriber(lamp, "house/#"), lamp);
    payloads
        .iter()
        .map(|it| it.trim().parse().unwrap())
        .collect()
}

#[test]
fn a_busy_house_at_qos_0_writes_nothing_for_now_and_a_clean_stop_saves_all() {
    let (mut lab, lamp) = house();
    let mut client = Mqtt::connect(&lamp);
    let mut mailbox = Mqtt::connect_with(&lamp, resume("mailbox"));
    mailbox.subscribe("garden");
    let before = lab.store_bytes("retained.db");
    // Commits of other things must not take the retained messages along.
    for round in 0..100 {
        (0..TOPICS).for_each(|topic| client.send(&unanswered(state(topic, round))));
        client.put(message("garden", ""));
        mailbox.take();
    }
    // A test that is held up for a second counts as a quiet house, which is saved a few times at most.
    let written = lab.store_bytes("retained.db") - before;
    assert!(written < 400_000, "{written}");
    lab.restart_broker(Signal::TERM);
    assert_eq!(values(&lamp), [99; TOPICS]);
}

#[test]
fn a_quiet_house_at_qos_0_is_saved_by_itself() {
    let (mut lab, lamp) = house();
    let before = lab.store_bytes("retained.db");
    let mut client = Mqtt::connect(&lamp);
    client.send(&unanswered(state(1, 7)));
    eventually("it has been written", || {
        (lab.store_bytes("retained.db") > before).then_some(())
    });
    // This is acknowledged after that commit.
    client.put(retained("garden", "on"));
    lab.restart_broker(Signal::KILL);
    assert_eq!(values(&lamp), [7]);
}

#[test]
fn each_change_at_qos_1_writes_one_small_page_and_survives_a_kill() {
    let (mut lab, lamp) = house();
    let mut client = Mqtt::connect(&lamp);
    client.put_all((0..TOPICS).map(|topic| state(topic, 0)));
    let before = lab.store_bytes("retained.db");
    (0..TOPICS).for_each(|topic| client.put(state(topic, 1)));
    let each = (lab.store_bytes("retained.db") - before) as usize / TOPICS;
    assert!((1_024..1_200).contains(&each), "{each}");
    lab.restart_broker(Signal::KILL);
    assert_eq!(values(&lamp), [1; TOPICS]);
}

#[test]
fn the_store_shrinks_when_a_backlog_is_drained_or_removed() {
    let (lab, lamp) = house();
    for is_drained in [true, false] {
        away(&lamp, "reader", "house/#");
        Mqtt::connect(&lamp).put_all(vec![message("house/a", [0; 50_000]); 800]);
        assert!(lab.store_bytes("broker.db") > 40_000_000);
        if is_drained {
            assert_eq!(
                rest(&mut Mqtt::connect_with(&lamp, resume("reader")), &lamp).len(),
                800
            );
        } else {
            lab.ctl("user remove lamp").ok();
        }
        eventually("the space is back", || {
            (lab.store_bytes("broker.db") < 6_000_000).then_some(())
        });
    }
}
