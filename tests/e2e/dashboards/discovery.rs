//! What the fleet service publishes for Home Assistant and other dashboards, read without them.

use std::{collections::BTreeMap, fs, path::Path, time::SystemTime};

use roost_client::Profile;
use roost_rig::{
    Lab, Signal, eventually,
    mqtt::{Mqtt, Packet, PingReq, message},
};
use serde_json::{Value, json};

use super::{GARAGE, Sensor, grant_buttons};

const CONFIG: &str = "homeassistant/device/roost/garage/config";

/// The retained messages under a filter, by topic.
fn retained(login: &Profile, filter: &str) -> BTreeMap<String, String> {
    let mut client = Mqtt::connect(login);
    client.subscribe(filter);
    client.send(&Packet::PingReq(PingReq));
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    std::iter::from_fn(|| {
        if let Packet::Publish(it) = client.receive()? {
            Some(it)
        } else {
            None
        }
    })
    .filter(|publish| publish.retain)
    .map(|publish| (text(&publish.topic), text(&publish.payload)))
    .collect()
}

#[track_caller]
pub(super) fn wait_for_retained(
    login: &Profile,
    topic: &str,
    wanted: impl Fn(&str) -> bool,
) -> String {
    eventually(&format!("{topic} is as expected"), || {
        retained(login, topic).remove(topic).filter(|it| wanted(it))
    })
}

fn components(config: impl AsRef<[u8]>) -> Value {
    serde_json::from_slice::<Value>(config.as_ref()).unwrap_or_default()["components"].take()
}

/// The keys of a config's entities, or of those that it removes.
fn keys(components: &Value, removed: bool) -> Vec<&str> {
    let entities = components.as_object().into_iter().flatten();
    entities
        .filter(|(_, config)| config["unique_id"].is_null() == removed)
        .map(|(key, _)| &**key)
        .collect()
}

#[test]
fn there_is_a_button_for_each_granted_action_without_required_arguments_and_for_no_other() {
    let mut lab = Lab::start();
    let _garage = lab.agent("garage", GARAGE);
    let ha = lab.login("ha", "homeassistant");
    let wait_for_buttons = |wanted: &[&str]| {
        components(wait_for_retained(&ha, CONFIG, |config| {
            keys(&components(config), false)
                .iter()
                .filter_map(|key| key.strip_prefix("run_"))
                .eq(wanted.iter().copied())
        }))
    };
    wait_for_buttons(&["ping"]);
    grant_buttons(&mut lab);
    let granted = wait_for_buttons(&["hurry", "open", "ping"]);
    let open = &granted["run_open"];
    let hurry = &granted["run_hurry"];
    assert_eq!(
        (&open["command_topic"], &open["qos"]),
        (&json!("roost/cmd/garage/open/ha"), &json!(1))
    );
    assert_eq!(
        [open, hurry].map(|button| button["message_expiry_interval"].clone()),
        [86_400, 1]
    );
    assert!(!open.to_string().contains("availability"));
    assert_eq!(granted["online"]["off_delay"], 3);
    for key in [
        "load1",
        "mem_used_pct",
        "disk_used_pct",
        "boot",
        "queued",
        "last",
    ] {
        assert_eq!(granted[key]["platform"], "sensor", "{key}");
    }

    lab.edit_rules(|_| roost_acl::SHIPPED.into());
    assert_eq!(
        wait_for_buttons(&["ping"])["run_open"],
        json!({ "platform": "button" })
    );
}

#[test]
fn a_sensor_has_only_the_entities_that_it_measures_and_on_is_never_retained() {
    let lab = Lab::start();
    let mut garage = Sensor::add(&lab, "garage");
    let ha = lab.login("ha", "homeassistant");
    let online = "roost/status/garage/online";
    wait_for_retained(&ha, online, |state| state == "OFF");
    let mut listener = Mqtt::connect(&ha);
    listener.subscribe(online);
    garage.beat(json!({ "temp_c": 20, "problem": "{{ 1 }}", "version": "{{ 1 }}" }));
    eventually("it is on", || {
        (listener.take().payload == "ON").then_some(())
    });
    let config = wait_for_retained(&ha, CONFIG, |config| {
        keys(&components(config), false) == ["online", "problem", "temp_c"]
    });
    assert!(!config.contains("{{ 1 }}"));
    assert_eq!(retained(&ha, online), [].into());

    garage.beat(json!({ "interval_s": 0.1 }));
    wait_for_retained(&ha, online, |state| state == "OFF");
}

#[test]
fn the_queue_and_the_last_result_follow_refused_queued_and_expired_presses() {
    let mut lab = Lab::start();
    grant_buttons(&mut lab);
    let mut garage = lab.agent("garage", GARAGE);
    let ha = lab.login("ha", "homeassistant");
    garage.stop();
    lab.wait_until("garage", "down");
    let press = |action: &str| {
        Mqtt::connect(&ha).publish(message(
            &format!("roost/cmd/garage/{action}/ha"),
            format!(r#"{{"id":"{action}"}}"#),
        ))
    };
    let wait_for_last = |action: &str, status: &str| {
        wait_for_retained(&ha, "roost/status/garage/last", |last| {
            let last: Value = serde_json::from_str(last).unwrap();
            last["action"] == action && last["status"] == status
        })
    };
    press("wipe");
    assert!(wait_for_last("wipe", "refused").contains("no publish grant"));
    press("hurry");
    wait_for_last("hurry", "expired");
    press("open");
    wait_for_retained(&ha, "roost/status/garage/queued", |queued| queued == "1");
    garage.start();
    wait_for_last("open", "ok");
    wait_for_retained(&ha, "roost/status/garage/queued", |queued| queued == "0");
}

#[test]
fn a_removed_box_is_cleared_and_shown_and_removed_again_when_home_assistant_starts() {
    let mut lab = Lab::start();
    let mut garage = lab.agent("garage", GARAGE);
    let ha = lab.login("ha", "homeassistant");
    lab.ctl("send garage ping --wait 60s").ok();
    garage.stop();
    wait_for_retained(&ha, "roost/status/garage/last", |_| true);
    let had = components(wait_for_retained(&ha, CONFIG, |config| {
        config.contains("run_ping")
    }));
    lab.ctl("user remove garage").ok();
    eventually("all is cleared", || {
        (retained(&ha, CONFIG).is_empty() && retained(&ha, "roost/status/#").is_empty())
            .then_some(())
    });

    lab.restart_broker(Signal::TERM);
    lab.ctl("agents").ok();
    let mut listener = Mqtt::connect(&ha);
    listener.subscribe(CONFIG);
    Mqtt::connect(&ha).publish(message("homeassistant/status", "online"));
    let mut configs =
        std::iter::repeat_with(|| listener.take().payload).filter(|config| !config.is_empty());
    for removed in [false, true] {
        assert_eq!(
            keys(&components(configs.next().unwrap()), removed),
            keys(&had, false)
        );
    }
    assert_eq!(retained(&ha, CONFIG), [].into());
}

/// The size and time of each file. A `-shm` file is shared memory, which readers change too.
fn files(dirs: &[&Path]) -> BTreeMap<String, (u64, SystemTime)> {
    let entries = dirs
        .iter()
        .flat_map(|dir| fs::read_dir(dir).unwrap().flatten());
    entries
        .filter_map(|entry| Some((entry.path().display().to_string(), entry.metadata().ok()?)))
        .filter(|(path, _)| !path.ends_with("-shm"))
        .map(|(path, file)| (path, (file.len(), file.modified().unwrap())))
        .collect()
}

#[test]
fn an_idle_fleet_writes_nothing_to_disk_for_a_heartbeat() {
    let lab = Lab::start();
    let garage = lab.agent("garage", GARAGE);
    let mut listener = Mqtt::connect(&lab.login("ha", "homeassistant"));
    listener.subscribe("roost/status/garage/online");
    let broker = lab.path("broker");
    let mut beat = || while listener.take().payload != "ON" {};
    // The start is written for a while. If heartbeats were too, no five in a row would leave the files alone.
    eventually("five heartbeats have changed no file", || {
        let before = files(&[&broker, &garage.dir]);
        assert!(
            before.keys().filter(|path| path.ends_with(".db")).count() >= 3,
            "{before:?}"
        );
        (0..5)
            .map(|_| beat())
            .all(|()| files(&[&broker, &garage.dir]) == before)
            .then_some(())
    });
}
