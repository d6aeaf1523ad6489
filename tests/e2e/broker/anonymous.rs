//! Clients without a login, and logins that fail.

use roost_rig::{Signal, run};

use super::{import::log_in, *};

fn lab_with(config: &str) -> Lab {
    Lab::with(Setup {
        roles: "[roles.guest]\nsubscribe = ['house/#']\nwhen_full = 'drop-oldest'",
        config,
    })
}

#[test]
fn with_a_role_for_them_clients_without_a_login_get_just_that_and_a_wrong_password_gets_nothing() {
    let mut lab = lab_with("anonymous = 'device'");
    let lamp = lab.login("lamp", "device");
    let mut nobody = log_in(&lamp, None, "a").unwrap();
    nobody.subscribe("house/#");
    log_in(&lamp, Some(("", "")), "b")
        .unwrap()
        .put(message("house/door", "open"));
    assert_eq!(nobody.take().payload, "open");
    assert_eq!(
        nobody
            .publish(message("roost/fleet/users/admin", "{}"))
            .reason,
        PubAckReason::NotAuthorized
    );
    lab.ctl("clients").ok().says("<anonymous>");
    lab.ctl("user remove <anonymous>").exits(3);
    for name in ["lamp", "DVES_USER", "<anonymous>"] {
        assert!(
            log_in(&lamp, Some((name, "wrong")), "c").is_none(),
            "{name}"
        );
    }

    lab.write(
        "broker/broker.toml",
        "anonymous = 'device'\nanonymous_any_name = true",
    );
    lab.restart_broker(Signal::TERM);
    assert!(log_in(&lamp, Some(("DVES_USER", "DVES_PASS")), "c").is_some());
    assert!(log_in(&lamp, Some(("lamp", "wrong")), "c").is_none());
    lab.write("broker/broker.toml", "");
    lab.restart_broker(Signal::TERM);
    assert!(log_in(&lamp, None, "a").is_none());
}

#[test]
fn their_role_can_never_reach_into_roost() {
    let mut lab = lab_with("anonymous = 'guest'");
    let rules = std::fs::read_to_string(lab.path("broker/rules.toml")).unwrap();
    lab.write(
        "broker/rules.toml",
        rules.replace("['house/#']", "['+/status/#']"),
    );
    lab.ctl("acl reload")
        .exits(3)
        .says("the old rules stay")
        .says("reaches into roost/");
    lab.broker.end(Signal::TERM);
    for role in ["guest", "homeassistant", "dashboard", "admin"] {
        lab.write("broker/broker.toml", format!("anonymous = '{role}'"));
        run(&mut lab.broker_command())
            .exits(1)
            .says("reaches into roost/");
        run(&mut lab.command("roost-broker", "--data broker check")).exits(1);
    }
}

#[test]
fn a_failed_login_is_among_the_denials_with_its_address_but_never_with_a_name_that_is_no_login() {
    let (lab, lamp) = house();
    for login in [
        Some(("lamp", "wrong")),
        Some(("lamp", "worse")),
        Some(("hunter2", "")),
        None,
    ] {
        assert!(log_in(&lamp, login, "shelly-1").is_none());
    }
    let denials = lab.ctl("--json acl denials").ok().json();
    let logins: Vec<_> = denials.iter().map(|it| it["login"].as_str()).collect();
    assert_eq!(logins, [Some("<anonymous>"), None, Some("lamp")]);
    assert_eq!(denials[2]["count"], 2);
    let listed = lab
        .ctl("acl denials")
        .ok()
        .says("lamp (device): connect from 127.")
        .says("shelly-1");
    assert!(!listed.stdout.contains("hunter2"));

    // A program that does not ask for them gets only entries with a login and a role.
    let mut admin = subscriber(&lab.admin(), "roost/reply/admin/fleet/#");
    let properties = PublishProperties {
        response_topic: Some("roost/reply/admin/fleet/1".into()),
        ..Default::default()
    };
    Mqtt::connect(&lab.admin()).publish(Publish {
        properties: Some(properties),
        ..message("roost/fleet/denials/admin", "{}")
    });
    assert_eq!(admin.take().payload, r#"{"ok":[]}"#);

    log_in(&lamp, Some(("lamp", &lamp.password.0)), "shelly-1").unwrap();
    assert_eq!(lab.ctl("--json acl denials").ok().json().len(), 0);
}
