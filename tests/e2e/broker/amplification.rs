//! One small step of one client must not cost the broker, or the other clients, without bound.

use super::*;

#[test]
fn a_login_with_too_many_copies_of_a_message_misses_some_or_if_its_role_refuses_has_it_refused() {
    for (role, reason) in [
        ("device", PubAckReason::Success),
        ("strict", PubAckReason::QuotaExceeded),
    ] {
        let (lab, lamp) = house_with(role, "memory_bytes = 64_000_000");
        let mut reader = Mqtt::connect_with(&lamp, resume("reader"));
        (0..30).for_each(|group| reader.subscribe(&format!("$share/g{group}/house/a")));
        reader.leave();
        let other = lab.login("other", "device");
        away(&other, "reader", "house/#");
        let mut publisher = Mqtt::connect(&other);
        assert_eq!(
            publisher
                .publish(message("house/a", vec![0; 1_000_000]))
                .reason,
            reason
        );
        lab.broker
            .wait_for("login lamp is over its share of backlog_bytes");
        publisher.put(message("house/a", [0; 1_000]));
        let got = rest(&mut Mqtt::connect_with(&other, resume("reader")), &other);
        assert_eq!(got.len(), if role == "device" { 2 } else { 1 });
    }
}

#[test]
fn retained_messages_for_new_subscriptions_keep_to_their_logins_share_of_the_store() {
    let (lab, lamp) = house_with("strict", "store_bytes = 1_400_000");
    Mqtt::connect(&lamp).put(retained("house/a", vec![0; 300_000]));
    for client_id in ["first", "second"] {
        away(&lamp, client_id, "house/#");
    }
    let mut third = Mqtt::connect_with(&lamp, resume("third"));
    third.subscribe("house/#");
    assert_eq!(third.ended_with(), Some(0x97));
    assert_eq!(subscriber(&lamp, "house/#").take().payload.len(), 300_000);
    let mut other = Mqtt::connect_with(&lab.login("other", "device"), resume("reader"));
    other.subscribe("house/#");
    assert_eq!(other.take().payload.len(), 300_000);
}

#[test]
fn a_subscribe_that_searches_the_retained_messages_over_and_over_is_cut_short() {
    let (_lab, lamp) = house();
    Mqtt::connect(&lamp).put_all(
        numbers(0..1_000)
            .iter()
            .map(|n| retained(&format!("house/{n}"), "x")),
    );
    let mut client = Mqtt::connect(&lamp);
    client.subscribe_with(
        vec![Filter::new("house/+/never", QoS::AtMostOnce); 100_000],
        None,
    );
    assert_eq!(client.ended_with(), Some(0x97));
}

#[test]
fn one_full_queue_does_not_keep_a_will_from_the_others() {
    let (lab, lamp) = house_with("strict", "queue_messages = 20");
    away(&lamp, "full", "house/#");
    Mqtt::connect(&lamp).put_all(numbers(0..20).iter().map(|n| message("house/a", n)));
    let mut reader = subscriber(&lamp, "house/gone");
    drop(Mqtt::try_connect(
        &lamp,
        hello("dying"),
        will("house/gone", 0),
    ));
    assert_eq!(reader.take().topic, "house/gone");
    lab.broker.wait_for("login lamp misses the will");
}

#[test]
fn each_of_a_burst_of_fleet_requests_is_carried_out_or_told_to_try_again() {
    let lab = Lab::start();
    let mut admin = subscriber(&lab.admin(), "roost/reply/admin/#");
    let hash = roost_proto::Secret::generate().hash();
    for n in 0..6_000 {
        let add = serde_json::json!({ "name": format!("lamp{n}"), "role": "device", "hash": hash });
        admin.send(&unanswered(message(
            "roost/fleet/user-add/admin",
            add.to_string(),
        )));
    }
    let answers: Vec<_> = (0..6_000).map(|_| text(&admin.take().payload)).collect();
    let (added, refused): (Vec<_>, Vec<_>) = answers
        .iter()
        .partition(|answer| *answer == r#"{"ok":null}"#);
    assert!(
        refused
            .iter()
            .all(|answer| answer.contains("too many requests"))
    );
    assert_eq!(
        lab.ctl("--json user list").ok().json().len(),
        1 + added.len()
    );
}
