//! PUBLISH in both directions: QoS, properties, aliases and flow control.

use super::*;

fn with_every_property(publish: Publish) -> Publish {
    having(publish, |it| {
        it.payload_format_indicator = Some(1);
        it.content_type = Some("text/plain".into());
        it.response_topic = Some("house/answer".into());
        it.correlation_data = Some(vec![0, 255].into());
        it.user_properties = [("b", "1"), ("a", "2"), ("b", "3")]
            .map(|(k, v)| (k.into(), v.into()))
            .into();
    })
}

#[test]
fn a_message_arrives_at_the_lower_of_its_own_qos_and_the_subscriptions() {
    let (_lab, lamp) = house();
    let all = [QoS::AtMostOnce, QoS::AtLeastOnce, QoS::ExactlyOnce];
    let mut readers = all.map(|qos| {
        let mut reader = Mqtt::connect(&lamp);
        let ack = reader.subscribe_with(vec![Filter::new("house/#", qos)], None);
        assert_eq!(ack.return_codes, [SubscribeReasonCode::Success(qos)]);
        reader
    });
    let mut publisher = Mqtt::connect(&lamp);
    for (sent, qos) in all.into_iter().enumerate() {
        publisher.send(&Packet::Publish(Publish {
            qos,
            pkid: sent as u16,
            ..message("house/a", "")
        }));
        for (asked, reader) in readers.iter_mut().enumerate() {
            assert_eq!(reader.peek().qos, all[sent.min(asked)]);
        }
    }
    assert_eq!(
        publisher.receive(),
        Some(Packet::PubAck(PubAck::new(1, None)))
    );
    assert_eq!(
        publisher.receive(),
        Some(Packet::PubRec(PubRec::new(2, None)))
    );
}

#[test]
fn acknowledgements_keep_their_order_and_say_what_became_of_each_message() {
    use PubAckReason::*;
    let (_lab, lamp) = house();
    away(&lamp, "reader", "stored");
    let _live = subscriber(&lamp, "live");
    let mut publisher = Mqtt::connect(&lamp);
    let cases = [
        ("stored", Success),
        ("nobody", NoMatchingSubscribers),
        ("roost/x", NotAuthorized),
        ("live", Success),
    ];
    let sent = || (1..=200).zip(cases.iter().cycle());
    sent().for_each(|(pkid, (topic, _))| {
        publisher.send(&Packet::Publish(Publish {
            pkid,
            ..message(topic, "")
        }))
    });
    for (pkid, &(_, reason)) in sent() {
        let Some(Packet::PubAck(ack)) = publisher.receive() else {
            panic!("no PUBACK")
        };
        assert_eq!((ack.pkid, ack.reason), (pkid, reason));
    }
}

#[test]
fn every_property_is_passed_on_live_from_a_queue_and_when_retained() {
    let (mut lab, lamp) = house();
    away(&lamp, "queued", "house/#");
    let mut live = subscriber(&lamp, "house/#");
    let sent = with_every_property(retained("house/a", "on"));
    Mqtt::connect(&lamp).put(sent.clone());
    assert_eq!(live.take().properties, sent.properties);
    lab.restart_broker(roost_rig::Signal::KILL);
    assert_eq!(
        Mqtt::connect_with(&lamp, resume("queued"))
            .take()
            .properties,
        sent.properties
    );
    assert_eq!(
        subscriber(&lamp, "house/#").take().properties,
        sent.properties
    );
}

#[test]
fn a_3_1_1_subscriber_on_the_same_port_gets_a_v5_message_without_its_properties() {
    let (_lab, lamp) = house();
    let (mut old, _) = Mqtt::connect_v4(&lamp, v4::Connect::new("old"));
    let subscribe = v4::Subscribe {
        pkid: 1,
        ..v4::Subscribe::new("house/#", rumqttc::QoS::AtMostOnce)
    };
    old.send_v4(&v4::Packet::Subscribe(subscribe));
    assert!(matches!(old.receive_v4(), Some(v4::Packet::SubAck(_))));
    Mqtt::connect(&lamp).put(with_every_property(message("house/a", "on")));
    let expected = v4::Publish::new("house/a", rumqttc::QoS::AtMostOnce, "on");
    assert_eq!(old.receive_v4(), Some(v4::Packet::Publish(expected)));
}

#[test]
fn a_topic_alias_can_be_set_used_and_reset_and_belongs_to_one_connection() {
    let (_lab, lamp) = house();
    let mut reader = subscriber(&lamp, "house/#");
    let mut publisher = Mqtt::connect(&lamp);
    let aliased = |topic, alias| having(message(topic, ""), |it| it.topic_alias = Some(alias));
    for (topic, alias, expected) in [
        ("house/a", 1, "house/a"),
        ("house/b", 256, "house/b"),
        ("", 1, "house/a"),
        ("house/c", 1, "house/c"),
        ("", 1, "house/c"),
    ] {
        publisher.put(aliased(topic, alias));
        let got = reader.take();
        assert_eq!(
            (
                &*text(&got.topic),
                got.properties.and_then(|it| it.topic_alias)
            ),
            (expected, None)
        );
    }
    for topic in ["roost/control/clock", ""] {
        assert_eq!(
            publisher.publish(aliased(topic, 2)).reason,
            PubAckReason::NotAuthorized
        );
    }
    for (publish, code) in [
        (aliased("", 1), 0x82),
        (aliased("house/a", 0), 0x94),
        (aliased("house/a", 257), 0x94),
    ] {
        let mut other = Mqtt::connect(&lamp);
        other.send(&unanswered(publish));
        assert_eq!(other.ended_with(), Some(code));
    }
}

#[test]
fn a_client_is_sent_no_more_than_its_receive_maximum() {
    let (_lab, lamp) = house();
    for connect in [hello("passing"), resume("lasting")] {
        let mut reader =
            Mqtt::connect_with(&lamp, with(connect, |it| it.receive_maximum = Some(2)));
        reader.subscribe("house/#");
        Mqtt::connect(&lamp).put_all(numbers(0..4).iter().map(|n| message("house/a", n)));
        let window = [reader.peek(), reader.peek()];
        for (acknowledged, next) in window.iter().zip(["2", "3"]) {
            // A SUBACK keeps its turn behind all that has been sent.
            reader.subscribe("house/#");
            reader.send(&Packet::PubAck(PubAck::new(acknowledged.pkid, None)));
            assert_eq!(reader.peek().payload, next);
        }
    }
}

#[test]
fn a_client_that_exceeds_the_brokers_receive_maximum_is_disconnected() {
    let (_lab, lamp) = house();
    let mut client = Mqtt::connect(&lamp);
    for pkid in 1..=1_025 {
        client.send(&Packet::Publish(Publish {
            qos: QoS::ExactlyOnce,
            pkid,
            ..message("house/a", "")
        }));
    }
    assert!((0..1_024).all(|_| matches!(client.receive(), Some(Packet::PubRec(_)))));
    assert_eq!(client.ended_with(), Some(0x93));
}

#[test]
fn a_queued_message_above_the_receivers_maximum_packet_size_is_skipped_and_logged() {
    let (lab, lamp) = house();
    away(&lamp, "small", "house/#");
    // With this topic, a PUBLISH has 14 bytes beside its payload.
    let fits = "x".repeat(86);
    let too_large = "x".repeat(87);
    Mqtt::connect(&lamp).put_all([&too_large, &fits].map(|payload| message("house/a", payload)));
    let mut small = Mqtt::connect_with(
        &lamp,
        with(resume("small"), |it| it.max_packet_size = Some(100)),
    );
    assert_eq!(rest(&mut small, &lamp), [fits]);
    lab.broker.wait_for("larger than its Maximum Packet Size");
    small.leave();
    assert_eq!(
        rest(&mut Mqtt::connect_with(&lamp, resume("small")), &lamp),
        [""; 0]
    );
}

#[test]
fn a_refusal_has_no_reason_string_for_a_client_that_wants_none_or_has_no_room() {
    let (_lab, lamp) = house();
    for (connect, explained) in [
        (hello("a"), true),
        (
            with(hello("b"), |it| it.request_problem_info = Some(0)),
            false,
        ),
        (with(hello("c"), |it| it.max_packet_size = Some(40)), false),
    ] {
        let ack = Mqtt::connect_with(&lamp, connect).publish(message("roost/x", ""));
        assert_eq!(
            (ack.reason, ack.properties.is_some()),
            (PubAckReason::NotAuthorized, explained)
        );
    }
}
