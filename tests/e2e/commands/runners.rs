//! Actions that outlive the agent.

use roost_rig::{Signal, let_pass};
use rustix::process::kill_process;

use super::*;

#[test]
fn an_action_outlives_a_stop_and_a_crash_with_its_output_and_nothing_overtakes_it() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    let mut send = lab.spawn_ctl("send pi1 hold n=a --wait 120s");
    send.wait_for("holding a");
    lab.ctl("send pi1 note n=next --id next --detach").ok();
    pi1.stop();
    pi1.start();
    pi1.kill();
    pi1.start();
    lab.ctl("send pi1 ping --wait 60s").ok();
    assert_eq!(effects(&pi1), "a");
    release(&pi1, "a");
    assert_eq!(send.wait().ok().stdout, "holding a\nreleased a\n");
    lab.ctl("job next --wait").ok();
    assert_eq!(effects(&pi1), "a next");
    eventually("nothing is left of them", || {
        let is_empty = pi1.dir.join("runs").read_dir().unwrap().count() == 0;
        (is_empty && pi1.runners().is_empty()).then_some(())
    });
}

#[test]
fn with_no_agent_an_action_still_ends_or_meets_its_time_limit() {
    let lab = Lab::start();
    let mut pi1 = box_with(
        &lab,
        "pi1",
        &hold_as("brief", "timeout = '4s'\nparallel = true"),
    );
    lab.ctl("send pi1 hold n=a --id ends --detach").ok();
    wait_for_effects(&pi1, "a");
    lab.ctl("send pi1 brief n=b --id limited --detach").ok();
    wait_for_effects(&pi1, "a b");
    pi1.kill();
    release(&pi1, "a");
    wait_for_death(&pi1, "pid-b");
    eventually("the runners have gone", || {
        pi1.runners().is_empty().then_some(())
    });
    pi1.start();
    assert_eq!(
        lab.ctl("job ends --wait").ok().stdout,
        "holding a\nreleased a\n"
    );
    lab.ctl("job limited --wait")
        .exits(1)
        .says("time limit of 4s")
        .says("holding b");
}

#[test]
fn the_next_agent_can_cancel_it() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    lab.ctl("send pi1 hold n=a --id long --detach").ok();
    wait_for_effects(&pi1, "a");
    pi1.kill();
    pi1.start();
    lab.ctl("cancel long").ok();
    wait_for_death(&pi1, "pid-a");
    assert_eq!(job(&lab, "long")["started"], true);
}

#[test]
fn an_action_that_replaces_the_agents_file_and_ends_the_agent_is_ok() {
    let lab = Lab::start();
    let upgrade = "[actions.upgrade]\ndir = '$DIR'\n\
        run = ['sh', '-c', 'cp roost-agent new && mv new roost-agent && kill -9 $(cat pid) && sh ../hold.sh a']";
    let mut pi1 = box_with(&lab, "pi1", upgrade);
    pi1.stop();
    let copy = pi1.dir.join("roost-agent");
    let usual = pi1.command();
    roost_rig::run(
        std::process::Command::new("cp")
            .arg(usual.get_program())
            .arg(&copy),
    )
    .ok();
    let start = |pi1: &mut Agent| {
        let mut command = std::process::Command::new(&copy);
        let env = usual
            .get_envs()
            .filter_map(|(key, value)| Some((key, value?)));
        command.args(usual.get_args()).envs(env);
        pi1.spawn(command).wait_for("up as");
    };
    start(&mut pi1);
    lab.write("pi1/pid", pi1.process().pid().to_string());
    lab.ctl("send pi1 upgrade --id upgrade --detach").ok();
    wait_for_effects(&pi1, "a");
    pi1.process().wait();
    start(&mut pi1);
    release(&pi1, "a");
    lab.ctl("job upgrade --wait").ok().says("released a");
}

#[test]
fn an_action_is_over_when_its_process_exits_and_its_daemon_lives_and_prints_on() {
    let lab = Lab::start();
    let config = "[actions.daemon]\ndir = '$DIR'\n\
        run = ['sh', '-c', 'setsid sh -ec \"sh ../hold.sh a >&2; echo later; echo lived >> effects\" & echo started']";
    let mut pi1 = box_with(&lab, "pi1", config);
    assert_eq!(lab.ctl("send pi1 daemon").ok().stdout, "started\n");
    pi1.stop();
    pi1.start();
    release(&pi1, "a");
    wait_for_effects(&pi1, "a lived");
    eventually("its runner has gone", || {
        pi1.runners().is_empty().then_some(())
    });
}

#[test]
fn a_killed_runner_takes_its_action_along_and_the_job_has_what_that_had_printed() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", "");
    lab.ctl("send pi1 hold n=a --id cut --detach").ok();
    wait_for_effects(&pi1, "a");
    let_pass(3);
    assert_eq!(pi1.end_runners(Signal::KILL), 1);
    assert_eq!(lab.ctl("job cut --wait").exits(5).stdout, "holding a\n");
    wait_for_death(&pi1, "pid-a");
}
#[test]
fn a_program_that_cannot_start_is_never_said_to_run() {
    let lab = Lab::start();
    let _pi1 = box_with(&lab, "pi1", "[actions.absent]\nrun = ['/no/such/program']");
    lab.ctl("send pi1 absent --id absent")
        .exits(3)
        .says("cannot start");
    assert_eq!(job(&lab, "absent")["status"], "refused");
}
#[test]
fn an_action_that_has_ended_in_time_is_ok_though_its_runner_was_held_up() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", &hold_as("brief", "timeout = '4s'"));
    lab.ctl("send pi1 brief n=a --id held --detach").ok();
    wait_for_effects(&pi1, "a");
    let runner = pi1.runners()[0];
    kill_process(runner, Signal::STOP).unwrap();
    release(&pi1, "a");
    let_pass(5);
    kill_process(runner, Signal::CONT).unwrap();
    lab.ctl("job held --wait").ok().says("released a");
}

#[test]
fn the_action_of_a_lost_journal_has_ended_before_the_next_starts() {
    let lab = Lab::start();
    let look = "[actions.look]\nrun = ['sh', '-c', '! grep -v \") Z\" /proc/$(cat pid-a)/stat']\ndir = '$DIR'";
    let mut pi1 = box_with(&lab, "pi1", look);
    lab.ctl("send pi1 hold n=a --detach").ok();
    wait_for_effects(&pi1, "a");
    (0..2).for_each(|_| _ = lab.ctl("send pi1 ping").ok());
    pi1.kill();
    super::journal::lose_journal(&pi1);
    lab.wait_until("pi1", "down");
    lab.ctl("send pi1 look --id next --detach").ok();
    pi1.start();
    lab.ctl("job next --wait").ok();
}
