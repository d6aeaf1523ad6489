//! What the rules refuse, and how `ctl acl` explains it.

use serde_json::json;

use super::*;

#[test]
fn a_subscription_outside_the_grants_is_refused_alone_and_logged() {
    let (lab, lamp) = house();
    let filters = [
        "house/#",
        "roost/#",
        "$other/#",
        "$share/g/house/#",
        "$share/g/roost/cmd/#",
        "roost/+/x",
    ];
    let ack = Mqtt::connect(&lamp).subscribe_with(
        filters.map(|it| Filter::new(it, QoS::AtMostOnce)).into(),
        None,
    );
    let yes = SubscribeReasonCode::Success(QoS::AtMostOnce);
    let no = SubscribeReasonCode::NotAuthorized;
    assert_eq!(ack.return_codes, [yes, no, no, yes, no, no]);
    lab.broker
        .wait_for("denied login `lamp`: role `device` has no subscribe grant for roost/cmd/#");

    let (mut old, _) = Mqtt::connect_v4(&lamp, v4::Connect::new("old"));
    old.send_v4(&v4::Packet::Subscribe(v4::Subscribe {
        pkid: 1,
        ..v4::Subscribe::new("roost/#", rumqttc::QoS::AtMostOnce)
    }));
    assert_eq!(old.frame().unwrap()[..], [0x90, 3, 0, 1, 0x80]);
}

#[test]
fn a_will_outside_the_grants_is_refused_by_name_and_logged() {
    let (lab, lamp) = house();
    let mut first = Mqtt::connect_with(&lamp, hello("a"));
    let (_, ack) = Mqtt::try_connect(&lamp, hello("a"), will("roost/control/heartbeat/pi1", 0));
    assert_eq!(ack.code, ConnectReturnCode::NotAuthorized);
    assert!(
        ack.properties
            .unwrap()
            .reason_string
            .unwrap()
            .contains("roost/control/heartbeat/pi1")
    );
    lab.broker
        .wait_for("no publish grant for roost/control/heartbeat/pi1");
    first.ping();
}

#[test]
fn a_refused_publish_is_told_the_cause_and_the_line_to_add() {
    let (_lab, porch) = house_with("sensor", "");
    let mut client = Mqtt::connect(&porch);
    let told = client
        .publish(retained("roost/telemetry/lamp/t", "1"))
        .properties
        .unwrap();
    assert_eq!(
        told.reason_string.unwrap(),
        "role `sensor` has no retain grant for roost/telemetry/lamp/t"
    );
    let hint = r#"add "roost/telemetry/{id}/t" to roles.sensor.retain, then reload the broker"#;
    assert_eq!(told.user_properties, [("hint".into(), hint.into())]);

    client.send(&Packet::Publish(Publish {
        qos: QoS::ExactlyOnce,
        pkid: 5,
        ..message("house/a", "")
    }));
    assert!(
        matches!(client.receive(), Some(Packet::PubRec(it)) if it.reason == PubRecReason::NotAuthorized)
    );
}

#[test]
fn a_refusal_that_mqtt_cannot_carry_disconnects_or_is_only_logged_as_the_role_says() {
    let (lab, lamp) = house();
    let strict = lab.login("picky", "strict");
    let mut observer = subscriber(&lab.login("eye", "observer"), END);
    observer.subscribe("roost/x");
    for (login, stays) in [(&lamp, true), (&strict, false)] {
        let mut client = Mqtt::connect(login);
        client.send(&unanswered(message("roost/x", "v5")));
        if stays {
            client.ping()
        } else {
            assert_eq!(client.ended_with(), Some(0x87))
        }

        let (mut old, _) = Mqtt::connect_v4(login, v4::Connect::new("old"));
        let publish = v4::Publish::new("roost/x", rumqttc::QoS::AtLeastOnce, "3.1.1");
        old.send_v4(&v4::Packet::Publish(v4::Publish { pkid: 1, ..publish }));
        assert_eq!(
            old.receive_v4(),
            stays.then(|| v4::Packet::PubAck(v4::PubAck::new(1)))
        );
        lab.broker
            .wait_for(&format!("denied login `{}`", login.name));
    }
    assert_eq!(rest(&mut observer, &lamp), [""; 0]);
}

#[test]
fn no_shipped_role_can_speak_as_another_login() {
    let lab = Lab::start();
    lab.login("pi1", "agent");
    // Nobody can be given the fleet service's role. `ctl acl check` vouches for that one.
    lab.ctl("user add me --role fleet")
        .says("for the fleet service alone");
    for role in roost_acl::Rules::shipped()
        .roles()
        .filter(|role| role.name != "fleet")
    {
        let login = lab.login(&format!("my-{}", role.name), &role.name);
        let mut client = Mqtt::connect(&login);
        for topic in [
            "roost/control/heartbeat/pi1",
            "roost/telemetry/pi1/t",
            "roost/cmd/pi1/ping/ana",
            "roost/reply/ana/pi1",
            "roost/reply/ana/fleet",
            &format!("roost/reply/{}/pi1", login.name),
            "roost/fleet/jobs/ana",
            "roost/control/clock",
            "roost/status/pi1",
            "roost/dropped/expired/pi1/ping/ana",
        ] {
            assert_eq!(
                client.publish(message(topic, "{}")).reason,
                PubAckReason::NotAuthorized,
                "{} {topic}",
                role.name
            );
            let (_, ack) = Mqtt::try_connect(&login, hello("will"), will(topic, 0));
            assert_eq!(
                ack.code,
                ConnectReturnCode::NotAuthorized,
                "{} {topic}",
                role.name
            );
        }
    }
}

#[test]
fn denials_are_listed_with_their_count_and_fix_logged_once_and_forgotten_when_granted() {
    let (mut lab, lamp) = house();
    let mut client = Mqtt::connect(&lamp);
    (0..500).for_each(|_| client.send(&unanswered(message("roost/telemetry/lamp/t", ""))));
    client.ping();
    let fix = r#"add "roost/telemetry/{id}/t" to roles.device.publish"#;
    let listed = lab.ctl("--json acl denials").ok().json();
    assert_eq!(listed.len(), 1);
    assert_eq!(
        ["login", "count", "fix"].map(|key| listed[0][key].clone()),
        [json!("lamp"), json!(500), json!(fix)]
    );
    lab.ctl("acl denials")
        .ok()
        .says("lamp (device): publish roost/telemetry/lamp/t, 500 times")
        .says(fix);
    assert_eq!(lab.broker.log().matches("denied login").count(), 1);

    lab.edit_rules(|rules| {
        rules.replace(
            "[roles.device]\npublish = [",
            "[roles.device]\npublish = [\"roost/telemetry/{id}/t\", ",
        )
    });
    client.put(message("roost/telemetry/lamp/t", ""));
    assert_eq!(lab.ctl("--json acl denials").ok().stdout, "");
}

#[test]
fn denials_on_ever_new_topics_flood_neither_the_log_nor_the_list() {
    let (lab, lamp) = house();
    let mut client = Mqtt::connect(&lamp);
    (0..5_000).for_each(|n| client.send(&unanswered(message(&format!("roost/{n}"), ""))));
    client.ping();
    assert!(lab.broker.log().matches("denied login").count() < 500);
    let listed = lab.ctl("--json acl denials").ok().json();
    assert!(listed.len() <= 1_000 && listed[0]["topic"] == "roost/4999");
}

#[test]
fn explain_names_the_grant_or_the_line_that_is_missing() {
    let (lab, _) = house_with("operator", "");
    lab.ctl("acl explain lamp publish roost/cmd/pi1/reboot/lamp")
        .ok()
        .says(r#"allowed by "roost/cmd/+/+/{id}" in roles.operator.publish"#);
    lab.ctl("acl explain lamp publish roost/cmd/pi1/reboot/ana")
        .exits(3)
        .says("role `operator` has no publish grant");
    lab.ctl("acl explain device subscribe roost/cmd/#")
        .exits(3)
        .says("it lies in roost/#");
    lab.ctl("acl explain dashboard subscribe $share/g/roost/status/#")
        .ok();
    lab.ctl("acl explain nobody publish a").exits(2);
    let offline =
        "acl explain porch retain roost/telemetry/porch/t --role sensor --rules broker/rules.toml";
    roost_rig::run(&mut lab.command("ctl", offline))
        .exits(3)
        .says(r#"add "roost/telemetry/{id}/t" to roles.sensor.retain"#);
}

#[test]
fn check_finds_the_shipped_rules_clean_and_the_broker_logs_what_it_finds_in_others() {
    let mut lab = Lab::start();
    lab.ctl("acl check").ok().says("no problems");
    assert!(!lab.broker.log().contains("WARN"), "{}", lab.broker.log());
    lab.edit_rules(|rules| {
        rules.replacen(r#""roost/control/heartbeat/{id}", "#, "", 1)
            + "[roles.sloppy]\npublish = ['roost/#', 'roost/a']\nsubscribe = ['house/#']"
    });
    let on_reload = lab.broker.log();
    lab.restart_broker(roost_rig::Signal::TERM);
    let in_file = roost_rig::run(&mut lab.command("ctl", "acl check broker/rules.toml"))
        .exits(1)
        .stdout;
    for said in [
        on_reload,
        lab.broker.log(),
        in_file,
        lab.ctl("acl check").exits(1).stdout,
    ] {
        for finding in [
            "role `agent` has no publish grant for roost/control/heartbeat/{id}",
            "role `sloppy` can speak as another login",
            "role `sloppy` has a pointless publish grant",
            "role `sloppy` can block others",
        ] {
            assert!(said.contains(finding), "no {finding:?} in {said}");
        }
    }
}

/// Follows the fix of the newest denial, as its reader would, and reloads.
fn follow_the_fix(lab: &mut Lab) {
    let denial = lab.ctl("--json acl denials").ok().json().remove(0);
    let mut rules: toml::Table = std::fs::read_to_string(lab.path("broker/rules.toml"))
        .unwrap()
        .parse()
        .unwrap();
    for change in denial["fix"].as_str().unwrap().split(", and ") {
        let (grant, key) = change
            .strip_prefix("add ")
            .unwrap()
            .rsplit_once(" to roles.strict.")
            .unwrap();
        rules["roles"]["strict"][key]
            .as_array_mut()
            .unwrap()
            .push(grant.parse().unwrap());
    }
    lab.edit_rules(|_| rules.to_string());
}

#[test]
fn the_fix_for_a_denial_loads_and_allows_that_attempt() {
    let (mut lab, lamp) = house_with("strict", "");
    let long = format!("z2m/{}", "x".repeat(300));
    for publish in [
        message("z2m/Küche ❤️/x", ""),
        message("z2m/{name}/x", ""),
        message(&long, ""),
        retained("z2m/kept", "on"),
    ] {
        assert_eq!(
            Mqtt::connect(&lamp).publish(publish.clone()).reason,
            PubAckReason::NotAuthorized
        );
        follow_the_fix(&mut lab);
        Mqtt::connect(&lamp).put(publish);
    }
}

#[test]
fn no_fix_opens_roost_to_a_device_and_the_check_names_a_role_that_reads_commands() {
    let (lab, lamp) = house();
    Mqtt::connect(&lamp).subscribe_with(vec![Filter::new("roost/#", QoS::AtMostOnce)], None);
    let fix = lab.ctl("--json acl denials").ok().json()[0]["fix"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(
        !fix.contains("roles.device") && fix.contains("`observer`"),
        "{fix}"
    );
    lab.write(
        "open.toml",
        roost_acl::SHIPPED.replace(
            r##"subscribe = [{ topic = "#", except = ["roost/#"] },"##,
            r##"subscribe = ["#","##,
        ),
    );
    lab.ctl("acl check open.toml")
        .exits(1)
        .says("role `device` can listen in");
}
