//! What the box's journal makes of duplicates, crashes, reboots and its own loss.

use roost_rig::{Setup, Signal};

use super::*;

/// Makes the journal of a stopped agent believe that its open commands are from an earlier boot.
fn reboot(agent: &Agent) {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let sql = "UPDATE command SET pending = unhex(replace(hex(pending), hex(?1), hex(?2))) WHERE state < 2";
    let journal = rusqlite::Connection::open(agent.dir.join("journal.db")).unwrap();
    assert!(
        journal
            .execute(sql, [boot.trim(), &"0".repeat(boot.trim().len())])
            .unwrap()
            > 0
    );
}

pub(super) fn lose_journal(agent: &Agent) {
    ["", "-wal", "-shm"]
        .iter()
        .for_each(|end| _ = fs::remove_file(agent.dir.join(format!("journal.db{end}"))));
}

#[test]
fn a_duplicate_while_the_first_copy_runs_gives_both_callers_the_one_result() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", "");
    let mut ana = Sender::new(&lab.login("ana", "operator"));
    let twice = r#"{"id":"twice","args":{"n":"a"}}"#;
    for caller in ["one", "two"] {
        let response_topic = Some(format!("roost/reply/ana/pi1/{caller}"));
        let properties = PublishProperties {
            response_topic,
            correlation_data: Some(caller.into()),
            ..Default::default()
        };
        ana.commands.publish(ana.command("hold", twice, properties));
        wait_for_effects(&pi1, "a");
    }
    assert_eq!(ana.ask("ping", "")["stdout"], "pong\n");
    release(&pi1, "a");
    let [one, two] = ["one", "two"].map(|caller| {
        let reply = ana.replies.take();
        assert_eq!(reply.topic, format!("roost/reply/ana/pi1/{caller}"));
        assert_eq!(reply.properties.unwrap().correlation_data.unwrap(), caller);
        serde_json::from_slice::<Value>(&reply.payload).unwrap()
    });
    assert_eq!((&one["status"], &one), (&"ok".into(), &two));
    assert_eq!((ana.ask("hold", twice), effects(&pi1)), (one, "a".into()));
}

#[test]
fn an_id_belongs_to_one_sender_and_one_content() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", "");
    let ana = lab.login("ana", "operator");
    lab.ctl("send pi1 note n=a --id same").ok();
    lab.ctl("send pi1 note n=b --id same")
        .exits(3)
        .says("already used");
    lab.ctl_as(&ana, "send pi1 note n=a --id same").ok();
    lab.ctl("send pi1 note n=a --id same").ok();
    assert_eq!(effects(&pi1), "a a");
}

#[test]
fn a_command_without_an_id_with_a_foreign_response_topic_or_in_bad_json_is_refused() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", "");
    let mut ana = Sender::new(&lab.login("ana", "operator"));
    for (payload, topic, why) in [
        (r#"{"args":{"n":"a"}}"#, None, "no `id`"),
        (
            r#"{"id":"1","args":{"n":"a"}}"#,
            Some("roost/reply/admin/pi1".into()),
            "Response Topic",
        ),
        (r#"{"id":"2","args""#, None, "bad JSON"),
    ] {
        let properties = PublishProperties {
            response_topic: topic,
            ..Default::default()
        };
        ana.commands
            .publish(ana.command("note", payload, properties));
        let reply = ana.reply();
        assert!(
            reply["status"] == "refused" && reply["reason"].as_str().unwrap().contains(why),
            "{reply}"
        );
    }
    assert_eq!(effects(&pi1), "");
}

#[test]
fn a_retained_command_never_runs() {
    let roles = "[roles.careless]\npublish = ['roost/cmd/+/+/{id}']\nretain = ['roost/cmd/+/+/{id}']\n\
                 subscribe = ['roost/reply/{id}/#']";
    let lab = Lab::with(Setup {
        roles,
        ..Setup::default()
    });
    let mut pi1 = box_with(&lab, "pi1", "");
    let mut ana = Sender::new(&lab.login("ana", "careless"));
    let command = ana.command(
        "note",
        r#"{"id":"kept","args":{"n":"a"}}"#,
        Default::default(),
    );
    ana.commands.publish(Publish {
        retain: true,
        ..command
    });
    lab.ctl("job kept --wait").exits(3).says("retain");
    pi1.stop();
    pi1.start();
    lab.ctl("send pi1 note n=last --wait 60s").ok();
    assert_eq!(effects(&pi1), "last");
}

#[test]
fn after_a_crash_a_repeatable_action_runs_again_and_its_first_run_is_ended() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", &hold_as("again", "repeatable = true"));
    lab.ctl("send pi1 again n=a --id safe --detach").ok();
    wait_for_effects(&pi1, "a");
    lab.ctl("send pi1 ping").ok();
    pi1.kill_with_runners();
    fs::rename(pi1.dir.join("pid-a"), pi1.dir.join("pid-first")).unwrap();
    pi1.start();
    wait_for_effects(&pi1, "a a");
    wait_for_death(&pi1, "pid-first");
    release(&pi1, "a");
    lab.ctl("job safe --wait").ok();
}

const REBOOT: &str =
    "[actions.reboot]\nrun = ['sh', '-c', 'echo down >> $DIR/effects']\nreboots = true";

#[test]
fn a_reboot_is_ok_only_from_the_new_boot_and_what_waited_behind_it_runs_then() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", REBOOT);
    lab.ctl("send pi1 reboot --id boot --detach").ok();
    lab.ctl("send pi1 note n=after --id next --detach").ok();
    wait_for_effects(&pi1, "down");
    lab.ctl("send pi1 ping").ok();
    pi1.stop();
    assert_eq!(job(&lab, "boot")["status"], "running");
    reboot(&pi1);
    pi1.start();
    lab.ctl("job boot --wait").ok().says("the box has rebooted");
    assert_eq!(
        Sender::new(&lab.admin()).ask("reboot", r#"{"id":"boot"}"#)["action"],
        "reboot"
    );
    lab.ctl("job next --wait").ok();
    assert_eq!(effects(&pi1), "down after");
}

#[test]
fn ctl_waits_for_the_new_boot_without_being_told_to() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", REBOOT);
    lab.wait_for_actions("pi1");
    let mut send = lab.spawn_ctl("send pi1 reboot --id boot");
    wait_for_effects(&pi1, "down");
    wait_for_status(&lab, "boot", "running");
    take_away(&lab, &mut pi1);
    lab.ctl("send pi1 reboot").exits(4);
    reboot(&pi1);
    pi1.start();
    send.wait().ok();
}

#[test]
fn a_reboot_that_does_not_happen_is_never_ok() {
    let lab = Lab::start();
    let hollow = "[actions.hollow]\nrun = ['true']\nreboots = true\ntimeout = '300ms'";
    let mut pi1 = box_with(&lab, "pi1", &format!("{REBOOT}\ntimeout = '3s'\n{hollow}"));
    assert_eq!(
        lab.ctl("--json send pi1 hollow").exits(1).json()[0]["status"],
        "timeout"
    );
    lab.ctl("send pi1 reboot --id boot --detach").ok();
    wait_for_effects(&pi1, "down");
    pi1.kill();
    pi1.start();
    lab.ctl("job boot --wait").exits(1).says("did not reboot");
}

#[test]
fn a_power_cut_half_way_through_an_action_that_reboots_is_not_its_reboot() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", &hold_as("upgrade", "reboots = true"));
    lab.ctl("send pi1 upgrade n=a --id cut --detach").ok();
    wait_for_effects(&pi1, "a");
    pi1.kill_with_runners();
    reboot(&pi1);
    pi1.start();
    lab.ctl("job cut --wait").exits(5);
}

/// The exit code of an action that reboots, whose runner gets SIGTERM while systemd is in this state.
fn stop_runner_and_reboot(state: &str, exit: i32) {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", &hold_as("upgrade", "reboots = true"));
    pi1.stop();
    let systemctl = lab.write("bin/systemctl", format!("#!/bin/sh\necho {state}"));
    fs::set_permissions(
        systemctl,
        std::os::unix::fs::PermissionsExt::from_mode(0o755),
    )
    .unwrap();
    let mut command = pi1.command();
    command.env(
        "PATH",
        format!("{}:/usr/bin:/bin", lab.path("bin").display()),
    );
    pi1.spawn(command).wait_for("up as");
    lab.ctl("send pi1 upgrade n=a --id stopped --detach").ok();
    wait_for_effects(&pi1, "a");
    pi1.kill();
    assert_eq!(pi1.end_runners(Signal::TERM), 1);
    reboot(&pi1);
    pi1.start();
    lab.ctl("job stopped --wait").exits(exit).says("holding a");
}

#[test]
fn a_runner_that_is_stopped_has_had_its_reboot_only_if_the_machine_is_going_down() {
    stop_runner_and_reboot("running", 5);
    stop_runner_and_reboot("stopping", 0);
}

#[test]
fn a_cancel_ends_the_wait_for_a_reboot_and_the_agent_can_then_stop() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", &format!("{REBOOT}\ntimeout = '1h'"));
    lab.ctl("send pi1 reboot --id boot --detach").ok();
    wait_for_status(&lab, "boot", "running");
    wait_for_effects(&pi1, "down");
    lab.ctl("send pi1 ping").ok();
    lab.ctl("send pi1 cancel id=boot").ok();
    pi1.stop();
    pi1.start();
    wait_for_status(&lab, "boot", "cancelled");
    assert_eq!(job(&lab, "boot")["started"], true);
}

#[test]
fn a_result_outlives_an_outage_and_a_restart_until_the_broker_has_it() {
    let mut lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    lab.ctl("send pi1 hold n=a --id kept --detach").ok();
    wait_for_effects(&pi1, "a");
    lab.broker.end(Signal::KILL);
    release(&pi1, "a");
    pi1.stop();
    lab.start_broker();
    pi1.start();
    assert_eq!(
        lab.ctl("job kept --wait").ok().stdout,
        "holding a\nreleased a\n"
    );
}

#[test]
fn a_lost_journal_interrupts_what_it_had_taken_even_if_that_is_cancelled_or_retried() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    lab.ctl("send pi1 hold n=a --id taken --detach").ok();
    wait_for_effects(&pi1, "a");
    // Without `progress`, the history cannot know that this one has got anywhere.
    let mut quiet = Sender::new(&lab.admin());
    quiet.send("note", r#"{"id":"quiet","args":{"n":"b"}}"#);
    // The second answer shows that the broker has had the acknowledgements before the first.
    (0..2).for_each(|_| _ = lab.ctl("send pi1 ping").ok());
    pi1.kill();
    lose_journal(&pi1);
    lab.wait_until("pi1", "down");
    lab.ctl("cancel quiet").exits(4);
    lab.ctl("send pi1 note n=new --id queued").exits(4);
    pi1.start();
    lab.ctl("job taken --wait")
        .exits(5)
        .says("lost its journal");
    lab.ctl("job quiet --wait").exits(5);
    wait_for_death(&pi1, "pid-a");
    lab.ctl("job queued --wait").ok();
    lab.ctl("send pi1 hold n=a --id taken").exits(5);
    lab.ctl("send pi1 note n=last").ok();
    assert_eq!(effects(&pi1), "a new last");
}

#[test]
fn a_box_under_a_new_name_gives_up_the_replies_that_it_owed_under_the_old_one() {
    let lab = Lab::start();
    let mut agent = box_with(&lab, "pi1", "");
    lab.ctl("send pi1 hold n=a --detach").ok();
    wait_for_effects(&agent, "a");
    agent.kill_with_runners();
    agent.login = Some(lab.login("pi2", "agent"));
    agent.start();
    agent
        .process()
        .wait_for("dropped a reply for roost/reply/admin/pi1");
    lab.ctl("send pi2 note n=b --wait 60s").ok();
    assert!(!lab.broker.log().contains("denied"));
}

#[test]
fn a_reply_that_the_rules_refuse_is_kept_until_they_allow_it() {
    let mut lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    lab.edit_rules(|rules| rules.replacen(r#", "roost/reply/+/{id}/#""#, "", 1));
    lab.ctl("send pi1 note n=a --id kept --detach").ok();
    pi1.process().wait_for("refused a reply, which is kept");
    pi1.kill();
    lab.edit_rules(|_| roost_acl::SHIPPED.into());
    pi1.start();
    assert_eq!(
        (lab.ctl("job kept --wait").ok().stdout, effects(&pi1)),
        ("a\n".into(), "a".into())
    );
}
