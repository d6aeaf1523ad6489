//! `ctl send` to several boxes, over a bad connection, and `ctl watch`.

use roost_rig::{Process, Setup, Signal};

use super::*;

#[test]
fn a_target_is_names_globs_and_tags_and_each_box_gets_the_command_once() {
    let lab = Lab::start();
    ["web1", "web2", "db"]
        .iter()
        .for_each(|name| _ = lab.login(name, "agent"));
    lab.login("web-sensor", "sensor");
    lab.ctl("tag add web1,db attic spare").ok();
    lab.ctl("tag remove db @spare").ok();
    for (target, boxes) in [
        ("web*", "web1 web2"),
        ("@attic", "db web1"),
        ("@spare,WEB1,web?", "web1 web2"),
    ] {
        assert_eq!(
            column(
                &lab.ctl(&format!("--json send {target} ping --detach"))
                    .ok()
                    .json(),
                "agent"
            ),
            boxes
        );
    }
    for (target, why) in [
        ("db,@atic", "did you mean `@attic`?"),
        ("db,x*", "no agent matches"),
        ("web-sensor", "takes no commands"),
    ] {
        lab.ctl(&format!("send {target} ping")).exits(3).says(why);
    }
    assert_eq!(lab.ctl("--json jobs").json().len(), 6);
}

#[test]
fn a_rolling_run_stops_at_the_first_failure_and_goes_on_under_the_same_id() {
    let lab = Lab::start();
    let mut boxes = ["a", "b", "c"].map(|name| box_with(&lab, name, ""));
    lab.write("b/broken-1", "");
    assert_eq!(
        column(
            &lab.ctl("--json send * note n=1 --batch 1").exits(1).json(),
            "status"
        ),
        "ok failed skipped"
    );
    take_away(&lab, &mut boxes[1]);
    let send = "--json send * note n=2 --batch 1 --id roll";
    assert_eq!(
        column(&lab.ctl(send).exits(4).json(), "status"),
        "ok queued skipped"
    );
    boxes[1].start();
    lab.ctl(&format!("{send} --wait 60s")).ok();
    assert_eq!(boxes.each_ref().map(effects), ["1 2", "2", "2"]);
}

#[test]
fn output_streams_and_ctrl_c_leaves_the_job_running() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", "");
    let mut send = lab.spawn_ctl("send pi1 hold n=a --id long");
    send.wait_for("holding a");
    send.end(Signal::INT)
        .exits(4)
        .says("`ctl job long --wait`")
        .says("`ctl cancel long`");
    lab.ctl("job long --wait 100ms").exits(4);
    release(&pi1, "a");
    assert_eq!(
        lab.ctl("job long --wait").ok().stdout,
        "holding a\nreleased a\n"
    );
}

#[test]
fn a_connection_that_drops_at_any_point_of_a_send_gives_one_run_and_its_output_once() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", "");
    let proxy = Proxy::to(lab.plain);
    let through = proxy.reroute(&lab.admin());
    proxy.cut_before(true, b"roost/cmd/pi1");
    assert_eq!(
        lab.ctl_as(&through, "send pi1 note n=unsent").ok().stdout,
        "unsent\n"
    );
    let mut once = true;
    proxy.judge(move |_, piece| {
        (has(piece, "roost/cmd/pi1") && std::mem::take(&mut once)).then_some((piece.len(), false))
    });
    assert_eq!(
        lab.ctl_as(&through, "send pi1 note n=unacked").ok().stdout,
        "unacked\n"
    );

    let mut send = Process::spawn(&mut lab.ctl_command(&through, "send pi1 hold n=a"));
    send.wait_for("holding a");
    proxy.cut_before(false, b"released a");
    release(&pi1, "a");
    assert_eq!(send.wait().ok().stdout, "holding a\nreleased a\n");
    assert_eq!(
        (effects(&pi1), lab.ctl("--json jobs").json().len()),
        ("unsent unacked a".into(), 3)
    );
}

#[test]
fn a_lost_answer_reads_as_unknown_and_names_the_id_for_a_retry() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", "");
    let proxy = Proxy::to(lab.plain);
    let mut sent = false;
    proxy.judge(move |_, piece| {
        let was_sent = sent;
        sent |= has(piece, "roost/cmd/pi1");
        was_sent.then_some((0, false))
    });
    let lost = lab.ctl_as(&proxy.reroute(&lab.admin()), "send pi1 note n=a --id lost");
    lost.exits(6)
        .says("may or may not have been queued")
        .says("--id lost");
    lab.ctl("send pi1 note n=a --id lost").ok();
    assert_eq!(effects(&pi1), "a");
}

#[test]
fn a_retry_that_the_broker_refuses_does_not_say_that_the_first_copy_never_ran() {
    let lab = Lab::with(Setup {
        config: "[limits]\nqueue_bytes = 100000",
        ..Setup::default()
    });
    lab.login("pi1", "agent");
    let send = |id: &str| lab.ctl(&format!("send pi1 note n={} --id {id}", "x".repeat(30_000)));
    let full = (0..5)
        .find(|n| send(&format!("job{n}")).code == Some(3))
        .unwrap();
    assert!(full > 0);
    send("job0").exits(4).says("is queued");
}

#[test]
fn a_retry_for_a_box_that_has_left_gives_the_result_from_the_history() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    lab.ctl("send pi1 note n=a --id done").ok();
    take_away(&lab, &mut pi1);
    assert_eq!(lab.ctl("send pi1 note n=a --id done").ok().stdout, "a\n");
}

#[test]
fn watch_shows_each_change_even_to_a_dashboard() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "heartbeat = '2s'");
    let watch = |login: &Profile| Process::spawn(&mut lab.ctl_command(login, "watch"));
    let watchers = [watch(&lab.admin()), watch(&lab.login("wall", "dashboard"))];
    watchers
        .iter()
        .for_each(|watcher| _ = watcher.wait_for("pi1 up"));
    pi1.kill();
    watchers
        .iter()
        .for_each(|watcher| _ = watcher.wait_for("pi1 down"));
    pi1.start();
    watchers
        .iter()
        .for_each(|watcher| _ = watcher.wait_for_nth("pi1 up", 2));
}

#[test]
fn the_outputs_of_two_runs_of_a_repeatable_action_are_not_spliced() {
    let lab = Lab::start();
    let config = "[actions.show]\nrun = ['sh', '-c', 'cat word; sh ../hold.sh a >/dev/null']\ndir = '$DIR'\nrepeatable = true";
    let mut pi1 = box_with(&lab, "pi1", config);
    lab.write("pi1/word", "first\n");
    let mut send = lab.spawn_ctl("send pi1 show --wait 60s");
    send.wait_for("first");
    pi1.kill_with_runners();
    lab.write("pi1/word", "the second\n");
    release(&pi1, "a");
    pi1.start();
    assert_eq!(
        send.wait().exits(7).says("started again").stdout,
        "first\nthe second\n"
    );
}
#[test]
fn a_target_can_leave_boxes_out_and_a_typo_in_that_sends_nothing() {
    let lab = Lab::start();
    let boxes = ["nas", "pi1", "pi2"].map(|name| box_with(&lab, name, ""));
    lab.ctl("tag add pi2 shed").ok();
    lab.ctl("send *,!nas note n=a").ok();
    lab.ctl("send !@shed,pi* note n=b").ok();
    lab.ctl("send *,!nass note n=c")
        .exits(3)
        .says("did you mean `nas`");
    lab.ctl("send pi1,!pi* note n=c")
        .exits(3)
        .says("leaves out every box");
    lab.ctl("send !nas note n=c").exits(2).says("*,!nas");
    assert_eq!(boxes.each_ref().map(effects), ["", "a b", "a"]);
}

#[test]
fn the_actions_of_several_boxes_are_listed_once_and_say_which_boxes_have_them() {
    let lab = Lab::start();
    let _boxes = [
        box_with(&lab, "pi1", ""),
        box_with(&lab, "pi2", &hold_as("own", "")),
    ];
    lab.login("pi3", "agent");
    let listed = eventually("both have told their actions", || {
        let listed = lab
            .ctl("--json actions pi*")
            .ok()
            .says("`pi3` has not told")
            .json();
        (listed.len() == 3 && listed[0]["agents"][1] == "pi2").then_some(listed)
    });
    assert_eq!(column(&listed, "name"), "hold note own");
    let text = lab.ctl("actions pi1,pi2").ok().says("only on pi2").stdout;
    assert_eq!(text.matches("only on").count(), 1);
    lab.ctl("agents")
        .ok()
        .says("VERSION")
        .says(env!("CARGO_PKG_VERSION"));
}

#[test]
fn a_rolling_batch_can_pass_over_boxes_that_are_down_and_queues_nothing_for_them() {
    let lab = Lab::start();
    let [a, mut b, c] = ["a", "b", "c"].map(|name| box_with(&lab, name, ""));
    lab.login("d", "agent");
    take_away(&lab, &mut b);
    let lines = lab
        .ctl("--json send * note n=1 --batch 1 --skip-down")
        .ok()
        .json();
    assert_eq!(column(&lines, "status"), "ok skipped ok skipped");
    assert_eq!(lines[1]["reason"], "the box is down");
    lab.ctl("send b note n=1 --skip-down")
        .exits(3)
        .says("the box is down");
    b.start();
    lab.ctl("send b note n=2 --wait 60s").ok();
    assert_eq!([&a, &b, &c].map(effects), ["1", "2", "1"]);
}

#[test]
fn a_command_says_what_it_waits_behind_but_not_what_another_login_has_sent() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", "");
    lab.ctl("send pi1 hold n=a --id long --detach").ok();
    wait_for_effects(&pi1, "a");
    let mut own = lab.spawn_ctl("send pi1 note n=b");
    own.wait_for("it waits behind `hold` (job long)");
    let ana = lab.login("ana", "operator");
    let other = lab.ctl_as(&ana, "send pi1 note n=c --wait 3s").exits(4);
    assert!(
        !other
            .says("behind a command that another login")
            .stderr
            .contains("hold")
    );
    assert_eq!(
        column(&lab.ctl("--json jobs").json(), "status"),
        "queued queued running"
    );
    release(&pi1, "a");
    assert_eq!(own.wait().ok().stdout, "b\n");
}
