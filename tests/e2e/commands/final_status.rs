//! What Roost knows where it says "never ran", `ok`, `running` or `interrupted`.

use roost_rig::{Setup, let_pass};

use super::*;

fn briefly_remembering() -> Lab {
    Lab::with(Setup {
        config: "[history]\nmax_age = '1s'",
        ..Setup::default()
    })
}

#[test]
fn an_id_that_has_run_is_still_known_after_its_output_is_pruned() {
    let lab = briefly_remembering();
    let mut pi1 = box_with(&lab, "pi1", "");
    lab.ctl("send pi1 note n=a --id old").ok();
    eventually("it is pruned", || {
        lab.ctl("--json jobs").ok().stdout.is_empty().then_some(())
    });
    take_away(&lab, &mut pi1);
    let again = lab
        .ctl("--json send pi1 note n=a --id old --ttl 1s --wait 60s")
        .exits(7);
    assert_eq!(again.json()[0]["earlier"], true);
    assert_eq!(effects(&pi1), "a");
}

#[test]
fn an_id_that_is_used_again_says_that_this_is_the_earlier_result_and_of_when() {
    let lab = Lab::with(Setup {
        roles: "[roles.narrow]\npublish = ['roost/cmd/+/+/{id}']\nsubscribe = ['roost/reply/{id}/#']",
        ..Setup::default()
    });
    let _pi1 = box_with(&lab, "pi1", "");
    for login in [lab.admin(), lab.login("cron", "narrow")] {
        let nightly = |json| {
            lab.ctl_as(&login, &format!("{json} send pi1 note n=a --id nightly"))
                .ok()
        };
        let first = nightly("--json");
        assert_eq!(
            (&*first.stderr, &first.json()[0]["earlier"]),
            ("", &Value::Null)
        );
        let second = nightly("");
        assert_eq!(second.stdout, "a\n");
        assert!(
            second.stderr.contains("the earlier result"),
            "{}",
            second.stderr
        );
        let third = nightly("--json").json().remove(0);
        let ran: jiff::Timestamp = third["finished"].as_str().unwrap().parse().unwrap();
        assert!(
            third["earlier"] == true && ran.duration_until(jiff::Timestamp::now()).as_secs() < 600
        );
    }
}

#[test]
fn a_command_that_is_cancelled_or_expired_is_not_revived_by_its_id() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    take_away(&lab, &mut pi1);
    lab.ctl("send pi1 note n=a --id cancelled").exits(4);
    lab.ctl("cancel cancelled").ok();
    lab.ctl("send pi1 note n=b --id expired --ttl 1s --wait 60s")
        .exits(3);
    pi1.start();
    lab.ctl("send pi1 note n=a --id cancelled")
        .exits(1)
        .says("earlier");
    lab.ctl("send pi1 note n=b --id expired")
        .exits(3)
        .says("earlier");
    assert_eq!(effects(&pi1), "");
}

#[test]
fn a_bare_repeat_of_a_cancelled_command_does_not_reach_a_box_that_has_not_heard_of_the_cancel() {
    let mut lab = Lab::start();
    let login = lab.login("pi1", "agent");
    let repeat = r#"{"id":"r1"}"#;
    Sender::new(&lab.admin()).send("ping", repeat);
    lab.ctl("cancel r1").ok();
    for next in ["before", "after-a-restart"] {
        let mut agent = Mqtt::connect_with(&login, roost_rig::mqtt::resume("pi1"));
        let mut sender = Sender::new(&lab.admin());
        sender.send("ping", repeat);
        sender.send("ping", &format!(r#"{{"id":"{next}"}}"#));
        assert!(has(&agent.take().payload, next));
        agent.leave();
        assert_eq!(job(&lab, "r1")["status"], "cancelled");
        lab.restart_broker(roost_rig::Signal::TERM);
    }
}

#[test]
fn what_was_given_up_with_a_boxs_login_never_starts_under_its_next() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    lab.ctl("send pi1 hold n=a --id ahead --detach").ok();
    lab.ctl("send pi1 note n=given-up --id waiting --detach")
        .ok();
    wait_for_effects(&pi1, "a");
    lab.ctl("send pi1 ping").ok();
    pi1.kill();
    lab.ctl("user remove pi1").ok();
    assert_eq!(job(&lab, "waiting")["status"], "interrupted");

    release(&pi1, "a");
    pi1.login = Some(lab.login("pi1", "agent"));
    pi1.start();
    lab.ctl("send pi1 note n=end --wait 60s").ok();
    assert_eq!(effects(&pi1), "a end");
}

#[test]
fn a_recreated_login_gets_neither_the_results_nor_the_ids_of_its_predecessor() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", "");
    let ana = lab.login("ana", "operator");
    lab.ctl_as(&ana, "send pi1 note n=a --id done").ok();
    lab.ctl_as(&ana, "send pi1 hold n=secret --id under-way --detach")
        .ok();
    wait_for_effects(&pi1, "a secret");
    lab.ctl("user remove ana").ok();

    let mut successor = Sender::new(&lab.login("ana", "operator"));
    release(&pi1, "secret");
    wait_for_status(&lab, "under-way", "ok");
    assert_eq!(
        successor.ask("note", r#"{"id":"done","args":{"n":"b"}}"#)["stdout"],
        "b\n"
    );
    assert_eq!(effects(&pi1), "a secret b");
}

#[test]
fn a_command_that_asks_for_no_progress_is_running_in_the_history_and_in_the_counts() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", "");
    let mut ana = Sender::new(&lab.login("ana", "operator"));
    ana.send("hold", r#"{"id":"quiet","args":{"n":"a"}}"#);
    ana.send("note", r#"{"id":"behind","args":{"n":"b"}}"#);
    wait_for_status(&lab, "quiet", "running");
    let table = lab.ctl("agents").ok().stdout;
    let count = |heading| {
        table.lines().nth(1).unwrap()[table.find(heading).unwrap()..]
            .split_whitespace()
            .next()
    };
    assert_eq!(
        [count("RUNNING"), count("QUEUED")],
        [Some("1"); 2],
        "{table}"
    );
    release(&pi1, "a");
    assert_eq!(ana.reply()["status"], "ok");
}

#[test]
fn a_box_that_has_a_token_and_has_never_booted_takes_commands() {
    let lab = Lab::start();
    let mut token: roost_proto::Token = column(&lab.ctl("--json enroll pi1").ok().json(), "token")
        .parse()
        .unwrap();
    token.addresses = vec![lab.tls.to_string()];
    lab.ctl("send pi1 note n=first --id first")
        .exits(4)
        .says("queued");
    let mut pi1 = Agent::new(lab.path("pi1"), None, ACTIONS);
    let mut join = pi1.command();
    join.args(["--join", &token.encode()]);
    pi1.spawn(join);
    assert_eq!(lab.ctl("job first --wait").ok().stdout, "first\n");
}

#[test]
fn a_command_whose_deadline_passes_while_it_waits_on_the_box_is_expired_and_never_starts() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    lab.ctl("send pi1 hold n=a --detach").ok();
    lab.ctl("send pi1 note n=late --id late --ttl 2s --detach")
        .ok();
    lab.ctl("send pi1 ping").ok();
    pi1.kill();
    let_pass(4);
    assert_eq!(
        job(&lab, "late")["status"],
        "queued",
        "only the box knows whether it has started"
    );
    release(&pi1, "a");
    pi1.start();
    wait_for_status(&lab, "late", "expired");
}
