//! Retained messages.

use roost_rig::Signal;

use super::*;

#[test]
fn six_hundred_retained_messages_all_come_and_all_come_again() {
    let (_lab, lamp) = house();
    Mqtt::connect(&lamp)
        .put_all((0..600).map(|n| retained(&format!("house/{n:03}/state"), n.to_string())));
    for connect in [hello("passing"), resume("lasting")] {
        let mut reader = Mqtt::connect_with(&lamp, connect);
        for _ in 0..2 {
            reader.subscribe("house/#");
            assert_eq!(rest(&mut reader, &lamp), numbers(0..600));
        }
    }
}

#[test]
fn only_an_empty_payload_with_the_retain_flag_clears_and_that_is_durable() {
    let (mut lab, lamp) = house();
    Mqtt::connect(&lamp).put_all([
        retained("house/kept", "old"),
        retained("house/kept", "kept"),
        message("house/kept", ""),
        retained("house/cleared", "cleared"),
        retained("house/cleared", ""),
    ]);
    for _ in 0..2 {
        assert_eq!(rest(&mut subscriber(&lamp, "house/#"), &lamp), ["kept"]);
        lab.restart_broker(Signal::KILL);
    }
}

#[test]
fn retain_handling_decides_whether_a_new_and_a_repeated_subscription_get_them() {
    use RetainForwardRule::*;
    let (_lab, lamp) = house();
    Mqtt::connect(&lamp).put(retained("house/a", "on"));
    for (rule, expected) in [
        (OnEverySubscribe, [1, 1]),
        (OnNewSubscribe, [1, 0]),
        (Never, [0, 0]),
    ] {
        let mut reader = Mqtt::connect(&lamp);
        let filter = Filter {
            retain_forward_rule: rule,
            ..Filter::new("house/#", QoS::AtLeastOnce)
        };
        let counts = [(); 2].map(|()| {
            reader.subscribe_with(vec![filter.clone()], None);
            rest(&mut reader, &lamp).len()
        });
        assert_eq!(counts, expected, "{filter:?}");
    }
}

#[test]
fn a_live_message_keeps_its_retain_flag_only_with_retain_as_published() {
    let (_lab, lamp) = house();
    for (preserve_retain, topic) in [(false, "house/a"), (true, "house/b")] {
        let mut reader = Mqtt::connect(&lamp);
        reader.subscribe_with(
            vec![Filter {
                preserve_retain,
                ..Filter::new(topic, QoS::AtLeastOnce)
            }],
            None,
        );
        Mqtt::connect(&lamp).put(retained(topic, "on"));
        assert_eq!(reader.take().retain, preserve_retain);
        assert!(subscriber(&lamp, topic).take().retain);
    }
}

#[test]
fn a_retained_message_expires_also_after_a_restart() {
    let (mut lab, lamp) = house();
    Mqtt::connect(&lamp).put_all([1, 3_600].map(|seconds| {
        let publish = retained(&format!("house/{seconds}"), seconds.to_string());
        having(publish, |it| it.message_expiry_interval = Some(seconds))
    }));
    lab.restart_broker(Signal::KILL);
    roost_rig::eventually("only the lasting one is left", || {
        (rest(&mut subscriber(&lamp, "house/#"), &lamp) == ["3600"]).then_some(())
    });
    let left = subscriber(&lamp, "house/3600")
        .take()
        .properties
        .unwrap()
        .message_expiry_interval;
    assert!(matches!(left, Some(3_500..=3_600)), "{left:?}");
}

#[test]
fn a_clean_stop_keeps_a_message_that_was_retained_at_qos_0() {
    let (mut lab, lamp) = house();
    let mut publisher = Mqtt::connect(&lamp);
    publisher.send(&unanswered(retained("house/a", "on")));
    publisher.ping();
    lab.restart_broker(Signal::TERM);
    let got = subscriber(&lamp, "house/a").take();
    assert_eq!((got.qos, &*text(&got.payload)), (QoS::AtMostOnce, "on"));
}
