//! An action's `ttl` holds for every sender.

use roost_rig::{Setup, Signal, let_pass};

use super::*;

/// It may not ask the fleet service anything.
const GARDENER: &str = r#"
[roles.gardener]
publish = ["roost/cmd/pi1/water/{id}"]
subscribe = ["roost/reply/{id}/#"]
"#;

fn water(ttl: &str) -> String {
    format!("[actions.water]\nrun = ['sh', '-c', 'echo watered >> $DIR/effects']\n{ttl}")
}

/// Starts the box, and checks that all which waited for it has expired.
#[track_caller]
fn assert_none_runs(lab: &Lab, pi1: &mut Agent, ids: &[&str]) {
    pi1.start();
    lab.ctl("send pi1 note n=end --wait 60s").ok();
    assert_eq!(effects(pi1), "end");
    ids.iter()
        .for_each(|id| wait_for_status(lab, id, "expired"));
}

#[test]
fn no_role_and_no_sender_can_lengthen_an_actions_ttl() {
    let lab = Lab::with(Setup {
        roles: GARDENER,
        ..Setup::default()
    });
    let mut pi1 = box_with(&lab, "pi1", &water("ttl = '2s'"));
    let gina = lab.login("gina", "gardener");
    take_away(&lab, &mut pi1);
    lab.ctl_as(&gina, "send pi1 water --id narrow --detach")
        .ok();
    lab.ctl("send pi1 water --id patient --ttl 1h --detach")
        .ok();
    let mut bare = Sender::new(&lab.admin());
    bare.send("water", r#"{"id":"bare"}"#);
    let properties = PublishProperties {
        message_expiry_interval: Some(3_600),
        ..Default::default()
    };
    bare.commands
        .publish(bare.command("water", r#"{"id":"hour"}"#, properties));
    let_pass(3);
    assert_none_runs(&lab, &mut pi1, &["narrow", "patient", "bare", "hour"]);
}

#[test]
fn a_command_expires_by_its_actions_ttl_while_the_box_is_away_and_ctl_says_why() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", &water("ttl = '1s'"));
    take_away(&lab, &mut pi1);
    lab.ctl("send pi1 water --ttl 1h --wait 60s")
        .exits(3)
        .says("expired")
        .says("`ttl`");
}

#[test]
fn a_ttl_that_only_the_box_knows_holds_too() {
    let mut lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", &water(""));
    take_away(&lab, &mut pi1);
    pi1.configure(&format!("{}\n{ACTIONS}", water("ttl = '2s'")));
    lab.ctl("send pi1 water --id unaware --detach").ok();
    lab.restart_broker(Signal::TERM);
    let_pass(3);
    assert_none_runs(&lab, &mut pi1, &["unaware"]);
}
