//! Debian's own clients.

use std::{net::SocketAddr, process::Command};

use roost_rig::{Process, run};

use super::*;

fn mosquitto(program: &str, lab: &Lab, login: &Profile, tls: bool, arguments: &str) -> Command {
    let (mut command, address): (_, SocketAddr) =
        (Command::new(program), if tls { lab.tls } else { lab.plain });
    // These clients also read options from files in the home directory.
    command
        .env("HOME", lab.path(""))
        .env_remove("XDG_CONFIG_HOME")
        .current_dir(lab.path(""));
    command.args([
        "-h",
        &address.ip().to_string(),
        "-p",
        &address.port().to_string(),
    ]);
    command
        .args(["-u", &login.name, "-P", &login.password.0])
        .args(arguments.split(' '));
    command.args(
        tls.then_some(["--cafile", "broker/ca.pem"])
            .into_iter()
            .flatten(),
    );
    command
}

#[test]
#[ignore = "needs mosquitto_pub and mosquitto_sub"]
fn mosquittos_clients_work_at_each_version_and_qos_with_and_without_tls() {
    let (lab, lamp) = house();
    for (tls, version) in [false, true]
        .into_iter()
        .flat_map(|tls| ["5", "311", "31"].map(|it| (tls, it)))
    {
        let client = |program, arguments: &str| {
            mosquitto(
                program,
                &lab,
                &lamp,
                tls,
                &format!("-V {version} {arguments}"),
            )
        };
        let topic = format!("-t house/{tls}/{version}");
        let session = format!("-c -i {tls}{version} -q 2");
        run(&mut client(
            "mosquitto_sub",
            &format!("{session} {topic} -E"),
        ))
        .ok();
        for qos in [1, 2] {
            run(&mut client(
                "mosquitto_pub",
                &format!("{topic} -q {qos} -m queued"),
            ))
            .ok();
        }
        let mut reader = Process::spawn(&mut client(
            "mosquitto_sub",
            &format!("{session} {topic} -C 3 -F %q:%p"),
        ));
        reader.wait_for("2:queued");
        run(&mut client("mosquitto_pub", &format!("{topic} -m live"))).ok();
        assert_eq!(
            reader.wait().ok().stdout,
            "1:queued\n2:queued\n0:live\n",
            "{topic}"
        );
    }
}

#[test]
#[ignore = "needs mosquitto_pub and mosquitto_sub"]
fn mosquittos_clients_show_their_user_each_refusal() {
    let (lab, lamp) = house();
    run(&mut mosquitto(
        "mosquitto_pub",
        &lab,
        &lamp,
        false,
        "-V 5 -q 1 -t roost/x -n",
    ))
    .says("Not authorized");
    run(&mut mosquitto(
        "mosquitto_sub",
        &lab,
        &lamp,
        false,
        "-t roost/#",
    ))
    .says("denied");
    let stranger = Profile {
        name: "stranger".parse().unwrap(),
        ..lamp
    };
    run(&mut mosquitto(
        "mosquitto_pub",
        &lab,
        &stranger,
        true,
        "-t a -n",
    ))
    .says("bad user name or password");
}

#[test]
#[ignore = "needs python3-paho-mqtt"]
fn paho_works_over_websocket_on_the_plain_and_the_tls_port() {
    let (lab, lamp) = house();
    for (address, ca) in [
        (lab.plain, None),
        (lab.tls, Some(lab.path("broker/ca.pem"))),
    ] {
        for version in ["5", "4"] {
            let mut python = Command::new("/usr/bin/python3");
            python
                .env_clear()
                .args(["-c", include_str!("websocket.py"), version]);
            python.args([address.ip().to_string(), address.port().to_string()]);
            run(python.args(["lamp", &lamp.password.0]).args(&ca))
                .ok()
                .says("QoS 0, 1 and 2 came back whole");
        }
    }
}

#[tokio::test]
async fn roosts_own_client_gives_an_error_for_a_topic_that_no_broker_takes() {
    let (_lab, lamp) = house();
    let (client, _events) = roost_client::Client::start(roost_client::Options::new(lamp)).unwrap();
    for topic in ["house/#", "house/+/a", "", "house/\0"] {
        let delivered = client.deliver(roost_client::Message::new(topic, "on"));
        let answer = tokio::time::timeout(roost_rig::PATIENCE, delivered)
            .await
            .expect("an answer");
        assert!(
            answer.unwrap_err().to_string().contains("topic"),
            "{topic:?}"
        );
    }
    client
        .deliver(roost_client::Message::new("house/a", "on"))
        .await
        .unwrap();
}
