//! The agent and `ctl` on Mosquitto, with the exported ACL and settings.

use std::fs;

use roost_rig::{
    Process, Signal,
    mqtt::{Mqtt, PubAckReason, Publish, hello, message, resume},
};

use super::{Mosquitto, take_on};
use crate::main_job::assert_one_control_topic;

#[test]
#[ignore = "needs mosquitto"]
fn twenty_commands_for_a_stopped_agent_outlast_a_restart_and_run_once_each_in_order() {
    let mut broker = Mosquitto::start();
    let _fleet = broker.fleet();
    let mut pi1 = broker.agent("pi1");
    broker.wait_until("pi1", "up");
    assert_eq!(broker.ctl("send pi1 ping").ok().stdout, "pong\n");
    let greeted = broker.ctl("send pi1 greet who=ana").ok();
    assert_eq!(
        (&*greeted.stdout, &*greeted.stderr),
        ("hello ana\n", "aside\n")
    );

    pi1.stop();
    broker.wait_until("pi1", "down");
    for n in 0..20 {
        broker
            .ctl(&format!("send pi1 note n={n} --id job{n}"))
            .exits(4)
            .says("is queued on pi1");
    }
    broker.restart(|_| ());
    pi1.start();
    broker.process.wait_for(" as fleet (p5");
    broker.ctl("job job19 --wait 50s").ok();
    assert_eq!(
        pi1.lines("notes"),
        (0..20).map(|n| n.to_string()).collect::<Vec<_>>()
    );
    assert_eq!(broker.ctl("--json jobs --status ok").ok().json().len(), 22);
}

#[test]
#[ignore = "needs mosquitto"]
fn agents_and_sensors_publish_on_precisely_one_control_topic() {
    let broker = Mosquitto::start();
    let mut wall = Mqtt::connect(&broker.login("wall"));
    wall.subscribe("roost/control/heartbeat/+");
    for name in ["pi1", "porch"] {
        assert_one_control_topic(&broker.login(name), false);
        assert_eq!(wall.take().topic, format!("roost/control/heartbeat/{name}"));
    }
}

#[test]
#[ignore = "needs mosquitto"]
fn without_a_fleet_service_a_send_to_a_name_works_and_the_rest_says_what_is_missing() {
    let broker = Mosquitto::start();
    let _pi1 = broker.agent("pi1");
    let check = || {
        assert_eq!(
            broker.ctl("send pi1 greet who=ana").ok().stdout,
            "hello ana\n"
        );
        // Exit 3 comes from the broker's 0x10. Waiting for an answer in vain would give 6.
        for line in [
            "agents",
            "jobs",
            "job x",
            "cancel x",
            "actions pi1",
            "send pi* ping",
            "user list",
        ] {
            broker
                .ctl(line)
                .exits(3)
                .says("no fleet service is running")
                .says("roost-broker fleet");
        }
    };
    check();
    broker.ctl("send pi2 ping").exits(3).says("no such agent");
    broker
        .site
        .ctl(&broker.login("wall"), "send pi1 ping")
        .exits(3)
        .says("ACL does not allow it");

    broker.fleet().0.end(Signal::TERM).ok();
    check();
}

#[test]
#[ignore = "needs mosquitto"]
fn another_login_can_neither_take_an_agents_session_nor_read_its_commands() {
    let broker = Mosquitto::start();
    let mut pi1 = broker.agent("pi1");
    pi1.stop();
    broker.ctl("send pi1 note n=1 --detach").ok();
    for connect in [resume("pi1"), hello("pi1")] {
        let (mut pi2, ack) = Mqtt::try_connect(&broker.login("pi2"), connect, None);
        assert!(!ack.session_present);
        // Mosquitto grants any filter, and applies the ACL to each delivery.
        pi2.subscribe("roost/cmd/#");
        broker.ctl("send pi1 note n=2 --id two --detach").ok();
        broker.ctl("send pi2 sentinel --detach").ok();
        assert_eq!(pi2.take().topic, "roost/cmd/pi2/sentinel/admin");
        assert_eq!(
            pi2.publish(message("roost/reply/admin/pi1", "")).reason,
            PubAckReason::NotAuthorized
        );
    }
    pi1.start();
    broker.ctl("send pi1 note n=3").ok();
    assert_eq!(pi1.lines("notes"), ["1", "2", "3"]);
}

#[test]
#[ignore = "needs mosquitto"]
fn a_retained_command_never_runs_whether_it_comes_live_from_the_queue_or_on_subscribing() {
    let broker = Mosquitto::start();
    let mut ana = Mqtt::connect(&broker.login("ana"));
    ana.subscribe("roost/reply/ana/#");
    let retain = |ana: &mut Mqtt, n: u8| {
        let command = message(
            "roost/cmd/pi1/note/ana",
            format!(r#"{{"id":"r{n}","args":{{"n":{n}}}}}"#),
        );
        ana.publish(Publish {
            retain: true,
            ..command
        });
    };
    let assert_refused = |ana: &mut Mqtt, id: &str| {
        let reply: serde_json::Value = roost_rig::eventually(id, || {
            let reply = serde_json::from_slice(&take_on(ana, "roost/reply/ana/pi1").payload);
            reply
                .ok()
                .filter(|reply: &serde_json::Value| reply["id"] == id)
        });
        assert_eq!(reply["status"], "refused", "{reply}");
    };
    retain(&mut ana, 1);
    let mut pi1 = broker.agent("pi1");
    retain(&mut ana, 2);
    assert_refused(&mut ana, "r2");
    pi1.stop();
    ana.leave();
    let mut ana = Mqtt::connect(&broker.login("ana"));
    ana.subscribe("roost/reply/ana/#");
    retain(&mut ana, 3);
    pi1.start();
    assert_refused(&mut ana, "r3");
    broker.ctl("send pi1 note n=4").ok();
    assert_eq!(pi1.lines("notes"), ["4"]);
}

#[test]
#[ignore = "needs mosquitto"]
fn an_agent_whose_session_is_lost_says_so_subscribes_again_and_still_knows_old_ids() {
    let mut broker = Mosquitto::start();
    let mut pi1 = broker.agent("pi1");
    broker.ctl("send pi1 note n=1 --id one").ok();
    broker.restart(|_| ());
    pi1.process().wait_for_nth("up as", 2);
    assert!(!pi1.process().log().contains("has lost this session"));

    broker.restart(|site| fs::remove_file(site.path("mosquitto/mosquitto.db")).unwrap());
    pi1.process().wait_for("the broker has lost this session");
    broker.ctl("send pi1 note n=1 --id one").ok();
    broker.ctl("send pi1 note n=2").ok();
    assert_eq!(pi1.lines("notes"), ["1", "2"]);
}

#[test]
#[ignore = "needs mosquitto"]
fn several_ctl_of_one_login_evict_each_other_and_each_still_gets_its_result_once() {
    let broker = Mosquitto::start();
    let _fleet = broker.fleet();
    let pi1 = broker.agent("pi1");
    broker.wait_until("pi1", "up");
    let spawn =
        |line: &str| Process::spawn(&mut broker.site.command("ctl", &broker.login("ana"), line));
    let watch = spawn("watch");
    watch.wait_for("pi1");
    let sends: Vec<_> = (0..6)
        .map(|n| spawn(&format!("send pi1 note n={n} --wait 50s")))
        .collect();
    sends.into_iter().for_each(|mut send| _ = send.wait().ok());
    watch.wait_for("no connection to the broker");
    let mut notes = pi1.lines("notes");
    notes.sort();
    assert_eq!(notes, ["0", "1", "2", "3", "4", "5"]);
}
