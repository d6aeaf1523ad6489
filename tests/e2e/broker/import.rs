//! `roost-broker import-mosquitto`.

use std::{collections::BTreeMap, fs, net::SocketAddr, path::PathBuf, process::Command};

use roost_proto::Secret;
use roost_rig::{Process, Ran, Signal, run};

use super::{
    bridges::at,
    mosquitto::{self, client},
    *,
};

const ACL: &str = "\
topic read public/#

user mqtt.user
topic #
topic read $SYS/#
topic deny secret/#

user ana@home
topic read house/+/state
topic write house/ana/#

user admin
topic #

user shed
topic shed/#

pattern readwrite users/%u/#
pattern write tele/%c/#
pattern write $SYS/broker/connection/%c/state
";
/// Each with its options for `mosquitto_passwd`. Its password is `pw of NAME`.
const USERS: [(&str, &[&str]); 7] = [
    ("mqtt.user", &["-c"]),
    ("ana@home", &["-H", "sha512"]),
    ("admin", &[]),
    ("shed", &[]),
    ("DVES_USER", &[]),
    ("dves_user", &[]),
    ("Küche 1/\"2\"", &[]),
];
const TOPICS: [&str; 10] = [
    "house/ana/state",
    "house/bob/state",
    "house/ana/set",
    "secret/x",
    "public/x",
    "users/ana@home/x",
    "users/DVES_USER/x",
    "users/Küche 1/\"2\"/x",
    "tele/phone/x",
    "tele/other/x",
];

/// A lab whose broker has never run.
fn empty_lab() -> Lab {
    let mut lab = Lab::start();
    lab.broker.end(Signal::TERM);
    fs::remove_dir_all(lab.path("broker")).unwrap();
    lab
}

fn add_user(lab: &Lab, name: &str, password: &str, options: &[&str]) {
    run(Command::new("mosquitto_passwd")
        .args(options)
        .arg("-b")
        .arg(lab.path("passwd"))
        .args([name, password]))
    .ok();
}

fn import(lab: &Lab, options: &str) -> Ran {
    run(&mut lab.command(
        "roost-broker",
        &format!("--data broker import-mosquitto old.conf {options}"),
    ))
}

/// On the port that the import has written down.
fn start_roost(lab: &mut Lab) {
    lab.broker = Process::spawn(
        &mut lab.command("roost-broker", "--data broker --listen-tls off --web off"),
    );
    lab.broker.wait_for("listening:");
}

/// `None` if it is refused.
pub(super) fn log_in(
    broker: &Profile,
    login: Option<(&str, &str)>,
    client_id: &str,
) -> Option<Mqtt> {
    let mut client = Mqtt::open(broker);
    let login = login.map(|(name, password)| Login::new(name, password));
    client.send(&Packet::Connect(
        Connect {
            keep_alive: 60,
            ..hello(client_id)
        },
        None,
        login,
    ));
    matches!(client.receive(), Some(Packet::ConnAck(ack)) if ack.code == ConnectReturnCode::Success)
        .then_some(client)
}

fn somebody(address: SocketAddr) -> Profile {
    at(address, &"mqtt://nobody:x@localhost".parse().unwrap())
}

/// For each login and for none: where it may publish, and which retained messages it gets for `#`.
fn rights(address: SocketAddr) -> BTreeMap<Option<&'static str>, (Vec<&'static str>, Vec<String>)> {
    let connect = |name: Option<&str>| {
        let password = format!("pw of {}", name.unwrap_or_default());
        log_in(
            &somebody(address),
            name.map(|name| (name, &*password)),
            "phone",
        )
        .expect(&password)
    };
    let names = USERS.map(|(name, _)| Some(name)).into_iter().chain([None]);
    let rights_of = |name| {
        let mut client = connect(name);
        let is_taken = |topic: &&str| {
            client.publish(message(topic, "live")).reason != PubAckReason::NotAuthorized
        };
        let writes = TOPICS.into_iter().filter(is_taken).collect();
        client.subscribe_with(vec![Filter::new("#", QoS::AtMostOnce)], None);
        client.send_bytes(&[0xc0, 0]);
        let mut reads = Vec::new();
        while let Some(Packet::Publish(publish)) = client.receive() {
            reads.push(format!(
                "{} {}",
                text(&publish.topic),
                text(&publish.payload)
            ));
        }
        reads.sort();
        (name, (writes, reads))
    };
    names.map(rights_of).collect()
}

fn snapshot(lab: &Lab) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = lab
        .path("broker")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    entries
        .map(|path| (path.clone(), fs::read(path).unwrap()))
        .collect()
}

#[test]
#[ignore = "needs mosquitto"]
fn a_house_is_imported_and_its_clients_and_its_bridge_carry_on_with_the_same_rights() {
    let mut lab = empty_lab();
    for (name, options) in USERS {
        add_user(&lab, name, &format!("pw of {name}"), options);
    }
    lab.write("acl", ACL);
    lab.write(
        "conf.d/auth.conf",
        "allow_anonymous true\npassword_file passwd\nacl_file acl\nmax_inflight_messages 30\n",
    );
    lab.write("conf.d/ignored.txt", "nonsense");
    let mut old = mosquitto::start(
        &lab,
        "old",
        lab.plain,
        "include_dir conf.d\nlog_dest stderr",
    );
    let admin = ["-u", "admin", "-P", "pw of admin", "-q", "1"];
    for topic in TOPICS.into_iter().chain(["roost/x"]) {
        client(
            "mosquitto_pub",
            lab.plain,
            &[&admin[..], &["-r", "-t", topic, "-m", "kept"]].concat(),
        )
        .ok();
    }

    let shed = mosquitto::vacant();
    let _bridge = mosquitto::start(
        &lab,
        "shed",
        shed,
        &mosquitto::bridge(lab.plain, "shed", "pw of shed"),
    );
    old.wait_for("New bridge connected");
    let mut before = rights(lab.plain);
    assert_eq!(
        before[&Some("ana@home")].0,
        [
            "house/ana/state",
            "house/ana/set",
            "users/ana@home/x",
            "tele/phone/x"
        ]
    );

    let from = format!("--retained-from mqtt://admin:pw%20of%20admin@{}", lab.plain);
    import(&lab, &format!("{from} --dry-run"))
        .ok()
        .says("Would import")
        .says("7 logins");
    assert!(!lab.path("broker").exists());
    import(&lab, &from)
        .ok()
        .says("7 logins")
        .says("10 retained messages")
        .says("`roost/x`")
        .says("auth.conf:4: max_inflight_messages")
        .says("Next:");
    let rules = fs::read_to_string(lab.path("broker/rules.toml")).unwrap();
    import(&lab, &from).ok().says("nothing new for 7 logins");
    assert_eq!(
        fs::read_to_string(lab.path("broker/rules.toml")).unwrap(),
        rules
    );
    assert!(rules.starts_with(roost_acl::SHIPPED));

    old.end(Signal::TERM);
    start_roost(&mut lab);
    for (_, reads) in before.values_mut() {
        reads.retain(|read| read != "roost/x kept");
    }
    assert_eq!(rights(lab.plain), before);
    assert!(log_in(&somebody(lab.plain), Some(("ana@home", "wrong")), "a").is_none());
    assert!(log_in(&somebody(lab.plain), Some(("stranger", "x")), "a").is_none());
    lab.ctl("acl check").ok();
    lab.ctl("user list")
        .ok()
        .says("admin@mosquitto")
        .says("mqtt.user");

    let mut house = log_in(
        &somebody(lab.plain),
        Some(("mqtt.user", "pw of mqtt.user")),
        "ha",
    )
    .unwrap();
    house.subscribe("shed/#");
    Mqtt::connect(&somebody(shed)).put(message("shed/door", "open"));
    assert_eq!(house.take().payload, "open");
    lab.login("pi1", "agent");
    let mut old_admin = log_in(&somebody(lab.plain), Some(("admin", "pw of admin")), "a").unwrap();
    for topic in [
        "roost/cmd/pi1/ping/admin",
        "roost/fleet/users/admin",
        "homeassistant/device/roost/x/config",
    ] {
        assert_eq!(
            old_admin.publish(message(topic, "{}")).reason,
            PubAckReason::NotAuthorized
        );
    }
    let ack = old_admin.subscribe_with(vec![Filter::new("roost/cmd/#", QoS::AtMostOnce)], None);
    assert_eq!(ack.return_codes, [SubscribeReasonCode::NotAuthorized]);
}

#[test]
#[ignore = "needs mosquitto"]
fn a_house_without_logins_keeps_thousands_of_retained_messages_with_their_qos_and_properties() {
    let mut lab = empty_lab();
    let mut old = mosquitto::start(&lab, "old", lab.plain, "allow_anonymous true");
    let mut writer = Mqtt::connect(&somebody(lab.plain));
    for n in 0..5_000 {
        writer.send(&unanswered(retained(
            &format!("house/{n:04}"),
            n.to_string(),
        )));
    }
    writer.put(having(retained("lamp", "on"), |it| {
        it.content_type = Some("text/plain".into());
        it.message_expiry_interval = Some(3_600);
    }));
    import(&lab, &format!("--retained-from mqtt://{}", lab.plain))
        .ok()
        .says("5001 retained messages");
    old.end(Signal::TERM);
    start_roost(&mut lab);

    let mut tasmota = log_in(
        &somebody(lab.plain),
        Some(("DVES_USER", "DVES_PASS")),
        "DVES_AB12CD",
    )
    .unwrap();
    let mut camera = log_in(&somebody(lab.plain), Some(("admin", "admin")), "camera").unwrap();
    let ack = camera.publish(message("roost/fleet/users/admin", "{}"));
    assert_eq!(ack.reason, PubAckReason::NotAuthorized);
    tasmota.subscribe("lamp");
    let lamp = tasmota.take();
    let properties = lamp.properties.unwrap();
    assert_eq!(
        (lamp.qos, properties.content_type.as_deref()),
        (QoS::AtLeastOnce, Some("text/plain"))
    );
    assert!((3_000..=3_600).contains(&properties.message_expiry_interval.unwrap()));
    tasmota.subscribe("house/#");
    assert_eq!(rest(&mut tasmota, &somebody(lab.plain)), numbers(0..5_000));
}

#[test]
#[ignore = "needs mosquitto"]
fn a_second_import_brings_what_has_changed_in_mosquitto_and_keeps_what_has_changed_here() {
    let mut lab = Lab::start();
    let own = lab.login("nas", "agent");
    for (name, options) in [
        ("plug", &["-c"][..]),
        ("ha", &[]),
        ("lamp", &[]),
        ("nas", &[]),
        ("gone", &[]),
    ] {
        add_user(&lab, name, "first", options);
    }
    lab.write("acl", "pattern %u/#");
    lab.write(
        "old.conf",
        "listener 1883\npassword_file passwd\nacl_file acl",
    );
    import(&lab, "").exits(1).says("a Roost broker is running");
    lab.broker.end(Signal::TERM);
    import(&lab, "").ok().says("`nas` as `nas@mosquitto`");
    lab.start_broker();
    lab.ctl("user role ha homeassistant").ok();
    lab.ctl("user remove gone").ok();
    let chosen = lab.ctl("--json user passwd ha").ok().json().remove(0);
    lab.edit_rules(|rules| {
        rules.replace(r#"publish = ["lamp/#"]"#, r#"publish = ["lamp/#", "mine"]"#)
    });
    lab.broker.end(Signal::TERM);

    add_user(&lab, "plug", "second", &[]);
    lab.write("acl", "pattern %u/#\npattern write new");
    import(&lab, "")
        .ok()
        .says("role `mosquitto-lamp`: it has been edited here")
        .says("`gone`: it has been removed here");
    lab.start_broker();
    let connects = |name, password| log_in(&own, Some((name, password)), "a").is_some();
    assert!(connects("plug", "second") && connects("ha", chosen["password"].as_str().unwrap()));
    assert!(!connects("gone", "first"));
    assert!(connects("nas", "first") && connects("nas", &own.password.0));
    for allowed in [
        "plug publish new",
        "lamp publish mine",
        "ha subscribe roost/status/#",
        "nas subscribe roost/cmd/nas/#",
    ] {
        lab.ctl(&format!("acl explain {allowed}")).ok();
    }
}

#[test]
#[ignore = "needs mosquitto"]
fn a_second_import_brings_only_the_retained_messages_that_have_changed_in_mosquitto() {
    let mut lab = empty_lab();
    let address = mosquitto::vacant();
    let _old = mosquitto::start(&lab, "old", address, "allow_anonymous true");
    let mut there = Mqtt::connect(&somebody(address));
    for topic in ["house/1", "house/2", "house/3"] {
        there.put(retained(topic, "first"));
    }
    let from = format!("--retained-from mqtt://{address}");
    import(&lab, &from).ok();
    lab.start_broker();
    let lamp = lab.login("lamp", "device");
    let mut here = Mqtt::connect(&lamp);
    for (topic, state) in [("house/1", "trial"), ("house/2", "trial"), ("house/3", "")] {
        here.put(retained(topic, state));
    }
    lab.broker.end(Signal::TERM);
    there.put(retained("house/2", "second"));
    import(&lab, &from)
        .ok()
        .says("nothing new for 2 retained messages");
    lab.start_broker();
    assert_eq!(
        rest(&mut subscriber(&lamp, "house/#"), &lamp),
        ["trial", "second"]
    );
}

#[test]
#[ignore = "needs mosquitto"]
fn more_retained_messages_than_mosquitto_will_queue_are_all_copied_or_none() {
    let lab = empty_lab();
    let mut old = mosquitto::start(
        &lab,
        "old",
        lab.plain,
        "allow_anonymous true\nsys_interval 1",
    );
    let mut writer = Mqtt::connect(&somebody(lab.plain));
    for n in 0..10_000 {
        writer.send(&unanswered(retained(
            &format!("house/{n}"),
            vec![b'x'; 3_000],
        )));
    }
    writer.ping();
    let ran = import(
        &lab,
        &format!("--retained-from mqtt://{} --dry-run", lab.plain),
    );
    let is_whole = ran.stdout.contains("  10000 retained messages\n");
    assert!(
        is_whole || ran.stderr.contains("max_queued_messages 0"),
        "{ran:?}"
    );
    old.end(Signal::TERM);
}

#[test]
fn what_mosquitto_closes_is_closed_by_the_next_import() {
    let lab = empty_lab();
    let settings = |conf: &str| {
        lab.write("old.conf", conf);
        import(&lab, "").ok();
        let text = fs::read_to_string(lab.path("broker/broker.toml")).unwrap();
        let lines = text.lines().filter_map(|line| line.split('#').next());
        lines
            .map(str::trim)
            .filter(|line| !line.is_empty())
            .collect::<Vec<_>>()
            .join("; ")
    };
    let open = settings("listener 1883\nallow_anonymous true\nmax_keepalive 60");
    assert!(
        open.contains("anonymous_any_name = true") && open.contains("[limits]"),
        "{open}"
    );
    assert_eq!(
        settings("listener 1884\nlistener 8883\nrequire_certificate true"),
        r#"listen = "[::]:1884"; listen_tls = "[::]:8884""#
    );
    let file = lab.path("broker/broker.toml");
    fs::write(
        &file,
        fs::read_to_string(&file).unwrap().replace("1884", "1999"),
    )
    .unwrap();
    assert_eq!(settings("listener 1885"), r#"listen = "[::]:1999""#);
}

#[test]
fn where_the_client_id_is_the_name_no_client_gets_anothers_topics_by_its_id() {
    let mut lab = empty_lab();
    lab.write("data/passwd", format!("eve:{ARGON2}"));
    lab.write("config/acl", b"# K\xfcche\npattern dev/%c/#");
    lab.write(
        "config/mosquitto.conf",
        "listener 1883\nuse_username_as_clientid true\npassword_file /mosquitto/data/passwd\nacl_file acl",
    );
    run(&mut lab.command(
        "roost-broker",
        "--data broker import-mosquitto config/mosquitto.conf",
    ))
    .ok();
    lab.start_broker();
    let mut eve = log_in(&lab.admin(), Some(("eve", "password")), "bob").unwrap();
    eve.put(message("dev/eve/x", "mine"));
    assert_eq!(
        eve.publish(message("dev/bob/x", "")).reason,
        PubAckReason::NotAuthorized
    );
}

/// Of `password`, from the test vectors of argon2's reference implementation.
const ARGON2: &str =
    "$argon2id$v=19$m=65536,t=2,p=1$c29tZXNhbHQ$CTFhFdXPJO1aFaMaO6Mm5c8y7cJHAph8ArZWb2GRPPc";

#[test]
fn a_file_saved_on_windows_gives_its_logins_and_a_will_without_a_grant_keeps_nobody_out() {
    let mut lab = empty_lab();
    lab.write(
        "passwd",
        format!("\u{feff}# ours\r\nplug : {ARGON2} \r\nplain:hunter2\r\n"),
    );
    lab.write(
        "acl",
        "user plug\r\ntopic\treadwrite  cmnd/my plug/#\r\npattern write dev_%c/#\r\n",
    );
    lab.write(
        "old.conf",
        "listener 1883\r\npassword_file /mosquitto/config/passwd\r\nacl_file acl\r\n",
    );
    let said = import(&lab, "")
        .ok()
        .says("passwd:3: the password of `plain`")
        .says("acl:3: this grant");
    assert!(!said.stdout.contains("hunter2"));
    lab.start_broker();
    let plug = Profile {
        name: "plug".parse().unwrap(),
        password: Secret("password".into()),
        ..lab.admin()
    };
    let (mut client, ack) = Mqtt::try_connect(&plug, hello("plug"), will("tele/plug/LWT", 0));
    assert_eq!(ack.code, ConnectReturnCode::Success);
    client.put(message("cmnd/my plug/power", "on"));
    lab.ctl("acl denials").ok().says("publish tele/plug/LWT");
}

#[test]
fn an_import_that_fails_changes_nothing() {
    let mut lab = empty_lab();
    lab.write("passwd", format!("plug:{ARGON2}"));
    lab.write(
        "old.conf",
        "listener 1883\npassword_file passwd\nacl_file acl",
    );
    import(&lab, "")
        .exits(1)
        .says("old.conf:3")
        .says("there is no");
    lab.write("acl", "user plug\ntopic denny secret/#");
    import(&lab, "").exits(1).says("acl:2");
    lab.write("acl", "user plug\ntopic #");
    import(
        &lab,
        &format!("--retained-from mqtt://{}", mosquitto::vacant()),
    )
    .exits(1)
    .says("must be running");
    assert!(!lab.path("broker").exists());

    lab.start_broker();
    lab.broker.end(Signal::TERM).ok();
    // The last step fails, after the rules and the settings have been written.
    let store = rusqlite::Connection::open(lab.path("broker/broker.db")).unwrap();
    store
        .execute_batch(
            "CREATE TRIGGER full BEFORE INSERT ON login BEGIN SELECT raise(FAIL, 'no room'); END",
        )
        .unwrap();
    drop(store);
    let is_kept = |path: &PathBuf| {
        path.extension()
            .is_none_or(|it| it != "db-wal" && it != "db-shm")
    };
    let files = || {
        snapshot(&lab)
            .into_iter()
            .filter(|(path, _)| is_kept(path))
            .collect::<Vec<_>>()
    };
    import(&lab, "--dry-run").ok();
    let before = files();
    import(&lab, "")
        .exits(1)
        .says("nothing has been imported")
        .says("no room");
    assert!(files() == before);
}
