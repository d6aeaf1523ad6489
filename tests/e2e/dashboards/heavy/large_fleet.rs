//! The status page of a large fleet.

use std::time::Instant;

use roost_client::Profile;
use roost_proto::{Secret, SecretHash};
use roost_rig::{
    Lab,
    mqtt::{Mqtt, message},
};
use serde_json::json;

use crate::dashboards::{Sensor, browser::Browser};

const BOXES: usize = 10_000;

#[test]
#[ignore = "needs chromium"]
fn a_page_with_ten_thousand_boxes_counts_all_and_finds_any() {
    let lab = Lab::start();
    let admin = lab.admin();
    let password = Secret(roost_proto::random_id());
    let mut client = Mqtt::connect(&admin);
    let hash = SecretHash::of_generated(password.0.as_bytes());
    let names = || (0..BOXES).map(|n| format!("box{n:04}"));
    client.subscribe("roost/reply/admin/#");
    for name in names() {
        let add = json!({ "name": name, "role": "sensor", "hash": hash });
        client.publish(message("roost/fleet/user-add/admin", add.to_string()));
        assert_eq!(client.take().payload, r#"{"ok":null}"#);
    }
    let mut browser = Browser::open(lab.web);
    browser.log_in(&admin);
    browser.wait_for("$('#counts').textContent", format!("0 of {BOXES} up"));
    for name in names().skip(1) {
        let login = Profile {
            name: name.parse().unwrap(),
            password: password.clone(),
            ..admin.clone()
        };
        let mut sensor = Sensor {
            client: Mqtt::connect(&login),
            topic: format!("roost/control/heartbeat/{name}"),
        };
        sensor.beat(
            json!({ "load1": 0.25, "mem_used_pct": 31.0, "disk_used_pct": 12.0, "temp_c": 48.2 }),
        );
    }
    let counts = format!("{} of {BOXES} up", BOXES - 1);
    browser.wait_for("$('#counts').textContent", &*counts);

    let reloaded = Instant::now();
    browser.eval("window.old = true; location.reload()");
    browser.wait_for("!window.old && $('#counts').textContent", counts);
    println!("the page loaded in {:?}", reloaded.elapsed());
    assert_eq!(browser.eval("$$('#tiles li').length"), 300);
    assert_eq!(
        browser.eval("$('#more').click(); $$('#tiles li').length"),
        600
    );
    let search = "$('#search').value = '9999'; $('#search').dispatchEvent(new Event('input', { bubbles: true }))";
    assert_eq!(
        browser.eval(&format!(
            "{search}; $$('#tiles h3').map(it => it.textContent)"
        )),
        json!(["box9999"])
    );
}
