//! Settings, stopping, backups and a damaged store.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use roost_broker::Config;
use roost_rig::{Signal, run};

use super::*;

#[test]
fn the_example_config_and_the_manual_have_every_key_and_the_example_has_the_defaults() {
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/broker.toml");
    let defaults = format!("{:#?}", Config::default());
    assert_eq!(
        format!("{:#?}", Config::load(Some(&example)).unwrap()),
        defaults
    );
    let example = fs::read_to_string(example).unwrap();
    let manual = concat!(
        include_str!("../../../docs/operations.md"),
        include_str!("../../../docs/shares.md")
    );
    for (key, _) in defaults
        .lines()
        .filter_map(|line| line.trim().split_once(": "))
    {
        assert!(
            example.contains(&format!("{key} = ")) || example.contains(&format!("[{key}]")),
            "{key}"
        );
        assert!(manual.contains(&format!("{key}`")), "{key}");
    }
}

#[test]
fn check_refuses_each_setting_that_would_stop_a_start() {
    let lab = Lab::start();
    let check = || run(&mut lab.command("roost-broker", "--data broker check"));
    check().ok();
    for (config, why) in [
        (
            "limits.queue_mesages = 5",
            "unknown field `queue_mesages`, expected one of `packet_bytes`",
        ),
        ("limits.packet_bytes = 5", "limits.packet_bytes must be"),
        ("limits.memory_bytes = 512", "limits.memory_bytes must be"),
        ("listen = 'off'", "the plain listener cannot be off"),
        ("advertise = ['two words']", "cannot advertise"),
        (
            "certificate = { chain = 'no.pem', key = 'no.key' }",
            "no.pem",
        ),
    ] {
        lab.write("broker/broker.toml", config);
        check().exits(1).says(why);
    }
}

#[test]
fn sigterm_tells_each_client_and_exits_with_0() {
    let (mut lab, lamp) = house();
    away(&lamp, "watcher", "house/#");
    let (mut client, _) = Mqtt::try_connect(&lamp, hello("a"), will("house/will", 0));
    let _silent = Mqtt::open(&lamp);
    lab.broker.end(Signal::TERM).ok().says("stopped");
    assert_eq!(client.ended_with(), Some(0x8b));
    lab.start_broker();
    assert_eq!(
        rest(&mut Mqtt::connect_with(&lamp, resume("watcher")), &lamp),
        ["house/will"]
    );
}

#[test]
fn a_second_broker_on_the_same_data_directory_is_refused() {
    let (lab, lamp) = house();
    run(&mut lab.command(
        "roost-broker",
        "--data broker --listen 127.0.0.1:0 --listen-tls off --web off",
    ))
    .exits(1)
    .says("another broker");
    Mqtt::connect(&lamp).put(retained("house/a", "on"));
}

#[test]
fn a_zeroed_store_is_kept_and_explained_and_a_backup_of_the_running_broker_restores_it() {
    let (mut lab, lamp) = house();
    away(&lamp, "reader", "house/#");
    Mqtt::connect(&lamp).put(retained("house/a", "saved"));
    run(&mut lab.command("roost-broker", "--data broker backup copy")).ok();
    run(&mut lab.command("roost-broker", "--data broker backup copy"))
        .exits(1)
        .says("is not empty");
    assert_eq!(
        lab.path("copy").metadata().unwrap().permissions().mode() & 0o077,
        0
    );
    Mqtt::connect(&lamp).put(retained("house/a", "too late"));
    let ca = fs::read(lab.path("broker/ca.pem")).unwrap();

    lab.broker.end(Signal::KILL);
    let zeros = vec![0; lab.path("broker/broker.db").metadata().unwrap().len() as usize];
    let store = lab.write("broker/broker.db", &zeros);
    run(&mut lab.broker_command())
        .exits(1)
        .says("broker.db")
        .says("damaged")
        .says("from a backup");
    assert!(fs::read(store).unwrap() == zeros);

    fs::rename(lab.path("broker"), lab.path("damaged")).unwrap();
    fs::rename(lab.path("copy"), lab.path("broker")).unwrap();
    lab.start_broker();
    assert_eq!(
        rest(&mut Mqtt::connect_with(&lamp, resume("reader")), &lamp),
        ["saved"]
    );
    assert_eq!(subscriber(&lamp, "house/a").take().payload, "saved");
    assert_eq!(fs::read(lab.path("broker/ca.pem")).unwrap(), ca);
    lab.ctl("user list").ok().says("lamp");
}

#[test]
fn with_a_store_moved_away_the_broker_starts_without_only_what_that_one_held() {
    let (mut lab, _) = house();
    for (store, has_lamp) in [("fleet.db", true), ("broker.db", false)] {
        lab.broker.end(Signal::KILL);
        fs::rename(lab.path("broker").join(store), lab.path(store)).unwrap();
        lab.start_broker();
        assert_eq!(
            lab.ctl("user list").ok().stdout.contains("lamp"),
            has_lamp,
            "{store}"
        );
    }
}
