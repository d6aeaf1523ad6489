//! Boxes whose clocks are wrong.

use roost_rig::{FakeClock, Lab, eventually, let_pass};

use super::{blank, enroll, join_command};

/// `hold` lasts until the file `go` exists.
const HOLD: &str = r#"
[actions.hold]
run = ["sh", "-c", "until [ -e $DIR/go ]; do sleep 0.05; done"]
"#;

fn joins_runs_commands_and_keeps_deadlines(note: &str, skew_s: i64) {
    let lab = Lab::start();
    let clock = FakeClock::ahead_by(skew_s);
    let mut pi1 = blank(&lab, "pi1");
    pi1.configure(&format!("{}{HOLD}", crate::main_job::ACTIONS));
    pi1.spawn(clock.for_program(join_command(&pi1, &enroll(&lab, "pi1"))))
        .wait_for("up as");
    let shown = eventually("its skew is known", || {
        lab.describe("pi1")["skew_s"].as_i64()
    });
    assert!(shown.abs_diff(skew_s) < 600, "{shown}");
    lab.ctl("agents").ok().says("its clock is").says(note);

    eventually("the box has told its actions", || {
        (lab.ctl("actions pi1").code == Some(0)).then_some(())
    });
    lab.ctl("send pi1 hold --detach").ok();
    lab.ctl("send pi1 note n=1 --id late --ttl 2s --detach")
        .ok();
    lab.ctl("send pi1 note n=2 --id timely --ttl 1h --detach")
        .ok();
    // Once this is answered, the box has both commands.
    lab.ctl("send pi1 ping --wait 60s").ok();
    let_pass(3);
    lab.write("pi1/go", "");
    assert_eq!(
        lab.ctl("--json job late --wait 60s").exits(3).json()[0]["status"],
        "expired"
    );
    lab.ctl("job timely --wait 60s").ok();
    assert_eq!(pi1.lines("notes"), ["2"]);
}

#[test]
#[ignore = "needs faketime"]
fn a_box_in_1970_joins_over_tls_runs_commands_and_keeps_deadlines() {
    joins_runs_commands_and_keeps_deadlines("behind", FakeClock::offset_to_1970());
}

#[test]
#[ignore = "needs faketime"]
fn a_box_a_day_ahead_joins_over_tls_runs_commands_and_keeps_deadlines() {
    joins_runs_commands_and_keeps_deadlines("ahead", 86_400);
}
