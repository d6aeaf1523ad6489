//! Disks that are full, read-only, failing or slow, and then mended.

use std::fs;

use roost_rig::{
    Lab, Process, Signal, eventually,
    mqtt::{
        ConnectReturnCode, DisconnectReasonCode, Filter, Mqtt, Packet, PingReq, PubAckReason,
        Publish, QoS, Subscribe, message, resume, v4,
    },
    run,
};
use rustix::process::{Pid, kill_process};

use super::{
    ACTIONS, Mailbox,
    failing_disk::{BAD_FSYNC, BROKER_STORES, Disk, FULL, READ_ONLY},
    traced,
};

fn retained(topic: &str, payload: &str) -> Publish {
    Publish {
        retain: true,
        ..message(topic, payload)
    }
}

#[test]
#[ignore = "needs strace"]
fn a_broker_that_cannot_write_refuses_with_the_cause_loses_nothing_and_recovers() {
    for ((fault, cause), code) in [
        (FULL, PubAckReason::QuotaExceeded),
        (READ_ONLY, PubAckReason::UnspecifiedError),
        (BAD_FSYNC, PubAckReason::UnspecifiedError),
    ] {
        let mut lab = Lab::start();
        let mailbox = Mailbox::new(&lab);
        let disk = Disk::under_broker(&mut lab, BROKER_STORES, fault);
        let mut client = Mqtt::connect(&mailbox.login);
        mailbox.post("before");
        client.publish(retained("lamp", "old"));

        disk.fail();
        for publish in [message("home/mail", "refused"), retained("lamp", "refused")] {
            let ack = client.publish(publish);
            assert_eq!(ack.reason, code, "{fault}");
            assert!(
                ack.properties
                    .unwrap()
                    .reason_string
                    .unwrap()
                    .contains(cause),
                "{fault}"
            );
        }
        lab.broker.wait_for(cause);
        let mut live = Mqtt::connect(&mailbox.login);
        live.subscribe("lamp");
        assert_eq!(live.take().payload, "old");
        assert_eq!(
            client.publish(message("lamp", "live")).reason,
            PubAckReason::Success
        );
        assert_eq!(live.take().payload, "live");

        disk.mend();
        mailbox.post("after");
        assert_eq!(mailbox.empty(), ["before", "after"], "{fault}");
        mailbox.post("last");
        lab.restart_broker(Signal::KILL);
        assert_eq!(mailbox.empty(), ["last"], "{fault}");
        let mut late = Mqtt::connect(&mailbox.login);
        late.subscribe("lamp");
        assert_eq!(late.take().payload, "old");
    }
}

#[test]
#[ignore = "needs strace"]
fn on_a_full_disk_what_mqtt_cannot_refuse_ends_the_connection_unacknowledged() {
    let mut lab = Lab::start();
    let mailbox = Mailbox::new(&lab);
    let disk = Disk::under_broker(&mut lab, BROKER_STORES, FULL.0);
    let mut subscriber = Mqtt::connect_with(&mailbox.login, resume("subscriber"));
    disk.fail();

    let filters = vec![Filter::new("news", QoS::AtLeastOnce)];
    subscriber.send(&Packet::Subscribe(Subscribe {
        pkid: 1,
        filters,
        properties: None,
    }));
    let Some(Packet::Disconnect(why)) = subscriber.receive() else {
        panic!("no DISCONNECT")
    };
    assert_eq!(why.reason_code, DisconnectReasonCode::QuotaExceeded);

    let (_, ack) = Mqtt::try_connect(&mailbox.login, resume("newcomer"), None);
    assert_eq!(ack.code, ConnectReturnCode::ServerUnavailable);

    let (mut old, _) = Mqtt::connect_v4(&mailbox.login, v4::Connect::new("old"));
    let publish = v4::Publish::new("home/mail", rumqttc::QoS::AtLeastOnce, "refused");
    old.send_v4(&v4::Packet::Publish(v4::Publish { pkid: 1, ..publish }));
    assert_eq!(old.receive_v4(), None);

    disk.mend();
    assert_eq!(mailbox.empty(), [""; 0]);
}

#[test]
#[ignore = "needs strace"]
fn a_qos_2_message_that_is_sent_again_after_a_failed_commit_reaches_a_clean_session_once() {
    let mut lab = Lab::start();
    let mailbox = Mailbox::new(&lab);
    let disk = Disk::under_broker(&mut lab, BROKER_STORES, FULL.0);
    let mut reader = Mqtt::connect(&mailbox.login);
    reader.subscribe("home/#");
    let connect = || {
        let connect = v4::Connect {
            clean_session: false,
            ..v4::Connect::new("meter")
        };
        Mqtt::connect_v4(&mailbox.login, connect).0
    };
    let reading = v4::Publish {
        pkid: 1,
        ..v4::Publish::new("home/meter", rumqttc::QoS::ExactlyOnce, "1 kWh")
    };

    let mut meter = connect();
    disk.fail();
    meter.send_v4(&v4::Packet::Publish(reading.clone()));
    assert_eq!(meter.receive_v4(), None);
    disk.mend();
    mailbox.post("mended");
    let mut meter = connect();
    meter.send_v4(&v4::Packet::Publish(v4::Publish {
        dup: true,
        ..reading
    }));
    assert!(matches!(meter.receive_v4(), Some(v4::Packet::PubRec(_))));
    mailbox.post("end");
    assert_eq!(
        [(); 3].map(|()| reader.take().payload),
        ["mended", "1 kWh", "end"]
    );
}

#[test]
#[ignore = "needs strace"]
fn a_plan_whose_steps_cannot_be_recorded_never_says_that_nothing_ran_and_repeats_nothing() {
    let mut lab = Lab::start();
    let disk = Disk::under_broker(&mut lab, &["broker/fleet.db"], FULL.0);
    let wait = "[actions.wait]\nrun = ['sh', '-c', 'touch held; until [ -e go ]; do sleep 0.05; done']\ndir = '$DIR'";
    let pi1 = lab.agent("pi1", &format!("{ACTIONS}{wait}"));
    let step = |rest| format!("[[steps]]\ntarget = 'pi1'\n{rest}\n");
    let steps = [
        "action = 'once'\nargs.n = 1",
        "action = 'wait'",
        "action = 'once'\nargs.n = 2",
    ];
    lab.write("plan.toml", steps.map(step).concat());

    let mut plan = lab.spawn_ctl("run plan.toml --id r");
    eventually("the second step runs", || {
        pi1.dir.join("held").exists().then_some(())
    });
    disk.fail();
    lab.write("pi1/go", "");
    plan.wait().exits(6).says("--id r");
    disk.mend();
    lab.ctl("run plan.toml --id r").ok();
    assert_eq!(pi1.lines("effects"), ["1", "2"]);
}

#[test]
#[ignore = "needs strace"]
fn a_command_that_a_full_broker_refuses_never_runs_and_boxes_stay_lit() {
    let mut lab = Lab::start();
    let disk = Disk::under_broker(&mut lab, BROKER_STORES, FULL.0);
    let mut pi1 = lab.agent("pi1", ACTIONS);
    disk.fail();
    lab.ctl("send pi1 once n=1").exits(3).says(FULL.1);
    assert_eq!(lab.describe("pi1")["state"], "up");
    pi1.kill();
    lab.wait_until("pi1", "down");
    disk.mend();
    pi1.start();
    lab.ctl("send pi1 once n=2 --wait 60s").ok();
    assert_eq!(pi1.lines("effects"), ["2"]);
}

#[test]
#[ignore = "needs strace"]
fn commands_run_while_the_history_cannot_be_written_and_it_catches_up_even_across_a_kill() {
    for ((fault, cause), kill) in [(FULL, false), (READ_ONLY, true)] {
        let mut lab = Lab::start();
        let disk = Disk::under_broker(&mut lab, &["broker/fleet.db"], fault);
        let _pi1 = lab.agent("pi1", ACTIONS);
        disk.fail();
        let mut sender = Mqtt::connect(&lab.admin());
        sender.subscribe("roost/reply/admin/pi1");
        sender.publish(message(
            "roost/cmd/pi1/once/admin",
            r#"{"id":"unrecorded","args":{"n":1}}"#,
        ));
        sender.take();
        assert!(
            lab.broker
                .wait_for("the job history is falling behind")
                .contains(cause)
        );
        kill.then(|| lab.broker.end(Signal::KILL));
        disk.mend();
        kill.then(|| lab.start_broker());
        assert_eq!(lab.ctl("job unrecorded --wait").ok().stdout, "did-1\n");
    }
}

#[test]
#[ignore = "needs strace"]
fn an_agent_that_cannot_write_runs_nothing_says_so_in_its_heartbeat_and_recovers() {
    for (fault, cause) in [FULL, READ_ONLY, BAD_FSYNC] {
        let lab = Lab::start();
        let (mut pi1, disk) = (
            lab.agent("pi1", ACTIONS),
            Disk::under(&lab, &["pi1/journal.db"]),
        );
        pi1.stop();
        pi1.spawn(disk.prone_to(fault, &pi1.command()))
            .wait_for("up as");
        lab.ctl("send pi1 once n=1 --wait 60s").ok();
        disk.fail();
        lab.ctl("send pi1 once n=2 --id held --detach").ok();
        eventually("the fleet view has the cause", || {
            lab.describe("pi1")
                .to_string()
                .contains(cause)
                .then_some(())
        });
        assert_eq!(pi1.lines("effects"), ["1"]);
        disk.mend();
        lab.ctl("job held --wait").ok();
        assert_eq!(pi1.lines("effects"), ["1", "2"]);
        eventually("the cause is gone", || {
            (!lab.describe("pi1").to_string().contains(cause)).then_some(())
        });
    }
}

#[test]
#[ignore = "needs strace"]
fn a_start_on_a_read_only_disk_is_refused_with_the_file_and_the_cause() {
    let mut lab = Lab::start();
    let mut pi1 = lab.agent("pi1", ACTIONS);
    pi1.stop();
    lab.broker.end(Signal::TERM).ok();
    for (store, command) in [
        ("broker/broker.db", lab.broker_command()),
        ("broker/fleet.db", lab.broker_command()),
        ("pi1/journal.db", pi1.command()),
    ] {
        let path = lab.path(store).canonicalize().unwrap();
        let name = store.split_once('/').unwrap().1;
        // The third opening is the first for writing. SQLite then falls back to reading.
        let options = [
            "-P",
            path.to_str().unwrap(),
            "-e",
            "inject=openat:error=EROFS:when=3",
        ];
        run(&mut traced(&options, &command))
            .exits(1)
            .says(name)
            .says("read-only")
            .says("hint:");
    }
}

/// Longer than any test waits.
const ENDLESS_FSYNC: &str = "fdatasync:delay_enter=300s";

/// Ends the strace that delays a process, which until then cannot die.
struct Delay(Pid);

impl Delay {
    fn of(process: &Process) -> Self {
        let status = fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
        let tracer = status
            .lines()
            .find_map(|line| line.strip_prefix("TracerPid:")?.trim().parse().ok());
        Self(tracer.and_then(Pid::from_raw).unwrap())
    }
}

impl Drop for Delay {
    fn drop(&mut self) {
        _ = kill_process(self.0, Signal::KILL);
    }
}

#[test]
#[ignore = "needs strace"]
fn heartbeats_and_live_messages_overtake_an_fsync_of_the_broker() {
    let mut lab = Lab::start();
    let mailbox = Mailbox::new(&lab);
    let wall = lab.login("wall", "dashboard");
    let disk = Disk::under_broker(&mut lab, BROKER_STORES, ENDLESS_FSYNC);
    let _delay = Delay::of(&lab.broker);
    let _pi1 = lab.agent("pi1", &ACTIONS.replace("1s", "200ms"));
    let mut waiting = Mqtt::connect(&mailbox.login);
    disk.fail();
    waiting.send(&Packet::Publish(Publish {
        pkid: 1,
        ..message("home/mail", "waits")
    }));

    let mut dashboard = Mqtt::connect(&wall);
    let mut live = Mqtt::connect(&mailbox.login);
    dashboard.subscribe("roost/control/heartbeat/pi1");
    (0..3).for_each(|_| _ = dashboard.take());
    waiting.send(&Packet::PingReq(PingReq));
    assert!(
        matches!(waiting.receive(), Some(Packet::PingResp(_))),
        "the PUBACK must still be waiting"
    );
    live.subscribe("lamp");
    assert_eq!(
        Mqtt::connect(&mailbox.login)
            .publish(message("lamp", "on"))
            .reason,
        PubAckReason::Success
    );
    assert_eq!(live.take().payload, "on");
}

#[test]
#[ignore = "needs strace"]
fn heartbeats_overtake_an_fsync_of_the_agent() {
    let lab = Lab::start();
    let (mut pi1, disk) = (
        lab.agent("pi1", &ACTIONS.replace("1s", "200ms")),
        Disk::under(&lab, &["pi1/journal.db"]),
    );
    pi1.stop();
    pi1.spawn(disk.prone_to(ENDLESS_FSYNC, &pi1.command()))
        .wait_for("up as");
    let _delay = Delay::of(pi1.process());
    disk.fail();
    lab.ctl("send pi1 once n=1 --detach").ok();
    let mut dashboard = Mqtt::connect(&lab.admin());
    dashboard.subscribe("roost/control/heartbeat/pi1");
    (0..3).for_each(|_| _ = dashboard.take());
    assert_eq!(pi1.lines("effects"), [""; 0]);
}
