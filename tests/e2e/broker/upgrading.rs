//! A rules file from an earlier release.

use std::fs;

use roost_rig::Signal;

use super::*;

const RELEASED: &str = include_str!("../../../acl/released/0.1.0.toml");

fn started_with(rules: &str) -> Lab {
    let mut lab = Lab::start();
    lab.write("broker/rules.toml", rules);
    lab.restart_broker(Signal::TERM);
    lab
}

#[test]
fn an_unedited_one_is_replaced_and_kept_beside_the_new_one() {
    let lab = started_with(RELEASED);
    let read = |file| fs::read_to_string(lab.path(file)).unwrap();
    assert_eq!(read("broker/rules.toml"), roost_acl::SHIPPED);
    assert_eq!(read("broker/rules.toml.old"), RELEASED);
    lab.login("shed", "bridge");
}

#[test]
fn an_edited_one_stays_and_works_and_is_told_the_lines_that_it_lacks() {
    let edited = format!("{RELEASED}\n# mine\n");
    let lab = started_with(&edited);
    assert_eq!(
        fs::read_to_string(lab.path("broker/rules.toml")).unwrap(),
        edited
    );
    let lamp = lab.login("lamp", "device");
    subscriber(&lamp, "+/state");
    lab.ctl("acl reload").ok();
    let line = r#"add "$SYS/#" to roles.device.subscribe"#;
    lab.ctl("acl check").ok().says("[roles.bridge]").says(line);
    let ack =
        Mqtt::connect(&lamp).subscribe_with(vec![Filter::new("$SYS/#", QoS::AtMostOnce)], None);
    assert!(
        ack.properties.unwrap().user_properties[0]
            .1
            .starts_with(line)
    );
    let refusal = lab.ctl("user add shed --role bridge").exits(3).stderr;
    let lines = &refusal[refusal.find("[roles.bridge]").unwrap()..];
    lab.write("broker/rules.toml", edited + lines);
    lab.ctl("acl reload").ok();
    lab.login("shed", "bridge");
}
