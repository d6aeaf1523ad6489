//! Seeing who it is, and cleaning up after it.

use roost_rig::{Signal, eventually};

use super::*;

fn state(n: usize) -> Publish {
    Publish {
        retain: true,
        ..message(&format!("house/{n}"), "on")
    }
}

#[test]
fn ctl_clients_shows_who_is_connected_from_where_how_fast_and_how_full() {
    let house = House::with("retained_messages = 200");
    let lab = &house.lab;
    let mut plug = Mqtt::connect_with(&lab.login("plug", "device"), hello("tasmota-\u{202e}1"));
    let refused = (0..).find(|&n| plug.publish(state(n)).reason == PubAckReason::QuotaExceeded);
    assert_eq!(refused, Some(100));
    lab.broker
        .wait_for("login plug is over its share of retained_messages: new ones are refused");

    let listed = lab.ctl("clients").ok().stdout;
    let first: Vec<_> = listed.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(
        first[..5],
        ["plug", "device", "retained_messages", "1", "127.0.0.1"],
        "{listed}"
    );
    assert_eq!(first[7..], ["100%", "of", "retained_messages"]);
    let shown = lab.ctl("clients plug").ok().says("tasmota-").stdout;
    assert!(
        shown.contains(&plug.socket.local_addr().unwrap().to_string())
            && !shown.contains('\u{202e}'),
        "{shown}"
    );
    eventually("it has a rate", || {
        plug.publish(message("house/x", ""));
        let usage = lab.ctl("--json clients plug").ok().json().remove(0);
        (usage["published_per_s"].as_f64()? > 0.0).then_some(())
    });

    lab.ctl("clients nobody")
        .exits(3)
        .says("there is no login `nobody`");
    lab.ctl_as(&house.ana, "clients")
        .exits(3)
        .says("such as an admin");
}

#[test]
fn a_removed_logins_retained_messages_stay_until_they_are_cleared_and_no_others_go() {
    let mut house = House::with("");
    let mut plug = Mqtt::connect(&house.lab.login("plug", "device"));
    (0..600).for_each(|n| _ = plug.publish(state(n)));
    Mqtt::connect(&house.garden).publish(Publish {
        payload: "off".into(),
        ..state(7)
    });
    house
        .lab
        .ctl("user remove plug")
        .ok()
        .says("its 599 retained messages stay");
    house.lab.restart_broker(Signal::KILL);
    house.lab.ctl("clients").ok().says("(removed)");

    let mut reader = Mqtt::connect(&house.garden);
    reader.subscribe("house/8");
    assert_eq!(reader.take().payload, "on");
    house
        .lab
        .ctl("user clear-retained plug")
        .ok()
        .says("cleared 599 retained messages");
    assert_eq!(reader.take().payload, "");
    house.lab.restart_broker(Signal::KILL);
    let mut reader = Mqtt::connect(&house.garden);
    reader.subscribe("house/#");
    assert_eq!(reader.take().payload, "off");
    assert_eq!(
        reader.publish(message("garden/x", "")).reason,
        PubAckReason::Success
    );
    house
        .lab
        .ctl("user clear-retained fleet")
        .exits(3)
        .says("reserved");
}

#[test]
fn one_logins_denials_do_not_push_anothers_off_the_list() {
    let house = House::with("");
    Mqtt::connect(&house.garden).publish(message("roost/first", ""));
    let mut plug = Mqtt::connect(&house.lab.login("plug", "device"));
    (0..3_000).for_each(|n| _ = plug.publish(message(&format!("roost/{n}"), "")));
    house.lab.ctl("acl denials").ok().says("roost/first");
}
