//! A real Home Assistant core, started by `tests/home-assistant/start`.

use std::{
    io::{PipeWriter, Write},
    process::Command,
    sync::Once,
};

use roost_client::Profile;
use roost_rig::{
    Lab, Process, Proxy, Setup, Signal, eventually,
    mqtt::{Mqtt, Publish, message},
};
use serde_json::{Value, json};

use crate::dashboards::{GARAGE, Sensor, grant_buttons};

const START: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/home-assistant/start");
const ONLINE: &str = "binary_sensor.garage_online";
const LAST: &str = "sensor.garage_last_result";
const QUEUED: &str = "sensor.garage_queued_commands";

struct HomeAssistant {
    process: Process,
    calls: PipeWriter,
}

impl HomeAssistant {
    /// Returns when it has subscribed to everything, and says so.
    fn start(lab: &Lab, login: &Profile) -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| assert!(Command::new(START).status().unwrap().success()));
        let mut listener = Mqtt::connect(login);
        listener.subscribe("homeassistant/status");
        let (input, calls) = std::io::pipe().unwrap();
        let mut command = Command::new(START);
        command
            .arg(lab.path("home-assistant"))
            .env("ROOST_URL", login.url());
        let process = Process::spawn_with_input(&mut command, input.into());
        process.wait_for("states");
        assert_eq!(listener.take().payload, "online");
        Self { process, calls }
    }

    /// All that it has shown, oldest first.
    fn history(&self) -> Vec<Value> {
        self.process
            .stdout()
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect()
    }

    #[track_caller]
    fn wait_until(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let mut last = Value::Null;
        eventually(what, || {
            let shown = self.history().pop()?;
            if std::mem::replace(&mut last, shown.clone())["states"] != shown["states"] {
                println!("{} {}", shown["devices"], shown["states"]);
            }
            holds(&shown).then_some(shown)
        })
    }

    /// Gives the entity's attributes.
    #[track_caller]
    fn wait_for(&self, entity: &str, state: &str) -> Value {
        let what = format!("{entity} is {state}");
        self.wait_until(&what, |shown| shown["states"][entity] == state)["attributes"][entity]
            .take()
    }

    /// Waits until it has these devices and these buttons, and no entity of another device.
    #[track_caller]
    fn wait_for_only(&self, devices: &[&str], buttons: &[&str]) {
        self.wait_until(
            &format!("there are only {devices:?} and {buttons:?}"),
            |shown| {
                let mut entities = shown["states"].as_object().unwrap().keys();
                shown["devices"] == json!(devices)
                    && entities
                        .clone()
                        .filter_map(|id| id.strip_prefix("button."))
                        .eq(buttons.iter().copied())
                    && entities.all(|id| {
                        devices
                            .iter()
                            .any(|device| id.contains(&format!(".{device}_")))
                    })
            },
        );
    }

    fn press(&mut self, action: &str) {
        let button = format!("button.garage_{action}");
        self.wait_until("the button is there", |shown| {
            shown["states"][&button]
                .as_str()
                .is_some_and(|it| it != "unavailable")
        });
        writeln!(
            self.calls,
            "{}",
            json!(["button", "press", { "entity_id": button }])
        )
        .unwrap();
    }

    /// Stops it, and gives the lines of its log, which has warnings and worse.
    fn stop(self) -> Vec<String> {
        let Self { mut process, calls } = self;
        drop(calls);
        process.wait().ok().stderr.lines().map(Into::into).collect()
    }

    #[track_caller]
    fn stop_without_warnings(self) {
        assert_eq!(self.stop(), [""; 0]);
    }
}

#[test]
#[ignore = "needs Python 3.14"]
fn a_box_goes_on_and_off_with_its_measures_and_a_dead_one_is_never_lit() {
    let mut lab = Lab::start();
    let login = lab.login("ha", "homeassistant");
    let ha = HomeAssistant::start(&lab, &login);
    let mut garage = lab.agent("garage", GARAGE);
    let mut porch = Sensor::add(&lab, "porch");
    ha.wait_for(ONLINE, "on");
    ha.wait_for(QUEUED, "0");
    ha.wait_until("the measures are there", |shown| {
        let state = |name| {
            shown["states"][format!("sensor.garage_{name}")]
                .as_str()
                .unwrap_or_default()
        };
        ["load", "memory", "disk"]
            .iter()
            .all(|name| state(name).parse::<f64>().is_ok())
            && state(&"boot_time").parse::<jiff::Timestamp>().is_ok()
    });

    ha.wait_for("binary_sensor.porch_online", "off");
    let mut beat = |celsius: f64| {
        eventually("the temperature is shown", || {
            porch.beat(json!({ "temp_c": celsius }));
            (ha.history().pop()?["states"]["sensor.porch_temperature"]
                == json!(celsius.to_string()))
            .then_some(())
        });
        let odd = [
            r#"{"status":"up","temp_c":"warm"}"#,
            r#"{"status":"up","temp_c":true}"#,
            r#"{"status":"up"}"#,
        ];
        odd.into_iter()
            .chain(["", "up", "[1]", "null", r#"{"status":"lost"}"#])
            .for_each(|it| porch.send(it));
    };
    beat(20.5);
    beat(21.5);
    ha.wait_for("sensor.porch_temperature", "unavailable");

    garage.kill();
    ha.wait_for(ONLINE, "off");
    ha.wait_for("sensor.garage_load", "unavailable");
    garage.start();
    ha.wait_for(ONLINE, "on");
    ha.stop_without_warnings();
    assert!(
        lab.ctl("--json acl denials").ok().json().is_empty(),
        "the shipped role lacks a grant"
    );

    // Everything loses power, and the box does not come back.
    lab.broker.end(Signal::KILL);
    garage.kill();
    lab.start_broker();
    let ha = HomeAssistant::start(&lab, &login);
    ha.wait_for(ONLINE, "off");
    for shown in ha.history() {
        assert_ne!(shown["states"][ONLINE], "on");
        assert_eq!(
            shown["states"]["sensor.garage_load"]
                .as_str()
                .unwrap_or("unavailable"),
            "unavailable"
        );
    }
    ha.stop_without_warnings();
}

#[test]
#[ignore = "needs Python 3.14"]
fn a_box_that_dies_while_the_broker_is_away_is_off_when_the_broker_is_back() {
    let mut lab = Lab::start();
    let mut garage = lab.agent("garage", GARAGE);
    let ha = HomeAssistant::start(&lab, &lab.login("ha", "homeassistant"));
    ha.wait_for(ONLINE, "on");
    lab.broker.end(Signal::KILL);
    garage.kill();
    ha.wait_for(ONLINE, "unavailable");
    let before = ha.history().len();
    lab.start_broker();
    ha.wait_for(ONLINE, "off");
    assert!(
        ha.history()[before..]
            .iter()
            .all(|shown| shown["states"][ONLINE] != "on")
    );
}

#[test]
#[ignore = "needs Python 3.14"]
fn a_press_runs_once_or_shows_that_it_expired_or_was_refused() {
    let mut lab = Lab::with(Setup {
        config: "[limits]\nqueue_messages = 20",
        ..Setup::default()
    });
    grant_buttons(&mut lab);
    let mut garage = lab.agent("garage", GARAGE);
    let proxy = Proxy::to(lab.plain);
    let mut ha = HomeAssistant::start(&lab, &proxy.reroute(&lab.login("ha", "homeassistant")));
    ha.wait_for_only(&["garage"], &["garage_hurry", "garage_open", "garage_ping"]);
    ha.press("open");
    ha.wait_for(LAST, "open: ok");
    assert_eq!(garage.lines("opened").len(), 1);

    garage.stop();
    ha.wait_for(ONLINE, "off");
    ha.press("hurry");
    ha.wait_for(LAST, "hurry: expired");
    for queued in 1..=20 {
        ha.press("open");
        ha.wait_for(QUEUED, &queued.to_string());
    }
    ha.press("open");
    assert!(
        ha.wait_for(LAST, "open: refused")["reason"]
            .as_str()
            .unwrap()
            .contains("queue")
    );
    garage.start();
    ha.wait_for(QUEUED, "0");
    assert_eq!(garage.lines("opened").len(), 21);
    assert_eq!(ha.process.log(), "");

    // The broker gets a press, and Home Assistant loses the acknowledgement and sends it again.
    let (copied, copies) = std::sync::mpsc::channel();
    let mut presses = 0;
    let mut cut = false;
    proxy.judge(move |to_server, piece| {
        let is_press =
            to_server && String::from_utf8_lossy(piece).contains("roost/cmd/garage/open/ha");
        presses += u32::from(is_press);
        _ = (is_press && presses == 2).then(|| copied.send(()));
        (!to_server && presses == 1 && !std::mem::replace(&mut cut, true)).then_some((0, false))
    });
    ha.press("open");
    copies.recv_timeout(roost_rig::PATIENCE).unwrap();
    ha.press("ping");
    ha.wait_for(LAST, "ping: ok");
    lab.ctl("send garage wipe --wait 60s").ok();
    assert_eq!(garage.lines("opened").len(), 22);
}

#[test]
#[ignore = "needs Python 3.14"]
fn removed_boxes_and_actions_leave_no_ghosts_even_if_it_was_down() {
    let mut lab = Lab::start();
    grant_buttons(&mut lab);
    let mut garage = lab.agent("garage", GARAGE);
    let login = lab.login("ha", "homeassistant");
    let mut others = ["attic", "shed", "van"].map(|name| lab.agent(name, ""));
    let mut drop_actions = |actions: &[&str]| {
        garage.stop();
        let renamed = |config: String, action| {
            config.replace(&format!("actions.{action}"), &format!("actions.x{action}"))
        };
        garage.configure(&actions.iter().fold(GARAGE.into(), renamed));
        garage.start();
    };
    let ha = HomeAssistant::start(&lab, &login);
    let buttons = [
        "attic_ping",
        "garage_hurry",
        "garage_open",
        "garage_ping",
        "shed_ping",
        "van_ping",
    ];
    ha.wait_for_only(&["attic", "garage", "shed", "van"], &buttons);
    others.iter_mut().for_each(|agent| agent.stop());
    lab.ctl("user remove attic").ok();
    drop_actions(&["hurry"]);
    ha.wait_for_only(&["garage", "shed", "van"], &buttons[2..]);
    // A reload announces everything again, and the new box comes after that.
    lab.edit_rules(|rules| format!("{rules}\n"));
    Sensor::add(&lab, "yard");
    ha.wait_for("binary_sensor.yard_online", "off");
    ha.stop_without_warnings();

    drop_actions(&["hurry", "open"]);
    for name in ["shed", "van"] {
        lab.ctl(&format!("user remove {name}")).ok();
    }
    Sensor::add(&lab, "van");
    lab.restart_broker(Signal::TERM);
    let ha = HomeAssistant::start(&lab, &login);
    ha.wait_for_only(&["garage", "van", "yard"], &["garage_ping"]);
    ha.wait_until("the new van has nothing of the old one", |shown| {
        shown["states"]
            .as_object()
            .unwrap()
            .keys()
            .all(|id| !id.starts_with("sensor.van_"))
    });
    ha.wait_for(ONLINE, "on");
    ha.stop_without_warnings();
}

#[test]
#[ignore = "needs Python 3.14"]
fn a_gateways_sensor_shows_its_value_through_a_state_topic_with_leading_wildcards() {
    let lab = Lab::start();
    let ha = HomeAssistant::start(&lab, &lab.login("ha", "homeassistant"));
    let mut gateway = Mqtt::connect(&lab.login("gateway", "device"));
    let config = json!({
        "name": "Cellar", "unique_id": "A4C138", "state_topic": "+/+/BTtoMQTT/A4C138", "value_template": "{{ value_json.tempc }}",
    });
    for (topic, payload) in [
        ("homeassistant/sensor/A4C138/config", config),
        ("home/gateway/BTtoMQTT/A4C138", json!({ "tempc": 11.5 })),
    ] {
        gateway.publish(Publish {
            retain: true,
            ..message(topic, payload.to_string())
        });
    }
    ha.wait_for("sensor.cellar", "11.5");
    ha.stop_without_warnings();
    assert_eq!(lab.ctl("--json acl denials").ok().stdout, "");
}

#[test]
#[ignore = "needs Python 3.14"]
fn a_renamed_box_keeps_its_entities_and_they_follow_it() {
    let mut lab = Lab::start();
    grant_buttons(&mut lab);
    let mut garage = lab.agent("garage", GARAGE);
    let mut ha = HomeAssistant::start(&lab, &lab.login("ha", "homeassistant"));
    ha.wait_for(ONLINE, "on");
    lab.ctl("rename garage barn").ok();
    ha.wait_until("the device has its new name", |shown| {
        shown["devices"] == json!(["barn"])
    });
    ha.press("ping");
    ha.wait_for(LAST, "ping: ok");
    ha.wait_for(ONLINE, "on");
    garage.stop();
    ha.wait_for(ONLINE, "off");
    lab.ctl("user remove barn").ok();
    ha.wait_for_only(&[], &[]);
    ha.stop_without_warnings();
}

#[test]
#[ignore = "needs Python 3.14"]
fn a_boxes_own_values_and_its_problem_are_shown_with_no_warning() {
    let lab = Lab::start();
    let ha = HomeAssistant::start(&lab, &lab.login("ha", "homeassistant"));
    let age = lab.write("age", "3.5");
    let config = format!(
        "{GARAGE}[sensors.backup-age]\nrun = ['cat', {age:?}]\nevery = '1s'\nunit = 'h'\nabove = 26"
    );
    let _garage = lab.agent("garage", &config);
    assert_eq!(
        ha.wait_for("sensor.garage_backup_age", "3.5")["unit_of_measurement"],
        "h"
    );
    lab.write("age", "rubbish");
    ha.wait_for("sensor.garage_backup_age", "unknown");
    let problems = ha.wait_for("binary_sensor.garage_problem", "on");
    assert!(problems["problems"].is_array(), "{problems}");

    let mut porch = Sensor::add(&lab, "porch");
    eventually("its values are shown", || {
        porch.beat(json!({ "sensors": { "lux": 120, "door": { "value": "{{ 7 }}" } } }));
        let states = ha.history().pop()?["states"].take();
        (states["sensor.porch_lux"] == "120.0" && states["sensor.porch_door"] == "{{ 7 }}")
            .then_some(())
    });
    ha.wait_for("binary_sensor.porch_problem", "off");
    for odd in [
        json!([1]),
        json!({ "lux": true, "door": { "value": "x".repeat(999) } }),
        json!({ "lux": { "value": [] }, "door": [] }),
    ] {
        porch.beat(json!({ "sensors": odd }));
    }
    ha.wait_for("binary_sensor.porch_problem", "on");
    ha.stop_without_warnings();
}
