//! What happens at each limit.

use super::*;

#[test]
fn one_message_more_than_a_queue_holds_is_refused_for_everybody_and_none_is_dropped() {
    for limit in ["queue_messages = 20", "queue_bytes = 21_000"] {
        let (_lab, lamp) = house_with("strict", limit);
        away(&lamp, "reader", "house/#");
        let mut live = Mqtt::connect(&lamp);
        let mut publisher = Mqtt::connect(&lamp);
        live.subscribe_with(vec![Filter::new("house/#", QoS::AtMostOnce)], None);
        let payloads: Vec<_> = (0..20).map(|n| format!("{n:1000}")).collect();
        publisher.put_all(payloads.iter().map(|payload| message("house/a", payload)));
        let ack = publisher.publish(message("house/a", [0; 1_000]));
        assert_eq!(ack.reason, PubAckReason::QuotaExceeded);
        assert_eq!(
            ack.properties.unwrap().reason_string.unwrap(),
            "the queue of `lamp` is full"
        );

        let (mut old, _) = Mqtt::connect_v4(&lamp, v4::Connect::new("old"));
        let publish = v4::Publish::new("house/a", rumqttc::QoS::AtLeastOnce, [0; 1_000]);
        old.send_v4(&v4::Packet::Publish(v4::Publish { pkid: 1, ..publish }));
        assert_eq!(
            old.frame(),
            None,
            "3.1.1 cannot refuse, and must not acknowledge"
        );

        let mut reader = Mqtt::connect_with(&lamp, resume("reader"));
        payloads
            .iter()
            .for_each(|payload| assert_eq!(reader.take().payload, payload));
        reader.ping();
        assert_eq!(rest(&mut reader, &lamp), [""; 0]);
        assert_eq!(live.until_end().len(), 20);
    }
}

#[test]
fn a_full_queue_of_a_role_that_drops_keeps_the_newest_and_logs_the_loss() {
    let (lab, lamp) = house_with("device", "queue_messages = 20");
    away(&lamp, "reader", "house/#");
    let mut publisher = Mqtt::connect(&lamp);
    publisher.put_all(numbers(0..20).iter().map(|n| message("house/a", n)));
    publisher.put(message(END, ""));
    lab.broker.wait_for("is full: dropped its 1 oldest");
    let kept = Mqtt::connect_with(&lamp, resume("reader")).until_end();
    assert_eq!(
        kept.iter().map(|it| text(&it.payload)).collect::<Vec<_>>(),
        numbers(1..20)
    );
}

#[test]
fn a_full_store_refuses_more_backlog_and_can_still_be_cleared_with_ctl() {
    let (lab, lamp) = house_with("strict", "store_bytes = 200_000");
    away(&lamp, "reader", "house/#");
    let mut publisher = Mqtt::connect(&lamp);
    let mut stored = 0;
    for size in [10_000, 1_000, 1] {
        let refusal = loop {
            match publisher.publish(message("house/a", vec![0; size])) {
                PubAck {
                    reason: PubAckReason::Success,
                    ..
                } => stored += size,
                refusal => break refusal,
            }
            assert!(stored <= 100_000, "one login has half");
        };
        assert_eq!(refusal.reason, PubAckReason::QuotaExceeded);
        assert!(
            refusal
                .properties
                .unwrap()
                .reason_string
                .unwrap()
                .contains("limits.store_bytes")
        );
    }
    // A client that keeps up loses nothing to somebody else's backlog.
    let other = lab.login("other", "device");
    let mut awake = Mqtt::connect_with(&other, resume("awake"));
    awake.subscribe("garden");
    Mqtt::connect(&other).put(message("garden", "on"));
    assert_eq!(awake.take().payload, "on");

    lab.ctl("user remove lamp").ok();
    let heir = lab.login("heir", "strict");
    away(&heir, "reader", "house/#");
    Mqtt::connect(&heir).put(message("house/a", [0; 90_000]));
}

#[test]
fn a_packet_of_2_mib_passes_and_one_byte_more_does_not() {
    let (_lab, lamp) = house();
    let mut reader = subscriber(&lamp, "house/#");
    let mut publisher = Mqtt::connect(&lamp);
    // The header, this topic, the packet id and the length of the properties take 16 bytes.
    let largest = (2 << 20) - 16;
    publisher.put(message("house/a", vec![7; largest]));
    assert!(reader.take().payload == vec![7; largest]);
    publisher.send(&Packet::Publish(Publish {
        pkid: 1,
        ..message("house/a", vec![7; largest + 1])
    }));
    assert_eq!(publisher.ended_with(), Some(0x95));
}

#[test]
fn connections_past_a_limit_are_refused_as_a_passing_condition_but_a_takeover_is_not() {
    for limit in ["connections_per_login = 3", "connections = 6"] {
        let (mut lab, lamp) = house_with("device", limit);
        // After a restart the fleet service has the only connection, and none of `ctl` lingers.
        lab.restart_broker(roost_rig::Signal::TERM);
        let mut clients: Vec<_> = numbers(0..3)
            .iter()
            .map(|id| Mqtt::connect_with(&lamp, hello(id)))
            .collect();
        assert_eq!(
            Mqtt::try_connect(&lamp, hello("more"), None).1.code,
            ConnectReturnCode::QuotaExceeded
        );
        let (_, ack) = Mqtt::connect_v4(&lamp, v4::Connect::new("old"));
        assert_eq!(ack.code, v4::ConnectReturnCode::ServiceUnavailable);
        let _again = Mqtt::connect_with(&lamp, hello("0"));
        clients.pop().unwrap().leave();
        Mqtt::connect_with(&lamp, hello("more"));
    }
}

#[test]
fn a_login_at_its_limit_of_sessions_can_resume_them_and_connect_without_one() {
    let (_lab, lamp) = house_with("device", "sessions_per_login = 2");
    ["a", "b"]
        .into_iter()
        .for_each(|id| away(&lamp, id, "house/#"));
    assert_eq!(
        Mqtt::try_connect(&lamp, resume("c"), None).1.code,
        ConnectReturnCode::QuotaExceeded
    );
    for connect in [resume("a"), hello("c"), hello("b"), resume("c")] {
        Mqtt::connect_with(&lamp, connect).leave();
    }
}

#[test]
fn subscriptions_past_a_limit_are_refused_one_by_one() {
    let (_lab, lamp) = house_with(
        "device",
        "subscriptions_per_session = 20\nsubscriptions = 60",
    );
    let filters = || {
        (0..21)
            .map(|n| Filter::new(format!("house/{n}"), QoS::AtMostOnce))
            .collect()
    };
    let mut clients = [(); 2].map(|()| Mqtt::connect(&lamp));
    let [first, second] = clients
        .each_mut()
        .map(|client| client.subscribe_with(filters(), None).return_codes);
    let granted = SubscribeReasonCode::Success(QoS::AtMostOnce);
    assert_eq!(first[19..], [granted, SubscribeReasonCode::QuotaExceeded]);
    // One login has half of the sixty.
    assert_eq!(second[9..11], [granted, SubscribeReasonCode::QuotaExceeded]);
    clients[0].subscribe("house/0");
}

#[test]
fn a_topic_or_filter_that_is_too_deep_or_too_long_is_refused() {
    let (_lab, lamp) = house();
    let mut client = Mqtt::connect(&lamp);
    for (most, more) in [("a/".repeat(63) + "a", "/a"), ("a".repeat(4_096), "a")] {
        let excessive = most.clone() + more;
        client.put(message(&most, ""));
        assert_eq!(
            client.publish(message(&excessive, "")).reason,
            PubAckReason::TopicNameInvalid
        );
        let ack = client.subscribe_with(
            [most, excessive]
                .map(|it| Filter::new(it, QoS::AtMostOnce))
                .into(),
            None,
        );
        let expected = [
            SubscribeReasonCode::Success(QoS::AtMostOnce),
            SubscribeReasonCode::TopicFilterInvalid,
        ];
        assert_eq!(ack.return_codes, expected);
    }
}

#[test]
fn at_the_limit_a_new_retained_message_is_refused_but_an_old_one_can_change_or_go() {
    for limit in ["retained_messages = 20", "retained_bytes = 21_000"] {
        let (_lab, lamp) = house_with("device", limit);
        let (mut client, state) = (Mqtt::connect(&lamp), |n: usize, byte| {
            retained(&format!("house/{n:02}"), [byte; 1_000])
        });
        // What the fleet service retains counts too.
        let refused =
            (0..=20).find(|&n| client.publish(state(n, 1)).reason == PubAckReason::QuotaExceeded);
        assert!(matches!(refused, Some(10..)), "{refused:?}");
        client.put_all([state(0, 2), retained("house/01", ""), state(99, 1)]);
    }
}
