//! Reloading the rules, and removing a login.

use std::fs;

use roost_rig::Signal;

use super::*;

const READS_ALL: &str = r#"subscribe = ["house/#", "#;
const READS_LESS: &str = r#"subscribe = ["house/end", "house/open", "#;

/// A session of `lamp` with a message queued under each of two subscriptions.
fn with_a_queue() -> (Lab, Profile) {
    let (lab, lamp) = house_with("strict", "");
    ["house/secret", "house/open", END]
        .into_iter()
        .for_each(|filter| away(&lamp, "reader", filter));
    Mqtt::connect(&lamp).put_all([
        message("house/secret", "secret"),
        message("house/open", "open"),
    ]);
    (lab, lamp)
}

#[test]
fn a_removed_grant_takes_its_subscriptions_and_queued_messages_with_it_for_good() {
    let (mut lab, lamp) = with_a_queue();
    let mut reader = Mqtt::connect_with(&lamp, resume("reader"));
    assert_eq!(
        [reader.peek().payload, reader.peek().payload],
        ["secret", "open"]
    );
    reader.leave();
    Mqtt::connect(&lamp).put(message("house/secret", "never sent"));
    let [mut affected, mut unaffected] =
        ["house/secret", "house/open"].map(|filter| subscriber(&lamp, filter));

    lab.edit_rules(|rules| rules.replace(READS_ALL, READS_LESS));
    let farewell = affected.closed().unwrap();
    assert_eq!(farewell.reason_code, DisconnectReasonCode::NotAuthorized);
    assert!(
        farewell
            .properties
            .unwrap()
            .reason_string
            .unwrap()
            .contains("house/secret")
    );
    unaffected.ping();

    lab.edit_rules(|rules| rules.replace(READS_LESS, READS_ALL));
    lab.restart_broker(Signal::KILL);
    Mqtt::connect(&lamp).put(message("house/secret", "later"));
    assert_eq!(
        rest(&mut Mqtt::connect_with(&lamp, resume("reader")), &lamp),
        ["open"]
    );
}

#[test]
fn a_grant_that_was_removed_while_the_broker_was_down_is_revoked_at_its_start() {
    let (mut lab, lamp) = with_a_queue();
    lab.broker.end(Signal::KILL);
    let rules = fs::read_to_string(lab.path("broker/rules.toml")).unwrap();
    lab.write("broker/rules.toml", rules.replace(READS_ALL, READS_LESS));
    lab.start_broker();
    Mqtt::connect(&lamp).put(message("house/secret", "later"));
    assert_eq!(
        rest(&mut Mqtt::connect_with(&lamp, resume("reader")), &lamp),
        ["open"]
    );
}

#[test]
fn a_removed_publish_grant_stops_a_connected_client_and_its_wills() {
    let (mut lab, lamp) = house_with("strict", "");
    let other = lab.login("other", "device");
    let mut watcher = subscriber(&other, "house/#");
    let (mut connected, _) = Mqtt::try_connect(&lamp, hello("a"), will("house/now", 0));
    let (mut gone, _) = Mqtt::try_connect(&lamp, resume("b"), will("house/delayed", 3_600));
    gone.send_bytes(&[0xe0, 1, 4]);
    gone.closed();

    lab.edit_rules(|rules| rules.replace(r#"publish = ["house/#", "#, "publish = ["));
    assert_eq!(
        connected.publish(message("house/a", "")).reason,
        PubAckReason::NotAuthorized
    );
    for id in ["a", "b"] {
        Mqtt::connect_with(&lamp, hello(id)).leave();
    }
    assert_eq!(rest(&mut watcher, &other), [""; 0]);
}

#[test]
fn a_removed_login_loses_everything_and_a_new_one_of_its_name_inherits_nothing() {
    let (mut lab, lamp) = with_a_queue();
    let other = lab.login("other", "device");
    let mut watcher = subscriber(&other, "house/#");
    let (mut connected, _) = Mqtt::try_connect(&lamp, hello("a"), will("house/will", 0));
    lab.ctl("user remove lamp").ok();
    assert_eq!(connected.ended_with(), Some(0x87));
    assert_eq!(rest(&mut watcher, &other), [""; 0]);

    lab.restart_broker(Signal::KILL);
    let heir = lab.login("lamp", "strict");
    assert_eq!(
        Mqtt::try_connect(&lamp, hello("a"), None).1.code,
        ConnectReturnCode::BadUserNamePassword
    );
    let (mut reader, ack) = Mqtt::try_connect(&heir, resume("reader"), None);
    assert!(!ack.session_present);
    reader.subscribe(END);
    assert_eq!(rest(&mut reader, &other), [""; 0]);
}

#[test]
fn a_role_can_go_only_once_no_login_holds_it_and_at_a_start_its_logins_are_kept_out() {
    let (mut lab, lamp) = house_with("strict", "");
    let mut client = Mqtt::connect(&lamp);
    lab.write("broker/rules.toml", roost_acl::SHIPPED);
    lab.broker.signal(Signal::HUP);
    lab.broker
        .wait_for("the rules lack the role `strict`, which is held by lamp");
    client.put(message("house/a", ""));
    lab.restart_broker(Signal::TERM);
    assert_eq!(
        Mqtt::try_connect(&lamp, hello("a"), None).1.code,
        ConnectReturnCode::ServerUnavailable
    );
    lab.ctl("user remove lamp").ok();
    lab.edit_rules(|rules| format!("{rules}\n"));
}

#[test]
fn broken_or_missing_rules_leave_the_old_ones_in_force_and_stop_the_next_start() {
    let (mut lab, lamp) = with_a_queue();
    let good = fs::read_to_string(lab.path("broker/rules.toml")).unwrap();
    let typo = format!("{good}\n[roles.new]\npublsh = []");
    for (n, (rules, why)) in [
        (
            Some(&*typo),
            "unknown field `publsh`, expected one of `publish`",
        ),
        (Some(""), "roles"),
        (None, "is missing"),
    ]
    .into_iter()
    .enumerate()
    {
        match rules {
            Some(rules) => _ = lab.write("broker/rules.toml", rules),
            None => fs::remove_file(lab.path("broker/rules.toml")).unwrap(),
        }
        lab.broker.signal(Signal::HUP);
        let line = lab
            .broker
            .wait_for_nth("the old rules stay in force", n + 1);
        assert!(line.contains("rules.toml") && line.contains(why), "{line}");
        subscriber(&lamp, "house/#");
    }
    lab.broker.end(Signal::TERM);
    roost_rig::run(&mut lab.broker_command())
        .exits(1)
        .says("rules.toml is missing");
    lab.write(
        "broker/rules.toml",
        format!("\u{feff}{}", good.trim_end().replace('\n', " \r\n")),
    );
    lab.start_broker();
    assert_eq!(
        rest(&mut Mqtt::connect_with(&lamp, resume("reader")), &lamp),
        ["secret", "open"]
    );
}

#[test]
fn a_role_that_may_no_longer_keep_sessions_loses_them() {
    let (mut lab, lamp) = with_a_queue();
    let mut lasting = Mqtt::connect_with(&lamp, resume("lasting"));
    let mut passing = Mqtt::connect(&lamp);
    lab.edit_rules(|rules| rules.replace(STRICT, &STRICT.replace("persistent = true", "")));
    assert_eq!(lasting.ended_with(), Some(0x87));
    passing.ping();
    assert!(
        !Mqtt::try_connect(&lamp, resume("reader"), None)
            .1
            .session_present
    );
}

#[test]
fn unsent_commands_go_with_their_senders_login_or_grant() {
    let mut lab = Lab::start();
    let pi1 = lab.login("pi1", "agent");
    for (name, role) in [
        ("ana", "operator"),
        ("home", "homeassistant"),
        ("bo", "operator"),
    ] {
        Mqtt::connect(&lab.login(name, role))
            .put(message(&format!("roost/cmd/pi1/ping/{name}"), ""));
    }
    lab.ctl("user remove ana").ok();
    lab.edit_rules(|rules| rules.replace(r#""roost/cmd/+/ping/{id}","#, ""));
    let mut agent = Mqtt::connect_with(&pi1, resume("pi1"));
    let first_ping =
        std::iter::repeat_with(|| text(&agent.take().topic)).find(|topic| topic.contains("/ping/"));
    assert_eq!(first_ping.unwrap(), "roost/cmd/pi1/ping/bo");
}
