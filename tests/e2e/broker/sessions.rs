//! What outlasts a connection, and a killed broker.

use roost_rig::Signal;

use super::*;

fn is_present(login: &Profile, client_id: &str) -> bool {
    Mqtt::try_connect(login, resume(client_id), None)
        .1
        .session_present
}

#[test]
fn acknowledged_messages_retained_messages_and_subscriptions_survive_sigkill() {
    let (mut lab, lamp) = house();
    away(&lamp, "reader", "house/#");
    let mut publisher = Mqtt::connect(&lamp);
    publisher.put_all(numbers(0..100).iter().map(|n| message("house/a", n)));
    lab.restart_broker(Signal::KILL);
    Mqtt::connect(&lamp)
        .put_all((0..100).map(|n| retained(&format!("state/{n:02}"), n.to_string())));
    lab.restart_broker(Signal::KILL);
    let mut late = Mqtt::connect_with(&lamp, resume("late"));
    late.subscribe("house/#");
    lab.restart_broker(Signal::KILL);

    assert_eq!(
        rest(&mut Mqtt::connect_with(&lamp, resume("reader")), &lamp),
        numbers(0..100)
    );
    assert_eq!(Mqtt::connect_with(&lamp, resume("late")).take().topic, END);
    let mut state = subscriber(&lamp, END);
    state.subscribe("state/#");
    assert_eq!(rest(&mut state, &lamp), numbers(0..100));
}

#[test]
fn unacknowledged_messages_come_again_in_order_with_dup_and_their_packet_ids() {
    let (mut lab, lamp) = house();
    let mut reader = Mqtt::connect_with(&lamp, resume("reader"));
    reader.subscribe("house/#");
    Mqtt::connect(&lamp).put_all(numbers(0..4).iter().map(|n| message("house/a", n)));
    let first = [(); 4].map(|()| reader.peek());
    assert!(first.iter().all(|publish| !publish.dup));
    reader.send(&Packet::PubAck(PubAck::new(first[1].pkid, None)));
    reader.leave();
    Mqtt::connect(&lamp).put(message("house/a", "new"));

    for is_first_return in [true, false] {
        let mut reader = Mqtt::connect_with(&lamp, resume("reader"));
        for old in [&first[0], &first[2], &first[3]] {
            assert_eq!(
                reader.peek(),
                Publish {
                    dup: true,
                    ..old.clone()
                }
            );
        }
        let new = reader.peek();
        assert_eq!((&*text(&new.payload), new.dup), ("new", !is_first_return));
        lab.restart_broker(Signal::KILL);
    }
}

#[test]
fn qos_2_is_delivered_once_though_the_broker_is_killed_at_each_step() {
    let (mut lab, lamp) = house();
    let connect = |id| Mqtt::connect_with(&lamp, resume(id));
    let mut reader = connect("reader");
    reader.subscribe_with(vec![Filter::new("house/#", QoS::ExactlyOnce)], None);
    reader.leave();
    let once = Publish {
        qos: QoS::ExactlyOnce,
        pkid: 7,
        ..message("house/a", "once")
    };
    for dup in [false, true] {
        let mut writer = connect("writer");
        writer.send(&Packet::Publish(Publish {
            dup,
            ..once.clone()
        }));
        assert_eq!(writer.receive(), Some(Packet::PubRec(PubRec::new(7, None))));
        lab.restart_broker(Signal::KILL);
    }
    let mut writer = connect("writer");
    for reason in [
        PubCompReason::Success,
        PubCompReason::PacketIdentifierNotFound,
    ] {
        writer.send(&Packet::PubRel(PubRel::new(7, None)));
        assert_eq!(
            writer.receive(),
            Some(Packet::PubComp(PubComp {
                pkid: 7,
                reason,
                properties: None
            }))
        );
    }

    let mut reader = connect("reader");
    let Publish { pkid, qos, .. } = reader.peek();
    assert_eq!(qos, QoS::ExactlyOnce);
    reader.send(&Packet::PubRec(PubRec::new(pkid, None)));
    assert_eq!(
        reader.receive(),
        Some(Packet::PubRel(PubRel::new(pkid, None)))
    );
    lab.restart_broker(Signal::KILL);
    let mut reader = connect("reader");
    assert_eq!(
        reader.receive(),
        Some(Packet::PubRel(PubRel::new(pkid, None)))
    );
    reader.send(&Packet::PubComp(PubComp::new(pkid, None)));
    assert_eq!(rest(&mut reader, &lamp), [""; 0]);
}

#[test]
fn clean_start_discards_the_queue_and_the_subscriptions() {
    let (_lab, lamp) = house();
    away(&lamp, "reader", "house/a");
    Mqtt::connect(&lamp).put(message("house/a", "old"));
    let (mut reader, ack) = Mqtt::try_connect(&lamp, hello("reader"), None);
    assert!(!ack.session_present);
    reader.subscribe(END);
    Mqtt::connect(&lamp).put(message("house/a", "new"));
    assert_eq!(rest(&mut reader, &lamp), [""; 0]);
}

#[test]
fn a_session_ends_when_its_expiry_has_passed_and_disconnect_can_shorten_that() {
    let (_lab, lamp) = house();
    away(&lamp, "lasting", "house/lasting");
    let mut brief = Mqtt::connect_with(
        &lamp,
        with(resume("brief"), |it| it.session_expiry_interval = Some(1)),
    );
    brief.subscribe("house/brief");
    brief.leave();
    let mut publisher = Mqtt::connect(&lamp);
    roost_rig::eventually("the session has ended", || {
        (publisher.publish(message("house/brief", "")).reason
            == PubAckReason::NoMatchingSubscribers)
            .then_some(())
    });
    assert_eq!(
        ["brief", "lasting"].map(|id| is_present(&lamp, id)),
        [false, true]
    );

    let mut lasting = Mqtt::connect_with(&lamp, resume("lasting"));
    lasting.send_bytes(&[0xe0, 7, 0, 5, 0x11, 0, 0, 0, 0]);
    lasting.closed();
    assert!(!is_present(&lamp, "lasting"));
}

#[test]
fn a_3_1_1_session_lasts_unless_it_is_clean() {
    let (mut lab, lamp) = house();
    let connect = |clean_session| {
        Mqtt::connect_v4(
            &lamp,
            v4::Connect {
                clean_session,
                ..v4::Connect::new("old")
            },
        )
    };
    let (mut old, _) = connect(false);
    let subscribe = v4::Subscribe {
        pkid: 1,
        ..v4::Subscribe::new("house/#", rumqttc::QoS::AtLeastOnce)
    };
    old.send_v4(&v4::Packet::Subscribe(subscribe));
    assert!(matches!(old.receive_v4(), Some(v4::Packet::SubAck(_))));
    lab.restart_broker(Signal::KILL);
    Mqtt::connect(&lamp).put(message("house/a", "queued"));
    let (mut old, ack) = connect(false);
    assert!(ack.session_present);
    assert!(
        matches!(old.receive_v4(), Some(v4::Packet::Publish(publish)) if publish.payload == "queued")
    );
    assert_eq!(
        [true, false].map(|clean| connect(clean).1.session_present),
        [false, false]
    );
}

#[test]
fn a_second_connection_takes_over_the_session_but_another_login_cannot() {
    let (lab, lamp) = house();
    let mut watcher = subscriber(&lamp, "wills/#");
    let (mut first, _) = Mqtt::try_connect(&lamp, resume("same"), will("wills/first", 0));
    first.subscribe("house/#");
    assert!(!is_present(&lab.login("other", "device"), "same"));
    first.ping();

    let (mut second, ack) = Mqtt::try_connect(&lamp, resume("same"), None);
    assert_eq!(
        (ack.session_present, first.ended_with()),
        (true, Some(0x8e))
    );
    assert_eq!(watcher.take().topic, "wills/first");
    assert_eq!(rest(&mut second, &lamp), [""; 0]);
}

#[test]
fn a_role_that_may_not_keep_a_session_is_told_so_in_connack() {
    let (_lab, porch) = house_with("sensor", "");
    let (client, ack) = Mqtt::try_connect(&porch, resume("a"), None);
    assert_eq!(ack.properties.unwrap().session_expiry_interval, Some(0));
    client.leave();
    assert!(!is_present(&porch, "a"));
}

#[test]
fn a_queued_message_expires_and_the_others_show_the_time_that_they_have_left() {
    let (_lab, lamp) = house();
    away(&lamp, "reader", "house/#");
    let mut clock = subscriber(&lamp, "clock");
    let mut publisher = Mqtt::connect(&lamp);
    for seconds in [0, 1, 3_600] {
        let publish = message("house/a", seconds.to_string());
        publisher.put(having(publish, |it| {
            it.message_expiry_interval = Some(seconds)
        }));
    }
    // A delayed will tells when a second has passed on the broker's own clock.
    drop(Mqtt::try_connect(&lamp, resume("timer"), will("clock", 1)));
    clock.take();
    let left = Mqtt::connect_with(&lamp, resume("reader")).take();
    assert_eq!(left.payload, "3600");
    assert!(matches!(
        left.properties.unwrap().message_expiry_interval,
        Some(3_500..3_600)
    ));
}
