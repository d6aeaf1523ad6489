//! The ways in which "no reply" misleads, as the person who sends the command sees them.

use roost_rig::Signal;

use super::*;

#[test]
fn a_command_for_a_box_that_is_away_is_queued_and_runs_once_when_it_is_back() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    take_away(&lab, &mut pi1);
    lab.ctl("send pi1 note n=a --id away")
        .exits(4)
        .says("the box is down");
    assert_eq!(
        (&job(&lab, "away")["status"], &lab.describe("pi1")["queued"]),
        (&"queued".into(), &1.into())
    );
    let mut impatient = lab.spawn_ctl("send pi1 note n=a --id away --wait 60s");
    pi1.start();
    assert_eq!(impatient.wait().ok().stdout, "a\n");
    lab.ctl("send pi1 note n=last --id last").ok();
    wait_for_status(&lab, "last", "ok");
    assert_eq!(
        (effects(&pi1), &lab.describe("pi1")["queued"]),
        ("a last".into(), &0.into())
    );
}

#[test]
fn a_retry_after_a_lost_reply_gets_the_result_of_the_one_run() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", "");
    let proxy = Proxy::to(lab.plain);
    proxy.judge(|to_server, piece| {
        (!to_server && has(piece, "roost/reply/admin/pi1")).then_some((0, true))
    });
    let send = "send pi1 note n=a --id lost";
    let mut first =
        roost_rig::Process::spawn(&mut lab.ctl_command(&proxy.reroute(&lab.admin()), send));
    wait_for_effects(&pi1, "a");
    first.end(Signal::KILL);
    assert_eq!(lab.ctl(send).ok().stdout, "a\n");
    lab.ctl("send pi1 note n=last").ok();
    assert_eq!(effects(&pi1), "a last");
}

#[test]
fn a_box_that_dies_between_the_work_and_its_reply_reports_the_real_result() {
    let lab = Lab::start();
    let (mut pi1, proxy) = box_behind_proxy(&lab, "pi1", "");
    let (swallowed, reply) = std::sync::mpsc::channel();
    proxy.judge(move |to_server, piece| {
        (to_server && has(piece, "a-result\n") && has(piece, "bok"))
            .then(|| (0, swallowed.send(()).is_ok()))
    });
    let mut send = lab.spawn_ctl("send pi1 note n=a-result --id dies");
    reply.recv_timeout(roost_rig::PATIENCE).unwrap();
    pi1.kill();
    proxy.judge(|_, _| None);
    send.wait().exits(4);
    assert!(job(&lab, "dies")["finished"].is_null());
    pi1.start();
    assert_eq!(lab.ctl("job dies --wait").ok().stdout, "a-result\n");
    assert_eq!(effects(&pi1), "a-result");
}

#[test]
fn a_box_that_dies_in_the_middle_reports_interrupted_and_never_runs_it_again() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    let mut send = lab.spawn_ctl("send pi1 hold n=a --id dies");
    send.wait_for("holding a");
    pi1.kill_with_runners();
    send.wait()
        .exits(4)
        .says("is running on pi1: the box has gone down");
    pi1.start();
    lab.ctl("job dies --wait").exits(5).says("check the box");
    assert_eq!(
        Sender::new(&lab.admin()).ask("hold", r#"{"id":"dies","args":{"n":"a"}}"#)["status"],
        "interrupted"
    );
    lab.ctl("send pi1 note n=last").ok();
    assert_eq!(effects(&pi1), "a last");
}

#[test]
fn a_command_that_is_cancelled_or_expires_in_the_brokers_queue_never_runs() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    take_away(&lab, &mut pi1);
    lab.ctl("send pi1 note n=a --id regret").exits(4);
    let mut waiting = lab.spawn_ctl("job regret --wait");
    lab.ctl("cancel regret")
        .ok()
        .says("withdrawn from the broker's queue");
    waiting.wait().exits(1);
    assert_eq!(job(&lab, "regret")["started"], false);
    lab.ctl("send pi1 note n=b --id late --ttl 1s --wait 60s")
        .exits(3)
        .says("expired, and has not run");
    pi1.start();
    lab.ctl("send pi1 note n=last").ok();
    assert_eq!(effects(&pi1), "last");
    assert_eq!(
        column(&lab.ctl("--json jobs").json(), "status"),
        "ok expired cancelled"
    );
}

#[test]
fn a_command_that_is_cancelled_or_expires_while_it_waits_on_the_box_never_runs() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", "");
    lab.ctl("send pi1 hold n=first --detach").ok();
    lab.ctl("send pi1 note n=a --id regret --detach").ok();
    lab.ctl("send pi1 ping").ok();
    lab.ctl("cancel regret");
    lab.ctl("job regret --wait")
        .exits(1)
        .says("cancelled on the box before it started");
    lab.ctl("send pi1 note n=last --id last --detach").ok();
    lab.ctl("send pi1 note n=b --ttl 2s")
        .exits(3)
        .says("expired, and has not run");
    release(&pi1, "first");
    lab.ctl("job last --wait").ok();
    lab.ctl("send pi1 note n=sentinel").ok();
    assert_eq!(effects(&pi1), "first last sentinel");
}

#[test]
fn cancelling_a_running_command_kills_it_and_says_that_it_had_started() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", "");
    let mut send = lab.spawn_ctl("send pi1 hold n=a --id long");
    wait_for_effects(&pi1, "a");
    lab.ctl("cancel lo");
    send.wait().exits(1).says("killed on request");
    wait_for_death(&pi1, "pid-a");
    assert_eq!(
        (&job(&lab, "long")["started"], &job(&lab, "long")["stdout"]),
        (&true.into(), &"holding a\n".into())
    );
    lab.ctl("send pi1 ping --id over").ok();
    lab.ctl("cancel over").exits(1).says("had already finished");
}
