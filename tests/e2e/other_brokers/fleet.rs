//! The fleet service as a process of its own, on Mosquitto.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{SocketAddr, TcpStream},
};

use roost_proto::SecretHash;
use roost_rig::{Signal, eventually, mqtt::Mqtt, run};
use serde_json::Value;

use super::{Mosquitto, Site, take_on, vacant};

fn request(web: SocketAddr, path: &str, login: &str) -> TcpStream {
    let mut socket = TcpStream::connect(web).unwrap();
    let login = data_encoding::BASE64.encode(login.as_bytes());
    write!(
        socket,
        "GET {path} HTTP/1.0\r\nHost: {web}\r\nAuthorization: Basic {login}\r\n\r\n"
    )
    .unwrap();
    socket.set_read_timeout(Some(roost_rig::PATIENCE)).unwrap();
    socket
}

/// The whole response.
fn get(web: SocketAddr, path: &str, login: &str) -> String {
    io::read_to_string(request(web, path, login)).unwrap()
}

/// With the password `secret`.
fn let_admin_see_the_page(site: &Site) {
    let hash = SecretHash::of_generated(b"secret");
    site.edit("logins.toml", |logins| {
        format!("{logins}admin.page_password_hash = \"{hash}\"\n")
    });
}

#[test]
#[ignore = "needs mosquitto"]
fn the_history_has_what_ran_while_the_service_was_dead_and_the_status_page_shows_it() {
    let broker = Mosquitto::start();
    let (mut fleet, _) = broker.fleet();
    let _pi1 = broker.agent("pi1");
    broker.wait_until("pi1", "up");
    fleet.end(Signal::KILL);
    broker.ctl("send pi1 greet who=ana --id meanwhile").ok();
    let (mut fleet, web) = broker.fleet();
    assert_eq!(
        broker.ctl("job meanwhile --wait").ok().stdout,
        "hello ana\n"
    );
    assert_eq!(
        broker
            .site
            .ctl(&broker.login("ana"), "--json jobs")
            .ok()
            .stdout,
        ""
    );

    assert!(get(web, "/health", "").ends_with("ok\n"));
    assert!(get(web, "/api/state", "admin:secret").starts_with("HTTP/1.0 401"));
    let_admin_see_the_page(&broker.site);
    fleet.signal(Signal::HUP);
    fleet.wait_for("reloaded");
    let state = get(web, "/api/state", "admin:secret");
    assert!(
        state.starts_with("HTTP/1.0 200") && state.contains("pi1") && state.contains("meanwhile"),
        "{state}"
    );
    assert!(get(web, "/api/state", "admin:wrong").starts_with("HTTP/1.0 401"));
}

#[test]
#[ignore = "needs mosquitto"]
fn home_assistant_discovers_a_box_and_presses_its_button() {
    let site = Site::new("mosquitto");
    site.edit("logins.toml", |logins| {
        logins + "ha.role = 'homeassistant'\n"
    });
    let mut serve = site.script(
        "examples/mosquitto/serve",
        &format!("no rules.toml logins.toml {}", vacant()),
    );
    run(&mut serve)
        .exits(2)
        .says("cannot express role `homeassistant`")
        .says("List the trees");
    site.edit("rules.toml", |rules| {
        rules.replace(
            r##"{ topic = "#", except = ["roost/#"] }"##,
            r#""homeassistant/#""#,
        )
    });

    let broker = Mosquitto::on(site, vacant().to_string());
    let _fleet = broker.fleet();
    let _pi1 = broker.agent("pi1");
    let mut ha = Mqtt::connect(&broker.login("ha"));
    ha.subscribe("homeassistant/device/+/pi1/config");
    let button = eventually("the box has a button", || {
        let config: Value = serde_json::from_slice(&ha.take().payload).ok()?;
        config["components"]
            .as_object()?
            .values()
            .find_map(|it| Some(it["command_topic"].as_str()?.to_owned()))
    });
    let mut ha = Mqtt::connect(&broker.login("ha"));
    ha.subscribe("roost/reply/ha/#");
    ha.publish(roost_rig::mqtt::message(&button, r#"{"id":"press"}"#));
    let reply: Value =
        serde_json::from_slice(&take_on(&mut ha, "roost/reply/ha/pi1").payload).unwrap();
    assert_eq!(reply["stdout"], "pong\n");
}

#[test]
#[ignore = "needs mosquitto"]
fn what_only_roosts_own_broker_can_do_is_refused_with_the_reason() {
    let broker = Mosquitto::start();
    let _fleet = broker.fleet();
    for line in [
        "enroll pi9",
        "token list",
        "user add bo --role operator",
        "user list",
        "user remove ana",
        "acl denials",
    ] {
        broker
            .ctl(line)
            .exits(3)
            .says("needs Roost's own broker")
            .says("docs/other-brokers.md");
    }
    broker
        .ctl("send pi2 ping")
        .exits(3)
        .says("has never connected")
        .says("start its agent once");
    broker.ctl("send pi9 ping").exits(3).says("no such agent");
    run(&mut broker.site.command(
        "roost-broker",
        &broker.login("admin"),
        "fleet --data other --web off",
    ))
    .exits(1)
    .says("must log in as `fleet`");
}

#[test]
#[ignore = "needs mosquitto"]
fn a_queued_command_is_never_called_withdrawn_or_expired_on_the_brokers_behalf() {
    let broker = Mosquitto::start();
    let _fleet = broker.fleet();
    let mut pi1 = broker.agent("pi1");
    broker.wait_until("pi1", "up");
    pi1.stop();
    broker
        .ctl("send pi1 note n=1 --id late --ttl 3s --detach")
        .ok();
    broker.ctl("send pi1 note n=2 --id regret --detach").ok();
    broker
        .ctl("cancel regret")
        .exits(4)
        .says("it may have reached its box");
    let late = eventually("its deadline has passed", || {
        Some(broker.ctl("--json job late").exits(4).json().remove(0))
            .filter(|job| job["reason"].is_string())
    });
    assert_eq!(late["status"], "queued", "{late}");

    pi1.start();
    // The request to cancel queues behind the command, so the box may have run that already.
    let regret = broker.ctl("--json job regret --wait 50s").json().remove(0);
    let ran = pi1.lines("notes").contains(&"2".into());
    assert!(
        regret["status"] == "cancelled" || (regret["status"] == "ok" && ran),
        "{regret}"
    );
}

#[test]
#[ignore = "needs mosquitto"]
fn an_open_status_page_goes_dark_when_the_service_loses_its_broker() {
    let mut broker = Mosquitto::start();
    let_admin_see_the_page(&broker.site);
    let (_fleet, web) = broker.fleet();
    let _pi1 = broker.agent("pi1");
    let mut lines = BufReader::new(request(web, "/api/stream", "admin:secret"))
        .lines()
        .take(240);
    let mut shows = |state| {
        lines.any(|line| {
            line.unwrap()
                .contains(&format!(r#""name":"pi1","state":"{state}""#))
        })
    };
    assert!(shows("up"));
    broker.process.end(Signal::KILL);
    assert!(shows("down"));
    eventually("its health says why", || {
        get(web, "/health", "")
            .ends_with("the fleet service is not connected\n")
            .then_some(())
    });
}

#[test]
#[ignore = "needs mosquitto"]
fn all_output_streams_and_a_running_job_shows_its_own() {
    let broker = Mosquitto::start();
    let _fleet = broker.fleet();
    let mut pi1 = broker.agent("pi1");
    pi1.stop();
    pi1.configure(
        "actions.count.run = ['seq', '1000000']\n\
         actions.wait = { run = ['sh', '-c', 'echo waiting; sleep 60'] }",
    );
    pi1.start();
    broker.wait_until("pi1", "up");
    let counted = broker.ctl("send pi1 count").ok().stdout;
    assert!(
        counted
            .lines()
            .map(|it| it.parse::<u32>().unwrap())
            .eq(1..=1_000_000)
    );
    broker.ctl("send pi1 wait --id long --detach").ok();
    eventually("it shows its output", || {
        (broker.ctl("job long").stdout == "waiting\n").then_some(())
    });
    broker.ctl("cancel long").ok();
    assert_eq!(broker.ctl("--json jobs").json().len(), 2);
}

#[test]
#[ignore = "needs mosquitto"]
fn files_and_configs_cross_another_broker_and_without_the_fleet_service_are_refused() {
    let broker = Mosquitto::start();
    let key = broker.ctl("key new").ok().stdout;
    let mut pi1 = broker.agent("pi1");
    pi1.stop();
    pi1.configure(&key);
    pi1.start();
    let [data, copy, back, config] = ["data", "copy", "back", "pushed.toml"]
        .map(|name| broker.site.path(name).display().to_string());
    std::fs::write(&data, "some data ".repeat(500_000)).unwrap();
    std::fs::write(
        &config,
        format!("files = {{ read = ['{copy}'], write = ['{copy}'] }}"),
    )
    .unwrap();
    let lines = [
        format!("config push pi1 {config}"),
        format!("put pi1 {data} {copy}"),
        format!("get pi1 {copy} {back}"),
    ];
    for line in &lines {
        broker.ctl(line).exits(3).says("no fleet service");
    }
    let _fleet = broker.fleet();
    broker.wait_until("pi1", "up");
    lines.iter().for_each(|line| _ = broker.ctl(line).ok());
    assert!(std::fs::read(back).unwrap() == std::fs::read(data).unwrap());
}
