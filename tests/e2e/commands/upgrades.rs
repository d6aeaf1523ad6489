//! `ctl upgrade` of an agent that is one file. `.ci/boot` has the package's.

use std::{path::PathBuf, process::Command};

use roost_rig::{Signal, binary, run};

use super::*;

/// A box whose agent is a copy of the program, `bin/roost-agent`.
struct Upgradable {
    agent: Agent,
    program: PathBuf,
}

impl Upgradable {
    fn start(lab: &Lab) -> Self {
        let mut agent = box_with(
            lab,
            "pi1",
            &format!("{}{}", own(lab), hold_as("beside", "parallel = true")),
        );
        agent.stop();
        let program = lab.path("bin/roost-agent");
        fs::create_dir(lab.path("bin")).unwrap();
        // By another process, so that no child of this one has it open for writing.
        run(Command::new("strip")
            .arg(binary("roost-agent"))
            .arg("-o")
            .arg(&program))
        .ok();
        let mut pi1 = Self { agent, program };
        pi1.start_again();
        lab.wait_for_actions("pi1");
        pi1
    }

    fn start_again(&mut self) {
        let usual = self.agent.command();
        let mut command = Command::new(&self.program);
        command.args(usual.get_args()).env_clear();
        command.envs(
            usual
                .get_envs()
                .filter_map(|(key, value)| Some((key, value?))),
        );
        self.agent.spawn(command).wait_for("up as");
    }

    fn running_program(&mut self) -> Vec<u8> {
        fs::read(format!("/proc/{}/exe", self.agent.process().pid())).unwrap()
    }
}

#[test]
fn the_new_agent_for_the_boxes_architecture_says_ok_and_takes_over_what_runs() {
    let lab = Lab::start();
    let mut pi1 = Upgradable::start(&lab);
    lab.write("builds/roost-agent-armv6", "for another box");
    lab.ctl("upgrade pi1 --from builds")
        .exits(3)
        .says("there is no `roost-agent-");
    let new = [pi1.running_program(), b"and a little more".into()].concat();
    lab.write(
        &format!("builds/roost-agent-{}", std::env::consts::ARCH),
        &new,
    );
    lab.ctl("send pi1 beside n=a --id beside --detach").ok();
    wait_for_effects(&pi1.agent, "a");
    lab.ctl("upgrade pi1 --from builds --id upgrade --detach")
        .ok();
    lab.ctl("send pi1 note n=after --id after --detach").ok();
    lab.ctl("upgrade pi1 --from builds --id upgrade")
        .ok()
        .says("the agent is now");
    assert!(pi1.running_program() == new && fs::read(&pi1.program).unwrap() == new);
    lab.ctl("job after --wait").ok();
    release(&pi1.agent, "a");
    lab.ctl("job beside --wait").ok();
    assert_eq!(effects(&pi1.agent), "a after");
    assert_eq!(lab.path("bin").read_dir().unwrap().count(), 1);
}

#[test]
fn an_agent_that_does_not_start_is_never_installed_and_the_journal_that_it_has_spoilt_comes_back() {
    let lab = Lab::start();
    let mut pi1 = Upgradable::start(&lab);
    let old = pi1.running_program();
    lab.ctl("send pi1 note n=once --id once").ok();
    for (program, why) in [
        ("\x7fELF for another architecture", "does not start"),
        ("#!/bin/sh\nexit 0", "it has said nothing"),
        (
            "#!/bin/sh\necho a newer format > \"$3/journal.db\"; echo no libfoo >&2; exit 1",
            "no libfoo",
        ),
    ] {
        lab.write("broken", program);
        lab.ctl("upgrade pi1 --from broken")
            .exits(1)
            .says(why)
            .says("has gone back");
        let again = Sender::new(&lab.admin()).ask("note", r#"{"id":"once","args":{"n":"once"}}"#);
        assert_eq!(
            (again["status"].as_str(), &*effects(&pi1.agent)),
            (Some("ok"), "once")
        );
    }
    assert!(pi1.running_program() == old && fs::read(&pi1.program).unwrap() == old);
    assert_eq!(lab.path("bin").read_dir().unwrap().count(), 1);
}

const HANGS: &str = "#!/bin/sh\necho a newer format > \"$3/journal.db\"; echo still dialling; cd \"$3\"; exec sh ../hold.sh trial";

#[test]
fn a_box_that_is_stopped_or_killed_during_the_trial_comes_back_with_the_old_agent() {
    let lab = Lab::start();
    let mut pi1 = Upgradable::start(&lab);
    lab.write("hangs", HANGS);
    for (id, signal, trials) in [
        ("stopped", Signal::TERM, "trial"),
        ("killed", Signal::KILL, "trial trial"),
    ] {
        lab.ctl(&format!("upgrade pi1 --from hangs --id {id} --detach"))
            .ok();
        wait_for_effects(&pi1.agent, trials);
        pi1.agent.process().end(signal);
        pi1.start_again();
        lab.ctl(&format!("job {id} --wait"))
            .exits(1)
            .says("stopped in the middle of it");
    }
    assert_eq!(lab.path("bin").read_dir().unwrap().count(), 1);
}

#[test]
#[ignore = "takes two minutes"]
fn an_agent_that_does_not_reach_the_broker_in_two_minutes_is_given_up() {
    let lab = Lab::start();
    let pi1 = Upgradable::start(&lab);
    lab.write("hangs", HANGS);
    let mut upgrade = lab.spawn_ctl("upgrade pi1 --from hangs");
    wait_for_effects(&pi1.agent, "trial");
    roost_rig::let_pass(110);
    upgrade
        .wait()
        .exits(1)
        .says("within two minutes: still dialling");
    lab.ctl("send pi1 ping").ok();
}
