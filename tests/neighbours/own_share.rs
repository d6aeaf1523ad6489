//! Many devices on one login, within a share that is small for them.

use std::thread;

use roost_rig::mqtt::{Filter, Packet};

use super::*;

const LARGE: usize = 1_500_000;

fn readers(login: &Profile, count: usize) -> Vec<Mqtt> {
    let subscribed = |_| {
        let mut reader = Mqtt::connect(login);
        reader.subscribe("house/camera");
        reader
    };
    (0..count).map(subscribed).collect()
}

#[test]
fn large_messages_to_and_from_many_connections_wait_their_turn_and_none_is_lost() {
    let house = House::with("");
    let login = house.lab.login("flood", "device");
    let readers = readers(&login, 40);
    thread::scope(|threads| {
        for mut reader in readers {
            threads
                .spawn(move || (0..4).for_each(|_| assert_eq!(reader.take().payload.len(), LARGE)));
        }
        for camera in 0..100 {
            let topic = if camera < 4 {
                "house/camera"
            } else {
                "house/unseen"
            };
            let mut camera = Mqtt::connect(&login);
            threads.spawn(move || {
                let reason = camera.publish(message(topic, vec![0; LARGE])).reason;
                assert!(matches!(
                    reason,
                    PubAckReason::Success | PubAckReason::NoMatchingSubscribers
                ));
            });
        }
    });
    house.assert_unharmed();
}

#[test]
fn connections_that_are_stuck_are_closed_so_that_their_logins_others_go_on() {
    let house = House::with("");
    let login = house.lab.login("flood", "device");
    let _stalled = readers(&login, 8);
    let mut healthy = readers(&login, 1).remove(0);
    let mut half_sent: Vec<_> = (0..3).map(|_| Mqtt::connect(&login)).collect();
    for client in &mut half_sent {
        // The start of a PUBLISH of 2,000,000 bytes.
        std::io::Write::write_all(&mut client.socket, &[0x30, 0x80, 0x89, 0x7a, 0, 1, b'a'])
            .unwrap();
    }
    let mut camera = Mqtt::connect(&login);
    for _ in 0..4 {
        assert_eq!(
            camera
                .publish(message("house/camera", vec![0; LARGE]))
                .reason,
            PubAckReason::Success
        );
        assert_eq!(healthy.take().payload.len(), LARGE);
    }
    for resource in ["input_bytes", "output_bytes"] {
        house
            .lab
            .broker
            .wait_for(&format!("has used its share of {resource}"));
    }
    house.assert_unharmed();
}

#[test]
fn a_login_that_has_retained_all_that_it_may_can_still_connect_and_clear_it_when_a_neighbour_has_grown()
 {
    let house = House::with("");
    let [first, second] = ["flood", "other"].map(|name| house.lab.login(name, "device"));
    for login in [&first, &second] {
        let mut client = Mqtt::connect(login);
        let state = |n| Publish {
            retain: true,
            ..message(&format!("{}/{n}", login.name), vec![0; 100_000])
        };
        assert!((0..1_000).any(|n| client.publish(state(n)).reason == PubAckReason::QuotaExceeded));
    }
    let mut client = Mqtt::connect(&first);
    // Taking over another's topic is no way past the share.
    let taken_over = Publish {
        retain: true,
        ..message("other/0", vec![0; 100_000])
    };
    assert_eq!(
        client.publish(taken_over).reason,
        PubAckReason::QuotaExceeded
    );
    let cleared = Publish {
        retain: true,
        ..message("flood/0", "")
    };
    assert_eq!(
        client.publish(cleared).reason,
        PubAckReason::NoMatchingSubscribers
    );
    house.assert_unharmed();
}

#[test]
fn a_large_message_that_waits_behind_a_commit_does_not_hold_its_publisher_for_good() {
    let house = House::with("");
    let login = house.lab.login("flood", "device");
    let mut away = Mqtt::connect_with(&login, resume("away"));
    away.subscribe("house/camera");
    away.leave();
    let mut live = Mqtt::connect(&login);
    live.subscribe_with(vec![Filter::new("house/camera", QoS::AtMostOnce)], None);
    let mut camera = Mqtt::connect(&login);
    for (qos, pkid) in [
        (QoS::ExactlyOnce, 1),
        (QoS::AtMostOnce, 0),
        (QoS::AtMostOnce, 0),
        (QoS::AtLeastOnce, 2),
    ] {
        camera.send(&Packet::Publish(Publish {
            qos,
            pkid,
            ..message("house/camera", vec![0; LARGE])
        }));
    }
    assert!(matches!(camera.receive(), Some(Packet::PubRec(_))));
    assert!(matches!(camera.receive(), Some(Packet::PubAck(_))));
    (0..4).for_each(|_| assert_eq!(live.take().payload.len(), LARGE));
}
