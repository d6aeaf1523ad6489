//! Output of any size, while it is printed.

use std::{io::Read, process::ChildStdout};

use roost_proto::{Encoding, live::Ask};
use roost_rig::{Process, Signal, mqtt::PubAckReason};

use super::*;

const DUMP: &str = r#"
[actions.dump]
run = ["sh", "-c", "cat ../data; head -c 700000 ../data >&2; echo dumped >> effects"]
dir = "$DIR"

[actions.brief]
run = ["cat", "$DIR/../data"]
timeout = "3s"
parallel = true

[actions.endless]
run = ["yes"]
timeout = "2s"
"#;

/// A live message that claims to be about a command of `admin`.
fn live(sender: &Sender, action: &str, payload: Vec<u8>) -> Publish {
    let properties = [("roost-live", ""), ("roost-sender", "admin")];
    let properties = PublishProperties {
        content_type: Some("application/cbor".into()),
        user_properties: properties
            .map(|(key, value)| (key.into(), value.into()))
            .into(),
        ..Default::default()
    };
    Publish {
        payload: payload.into(),
        ..sender.command(action, "", properties)
    }
}

fn peek() -> Vec<u8> {
    Encoding::Cbor.encode(&Ask::Peek {
        id: "7".parse().unwrap(),
    })
}

/// A `ctl` whose pipe the test reads.
struct Piped {
    ctl: Process,
    pipe: ChildStdout,
    got: Vec<u8>,
}

impl Piped {
    /// Returns once output flows.
    fn start(lab: &Lab, login: &Profile, arguments: &str) -> Self {
        let (ctl, pipe) = Process::spawn_piped(&mut lab.ctl_command(login, arguments));
        let mut piped = Self {
            ctl,
            pipe,
            got: Vec::new(),
        };
        piped.read(1_000_000);
        piped
    }

    fn read(&mut self, bytes: u64) {
        (&mut self.pipe)
            .take(bytes)
            .read_to_end(&mut self.got)
            .unwrap();
    }

    #[track_caller]
    fn assert_gets(mut self, data: &[u8]) {
        self.read(u64::MAX);
        self.ctl.wait().ok();
        assert!(
            self.got == data,
            "{} of {} bytes",
            self.got.len(),
            data.len()
        );
    }
}

#[test]
fn a_slow_pipe_gets_every_byte_in_flat_memory_and_none_of_it_is_stored() {
    let lab = Lab::start();
    let data = write_random(&lab, "data", 60_000_000);
    let mut pi1 = box_with(&lab, "pi1", DUMP);
    let stored = || lab.store_bytes("broker.db") + lab.store_bytes("fleet.db");
    let stored_before = stored();
    let mut piped = Piped::start(&lab, &lab.admin(), "send pi1 dump --id dump");
    let mut peaks =
        |ctl: &Process| [ctl, pi1.process(), &lab.broker].map(|it| it.memory_kib("VmHWM"));
    let before = peaks(&piped.ctl);
    piped.read(50_000_000);
    lab.ctl("send pi1 ping").ok();
    for (before, after) in std::iter::zip(before, peaks(&piped.ctl)) {
        assert!(after < before + 12 * 1024, "{before} KiB, then {after}");
    }
    assert_eq!(effects(&pi1), "", "the action waits for its reader");
    piped.read(u64::MAX);
    assert!(piped.ctl.wait().ok().stderr == String::from_utf8_lossy(&data[..700_000]));
    assert!(piped.got == data);
    assert_eq!(job(&lab, "dump")["truncated"], true);
    assert_eq!(lab.ctl("--json jobs").json().len(), 2);
    assert!(stored() < stored_before + 3_000_000);
}

#[test]
fn output_catches_up_after_a_cut_of_either_link_and_a_crash_of_the_agent_or_the_broker() {
    let mut lab = Lab::start();
    let data = write_random(&lab, "data", 20_000_000);
    let (mut pi1, boxes_link) = box_behind_proxy(&lab, "pi1", DUMP);
    let own_link = Proxy::to(lab.plain);
    lab.wait_until("pi1", "up");
    let mut piped = Piped::start(&lab, &own_link.reroute(&lab.admin()), "send pi1 dump");
    own_link.cut_before(false, b"piece");
    piped.read(3_000_000);
    boxes_link.cut_before(true, b"piece");
    piped.read(3_000_000);
    pi1.kill();
    lab.wait_until("pi1", "down");
    pi1.start();
    piped.read(3_000_000);
    lab.restart_broker(Signal::KILL);
    piped.assert_gets(&data);
    assert_eq!(effects(&pi1), "dumped");
}

#[test]
fn an_action_goes_on_without_a_reader_that_has_frozen_and_that_one_says_what_it_has_missed() {
    let lab = Lab::start();
    let data = write_random(&lab, "data", 10_000_000);
    let _pi1 = box_with(&lab, "pi1", DUMP);
    let mut piped = Piped::start(&lab, &lab.admin(), "send pi1 brief --id frozen");
    piped.ctl.signal(Signal::STOP);
    // The wait for its reader does not count towards its time limit.
    lab.ctl("job frozen --wait").ok();
    piped.ctl.signal(Signal::CONT);
    piped.read(u64::MAX);
    piped
        .ctl
        .wait()
        .exits(7)
        .says("the output of pi1 is not whole");
    assert!(data.starts_with(&piped.got) && piped.got.len() < data.len());
}

#[test]
fn a_reader_that_leaves_holds_up_nothing_and_one_that_stays_does_not_lift_the_time_limit() {
    let lab = Lab::start();
    write_random(&lab, "data", 10_000_000);
    let _pi1 = box_with(&lab, "pi1", DUMP);
    let Piped { mut ctl, pipe, .. } = Piped::start(&lab, &lab.admin(), "send pi1 dump --id closed");
    drop(pipe);
    ctl.wait().exits(141);
    lab.ctl("job closed --wait 15s").ok();

    let mut piped = Piped::start(&lab, &lab.admin(), "send pi1 dump --id left");
    piped.ctl.end(Signal::INT).exits(4);
    lab.ctl("job left --wait 15s").ok();

    let _stuck = Piped::start(&lab, &lab.admin(), "send pi1 endless --id stuck");
    lab.ctl("job stuck --wait 15s")
        .exits(1)
        .says("time limit of 2s");
}

#[test]
fn on_a_slow_link_output_leaves_room_for_heartbeats_and_other_commands() {
    let lab = Lab::start();
    let data = write_random(&lab, "data", 10_000_000);
    let (_pi1, link) = box_behind_proxy(&lab, "pi1", &format!("heartbeat = '2s'\n{DUMP}"));
    lab.wait_until("pi1", "up");
    link.throttle(Some(64));
    let mut send = lab.spawn_ctl("send pi1 dump");
    eventually("output flows", || {
        (send.stdout().len() > 20_000).then_some(())
    });
    for _ in 0..5 {
        let before = link.carried(true);
        lab.ctl("send pi1 ping").ok();
        assert!(link.carried(true) < before + 32_000);
    }
    assert_eq!(lab.describe("pi1")["state"], "up");
    link.throttle(None);
    assert!(send.wait().ok().raw_stdout == data);
}

#[test]
fn following_names_each_lines_box_and_ctrl_c_cancels_what_runs_and_what_is_queued() {
    let lab = Lab::start();
    let config = "[actions.count]\nrun = ['sh', '-c', 'seq 200000; printf half >&2']";
    let [nas, pi1, mut pi2] = ["nas", "pi1", "pi2"].map(|name| box_with(&lab, name, config));
    let counted = lab
        .ctl("send nas,pi1 count --follow")
        .ok()
        .says("nas | half")
        .says("2 ok");
    for name in ["nas", "pi1"] {
        let numbers = counted
            .stdout
            .lines()
            .filter_map(|line| line.strip_prefix(&format!("{name} | ")));
        assert!(numbers.map(|it| it.parse::<u32>().unwrap()).eq(1..=200_000));
    }
    assert_eq!(counted.stdout.lines().count(), 400_000);
    let lines = lab.ctl("--json send pi1 count --follow").ok().json();
    let stdout: String = lines
        .iter()
        .map(|it| it["stdout"].as_str().unwrap())
        .collect();
    assert_eq!(stdout.lines().count(), 200_000);
    let last = lines.last().unwrap();
    assert!(last["status"] == "ok" && last["truncated"] == false && last["reason"].is_null());

    take_away(&lab, &mut pi2);
    let mut send = lab.spawn_ctl("send * hold n=a --follow --id held");
    send.wait_for_nth("| holding a", 2);
    send.end(Signal::INT).exits(1).says("3 cancelled");
    wait_for_death(&nas, "pid-a");
    wait_for_death(&pi1, "pid-a");
}

#[test]
fn a_running_job_shows_what_it_has_printed_to_its_sender_and_to_an_admin() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    let _pi2 = box_with(&lab, "pi2", "");
    let [ana, bob] = ["ana", "bob"].map(|name| lab.login(name, "operator"));
    lab.ctl_as(&ana, "send pi1,pi2 hold n=a --id long --detach")
        .ok();
    eventually("both have printed", || {
        let lines = lab.ctl("--json job long").json();
        (column(&lines, "stdout") == "holding a\n holding a\n").then_some(())
    });
    assert_eq!(
        lab.ctl_as(&ana, "job long --agent pi1").exits(4).stdout,
        "holding a\n"
    );
    lab.ctl_as(&bob, "job long").exits(3);
    pi1.kill();
    lab.wait_until("pi1", "down");
    lab.ctl("job long --agent pi1")
        .exits(4)
        .says("its box is down");
}

#[test]
fn a_live_message_reads_only_its_senders_output_and_carries_no_command_past_the_history() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", "");
    lab.ctl("send pi1 hold n=secret --id 7 --detach").ok();
    wait_for_effects(&pi1, "secret");
    let live = |sender: &mut Sender, payload| {
        sender
            .commands
            .publish(live(sender, "hold", payload))
            .reason
    };
    let mut bob = Sender::new(&lab.login("bob", "operator"));
    let mut admin = Sender::new(&lab.admin());
    assert_eq!(live(&mut bob, peek()), PubAckReason::Success);
    assert_eq!(live(&mut admin, peek()), PubAckReason::Success);
    assert!(has(&admin.replies.take().payload, "holding secret"));
    assert_eq!(bob.ask("ping", "")["stdout"], "pong\n");
    let command =
        Encoding::Cbor.encode(&serde_json::json!({ "id": "8", "args": { "n": "hidden" } }));
    assert_eq!(live(&mut bob, command), PubAckReason::NotAuthorized);
}

#[test]
fn a_flood_of_peeks_at_a_runner_that_is_held_up_does_not_keep_its_job_from_ending() {
    let lab = Lab::start();
    write_random(&lab, "data", 200_000);
    let config = "[actions.loud]\nrun = ['sh', '-c', 'cat ../data; cat ../data >&2; sh ../hold.sh a']\ndir = '$DIR'";
    let pi1 = box_with(&lab, "pi1", config);
    lab.ctl("send pi1 loud --id 7 --detach").ok();
    wait_for_effects(&pi1, "a");
    let mut admin = Sender::new(&lab.admin());
    rustix::process::kill_process(pi1.runners()[0], Signal::STOP).unwrap();
    for _ in 0..2_000 {
        admin.commands.publish(live(&admin, "loud", peek()));
    }
    rustix::process::kill_process(pi1.runners()[0], Signal::CONT).unwrap();
    drop(admin);
    release(&pi1, "a");
    lab.ctl("job 7 --wait").ok();
}
