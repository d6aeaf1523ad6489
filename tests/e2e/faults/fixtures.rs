//! Stores of each released format, which every later version must open whole. See tests/fixtures/README.md.

use std::{fs, path::Path};

use roost_client::Profile;
use roost_proto::{Name, Secret};
use roost_rig::{
    Agent, Lab, Process, Signal, eventually,
    mqtt::{Connect, LastWill, Mqtt, Publish, PublishProperties, message, resume, will},
};
use rusqlite::Connection;

use super::{ACTIONS, Mailbox};

const STORES: [(&str, &str); 4] = [
    ("broker", "broker.db"),
    ("broker", "fleet.db"),
    ("pi1", "journal.db"),
    ("broker", "retained.db"),
];
const PASSWORD: &str = "the password of a fixture";
const HOLD: &str = "[actions.hold]\nrun = ['sh', '-c', 'touch held; until [ -e free ]; do sleep 0.1; done']\ndir = '$DIR'";

fn login(lab: &Lab, name: &str) -> Profile {
    Profile {
        name: name.parse::<Name>().unwrap(),
        password: Secret(PASSWORD.into()),
        ..lab.admin()
    }
}

fn make(into: &Path) {
    let mut lab = Lab::start();
    for (name, role) in [
        ("pi0", "agent"),
        ("house", "device"),
        ("ana@home", "device"),
    ] {
        let mut add = lab.ctl_command(
            &lab.admin(),
            &format!("user add {name} --role {role} --password-stdin"),
        );
        let typed = fs::File::open(lab.write("password", PASSWORD)).unwrap();
        Process::spawn_with_input(&mut add, typed.into())
            .wait()
            .ok();
    }
    lab.ctl("rename pi0 pi1").ok();
    let mut house = Mqtt::connect_with(&login(&lab, "house"), resume("mailbox"));
    house.publish(Publish {
        retain: true,
        ..message("lamp", "on")
    });
    house.subscribe("home/#");
    house.leave();
    Mailbox {
        login: login(&lab, "house"),
    }
    .post("queued");

    let mut pi1 = Agent::new(
        lab.path("pi1"),
        Some(login(&lab, "pi1")),
        &format!("{ACTIONS}{HOLD}"),
    );
    pi1.start();
    for arguments in [
        "tag add pi1 shed",
        "enroll later",
        "send pi1 once n=1 --id done --wait 60s",
        "send pi1 hold --detach",
        "send pi1 once n=2 --id on-the-box --ttl 30d --detach",
        "send pi1 ping",
    ] {
        lab.ctl(arguments).ok();
    }
    eventually("the box is busy", || {
        pi1.dir.join("held").exists().then_some(())
    });
    // It stops after `hold`, or gives that up. Either way, what was behind it stays queued.
    pi1.process().signal(Signal::TERM);
    lab.write("pi1/free", "");
    pi1.process().wait().ok();
    lab.ctl("send pi1 once n=3 --id in-the-broker --detach")
        .ok();
    lab.ctl("jobs").ok();
    // Its delay outlasts the broker's stop.
    let _door = Mqtt::try_connect(
        &login(&lab, "house"),
        Connect {
            keep_alive: 3,
            ..resume("door")
        },
        will("door", 2).map(|will| LastWill {
            retain: true,
            ..will
        }),
    );
    lab.broker.end(Signal::TERM).ok();

    // Its boot began two hundred years on, so that nothing expires or is pruned, and has ended by now.
    let later = "UPDATE boot SET id = 'a fixture', date = date + LATER, began = began - LATER, lasted = lasted - LATER
                 WHERE number > 0";
    fs::create_dir_all(into).unwrap();
    for ((dir, store), sql) in STORES.into_iter().zip([later, later, "", ""]) {
        let path = lab.path(dir).join(store);
        let sql = sql.replace("LATER", "6311390400000");
        Connection::open(&path)
            .unwrap()
            .execute_batch(&format!("{sql}; VACUUM"))
            .unwrap();
        fs::copy(path, into.join(store)).unwrap();
    }
}

fn assert_whole(fixtures: &Path) -> Lab {
    super::let_the_machine_settle();
    let mut lab = Lab::start();
    let mut pi1 = Agent::new(lab.path("pi1"), Some(login(&lab, "pi1")), ACTIONS);
    lab.broker.end(Signal::TERM).ok();
    fs::remove_dir_all(lab.path("broker")).unwrap();
    lab.write("broker/rules.toml", roost_acl::SHIPPED);
    // Before format 3, the retained messages were in broker.db.
    for (dir, store) in STORES
        .into_iter()
        .filter(|(_, store)| fixtures.join(store).exists())
    {
        lab.write(
            &format!("{dir}/{store}"),
            fs::read(fixtures.join(store)).unwrap(),
        );
    }
    lab.start_broker();
    // What the first start has migrated must be there at the second.
    lab.restart_broker(Signal::KILL);

    let mailbox = Mailbox {
        login: login(&lab, "house"),
    };
    assert_eq!(mailbox.empty(), ["queued"]);
    let mut house = Mqtt::connect(&mailbox.login);
    house.subscribe("lamp");
    assert_eq!(house.take().payload, "on");
    assert_eq!(lab.describe("pi1")["tags"][0], "shed");
    lab.ctl("token list").ok().says("later");
    assert_eq!(lab.ctl("job done").ok().stdout, "did-1\n");

    pi1.start();
    assert_eq!(lab.ctl("job in-the-broker --wait").ok().stdout, "did-3\n");
    // Its deadline is on the box's own clocks, so the date decides. Either answer takes reading it.
    let waited = lab.ctl("--json job on-the-box --wait").json().remove(0);
    assert!(
        waited["stdout"] == "did-2\n" || waited["status"] == "expired",
        "{waited}"
    );
    let mut admin = Mqtt::connect(&lab.admin());
    admin.subscribe("roost/reply/admin/pi1/again");
    let properties = PublishProperties {
        response_topic: Some("roost/reply/admin/pi1/again".into()),
        ..Default::default()
    };
    let retry = message(
        "roost/cmd/pi1/once/admin",
        r#"{"id":"done","args":{"n":1}}"#,
    );
    Mqtt::connect(&lab.admin()).publish(Publish {
        properties: Some(properties),
        ..retry
    });
    assert!(String::from_utf8_lossy(&admin.take().payload).contains("did-1"));
    assert!(!pi1.lines("effects").contains(&"1".into()));
    lab
}

/// With what format 4 has added.
fn assert_whole_with_wills_and_names(fixtures: &Path) {
    let lab = assert_whole(fixtures);
    lab.ctl("user list").ok().says("ana@home");
    lab.ctl_as(&login(&lab, "pi0"), "agents")
        .exits(3)
        .says("renamed to `pi1`");
    let mut house = Mqtt::connect(&login(&lab, "house"));
    house.subscribe("door");
    assert_eq!(house.take().payload, "door");
}

#[test]
fn the_stores_of_format_1_open_whole() {
    assert_whole(Path::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/fixtures/format-1"
    )));
}

#[test]
fn commands_that_had_started_under_format_1_get_their_true_endings_and_do_not_run_again() {
    let lab = Lab::start();
    let config = "actions.hold.run = ['touch', '$DIR/ran']\nactions.reboot = { run = ['touch', '$DIR/ran'], reboots = true }";
    let mut pi1 = Agent::new(lab.path("pi1"), Some(lab.login("pi1", "agent")), config);
    lab.write(
        "pi1/journal.db",
        include_bytes!("../../fixtures/started-format-1.journal"),
    );
    pi1.start();
    lab.ctl("send pi1 hold --id held --wait 60s")
        .exits(5)
        .says("the agent stopped while it ran");
    lab.ctl("send pi1 reboot --id rebooted --wait 60s")
        .ok()
        .says("the box has rebooted");
    assert!(!pi1.dir.join("ran").exists());
}

#[test]
fn the_stores_of_format_2_open_whole() {
    assert_whole(Path::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/fixtures/format-2"
    )));
}

#[test]
fn the_stores_of_format_3_open_whole() {
    assert_whole(Path::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/fixtures/format-3"
    )));
}

#[test]
fn the_stores_of_format_4_open_whole() {
    assert_whole_with_wills_and_names(Path::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/fixtures/format-4"
    )));
}

#[test]
fn the_history_of_format_3_and_the_journal_of_format_4_open_whole() {
    assert_whole_with_wills_and_names(Path::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/fixtures/format-4-fleet-3-journal-4"
    )));
}

#[test]
fn fixtures_made_by_this_version_open_whole() {
    let fresh = Path::new(env!("CARGO_TARGET_TMPDIR")).join("fixtures");
    make(&fresh);
    assert_whole_with_wills_and_names(&fresh);
}
