//! How the keys of an action shape its process.

use roost_rig::{Signal, run};

use super::*;

#[test]
fn an_argument_is_one_literal_argv_entry_or_is_refused() {
    let lab = Lab::start();
    let config = "[actions.show]\nrun = ['printf', '[%s]', '{x}', '{other}', '{unit}', '{count}']\n\
                  args.x = {}\nargs.other = { pattern = '[a-z]+', default = 'o' }\n\
                  args.unit = { one_of = ['a', 'b'], default = 'a' }\n\
                  args.count = { type = 'integer', max = 9, default = 1 }";
    let pi1 = box_with(&lab, "pi1", config);
    for value in ["a; rm x", "$(id)", "{other}", "", "é=\"*"] {
        assert_eq!(
            lab.ctl(&format!("send pi1 show 'x={value}'")).ok().stdout,
            format!("[{value}][o][a][1]")
        );
    }
    for (arguments, why) in [
        ("show", "`x` is missing"),
        ("show x=-rf", "does not start with -"),
        ("show x=1 'other=a; id'", "matches [a-z]+"),
        ("show x=1 unit=c", "one of a, b"),
        ("show x=1 count=10", "from 0 to 9"),
        ("show x=1 y=1", "no argument `y`"),
        ("shwo", "did you mean `show`?"),
        ("note 'n=a; id'", "shell script"),
    ] {
        lab.ctl(&format!("send pi1 {arguments}")).exits(3).says(why);
    }
    assert_eq!(effects(&pi1), "");
}

#[test]
fn an_action_gets_its_directory_and_environment_and_none_of_the_agents() {
    let lab = Lab::start();
    let config = "[actions.env]\nrun = ['env']\nenv = { MODE = 'fast', WHO = '{who}' }\nargs.who = {}\n\
                  [actions.here]\nrun = ['pwd']\ndir = '$DIR'\n[actions.root]\nrun = ['pwd']\n\
                  [actions.nowhere]\nrun = ['pwd']\ndir = '$DIR/gone'\n[actions.missing]\nrun = ['$DIR/gone']";
    let pi1 = lab.agent("pi1", config);
    let env = lab
        .ctl("send pi1 env who=ana")
        .ok()
        .says("MODE=fast\n")
        .says("WHO=ana\n")
        .stdout;
    let names: Vec<_> = env
        .lines()
        .map(|line| line.split('=').next().unwrap())
        .collect();
    assert_eq!(names, ["HOME", "MODE", "PATH", "WHO"]);
    assert_eq!(
        lab.ctl("send pi1 here").ok().stdout.trim(),
        pi1.dir.canonicalize().unwrap().to_str().unwrap()
    );
    assert_eq!(lab.ctl("send pi1 root").ok().stdout, "/\n");
    lab.ctl("send pi1 nowhere").exits(3).says("does not exist");
    lab.ctl("send pi1 missing").exits(3).says("cannot start");
}

#[test]
fn an_action_runs_as_its_user_or_not_at_all() {
    let lab = Lab::start();
    let config = "[actions.who]\nrun = ['sh', '-c', 'id -un; id -G | wc -w']\nuser = 'nobody'\nenv.PATH = '/usr/bin:/bin'\n\
                  [actions.ghost]\nrun = ['id']\nuser = 'no-such-user'";
    let _pi1 = lab.agent("pi1", config);
    lab.ctl("send pi1 ghost")
        .exits(3)
        .says("no user `no-such-user`");
    let who = lab.ctl("send pi1 who");
    if rustix::process::geteuid().is_root() {
        assert_eq!(who.ok().stdout, "nobody\n1\n");
    } else {
        who.exits(3).says("only an agent that runs as root");
    }
}

#[test]
fn commands_wait_their_turn_unless_they_are_parallel_or_built_in() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", &hold_as("beside", "parallel = true"));
    for (command, so_far) in [
        ("hold n=1", "1"),
        ("note n=4", "1"),
        ("beside n=2", "1 2"),
        ("beside n=3", "1 2 3"),
    ] {
        lab.ctl(&format!("send pi1 {command} --detach")).ok();
        wait_for_effects(&pi1, so_far);
    }
    lab.ctl("send pi1 info").ok();
    release(&pi1, "1");
    wait_for_effects(&pi1, "1 2 3 4");
}

#[test]
fn the_time_limit_ends_the_whole_group_even_a_child_that_holds_the_pipes_and_ignores_sigterm() {
    let lab = Lab::start();
    let config = "[actions.leak]\nrun = ['sh', '-c', \"trap '' TERM; sh ../hold.sh a & trap - TERM; wait\"]\ndir = '$DIR'\ntimeout = '3s'";
    let pi1 = box_with(&lab, "pi1", config);
    let reply = lab.ctl("--json send pi1 leak").exits(1).json().remove(0);
    assert_eq!(
        (&reply["status"], &reply["stdout"]),
        (&"timeout".into(), &"holding a\n".into())
    );
    assert_eq!(reply["reason"], "it was killed at its time limit of 3s");
    wait_for_death(&pi1, "pid-a");
}

#[test]
fn a_gigabyte_of_output_that_nobody_reads_keeps_its_head_and_tail_in_flat_memory() {
    let lab = Lab::start();
    let script = "echo head; head -c 1000000000 /dev/zero; echo tail";
    let mut pi1 = lab.agent(
        "pi1",
        &format!("[actions.flood]\nrun = ['sh', '-c', '{script}']"),
    );
    let before = pi1.process().memory_kib("VmHWM");
    lab.ctl("--json send pi1 flood --id flood")
        .exits(7)
        .says("--follow shows all of it");
    lab.ctl("send pi1 flood --id flood")
        .exits(7)
        .says("not all of its output was kept");
    let ran = lab
        .ctl("job flood")
        .ok()
        .says("999868938 bytes of output are left out");
    assert_eq!(
        ran.raw_stdout,
        [b"head\n".as_slice(), &[0; 128 * 1024 - 10], b"tail\n"].concat()
    );
    assert_eq!(job(&lab, "flood")["truncated"], true);
    assert!(pi1.process().memory_kib("VmHWM") < before + 16 * 1024);
}

#[test]
fn bytes_that_are_not_text_arrive_intact_through_ctl_and_the_history() {
    let lab = Lab::start();
    let bytes = (0..=255).cycle().take(70_000).collect::<Vec<u8>>();
    lab.write("bytes", &bytes);
    let _pi1 = lab.agent("pi1", "[actions.dump]\nrun = ['cat', '$DIR/../bytes']");
    assert_eq!(lab.ctl("send pi1 dump --id raw").ok().raw_stdout, bytes);
    assert_eq!(lab.ctl("job raw").ok().raw_stdout, bytes);
}

#[test]
fn sighup_reloads_the_actions_and_a_bad_config_leaves_the_old_ones() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    lab.ctl("send pi1 hold n=a --id running --detach").ok();
    lab.ctl("send pi1 note n=b --id waiting --detach").ok();
    lab.ctl("send pi1 ping").ok();
    pi1.configure("[actions.new]\nrun = ['echo', 'new']");
    run(pi1.command().arg("--check")).ok().says("new");
    pi1.process().signal(Signal::HUP);
    eventually("the new action is listed", || {
        lab.ctl("actions pi1").stdout.contains("new").then_some(())
    });
    release(&pi1, "a");
    lab.ctl("job running --wait").ok();
    lab.ctl("job waiting --wait")
        .exits(3)
        .says("no action `note`");

    pi1.configure("[actions.new]\nrnu = ['true']");
    assert_ne!(
        run(pi1.command().arg("--check"))
            .says("agent.toml")
            .says("`rnu`")
            .code,
        Some(0)
    );
    pi1.process().signal(Signal::HUP);
    pi1.process().wait_for("the old config stays in force");
    assert_eq!(lab.ctl("send pi1 new").ok().stdout, "new\n");
}

#[test]
fn the_example_config_changes_nothing_as_shipped_and_loads_with_all_of_it_switched_on() {
    let lab = Lab::start();
    let example = include_str!("../../../examples/agent.toml");
    let pi1 = lab.agent("pi1", example);
    let info: Value = serde_json::from_str(&lab.ctl("send pi1 info").ok().stdout).unwrap();
    assert_eq!(
        (&info["version"], &info["system"]["arch"]),
        (
            &env!("CARGO_PKG_VERSION").into(),
            &std::env::consts::ARCH.into()
        )
    );
    assert_eq!(
        info["actions"]
            .as_object()
            .unwrap()
            .keys()
            .collect::<Vec<_>>(),
        ["disk", "uptime"]
    );
    assert_eq!(info["actions"]["disk"]["args"]["path"]["default"], "/");
    lab.ctl("send pi1 disk").ok().says("Mounted on");

    let lines = example.lines().map(|line| {
        line.strip_prefix('#')
            .filter(|it| !it.starts_with(' '))
            .unwrap_or(line)
    });
    pi1.configure(&lines.collect::<Vec<_>>().join("\n"));
    run(pi1.command().arg("--check"))
        .ok()
        .says("apt-upgrade, backup, disk, docker-logs");
}
#[test]
fn the_files_in_agent_d_add_actions_and_a_mistake_in_one_names_it() {
    let lab = Lab::start();
    lab.write(
        "pi1/agent.d/echo.toml",
        "[actions.echo]\nrun = ['printf', '%s', '{text}']\nargs.text.dash = true",
    );
    lab.write("pi1/agent.d/echo.toml.dpkg-old", "nonsense");
    lab.write("pi1/agent.d/.#echo.toml", "nonsense");
    let pi1 = box_with(&lab, "pi1", "");
    assert_eq!(
        lab.ctl("send pi1 echo text=-----BEGIN").ok().stdout,
        "-----BEGIN"
    );
    for (text, why) in [
        (
            "actions.note.run = ['true']",
            "`note` is there a second time",
        ),
        ("actions.empty.run = []", "must list the program"),
        ("heartbeat = '1s'", "`heartbeat`"),
    ] {
        lab.write("pi1/agent.d/more.toml", text);
        roost_rig::run(pi1.command().arg("--check"))
            .exits(1)
            .says("agent.d/more.toml")
            .says(why);
    }
}

#[test]
fn the_ready_made_wake_sends_the_magic_packet() {
    let lab = Lab::start();
    let card = std::net::UdpSocket::bind((roost_rig::loopback(), 0)).unwrap();
    card.set_read_timeout(Some(roost_rig::PATIENCE)).unwrap();
    let to = card.local_addr().unwrap();
    let _pi1 = lab.agent(
        "pi1",
        &format!("use = ['wake']\nwake.nas = {{ mac = '00:1B:44:11:3a:b7', to = '{to}' }}"),
    );
    lab.ctl("send pi1 wake-nas").ok();
    let mut packet = [0; 200];
    assert_eq!(card.recv(&mut packet).unwrap(), 102);
    assert_eq!(packet[..6], [0xff; 6]);
    assert!(
        packet[6..102]
            .chunks(6)
            .all(|mac| mac == [0x00, 0x1b, 0x44, 0x11, 0x3a, 0xb7])
    );
}
