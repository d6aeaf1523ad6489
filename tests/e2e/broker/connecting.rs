//! CONNECT, CONNACK, keep-alive and wills.

use std::time::{Duration, Instant};

use roost_rig::Signal;

use super::*;

#[test]
fn connack_states_the_limits_and_withholds_no_feature() {
    let (_lab, lamp) = house();
    let (_, ack) = Mqtt::try_connect(&lamp, hello("a"), None);
    let it = ack.properties.unwrap();
    assert_eq!(
        (it.receive_max, it.max_packet_size, it.topic_alias_max),
        (Some(1_024), Some(2 << 20), Some(256))
    );
    let features = [
        it.retain_available,
        it.wildcard_subscription_available,
        it.subscription_identifiers_available,
        it.shared_subscription_available,
    ];
    assert!(
        !features.contains(&Some(0)) && it.max_qos.is_none() && it.server_keep_alive.is_none(),
        "{it:?}"
    );
    assert_eq!(
        (ack.session_present, it.assigned_client_identifier),
        (false, None)
    );
}

#[test]
fn an_empty_client_id_is_assigned_one_under_which_its_session_resumes() {
    let (_lab, lamp) = house();
    let [first, second] = [resume(""), hello("")].map(|connect| {
        let (client, ack) = Mqtt::try_connect(&lamp, connect, None);
        client.leave();
        ack.properties.unwrap().assigned_client_identifier.unwrap()
    });
    assert_ne!(first, second);
    assert!(
        Mqtt::try_connect(&lamp, resume(&first), None)
            .1
            .session_present
    );

    let code = |clean_session| {
        Mqtt::connect_v4(
            &lamp,
            v4::Connect {
                clean_session,
                ..v4::Connect::new("")
            },
        )
        .1
        .code
    };
    assert_eq!(
        [true, false].map(code),
        [
            v4::ConnectReturnCode::Success,
            v4::ConnectReturnCode::BadClientId
        ]
    );
}

#[test]
fn an_accented_topic_a_slash_in_the_client_id_and_keep_alive_0_all_work() {
    let (_lab, lamp) = house();
    let mut kitchen = Mqtt::connect_with(
        &lamp,
        Connect {
            keep_alive: 0,
            ..hello("mosq/kitchen")
        },
    );
    kitchen.subscribe("état/+");
    Mqtt::connect(&lamp).put(message("état/lampe", "on"));
    assert_eq!(kitchen.take().topic, "état/lampe");
}

#[test]
fn enhanced_authentication_is_refused_as_such() {
    let (_lab, lamp) = house();
    let connect = with(hello("a"), |it| {
        it.authentication_method = Some("SCRAM-SHA-1".into())
    });
    assert_eq!(
        Mqtt::try_connect(&lamp, connect, None).1.code,
        ConnectReturnCode::BadAuthenticationMethod
    );
}

#[test]
fn a_client_that_only_receives_is_dropped_after_one_and_a_half_keep_alives_and_its_will_fires() {
    let (_lab, lamp) = house();
    let mut watcher = subscriber(&lamp, "wills/#");
    let mut publisher = Mqtt::connect(&lamp);
    // The session has its subscription already, so the client need not send anything after its CONNECT.
    away(&lamp, "mute", "house/#");
    let started = Instant::now();
    let connect = Connect {
        keep_alive: 1,
        ..resume("mute")
    };
    let (mut mute, _) = Mqtt::try_connect(&lamp, connect, will("wills/mute", 0));
    let farewell = roost_rig::eventually("the client is dropped", || {
        publisher.send(&unanswered(message("house/a", "")));
        match mute.receive().unwrap() {
            Packet::Disconnect(farewell) => Some(farewell),
            _ => None,
        }
    });
    assert_eq!(farewell.reason_code, DisconnectReasonCode::KeepAliveTimeout);
    assert!(started.elapsed() >= Duration::from_millis(1_500));
    // The watcher has been silent for longer, with keep-alive 0.
    assert_eq!(watcher.take().topic, "wills/mute");
}

#[test]
fn a_pause_of_the_broker_is_not_counted_as_its_clients_silence() {
    let (mut lab, lamp) = house();
    let mut client = Mqtt::connect_with(
        &lamp,
        Connect {
            keep_alive: 3,
            ..hello("a")
        },
    );
    lab.broker.signal(Signal::STOP);
    // The length of this pause is the input: it is more than one and a half keep-alives.
    std::thread::sleep(Duration::from_secs(5));
    lab.broker.signal(Signal::CONT);
    // By the time that this is served, the broker has looked at the keep-alives.
    Mqtt::connect(&lamp).ping();
    client.ping();
}

#[test]
fn a_will_fires_unless_the_client_says_a_normal_goodbye() {
    let (_lab, lamp) = house();
    let mut watcher = subscriber(&lamp, "house/#");
    for (topic, last_words) in [
        ("house/normal", &[0xe0, 0][..]),
        ("house/asked", &[0xe0, 1, 4]),
        ("house/broken", &[0, 0]),
    ] {
        let (mut client, _) = Mqtt::try_connect(&lamp, hello("a"), will(topic, 0));
        client.send_bytes(last_words);
        client.closed();
    }
    assert_eq!(rest(&mut watcher, &lamp), ["house/asked", "house/broken"]);

    let last_will = Some(v4::LastWill::new(
        "house/old",
        "gone",
        rumqttc::QoS::AtLeastOnce,
        true,
    ));
    drop(Mqtt::connect_v4(
        &lamp,
        v4::Connect {
            last_will,
            ..v4::Connect::new("old")
        },
    ));
    assert_eq!(watcher.take().payload, "gone");
    assert!(subscriber(&lamp, "house/old").take().retain);
}

#[test]
fn a_will_keeps_its_properties() {
    let (_lab, lamp) = house();
    let mut watcher = subscriber(&lamp, "house/#");
    let mut last = will("house/a", 0).unwrap();
    let sent = last.properties.as_mut().unwrap();
    sent.content_type = Some("text/plain".into());
    sent.user_properties = vec![("k".into(), "v".into())];
    sent.message_expiry_interval = Some(3_600);
    drop(Mqtt::try_connect(&lamp, hello("a"), Some(last)));
    let got = watcher.take().properties.unwrap();
    assert_eq!(
        (got.content_type.as_deref(), got.user_properties.len()),
        (Some("text/plain"), 1)
    );
    assert!(matches!(got.message_expiry_interval, Some(3_500..=3_600)));
}

#[test]
fn a_delayed_will_waits_for_its_delay_or_the_end_of_its_session_and_a_return_cancels_it() {
    let (_lab, lamp) = house();
    let mut watcher = subscriber(&lamp, "house/#");
    let vanish = |connect, topic, delay_s| {
        let (mut client, _) = Mqtt::try_connect(&lamp, connect, will(topic, delay_s));
        client.send_bytes(&[0xe0, 1, 4]);
        client.closed();
    };
    vanish(resume("back"), "house/back", 3_600);
    Mqtt::connect_with(&lamp, resume("back")).leave();
    // The end of the session would publish a will that the return had not cancelled.
    Mqtt::connect_with(&lamp, hello("back")).leave();
    vanish(resume("fresh"), "house/fresh", 3_600);
    assert_eq!(rest(&mut watcher, &lamp), [""; 0]);
    Mqtt::connect_with(&lamp, hello("fresh")).leave();
    assert_eq!(watcher.take().topic, "house/fresh");

    let started = Instant::now();
    vanish(resume("late"), "house/late", 1);
    vanish(
        with(resume("short"), |it| it.session_expiry_interval = Some(1)),
        "house/short",
        3_600,
    );
    let first = watcher.take().topic;
    assert!(started.elapsed() >= Duration::from_millis(990));
    let mut topics = [first, watcher.take().topic];
    topics.sort();
    assert_eq!(topics, ["house/late", "house/short"]);
}
