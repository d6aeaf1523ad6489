//! What a token allows, and for how long.

use roost_client::Profile;
use roost_rig::{
    Lab, Signal, eventually,
    mqtt::{Mqtt, PubAckReason, message},
    run,
};

use super::{assert_answers, boxes, enroll, joined, refused, saved_login};

#[test]
fn a_token_lets_in_one_box() {
    let lab = Lab::start();
    let token = enroll(&lab, "pi1");
    let _pi1 = joined(&lab, "pi1", &token);
    refused(&lab, "second", &token).says("another box has used this token");
    assert_eq!(boxes(&lab), ["pi1"]);
    assert_answers(&lab, "pi1");
}

#[test]
fn an_agent_does_not_spend_a_token_that_is_meant_for_a_person() {
    let lab = Lab::start();
    let token = enroll(&lab, "ana --role operator");
    refused(&lab, "pi1", &token).says("`ctl join`");
    run(&mut lab.command("ctl", &format!("join {}", token.encode())))
        .ok()
        .says("joined as `ana`");
}

#[test]
fn no_token_takes_over_an_existing_name() {
    let lab = Lab::start();
    let first = enroll(&lab, "pi1");
    let second = enroll(&lab, "pi1");
    let _pi1 = joined(&lab, "pi1", &first);
    refused(&lab, "second", &second).says("the login `pi1` exists");
    lab.ctl("enroll pi1").exits(3).says("--replace");
    lab.ctl("enroll admin --replace")
        .exits(3)
        .says("has the role `admin`");
    let _promised = enroll(&lab, "pi1-2");
    let third = joined(&lab, "third", &enroll(&lab, "pi1 --reusable"));
    assert_eq!(&*saved_login(&third).name, "pi1-3");
    assert_answers(&lab, "pi1");
}

#[test]
fn a_box_flashed_anew_gets_its_old_name_tags_and_queue_with_replace() {
    let lab = Lab::start();
    let mut old = joined(&lab, "old", &enroll(&lab, "pi1 --tag garage"));
    old.stop();
    lab.ctl("send pi1 note n=7 --id waiting --detach").ok();
    lab.ctl("enroll pi2 --replace")
        .exits(3)
        .says("no login `pi2`");
    let new = joined(&lab, "new", &enroll(&lab, "pi1 --replace"));
    lab.ctl("job waiting --wait 60s").ok();
    assert_eq!(new.lines("notes"), ["7"]);
    assert_answers(&lab, "@garage");
    old.spawn(old.command())
        .wait_for("the name or the password is wrong");
}

#[test]
fn tokens_are_listed_across_a_restart_and_a_revoked_one_leaves_its_boxes_in() {
    let mut lab = Lab::start();
    let token = enroll(&lab, "shed --reusable --tag garden");
    let _shed = joined(&lab, "shed", &token);
    lab.restart_broker(Signal::KILL);
    let listed = lab
        .ctl("token list")
        .ok()
        .says(&token.login)
        .says("garden")
        .says("1, reusable");
    assert!(!listed.stdout.contains(&token.secret.0));
    lab.ctl(&format!("token revoke {}", token.login)).ok();
    lab.ctl("token list").ok().says("there are no tokens");
    refused(&lab, "late", &token).says("expired or been revoked");
    lab.ctl("token revoke shed")
        .exits(3)
        .says("there is no token `shed`");
    assert_answers(&lab, "shed");
}

#[test]
fn an_expired_token_is_refused_and_its_login_goes() {
    let lab = Lab::start();
    let token = enroll(&lab, "pi1 --ttl 1s");
    eventually("it has expired", || {
        lab.ctl("--json token list")
            .ok()
            .json()
            .is_empty()
            .then_some(())
    });
    // The login may go in the middle of this try, which changes only the wording.
    refused(&lab, "pi1", &token).says("cannot join");
    let as_token = Profile::of_token(&token).unwrap();
    eventually("its login has gone", || {
        lab.ctl_as(&as_token, "agents")
            .stderr
            .contains("the name or the password is wrong")
            .then_some(())
    });
    refused(&lab, "pi1", &token).says("expired or been revoked");
}

#[test]
fn a_token_can_do_nothing_but_join() {
    let lab = Lab::start();
    lab.login("pi1", "agent");
    let token = enroll(&lab, "pi2");
    let mut guest = Mqtt::connect(&Profile {
        name: token.login.clone(),
        password: token.secret,
        ..lab.admin()
    });
    for topic in [
        "cmd/pi1/ping",
        "control/heartbeat",
        "fleet/enroll",
        "fleet/agents",
    ] {
        let ack = guest.publish(message(&format!("roost/{topic}/{}", token.login), "{}"));
        assert_eq!(ack.reason, PubAckReason::NotAuthorized, "{topic}");
    }
    lab.ctl_as(&lab.login("ana", "operator"), "enroll pi3")
        .exits(3);
}

#[test]
fn a_removed_box_cannot_come_back_with_its_token() {
    let lab = Lab::start();
    let token = enroll(&lab, "pi1");
    joined(&lab, "pi1", &token).stop();
    lab.ctl("user remove pi1").ok();
    std::fs::remove_file(lab.path("pi1/login.toml")).unwrap();
    refused(&lab, "pi1", &token).says("has been removed or replaced");
}

#[test]
fn a_laptop_joins_with_the_printed_line_and_then_needs_no_options() {
    let lab = Lab::start();
    let _pi1 = lab.agent("pi1", "");
    let line = lab.ctl("enroll ana --role operator").ok().stdout;
    let arguments = line.trim_end().strip_prefix("ctl ").unwrap();
    let laptop = |arguments: &str| {
        run(lab
            .command("ctl", arguments)
            .env("HOME", lab.path("laptop")))
    };
    for _ in 0..2 {
        laptop(arguments).ok().says("joined as `ana`");
    }
    assert_eq!(laptop("send pi1 ping").ok().stdout, "pong\n");
    laptop("user add eve --role admin").exits(3);
    laptop(&format!(
        "join {}",
        enroll(&lab, "bo --role admin").encode()
    ))
    .exits(2)
    .says("already holds a login");
    assert_eq!(boxes(&lab), ["pi1"]);
}
