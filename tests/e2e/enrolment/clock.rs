//! Boxes whose clocks are wrong.

use std::process::Command;

use roost_rig::{Lab, eventually, run};

use super::{blank, enroll, join_command};

/// `hold` lasts until the file `go` exists.
const HOLD: &str = r#"
[actions.hold]
run = ["sh", "-c", "until [ -e $DIR/go ]; do sleep 0.05; done"]
"#;

/// Preloads the library itself: the `faketime` program would stand between the test and the agent's signals.
fn with_clock(mut command: Command, clock: &str) -> Command {
    let library =
        run(Command::new("faketime").args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"])).ok().stdout;
    command.env("LD_PRELOAD", library.trim()).env("FAKETIME", clock).env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    command
}

fn joins_runs_commands_and_keeps_deadlines(clock: &str, note: &str, skew_s: i64) {
    let lab = Lab::start();
    let mut pi1 = blank(&lab, "pi1");
    pi1.configure(&format!("{}{HOLD}", crate::main_job::ACTIONS));
    pi1.spawn(with_clock(join_command(&pi1, &enroll(&lab, "pi1")), clock)).wait_for("up as");
    let shown = eventually("its skew is known", || lab.describe("pi1")["skew_s"].as_i64());
    assert!(shown.abs_diff(skew_s) < 600, "{shown}");
    lab.ctl("agents").ok().says("its clock is").says(note);

    eventually("the box has told its actions", || (lab.ctl("actions pi1").code == Some(0)).then_some(()));
    lab.ctl("send pi1 hold --detach").ok();
    lab.ctl("send pi1 note n=1 --id late --ttl 2s --detach").ok();
    lab.ctl("send pi1 note n=2 --id timely --ttl 1h --detach").ok();
    // Once this is answered, the box has both commands.
    lab.ctl("send pi1 ping --wait 60s").ok();
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(3);
    eventually("the short deadline has passed", || (std::time::Instant::now() > deadline).then_some(()));
    lab.write("pi1/go", "");
    assert_eq!(lab.ctl("--json job late --wait 60s").exits(3).json()[0]["status"], "expired");
    lab.ctl("job timely --wait 60s").ok();
    assert_eq!(pi1.lines("notes"), ["2"]);
}

#[test]
#[ignore = "needs faketime"]
fn a_box_in_1970_joins_over_tls_runs_commands_and_keeps_deadlines() {
    let since_1970 = jiff::Timestamp::now().as_second();
    joins_runs_commands_and_keeps_deadlines("@1970-01-01 00:01:00", "behind", -since_1970);
}

#[test]
#[ignore = "needs faketime"]
fn a_box_a_day_ahead_joins_over_tls_runs_commands_and_keeps_deadlines() {
    joins_runs_commands_and_keeps_deadlines("+1d", "ahead", 86_400);
}
