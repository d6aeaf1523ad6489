//! One login takes all that it can of the broker.

use roost_rig::{
    Process, Signal, eventually,
    mqtt::{ConnectReturnCode, Filter, Packet},
};

use super::*;

const FLAT_OUT: Kind = Kind::Messages {
    bytes: 0,
    qos: QoS::AtMostOnce,
};

#[test]
fn a_device_with_a_million_filters_does_not_lock_the_admin_out_even_after_a_restart() {
    let mut house = House::with("");
    let _flood = house.flood(
        "device",
        Kind::Subscriptions {
            sessions: 991,
            filters: 1_010,
        },
    );
    house.assert_named("state_bytes");
    house.lab.restart_broker(Signal::TERM);
    house.lab.wait_until(BOX, "up");
    house.assert_unharmed();
}

#[test]
fn readers_that_stall_take_only_their_share_of_the_memory_and_it_is_given_back() {
    for (readers, bytes, messages) in [(300, 1_000, 3_000), (23, 1_000_000, 300)] {
        let house = House::with("");
        let before = house.lab.broker.memory_kib("VmRSS");
        let flood = house.flood("device", Kind::StalledReaders { readers, bytes });
        flood.wait_until_sent(messages);
        house.assert_named("backlog_bytes");
        house.assert_unharmed();
        assert_eq!(flood.counts().1, 0, "the publisher was refused");
        drop(flood);
        let is_back = || house.lab.broker.memory_kib("VmRSS") < before + (12 << 10);
        eventually("the memory is back", || is_back().then_some(()));
    }
}

#[test]
fn abandoned_sessions_cost_no_other_login_a_message_and_the_file_keeps_to_its_limit() {
    let house = House::with("store_bytes = 60_000_000");
    // A row of this size has a page to itself.
    let flood = house.flood(
        "device",
        Kind::AbandonedSessions {
            sessions: 1_000,
            bytes: 2_100,
        },
    );
    flood.wait_until_sent(3_000);
    house.assert_named("store_bytes");
    house
        .lab
        .broker
        .wait_for("ended the session of login flood");
    let on_disk = house.lab.store_bytes("broker.db");
    assert!(on_disk < 60_000_000, "{on_disk}");
    house.assert_unharmed();
    assert_eq!(flood.counts().1, 0, "the publisher was refused");
}

#[test]
fn a_crowd_of_abandoned_sessions_is_thinned_out_and_named_in_place_of_the_publisher() {
    let house = House::with("store_bytes = 200_000_000");
    let _flood = house.flood(
        "device",
        Kind::AbandonedSessions {
            sessions: 1_000,
            bytes: 200,
        },
    );
    house.assert_named("copies");
    assert!(!house.lab.broker.log().contains("login feeder is over"));
    eventually("a hundred are left that store copies", || {
        let usage = house.lab.ctl("--json clients flood").ok().json().remove(0);
        let mut shares = usage["shares"].as_array()?.iter();
        // A quarter of them have subscribed at QoS 0.
        (shares.find(|it| it["resource"] == "sessions")?["used"].as_u64()? <= 350).then_some(())
    });
    house.assert_unharmed();
}

#[test]
fn many_connections_that_each_send_one_costly_packet_are_paced_like_one() {
    for role in ["device", "agent"] {
        let house = House::with("queue_bytes = 8_000_000");
        let login = house.lab.login("flood", role);
        let topic = if role == "agent" {
            "roost/reply/admin/flood"
        } else {
            "house/x"
        };
        for reader in (0..100).filter(|_| role == "device") {
            let mut reader = Mqtt::connect_with(&login, resume(&reader.to_string()));
            reader.subscribe(topic);
            reader.leave();
        }
        let mut clients: Vec<_> = (0..if role == "agent" { 600 } else { 60 })
            .map(|_| Mqtt::connect(&login))
            .collect();
        let packet = Packet::Publish(Publish {
            pkid: 1,
            ..message(topic, vec![0; 50_000])
        });
        clients.iter_mut().for_each(|client| client.send(&packet));
        for mut client in clients {
            let answer = client.receive();
            assert!(
                matches!(&answer, Some(Packet::PubAck(ack)) if ack.reason == PubAckReason::Success),
                "{answer:?}"
            );
        }
        house.assert_unharmed();
    }
}

#[test]
fn one_subscribe_cannot_store_the_retained_messages_over_and_over() {
    let house = House::with("");
    let login = house.lab.login("flood", "device");
    let mut client = Mqtt::connect_with(&login, resume("reader"));
    for n in 0..10 {
        client.publish(Publish {
            retain: true,
            ..message(&format!("house/{n}"), vec![0; 1_000_000])
        });
    }
    client.subscribe_with(vec![Filter::new("house/#", QoS::AtLeastOnce); 20], None);
    assert_eq!(client.closed().unwrap().reason_code as u8, 0x97);
    house.assert_unharmed();
}

#[test]
fn an_agent_with_999_sessions_has_only_its_own_commands_refused() {
    let house = House::with("store_bytes = 60_000_000");
    let flood = house.flood(
        "agent",
        Kind::AbandonedSessions {
            sessions: 999,
            bytes: 2_000,
        },
    );
    house.assert_named("store_bytes");
    eventually("its commands are refused", || {
        (flood.counts().1 > 0).then_some(())
    });
    house.assert_unharmed();
}

#[test]
fn a_device_that_retains_without_end_leaves_room_and_its_removal_frees_all() {
    let house = House::with("");
    let flood = house.flood("device", Kind::Retained);
    flood.wait_until_sent(100_000);
    house.assert_named("state_bytes");
    house.assert_unharmed();
    let mut reader = Mqtt::connect(&house.garden);
    reader.subscribe("house/#");
    reader.subscribe("garden/before");
    assert_eq!(reader.take().payload, "before");
    eventually("the space is back", || {
        (house.lab.store_bytes("retained.db") < 6_000_000).then_some(())
    });
}

#[test]
fn heartbeats_flat_out_slow_only_their_sensor() {
    let house = House::with("");
    let _flood = house.flood("sensor", FLAT_OUT);
    house.assert_named("unread_bytes");
    house.assert_unharmed();
}

#[test]
fn fleet_requests_flat_out_are_refused_only_for_their_operator() {
    let house = House::with("");
    let _flood = house.flood("operator", Kind::Requests);
    house.assert_named("requests");
    house.assert_unharmed();
}

#[test]
fn large_replies_flat_out_slow_only_their_agent() {
    let house = House::with("");
    let flood = house.flood(
        "agent",
        Kind::Messages {
            bytes: 128_000,
            qos: QoS::AtLeastOnce,
        },
    );
    // Whether the disk or the fleet service is the slower depends on the machine.
    house
        .lab
        .broker
        .wait_for("login flood is over its share of");
    house.assert_unharmed();
    assert_eq!(flood.counts().1, 0, "it is slowed, not refused");
}

#[test]
fn under_1024_descriptors_the_client_past_the_limit_is_refused_and_ctl_gets_in() {
    let mut house = House::with("");
    house.lab.limit_broker("--nofile=1024");
    house.lab.wait_until(BOX, "up");
    roost_program::service::raise_file_limit();
    let _flood = house.flood("device", Kind::Connections(1_000));
    house.assert_named("connections");
    let silent: Vec<_> = (0..1_000).map(|_| Mqtt::open(&house.garden)).collect();
    house.assert_unharmed();
    drop(silent);

    // Even if all logins together take every connection.
    let mut all = Vec::new();
    for login in (0..8).map(|n| house.lab.login(&format!("plug{n}"), "device")) {
        let tries = std::iter::repeat_with(|| Mqtt::try_connect(&login, hello(""), None));
        all.extend(tries.take_while(|(_, ack)| ack.code != ConnectReturnCode::QuotaExceeded));
    }
    assert!((600..700).contains(&all.len()), "{}", all.len());
    house.lab.ctl("user remove plug0").ok();
}

#[test]
#[ignore = "needs strace"]
fn with_a_million_queued_the_network_thread_never_touches_a_store() {
    let mut house = House::with("");
    for login in ["flood", "flood2"].map(|name| house.lab.login(name, "device")) {
        for client in 0..5 {
            Mqtt::connect_with(&login, resume(&client.to_string())).leave();
        }
    }
    house.lab.login("away", "agent");
    house.lab.broker.end(Signal::TERM);
    let fill = "WITH RECURSIVE count(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM count LIMIT 100000)
                INSERT INTO message SELECT NULL, key, 1 << 24, 1, NULL, x'', 'house/x', x'', x'00', NULL
                FROM session, count WHERE login LIKE 'flood%'";
    let store = rusqlite::Connection::open(house.lab.path("broker/broker.db")).unwrap();
    assert_eq!(store.execute(fill, []), Ok(1_000_000));
    drop(store);
    house.lab.start_broker();
    house.lab.wait_until(BOX, "up");

    let pid = house.lab.broker.pid();
    let threads = std::fs::read_dir(format!("/proc/{pid}/task"))
        .unwrap()
        .flatten();
    let named =
        |thread: &std::fs::DirEntry| std::fs::read_to_string(thread.path().join("comm")).unwrap();
    let watch = |thread: std::fs::DirEntry| {
        let mut strace = std::process::Command::new("strace");
        let calls = ["-e", "trace=pread64,pwrite64,fsync,fdatasync,fcntl", "-p"];
        let strace = Process::spawn(strace.args(calls).arg(thread.file_name()));
        strace.wait_for("attached");
        strace
    };
    let mut watchers: Vec<_> = threads
        .filter(|it| named(it) == "hub\n")
        .map(watch)
        .collect();
    assert_eq!(watchers.len(), 1);

    house.lab.ctl("enroll --ttl 1s").ok();
    house.lab.ctl("send away ping --id doomed --detach").ok();
    house.lab.ctl("cancel doomed").says("cancelled");
    house
        .lab
        .edit_rules(|rules| format!("{rules}\n[roles.more]"));
    let store = house.lab.path("broker/broker.db");
    eventually("the token has expired", || {
        let count = "SELECT count(*) FROM login WHERE role = 'joiner'";
        let tokens = rusqlite::Connection::open(&store)
            .unwrap()
            .query_row(count, [], |row| row.get(0));
        (tokens == Ok(0)).then_some(())
    });
    house.assert_unharmed();
    let trace = watchers[0].end(Signal::INT).stderr;
    assert!(!trace.contains('('), "{trace}");
}

/// `ROOST_FLOOD_SEED` and `ROOST_FLOODS` choose others, and more.
#[test]
fn any_role_with_any_flood_leaves_the_others_unharmed() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let mut rng = fastrand::Rng::with_seed(setting("ROOST_FLOOD_SEED", 14));
    for _ in 0..setting("ROOST_FLOODS", 6) {
        let roles = [
            "device",
            "homeassistant",
            "agent",
            "sensor",
            "operator",
            "admin",
            "dashboard",
            "observer",
        ];
        let role = rng.choice(roles).unwrap();
        let clients = rng.usize(1..300);
        let bytes = rng.choice([0, 100, 3_000, 125_000]).unwrap();
        let qos = rng.choice([QoS::AtMostOnce, QoS::AtLeastOnce]).unwrap();
        let kinds = [
            Kind::Subscriptions {
                sessions: clients,
                filters: 1_000,
            },
            Kind::StalledReaders {
                readers: clients,
                bytes,
            },
            Kind::AbandonedSessions {
                sessions: clients,
                bytes,
            },
            Kind::Retained,
            Kind::Messages { bytes, qos },
            Kind::Requests,
            Kind::Commands { bytes },
            Kind::Connections(clients),
            Kind::PartialPackets(clients),
        ];
        let kind = rng.choice(kinds).unwrap();
        println!("{role}: {kind:?}");
        let house = House::with("store_bytes = 100_000_000");
        let flood = house.flood(role, kind);
        flood.wait_until_sent(300);
        // Long enough to meet any share that it can: some floods are only denied, and stay within all.
        roost_rig::let_pass(4);
        house.assert_unharmed();
        let log = house.lab.broker.log();
        for bystander in ["ana", "garden", "ha", "pi2"] {
            assert!(
                !log.contains(&format!("login {bystander} is over")),
                "{log}"
            );
        }
    }
}
