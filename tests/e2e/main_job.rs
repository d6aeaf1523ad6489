//! Sending a command to a box, online or not.

use std::{net::TcpListener, process::Command};

use roost_client::Profile;
use roost_proto::Secret;
use roost_rig::{
    Agent, Lab, Signal, eventually, loopback,
    mqtt::{Mqtt, PubAckReason, message, v4},
    run,
};

/// `note n=…` appends a line to the file `notes`.
pub(crate) const ACTIONS: &str = r#"
heartbeat = "1s"

[actions.greet]
run = ["sh", "-c", 'echo "hello $1"; echo aside >&2', "sh", "{who}"]
args.who = { pattern = "[a-z]+" }

[actions.note]
run = ["sh", "-c", "echo {n} >> $DIR/notes"]
args.n = { type = "integer" }
"#;

#[test]
fn ping_and_a_configured_action_return_their_results() {
    let lab = Lab::start();
    let _pi1 = lab.agent("pi1", ACTIONS);
    assert_eq!(lab.ctl("send pi1 ping").ok().stdout, "pong\n");
    let greeted = lab.ctl("send pi1 greet who=ana").ok();
    assert_eq!(
        (&*greeted.stdout, &*greeted.stderr),
        ("hello ana\n", "aside\n")
    );
}

#[test]
#[ignore = "needs mosquitto_rr"]
fn mosquitto_rr_gets_the_same_answer_in_json() {
    let lab = Lab::start();
    let _pi1 = lab.agent("pi1", ACTIONS);
    let ana = lab.login("ana", "operator");
    let mut request = Command::new("mosquitto_rr");
    request.args([
        "-h",
        &lab.plain.ip().to_string(),
        "-p",
        &lab.plain.port().to_string(),
        "-u",
        "ana",
        "-P",
        &ana.password.0,
    ]);
    request.args([
        "-q",
        "1",
        "-t",
        "roost/cmd/pi1/greet/ana",
        "-e",
        "roost/reply/ana/pi1/rr",
    ]);
    let theirs = run(request.args(["-m", r#"{"id":"one","args":{"who":"ana"}}"#]))
        .ok()
        .json()
        .remove(0);
    let mut ours = lab
        .ctl_as(&ana, "--json send pi1 greet who=ana --id one")
        .ok()
        .json()
        .remove(0);
    assert_eq!(
        (&theirs["status"], &theirs["stdout"]),
        (&"ok".into(), &"hello ana\n".into())
    );
    ours.as_object_mut()
        .unwrap()
        .retain(|key, _| !["agent", "earlier", "finished"].contains(&&**key));
    assert_eq!(theirs, ours);
}

#[test]
fn twenty_commands_for_a_stopped_agent_survive_a_killed_broker_and_run_once_each_in_order() {
    let mut lab = Lab::start();
    let mut pi1 = lab.agent("pi1", ACTIONS);
    pi1.stop();
    for n in 0..20 {
        lab.ctl(&format!("send pi1 note n={n} --id job{n}"))
            .exits(4)
            .says("is queued on pi1");
    }
    lab.restart_broker(Signal::KILL);
    pi1.start();
    lab.ctl("job job19 --wait").ok();
    assert_eq!(
        pi1.lines("notes"),
        (0..20).map(|n| n.to_string()).collect::<Vec<_>>()
    );
    assert_eq!(lab.ctl("--json jobs --status ok").ok().json().len(), 20);
}

#[test]
fn a_command_waits_for_an_agent_that_has_never_connected() {
    let lab = Lab::start();
    let mut pi1 = Agent::new(lab.path("pi1"), Some(lab.login("pi1", "agent")), ACTIONS);
    assert_eq!(lab.describe("pi1")["state"], "never");
    lab.ctl("send pi1 greet who=early --id first --detach").ok();
    pi1.start();
    assert_eq!(lab.ctl("job first --wait").ok().stdout, "hello early\n");
}

#[test]
fn a_misspelt_name_is_refused_with_a_suggestion_whoever_else_listens() {
    let lab = Lab::start();
    lab.login("garage", "agent");
    let mut observer = Mqtt::connect(&lab.login("watcher", "observer"));
    observer.subscribe("roost/cmd/#");
    lab.ctl("send garaeg ping")
        .exits(3)
        .says("no such agent")
        .says("did you mean `garage`?");
    let ack = Mqtt::connect(&lab.admin()).publish(message("roost/cmd/garaeg/ping/admin", ""));
    assert_eq!(ack.reason, PubAckReason::TopicNameInvalid);
    assert!(
        ack.properties
            .unwrap()
            .reason_string
            .unwrap()
            .contains("no such agent")
    );
}

/// Only `own` is accepted, and each other control topic is refused by name.
pub(crate) fn assert_one_control_topic(login: &Profile, names_the_topic: bool) {
    let mut client = Mqtt::connect(login);
    let own = format!("roost/control/heartbeat/{}", login.name);
    assert_eq!(
        client.publish(message(&own, r#"{"status":"up"}"#)).reason,
        PubAckReason::Success
    );
    let others = ["heartbeat/other", "heartbeat", "clock", "reboot", ""]
        .map(|rest| format!("roost/control/{rest}"));
    for topic in others.into_iter().chain([
        format!("{own}/more"),
        format!("{own}0"),
        format!("roost/control/clock/{}", login.name),
    ]) {
        let ack = client.publish(message(&topic, r#"{"status":"up"}"#));
        assert_eq!(ack.reason, PubAckReason::NotAuthorized, "{topic}");
        assert!(
            !names_the_topic
                || ack
                    .properties
                    .unwrap()
                    .reason_string
                    .unwrap()
                    .ends_with(&topic)
        );
    }
}

#[test]
fn agents_and_sensors_publish_on_precisely_one_control_topic() {
    let lab = Lab::start();
    lab.login("other", "agent");
    for (name, role) in [("pi1", "agent"), ("porch", "sensor")] {
        assert_one_control_topic(&lab.login(name, role), true);
        lab.broker.wait_for(&format!(
            "denied login `{name}`: role `{role}` has no publish grant for roost/control/heartbeat/other"
        ));
    }
    assert_eq!(lab.describe("other")["state"], "never");
}

#[test]
fn without_its_heartbeat_grant_the_agent_says_so_and_stays_dark_until_the_grant_is_back() {
    let mut lab = Lab::start();
    lab.edit_rules(|rules| rules.replacen(r#""roost/control/heartbeat/{id}", "#, "", 1));
    lab.broker.wait_for(
        "role `agent` has no publish grant for roost/control/heartbeat/{id}, which every agent needs",
    );
    let mut pi1 = Agent::new(lab.path("pi1"), Some(lab.login("pi1", "agent")), ACTIONS);
    let complaint = pi1
        .spawn(pi1.command())
        .wait_for("refused this box's heartbeat");
    assert!(
        complaint.contains("ERROR")
            && complaint.contains("no publish grant for roost/control/heartbeat/pi1"),
        "{complaint}"
    );
    assert_eq!(lab.ctl("send pi1 ping --wait 60s").ok().stdout, "pong\n");
    assert_eq!(lab.describe("pi1")["state"], "never");
    assert!(!pi1.process().log().contains("up as"));

    lab.edit_rules(|_| roost_acl::SHIPPED.into());
    pi1.process().wait_for("up as");
    let mut dashboard = Mqtt::connect(&lab.login("wall", "dashboard"));
    dashboard.subscribe("roost/control/heartbeat/pi1");
    pi1.kill();
    eventually("its will has come", || {
        String::from_utf8_lossy(&dashboard.take().payload)
            .contains("lost")
            .then_some(())
    });
}

#[test]
fn a_311_dashboard_receives_heartbeats_and_can_publish_nothing() {
    let lab = Lab::start();
    let _pi1 = lab.agent("pi1", ACTIONS);
    let wall = lab.login("wall", "dashboard");
    let (mut dashboard, _) = Mqtt::connect_v4(&wall, v4::Connect::new("wall"));
    let subscribe = v4::Subscribe::new("roost/control/heartbeat/+", rumqttc::QoS::AtMostOnce);
    dashboard.send_v4(&v4::Packet::Subscribe(v4::Subscribe {
        pkid: 1,
        ..subscribe
    }));
    assert!(matches!(
        dashboard.receive_v4(),
        Some(v4::Packet::SubAck(_))
    ));
    let Some(v4::Packet::Publish(beat)) = dashboard.receive_v4() else {
        panic!("no heartbeat")
    };
    assert_eq!(beat.topic, "roost/control/heartbeat/pi1");
    assert_eq!(
        serde_json::from_slice::<serde_json::Value>(&beat.payload).unwrap()["status"],
        "up"
    );

    for topic in [
        "roost/control/heartbeat/wall",
        "roost/cmd/pi1/ping/wall",
        "roost/telemetry/wall/t",
        "lights/on",
    ] {
        let (mut client, _) = Mqtt::connect_v4(&wall, v4::Connect::new("writer"));
        client.send_v4(&v4::Packet::Publish(v4::Publish {
            pkid: 1,
            ..v4::Publish::new(topic, rumqttc::QoS::AtLeastOnce, "x")
        }));
        assert_eq!(
            client.receive_v4(),
            None,
            "{topic} must close the connection, unacknowledged"
        );
        lab.broker.wait_for(&format!(
            "role `dashboard` has no publish grant for {topic}"
        ));
    }
}

#[test]
fn a_wrong_password_and_a_missing_broker_give_a_cause_and_a_hint() {
    let mut lab = Lab::start();
    let wrong = Profile {
        password: Secret("hunter2".into()),
        ..lab.admin()
    };
    let refused = lab
        .ctl_as(&wrong, "agents")
        .exits(3)
        .says("cause: the name or the password is wrong")
        .says("hint:");
    let mut agent = Agent::new(lab.path("pi1"), Some(wrong), "");
    assert!(
        agent
            .spawn(agent.command())
            .wait_for("the name or the password is wrong")
            .contains("hint:")
    );
    assert!(
        ![refused.stderr, agent.process().log(), lab.broker.log()]
            .concat()
            .contains("hunter2")
    );

    lab.broker.end(Signal::TERM).ok();
    lab.ctl("send pi1 ping --id again")
        .exits(6)
        .says("Connection refused")
        .says("--id again")
        .says("hint:  check that the broker is running");
}

#[test]
fn a_port_in_use_and_a_typo_in_a_config_give_a_cause_and_a_hint() {
    let lab = Lab::start();
    let taken = TcpListener::bind((loopback(), 0)).unwrap();
    let listen = format!(
        "--data second --listen {} --listen-tls off --web off",
        taken.local_addr().unwrap()
    );
    run(&mut lab.command("roost-broker", &listen))
        .exits(1)
        .says("cause: Address already in use")
        .says("hint:")
        .says("--listen");

    for (program, flag, text, typo, meant) in [
        (
            "roost-broker",
            "--config",
            "[limits]\nqueue_mesages = 1",
            "`queue_mesages`",
            "`queue_messages`",
        ),
        (
            "roost-broker",
            "--rules",
            "[roles.a]\npublsh = []",
            "`publsh`",
            "`publish`",
        ),
        (
            "roost-agent",
            "--config",
            "hartbeat = '1s'",
            "`hartbeat`",
            "`heartbeat`",
        ),
        ("ctl", "agents --profile", "ulr = 'x'", "`ulr`", "`url`"),
    ] {
        lab.write("typo.toml", text);
        let data = if program == "ctl" { "" } else { "--data third" };
        let ran = run(&mut lab.command(program, &format!("{data} {flag} typo.toml")))
            .says("typo.toml")
            .says(typo)
            .says(meant)
            .says("hint:");
        assert_ne!(ran.code, Some(0));
    }
}
