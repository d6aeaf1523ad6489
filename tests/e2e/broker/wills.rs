//! Wills across a crash of the broker.

use roost_rig::{Signal, let_pass};

use super::*;

/// Like Tasmota, with a retained will and a retained `Online`.
fn plug(login: &Profile, client_id: &str, topic: &str) -> Mqtt {
    let will = LastWill::new(topic, "Offline", QoS::AtMostOnce, true, None);
    let (mut plug, _) = Mqtt::try_connect(
        login,
        Connect {
            keep_alive: 3,
            ..hello(client_id)
        },
        Some(will),
    );
    plug.put(retained(topic, "Online"));
    plug
}

fn states(login: &Profile) -> Vec<String> {
    rest(&mut subscriber(login, "house/#"), login)
}

#[test]
fn after_a_crash_only_the_will_of_a_client_that_stays_away_is_published_and_only_once() {
    let (mut lab, lamp) = house();
    let gone = lab.login("gone", "device");
    plug(&lamp, "left", "house/1-left").leave();
    let _clients = [
        plug(&lamp, "back", "house/2-back"),
        plug(&lamp, "random-1", "house/3-back-under-another-id"),
        plug(&gone, "gone", "house/4-removed"),
        plug(&lamp, "dead", "house/5-dead"),
    ];
    let_pass(1);
    lab.restart_broker(Signal::KILL);
    lab.restart_broker(Signal::KILL);
    lab.ctl("user remove gone").ok();
    let mut watcher = subscriber(&lamp, "house/5-dead");
    assert_eq!(watcher.take().payload, "Online");
    let _back = Mqtt::connect_with(&lamp, hello("back"));
    let will = LastWill::new(
        "house/3-back-under-another-id",
        "Offline",
        QoS::AtMostOnce,
        true,
        None,
    );
    let (again, _) = Mqtt::try_connect(&lamp, hello("random-2"), Some(will));
    assert_eq!(watcher.take().payload, "Offline");
    let expected = ["Online", "Online", "Online", "Online", "Offline"];
    assert_eq!(states(&lamp), expected);

    again.leave();
    let_pass(1);
    lab.restart_broker(Signal::KILL);
    let mut watcher = subscriber(&lamp, "house/#");
    let_pass(7);
    assert_eq!(rest(&mut watcher, &lamp), expected);
}

#[test]
fn a_delayed_will_outlives_a_clean_stop() {
    let (mut lab, lamp) = house();
    away(&lamp, "watcher", "house/#");
    let _client = Mqtt::try_connect(
        &lamp,
        Connect {
            keep_alive: 3,
            ..resume("door")
        },
        will("house/door", 2),
    );
    lab.restart_broker(Signal::TERM);
    assert_eq!(
        Mqtt::connect_with(&lamp, resume("watcher")).take().payload,
        "house/door"
    );
}

#[test]
fn a_client_that_reconnects_in_a_loop_writes_next_to_nothing_and_its_will_still_outlives_a_crash() {
    let (mut lab, lamp) = house();
    let connect = |n: usize| {
        Mqtt::try_connect(
            &lamp,
            Connect {
                keep_alive: 3,
                ..hello(&format!("random-{n}"))
            },
            will("house/door", 0),
        )
        .0
    };
    let before = lab.broker.written_bytes();
    for n in 0..500 {
        let client = connect(n);
        if n % 2 == 0 {
            client.leave();
        }
    }
    let written = lab.broker.written_bytes() - before;
    assert!(written < 200_000, "{written} bytes");
    let mut last = connect(500);
    for _ in 0..3 {
        let_pass(1);
        last.ping();
    }
    lab.restart_broker(Signal::KILL);
    assert_eq!(subscriber(&lamp, "house/#").take().payload, "house/door");
}
#[test]
fn a_login_whose_wills_keep_changing_neither_wears_the_disk_nor_holds_up_anothers() {
    let (mut lab, lamp) = house();
    let noisy = lab.login("noisy", "device");
    let before = lab.broker.written_bytes();
    let mut connected = Vec::new();
    for turn in 0..1_000 {
        let payload = format!("{turn:60000}");
        let will = LastWill::new("noise", payload, QoS::AtMostOnce, false, None);
        connected.push(Mqtt::try_connect(
            &noisy,
            hello(&format!("{}", turn % 100)),
            Some(will),
        ));
        connected.drain(..connected.len().saturating_sub(100));
    }
    lab.broker
        .wait_for("login noisy changes its wills so often");
    let _victim = plug(&lamp, "victim", "house/victim");
    let_pass(1);
    assert!(lab.broker.written_bytes() - before < 20_000_000);
    lab.restart_broker(Signal::KILL);
    let mut watcher = subscriber(&lamp, "house/victim");
    while watcher.take().payload != "Offline" {}
}
