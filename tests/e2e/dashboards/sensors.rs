//! Values from a box, in `ctl`, in the metrics and for Home Assistant.

use std::{collections::BTreeMap, fs, path::PathBuf, time::SystemTime};

use roost_rig::{Agent, Signal, eventually, let_pass};

use super::{discovery::wait_for_retained, http::get, *};

#[track_caller]
fn wait_for(lab: &Lab, sensor: &str, holds: impl Fn(&Value) -> bool) -> Value {
    eventually(&format!("{sensor} is as expected"), || {
        let lines = lab.ctl("--json sensors").ok().json();
        lines
            .into_iter()
            .find(|line| line["sensor"] == sensor && holds(line))
    })
}

#[track_caller]
fn wait_for_state(lab: &Lab, sensor: &str, state: &str) -> Value {
    wait_for(lab, sensor, |line| {
        line["state"] == state && line["reason"] != "it has not been measured yet"
    })
}

/// Its log, and when each of its files last changed. The kernel's count of written bytes includes a sensor's access times.
fn traces_on_disk(agent: &mut Agent) -> (String, BTreeMap<PathBuf, SystemTime>) {
    let files = fs::read_dir(&agent.dir).unwrap().map(Result::unwrap);
    let changed = files.map(|file| (file.path(), file.metadata().unwrap().modified().unwrap()));
    (agent.process().log(), changed.collect())
}

#[test]
fn a_programs_value_shows_everywhere_with_its_unit_and_past_its_limit_is_a_problem() {
    let lab = Lab::start();
    let age = lab.write("age", "3.5\n");
    let config = format!(
        "heartbeat = '1s'\ndisks = ['/']\n[sensors.backup_age]\nrun = ['cat', {age:?}]\nevery = '1s'\nunit = 'h'\nabove = 26"
    );
    let mut pi1 = lab.agent("pi1", &config);
    let ha = lab.login("ha", "homeassistant");
    let line = wait_for_state(&lab, "backup_age", "ok");
    assert_eq!(
        line,
        json!({ "agent": "pi1", "sensor": "backup_age", "value": 3.5, "unit": "h", "state": "ok" })
    );
    for sensor in ["cpu", "disk_root"] {
        wait_for(&lab, sensor, |it| {
            it["unit"] == "%" && (0.0..=100.0).contains(&it["value"].as_f64().unwrap())
        });
    }
    assert!(
        get(&lab, "/metrics", Some(&ha))
            .contains("roost_sensor_value{box=\"pi1\",sensor=\"backup_age\",unit=\"h\"} 3.5\n")
    );
    wait_for_retained(&ha, "homeassistant/device/roost/pi1/config", |config| {
        serde_json::from_str::<Value>(config).unwrap()["components"]["value_backup_age"]["unit_of_measurement"]
            == "h"
    });

    // Until then it still notes that it has answered `info`.
    let_pass(3);
    let written = traces_on_disk(&mut pi1);
    lab.write("age", "27\n");
    wait_for_retained(&ha, "roost/status/pi1/problem", |it| {
        it.contains("backup_age: critical")
    });
    lab.ctl("agents").ok().says("backup_age: critical");
    lab.ctl("sensors pi1").ok().says("it is above 26");
    assert_eq!(traces_on_disk(&mut pi1), written);
    fs::remove_file(age).unwrap();
    let gone = wait_for_state(&lab, "backup_age", "unknown");
    assert!(gone["value"].is_null() && gone["reason"].as_str().unwrap().contains("exit code 1"));
    assert!(
        !get(&lab, "/metrics", Some(&ha))
            .contains("roost_sensor_value{box=\"pi1\",sensor=\"backup_age\"")
    );
    pi1.process().wait_for("No such file");

    pi1.configure("heartbeat = '1s'");
    pi1.process().signal(Signal::HUP);
    wait_for_retained(&ha, "roost/status/pi1/problem", |it| {
        !it.contains("backup_age")
    });
    pi1.stop();
    wait_for_retained(&ha, "roost/status/pi1/problem", |it| {
        it.contains("it is down")
    });
}

#[test]
fn a_sensor_that_hangs_or_prints_rubbish_is_unknown_holds_up_nothing_and_ends_with_its_agent() {
    let lab = Lab::start();
    let mut pi1 = lab.agent(
        "pi1",
        r#"heartbeat = "200ms"
        disks = ["$DIR/absent"]
        sensors.hangs = { run = ["sh", "-c", "test ! -e $DIR/hang || sleep 60; echo 1"], every = "1s", timeout = "2s" }
        sensors.stuck = { run = ["sh", "-c", "echo $$ > $DIR/pid; exec sleep 60"], timeout = "1m" }
        sensors.leaves.run = ["sh", "-c", "sleep 60 & echo $! > $DIR/child; echo 1"]
        sensors.endless = { run = ["yes"], timeout = "1s" }
        sensors.binary.run = ["printf", '\377\001']
        sensors.absent.run = ["/no/such/program"]"#,
    );
    let mut watch = lab.spawn_ctl("watch");
    wait_for(&lab, "hangs", |it| it["value"] == 1.0);
    lab.write("pi1/hang", "");
    for (sensor, why) in [
        ("hangs", "time limit of 2s"),
        ("endless", "time limit"),
        ("binary", "no line of text"),
        ("absent", "cannot start"),
    ] {
        let line = wait_for_state(&lab, sensor, "unknown");
        assert!(
            line["value"].is_null() && line["reason"].as_str().unwrap().contains(why),
            "{line}"
        );
    }
    lab.ctl("send pi1 ping").ok();
    watch.end(Signal::INT).says("pi1 up");
    pi1.kill();
    for file in ["pid", "child"] {
        let stat = format!("/proc/{}/stat", pi1.lines(file)[0]);
        let_pass(1);
        assert!(fs::read_to_string(stat).map_or(true, |it| it.contains(") Z")));
    }
}

#[test]
#[ignore = "needs monitoring-plugins-basic"]
fn nagios_plugins_give_their_state_and_their_performance_data() {
    let lab = Lab::start();
    let (host, port) = (lab.web.ip(), lab.web.port());
    let plugin = |name: &str, line: &str| {
        let words: Vec<_> = line.split(' ').collect();
        format!("sensors.{name}.run = {words:?}\n")
            .replace("check_", "/usr/lib/nagios/plugins/check_")
    };
    let config = [
        "heartbeat = '1s'\n".into(),
        plugin(
            "page",
            &format!("check_http -I {host} -p {port} -u /health"),
        ),
        plugin(
            "locked",
            &format!("check_http -I {host} -p {port} -u /metrics"),
        ),
        plugin("closed", &format!("check_tcp -H {host} -p 1")),
        plugin("load", "check_load -w 9999,9999,9999 -c 9999,9999,9999"),
        plugin("wrong", "check_dummy 3 puzzled"),
    ];
    let _pi1 = lab.agent("pi1", &config.concat());
    let page = wait_for_state(&lab, "page", "ok");
    assert!(page["unit"] == "s" && page["value"].is_number(), "{page}");
    wait_for(&lab, "page_size", |it| {
        it["unit"] == "B" && it["value"].as_f64() > Some(50.0)
    });
    wait_for(&lab, "load_load15", |it| it["value"].is_number());
    for (sensor, state, why) in [
        ("locked", "warning", "401"),
        ("closed", "critical", "refused"),
        ("wrong", "unknown", "puzzled"),
    ] {
        let line = wait_for_state(&lab, sensor, state);
        assert!(line["reason"].as_str().unwrap().contains(why), "{line}");
    }
}

#[test]
fn a_third_partys_values_need_no_set_up_stay_text_and_keep_their_entities_across_a_restart() {
    let mut lab = Lab::start();
    let login = lab.login("porch", "sensor");
    let mut porch = Sensor::connect(&login, "porch");
    let ha = lab.login("ha", "homeassistant");
    let odd = "\"} 1\n{{ 7 }}\u{1b}";
    porch.beat(json!({ "sensors": { "lux": 120, "door": { "value": odd }, "rain": { "value": 2, "unit": odd }, "{{ 7 }}": 1 } }));
    wait_for(&lab, "lux", |it| it["value"] == 120.0);
    assert_eq!(lab.ctl("sensors").ok().stdout.lines().count(), 4);
    let metrics = get(&lab, "/metrics", Some(&ha));
    assert!(
        metrics.contains(
            r#"roost_sensor_text{box="porch",sensor="door",text="\"} 1\\n{{ 7 }}\\u{1b}"} 1"#
        ),
        "{metrics}"
    );
    let topic = "homeassistant/device/roost/porch/config";
    let config = wait_for_retained(&ha, topic, |config| config.contains("value_lux"));
    let entities = serde_json::from_str::<Value>(&config).unwrap()["components"].take();
    assert!(
        entities
            .as_object()
            .unwrap()
            .values()
            .all(|it| !it["value_template"].to_string().contains("{{ 7"))
    );
    lab.ctl("agents").ok();
    lab.restart_broker(Signal::KILL);
    let mut porch = Sensor::connect(&login, "porch");
    let after = eventually("a new value is announced", || {
        porch.beat(json!({ "sensors": { "wind": 4 } }));
        let config = wait_for_retained(&ha, topic, |_| true);
        let entities = serde_json::from_str::<Value>(&config).unwrap()["components"].take();
        entities["value_wind"].is_object().then_some(entities)
    });
    for key in ["value_lux", "value_door", "value_rain"] {
        assert!(entities[key].is_object());
        assert_eq!(after[key], entities[key]);
    }
}

#[test]
fn a_config_whose_sensors_cannot_work_is_refused() {
    let lab = Lab::start();
    for (config, why) in [
        (
            "sensors.cpu.run = ['true']",
            "two sensors would be called `cpu`",
        ),
        ("disks = ['/a-b', '/a/b']", "`disk_a_b`"),
        ("disks = ['mnt']", "must start with /"),
        ("services = ['ngin*']", "one unit's name"),
        (
            "sensors.a = { run = ['true'], every = '10ms' }",
            "from 1s to 24h",
        ),
        (
            "sensors.a = { run = ['true'], above = 1, below = 2 }",
            "every value would be critical",
        ),
    ] {
        lab.write("agent.toml", config);
        roost_rig::run(&mut lab.command("roost-agent", "--check --config agent.toml"))
            .exits(1)
            .says(why);
    }
}
