//! Names, passwords and where secrets may be found.

use std::{
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    time::{Duration, Instant},
};

use roost_proto::Secret;
use roost_rig::{Process, Signal};

use super::*;

const CHOSEN: &str = "correct horse battery";

fn with_chosen_password(lab: &Lab, name: &str) -> Profile {
    let input = File::open(lab.write("password", format!("{CHOSEN}\n"))).unwrap();
    let mut add = lab.ctl_command(
        &lab.admin(),
        &format!("user add {name} --role device --password-stdin"),
    );
    Process::spawn_with_input(&mut add, input.into())
        .wait()
        .ok();
    Profile {
        name: name.parse().unwrap(),
        password: Secret(CHOSEN.into()),
        ..lab.admin()
    }
}

fn guessing(login: &Profile) -> Profile {
    Profile {
        password: Secret("a wrong guess".into()),
        ..login.clone()
    }
}

#[test]
fn a_name_that_would_not_fill_one_level_or_is_reserved_cannot_be_a_boxs_login() {
    let lab = Lab::start();
    for name in ["a/b", "+", "#", "{id}", "'a b'", "fleet", "roost"] {
        assert_ne!(
            lab.ctl(&format!("user add {name} --role agent")).code,
            Some(0),
            "{name}"
        );
    }
    // Nor past `ctl`'s own check. The good name shows that the request is otherwise right.
    let mut admin = subscriber(&lab.admin(), "roost/reply/admin/#");
    for name in ["a/b", "+", "#", "fleet", "good"] {
        let request =
            serde_json::json!({ "name": name, "role": "agent", "hash": Secret::generate().hash() });
        let topic = format!(
            "roost/fleet/{}/admin",
            <roost_proto::verbs::UserAdd as roost_proto::verbs::Verb>::NAME
        );
        admin.put(message(&topic, request.to_string()));
        admin.take();
    }
    let users = lab.ctl("--json user list").ok().json();
    let names: Vec<_> = users
        .iter()
        .map(|user| user["name"].as_str().unwrap())
        .filter(|&it| it != "fleet")
        .collect();
    assert_eq!(names, ["admin", "good"]);
}

#[test]
fn a_wrong_password_and_an_unknown_name_get_the_same_answer() {
    let (_lab, lamp) = house();
    let stranger = Profile {
        name: "stranger".parse().unwrap(),
        ..lamp.clone()
    };
    let [wrong, unknown] =
        [&guessing(&lamp), &stranger].map(|login| Mqtt::try_connect(login, hello("a"), None).1);
    assert_eq!(
        (wrong.code, &wrong),
        (ConnectReturnCode::BadUserNamePassword, &unknown)
    );
    let (_, ack) = Mqtt::connect_v4(&stranger, v4::Connect::new("old"));
    assert_eq!(ack.code, v4::ConnectReturnCode::BadUserNamePassword);
}

#[test]
fn failed_attempts_are_slowed_down_and_lock_nobody_out() {
    let (_lab, lamp) = house();
    let started = Instant::now();
    for _ in 0..4 {
        assert_ne!(
            Mqtt::try_connect(&guessing(&lamp), hello("a"), None).1.code,
            ConnectReturnCode::Success
        );
    }
    assert!(started.elapsed() >= Duration::from_millis(100 + 200 + 400 + 800));
    Mqtt::connect(&lamp);
}

#[test]
fn only_hashes_are_stored_no_secret_is_logged_and_only_the_owner_can_read_the_files() {
    let (mut lab, lamp) = house_with("device", "handshake = '60s'");
    let chosen = with_chosen_password(&lab, "plug");
    lab.broker.end(Signal::TERM);
    lab.broker = Process::spawn(lab.broker_command().env("ROOST_LOG", "trace"));
    lab.broker.wait_for("listening:");
    assert_eq!(
        Mqtt::try_connect(&guessing(&chosen), hello("a"), None)
            .1
            .code,
        ConnectReturnCode::BadUserNamePassword
    );
    // A password that was typed into the field for the name.
    Mqtt::try_connect(
        &Profile {
            name: lamp.password.0.parse().unwrap(),
            ..lamp.clone()
        },
        hello("a"),
        None,
    );
    Mqtt::connect(&chosen);
    Mqtt::connect(&lamp);

    let store = rusqlite::Connection::open(lab.path("broker/broker.db")).unwrap();
    for (name, kind) in [("lamp", "sha256:"), ("plug", "$argon2id$")] {
        let hash = store.query_row("SELECT hash FROM login WHERE name = ?1", [name], |row| {
            row.get::<_, String>(0)
        });
        assert!(hash.unwrap().starts_with(kind), "{name}");
    }
    drop(store);

    let log = lab.broker.log() + &lab.broker.stdout();
    for secret in [
        CHOSEN,
        "a wrong guess",
        &lamp.password.0,
        &lab.admin().password.0,
    ] {
        assert!(!log.contains(secret), "{secret}");
    }
    // The test has written these two itself.
    let files = fs::read_dir(lab.path("broker"))
        .unwrap()
        .map(|file| file.unwrap().path());
    for file in files.filter(|file| !file.ends_with("rules.toml") && !file.ends_with("broker.toml"))
    {
        let content = text(&fs::read(&file).unwrap());
        assert!(
            !content.contains(CHOSEN) && !content.contains(&lamp.password.0),
            "{file:?}"
        );
        assert!(
            content.is_empty() || file.metadata().unwrap().permissions().mode() & 0o077 == 0,
            "{file:?}"
        );
    }
}

#[test]
fn a_lost_admin_profile_is_replaced_at_the_next_start_and_its_password_ends() {
    let mut lab = Lab::start();
    let old = lab.admin();
    fs::remove_file(lab.path("broker/admin.toml")).unwrap();
    lab.restart_broker(Signal::TERM);
    lab.ctl("user list").ok();
    assert_eq!(
        Mqtt::try_connect(&old, hello("a"), None).1.code,
        ConnectReturnCode::BadUserNamePassword
    );
}
