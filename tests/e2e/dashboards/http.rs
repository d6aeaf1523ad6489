//! What the web listener tells whom.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
};

use roost_client::Profile;
use roost_proto::Secret;
use roost_rig::{Lab, PATIENCE, Setup, eventually, mqtt::message};
use serde_json::{Value, json};

use super::{GARAGE, Sensor};

/// The status and the headers, and the body to read. HTTP/1.0, so that the body comes without chunks.
fn request(lab: &Lab, line: &str, login: Option<&Profile>) -> (String, BufReader<TcpStream>) {
    let basic = |login: &Profile| {
        let secret =
            data_encoding::BASE64.encode(format!("{}:{}", login.name, login.password.0).as_bytes());
        format!("Authorization: Basic {secret}\r\n")
    };
    let mut socket = TcpStream::connect(lab.web).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
        .write_all(
            format!(
                "{line} HTTP/1.0\r\n{}\r\n",
                login.map(basic).unwrap_or_default()
            )
            .as_bytes(),
        )
        .unwrap();
    let mut reader = BufReader::new(socket);
    let head: Vec<_> = reader
        .by_ref()
        .lines()
        .map(Result::unwrap)
        .take_while(|line| !line.is_empty())
        .collect();
    (head.join("\n").split_once(' ').unwrap().1.into(), reader)
}

#[track_caller]
pub(super) fn get(lab: &Lab, path: &str, login: Option<&Profile>) -> String {
    let (head, body) = request(lab, &format!("GET {path}"), login);
    assert!(head.starts_with("200"), "{head}");
    std::io::read_to_string(body).unwrap()
}

fn state(lab: &Lab, login: &Profile) -> Value {
    serde_json::from_str(&get(lab, "/api/state", Some(login))).unwrap()
}

/// One field of each item of a list. Null if there is no list.
fn column(list: &Value, field: &str) -> Value {
    list.as_array().map_or(Value::Null, |items| {
        items.iter().map(|item| item[field].clone()).collect()
    })
}

#[test]
fn only_the_page_and_health_need_no_login_and_nothing_can_be_changed() {
    let lab = Lab::start();
    assert_eq!(get(&lab, "/health", None), "ok\n");
    for path in ["/", "/page.css", "/page.js"] {
        assert!(
            request(&lab, &format!("GET {path}"), None)
                .0
                .contains("policy: default-src 'none'")
        );
        let text = get(&lab, path, None);
        assert!(
            !text.is_empty() && !text.contains("://"),
            "{path} names another site"
        );
    }
    let wrong = Profile {
        password: Secret("hunter2".into()),
        ..lab.admin()
    };
    for path in ["/api/state", "/api/stream", "/metrics"] {
        for login in [None, Some(&wrong)] {
            assert!(
                request(&lab, &format!("GET {path}"), login)
                    .0
                    .starts_with("401")
            );
        }
        assert!(
            request(&lab, &format!("POST {path}"), Some(&lab.admin()))
                .0
                .starts_with("405")
        );
    }
}

#[test]
fn a_login_is_sent_only_what_its_role_may_read() {
    let roles = "[roles.neighbour]\nsubscribe = ['roost/control/heartbeat/garage']";
    let lab = Lab::with(Setup {
        roles,
        ..Setup::default()
    });
    let garage = lab.agent("garage", GARAGE);
    let mut porch = Sensor::add(&lab, "porch");
    let ana = lab.login("ana", "operator");
    porch.client.publish(message("forbidden", ""));
    lab.ctl("send garage ping --id theirs --wait 60s").ok();
    lab.ctl_as(&ana, "send garage ping --id hers --wait 60s")
        .ok();
    lab.ctl("jobs").ok();

    let both = json!(["garage", "porch"]);
    let queues = json!([0, null]);
    for (login, wanted) in [
        (
            lab.admin(),
            json!([both, queues, ["hers", "theirs"], ["forbidden"]]),
        ),
        (ana, json!([both, queues, ["hers"], null])),
        (
            lab.login("wall", "dashboard"),
            json!([both, queues, null, null]),
        ),
        (
            lab.login("bo", "neighbour"),
            json!([["garage"], [null], null, null]),
        ),
        (garage.login.clone().unwrap(), json!([[], [], null, null])),
    ] {
        let seen = state(&lab, &login);
        let columns = [
            ("boxes", "name"),
            ("boxes", "queued"),
            ("jobs", "id"),
            ("denials", "topic"),
        ];
        assert_eq!(
            json!(columns.map(|(list, field)| column(&seen[list], field))),
            wanted,
            "{}",
            login.name
        );
        let metrics = get(&lab, "/metrics", Some(&login));
        assert_eq!(
            metrics.matches("roost_box_up{").count(),
            wanted[0].as_array().unwrap().len()
        );
        assert_eq!(
            metrics.contains("roost_connections"),
            wanted[0] == both,
            "{}",
            login.name
        );
    }
}

#[test]
fn the_stream_sends_what_changes_and_follows_the_rules_until_its_login_is_removed() {
    let mut lab = Lab::with(Setup {
        roles: "[roles.guest]\nsubscribe = ['roost/#'] # all",
        ..Setup::default()
    });
    let mut porch = Sensor::add(&lab, "porch");
    let _attic = Sensor::add(&lab, "attic");
    let (_, body) = request(&lab, "GET /api/stream", Some(&lab.login("bo", "guest")));
    // One comes each second, so this also ends a search that finds nothing.
    let limit = PATIENCE.as_secs() as usize;
    let mut updates = body.lines().take(limit).map(|line| {
        let update: Value = serde_json::from_str(&line.unwrap()).unwrap();
        json!([
            update["whole"],
            column(&update["boxes"], "name"),
            column(&update["boxes"], "state")
        ])
    });
    assert_eq!(
        updates.next().unwrap(),
        json!([true, ["attic", "porch"], ["never", "never"]])
    );
    porch.beat(json!({}));
    assert!(updates.any(|update| update == json!([false, ["porch"], ["up"]])));
    lab.edit_rules(|rules| rules.replace("['roost/#'] # all", "['roost/control/heartbeat/attic']"));
    assert!(updates.any(|update| update == json!([true, ["attic"], ["never"]])));
    lab.ctl("user remove bo").ok();
    assert!(updates.count() < limit / 2, "the stream goes on");
}

#[test]
fn metrics_give_each_box_its_measures_only_while_it_is_up() {
    let lab = Lab::start();
    let mut porch = Sensor::add(&lab, "porch");
    let wall = lab.login("wall", "dashboard");
    lab.login("pi1", "agent");
    lab.ctl("send pi1 ping --detach").ok();
    let wait_for_boxes = |wanted: &[&str]| {
        eventually(&format!("the metrics are {wanted:?}"), || {
            let metrics = get(&lab, "/metrics", Some(&wall));
            let boxes = metrics
                .lines()
                .filter_map(|line| line.strip_prefix("roost_box_"));
            boxes.eq(wanted.iter().copied()).then_some(metrics.clone())
        })
    };
    let down = r#"up{box="pi1"} 0"#;
    let queued = r#"queued_commands{box="pi1"} 1"#;
    porch.beat(json!({ "load1": 0.1, "mem_used_pct": 31, "disk_used_pct": 12.5, "temp_c": -4 }));
    let metrics = wait_for_boxes(&[
        down,
        r#"up{box="porch"} 1"#,
        queued,
        r#"load1{box="porch"} 0.1"#,
        r#"memory_used_percent{box="porch"} 31"#,
        r#"disk_used_percent{box="porch"} 12.5"#,
        r#"temperature_celsius{box="porch"} -4"#,
    ]);
    assert!(
        metrics.contains("# TYPE roost_denials_total counter\nroost_denials_total 0\n"),
        "{metrics}"
    );
    porch.beat(json!({}));
    wait_for_boxes(&[down, r#"up{box="porch"} 1"#, queued]);
    porch.beat(json!({ "status": "stopped", "load1": 0.1 }));
    wait_for_boxes(&[down, r#"up{box="porch"} 0"#, queued]);
}

#[test]
fn health_fails_while_the_job_history_cannot_be_written() {
    let lab = Lab::start();
    lab.login("pi1", "agent");
    let history = rusqlite::Connection::open(lab.path("broker/fleet.db")).unwrap();
    history.busy_timeout(PATIENCE).unwrap();
    history
        .execute_batch(
            "CREATE TRIGGER broken BEFORE INSERT ON job BEGIN SELECT raise(FAIL, 'no'); END",
        )
        .unwrap();
    lab.ctl("send pi1 ping --detach").ok();
    let health = |status: &str| {
        let (head, body) = request(&lab, "GET /health", None);
        head.starts_with(status)
            .then(|| std::io::read_to_string(body).unwrap())
    };
    assert_eq!(
        eventually("health fails", || health("503")),
        "the job history cannot be written\n"
    );
    history.execute_batch("DROP TRIGGER broken").unwrap();
    eventually("health is back", || health("200"));
}

#[test]
fn the_metrics_and_the_pages_data_name_a_login_that_is_over_its_share_to_whoever_sees_all_boxes() {
    let lab = Lab::with(Setup {
        roles: "",
        config: "limits.connections_per_login = 4",
    });
    let plug = lab.login("plug", "device");
    let wall = lab.login("wall", "dashboard");
    let connect = |_| roost_rig::mqtt::Mqtt::try_connect(&plug, roost_rig::mqtt::hello(""), None);
    let _clients: Vec<_> = (0..5).map(connect).collect();
    lab.broker
        .wait_for("login plug is over its share of connections");
    let metrics = get(&lab, "/metrics", Some(&wall));
    for line in [
        "over_share{login=\"plug\",resource=\"connections\"} 1\n",
        "share_used_ratio{login=\"plug\",resource=\"connections\"} 1.000\n",
    ] {
        assert!(
            metrics.contains(&format!("\nroost_login_{line}")),
            "{metrics}"
        );
    }
    assert_eq!(
        column(&state(&lab, &wall)["excesses"], "login"),
        json!(["plug"])
    );
    assert_eq!(state(&lab, &plug)["excesses"], json!([]));
    assert!(!get(&lab, "/metrics", Some(&plug)).contains("plug"));
}
