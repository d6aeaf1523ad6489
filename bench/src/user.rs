//! What a user feels: the real binaries, beside ssh on loopback.

use std::{fs, io, process::Command, thread::sleep, time::Duration};

use roost_client::Profile;
use roost_rig::{
    Agent, Lab, Process, Signal,
    mqtt::{Mqtt, Packet, Publish, message},
};

use crate::{
    Options,
    server::{add_logins, over_tls},
    ssh::Sshd,
    stats::{self, count, megabytes, row, short, time, time_process, timed},
};

const ACTIONS: &str = "actions.true.run = ['true']\nactions.dump.run = ['cat', '$DIR/../data']\n\
    files = { read = ['$DIR/copy'], write = ['$DIR/copy'] }";
/// Longer than the broker and the agent keep a write that nobody waits for.
const SETTLE: Duration = Duration::from_secs(4);

/// The median time that a program takes to print so many bytes into a pipe.
fn time_output(runs: usize, command: &mut Command, bytes: u64) -> f64 {
    let read_all = |command: &mut Command| {
        let (mut process, mut pipe) = Process::spawn_piped(command);
        assert_eq!(io::copy(&mut pipe, &mut io::sink()).unwrap(), bytes);
        process.wait().ok();
    };
    stats::median((0..runs).map(|_| timed(|| read_all(command))))
}

/// Gives the file's path.
fn write_random(lab: &Lab, size_mb: usize) -> String {
    let mut data = vec![0; size_mb * 1_000_000];
    fastrand::fill(&mut data);
    let file = lab.write("data", &data);
    fs::File::open(&file).unwrap().sync_all().unwrap();
    file.display().to_string()
}

/// Each run has new content, so that nothing is there already. scp syncs nothing, so its copy is removed before it is written.
fn transfers(options: &Options, sshd: &Sshd) {
    for (size_mb, boxes) in [(1, 1), (100, 1), (1_000, 1), (10, 100)] {
        let lab = Lab::start();
        let _agents = start_agents(&lab, boxes);
        let ctl =
            |line: &str| time_process(1, &mut lab.ctl_command(&over_tls(&lab, &lab.admin()), line));
        let scp = |paths: [&str; 2]| {
            let seconds = time_process(1, &mut sshd.scp(paths));
            fs::remove_file(paths[1].trim_start_matches(':')).unwrap();
            seconds
        };
        let once = |_| {
            let data = write_random(&lab, size_mb);
            let put = ctl("put * data /proc/self/cwd/copy");
            let put_by_scp = (0..boxes)
                .map(|_| scp([&data, &format!(":{data}.scp")]))
                .sum();
            [
                put,
                put_by_scp,
                ctl("get pi0 /proc/self/cwd/copy back"),
                scp([&format!(":{data}"), &format!("{data}.scp")]),
            ]
        };
        let runs: Vec<[f64; 4]> = (0..options.runs).map(once).collect();
        let report = |what: String, at: usize| {
            let [own, scp] = [at, at + 1].map(|at| stats::median(runs.iter().map(|run| run[at])));
            row(&[
                &what,
                &format!("{} ({}x as fast as scp)", time(own), short(scp / own)),
            ]);
        };
        if boxes == 1 {
            report(format!("`ctl put` of {size_mb} MB, over TLS"), 0);
            report(format!("`ctl get` of {size_mb} MB, over TLS"), 2);
        } else {
            report(
                format!("`ctl put` of {size_mb} MB to {boxes} boxes, beside a loop"),
                0,
            );
        }
    }
}

fn output(options: &Options, sshd: &Sshd) {
    let lab = Lab::start();
    let _agent = start_agents(&lab, 1);
    for size_mb in [20, 200] {
        let file = write_random(&lab, size_mb);
        let mut ctl = lab.ctl_command(&over_tls(&lab, &lab.admin()), "send pi0 dump");
        let mut ssh = sshd.ssh(&format!("cat {file}"));
        let [ctl, ssh] = [&mut ctl, &mut ssh]
            .map(|it| time_output(options.runs, it, size_mb as u64 * 1_000_000));
        row(&[
            &format!("{size_mb} MB of output into a pipe, over TLS"),
            &format!("{} ({}x as fast as ssh)", time(ctl), short(ssh / ctl)),
        ]);
    }
}

fn start_agents(lab: &Lab, number: usize) -> Vec<Agent> {
    let start = |login: Profile| {
        let mut agent = Agent::new(lab.path(&login.name), Some(over_tls(lab, &login)), ACTIONS);
        agent.start();
        agent
    };
    let agents = add_logins(lab, "agent", (0..number).map(|index| format!("pi{index}")))
        .into_iter()
        .map(start)
        .collect();
    sleep(SETTLE);
    agents
}

/// Sends commands to the agents in turn, 256 under way, until each has its final reply.
fn send_many(lab: &Lab, agents: usize, commands: usize) {
    let mut admin = Mqtt::connect(&lab.admin());
    let round = roost_proto::random_id();
    admin.subscribe("roost/reply/admin/#");
    let mut sent = 0;
    let mut answered = 0;
    while answered < commands {
        while sent < commands.min(answered + 256) {
            let command = message(
                &format!("roost/cmd/pi{}/true/admin", sent % agents),
                format!(r#"{{"id":"{round}{sent}"}}"#),
            );
            let pkid = admin.next_id();
            admin.send(&Packet::Publish(Publish { pkid, ..command }));
            sent += 1;
        }
        if let Some(Packet::Publish(reply)) = admin.receive() {
            assert!(
                String::from_utf8_lossy(&reply.payload).contains(r#""status":"ok""#),
                "{reply:?}"
            );
            admin.send(&Packet::PubAck(roost_rig::mqtt::PubAck::new(
                reply.pkid, None,
            )));
            answered += 1;
        }
    }
}

pub(crate) fn run(options: &Options) {
    stats::heading(&["What a user feels", "Result"]);
    let sshd = Sshd::start();
    let ssh = time_process(15, &mut sshd.ssh("true"));
    row(&["`ssh host true`", &time(ssh)]);
    let ctl = |lab: &Lab, runs, line| {
        time_process(
            runs,
            &mut lab.ctl_command(&over_tls(lab, &lab.admin()), line),
        )
    };
    if options.wants("one agent") {
        let lab = Lab::start();
        let mut agent = start_agents(&lab, 1).remove(0);
        row(&[
            "Broker at rest, with the fleet service",
            &megabytes(lab.broker.memory_kib("VmRSS")),
        ]);
        row(&[
            "Agent at rest, over TLS",
            &megabytes(agent.process().memory_kib("VmRSS")),
        ]);
        let send = ctl(&lab, 101, "send pi0 true");
        row(&[
            "`ctl send pi1 true`, the whole process, over TLS",
            &format!("{} ({}x faster than ssh)", time(send), short(ssh / send)),
        ]);
    }
    if options.wants("transfers") {
        transfers(options, &sshd);
    }
    if options.wants("output") {
        output(options, &sshd);
    }
    for number in [1, 10].into_iter().filter(|_| options.wants("commands")) {
        let lab = Lab::start();
        let _agents = start_agents(&lab, number);
        let seconds =
            stats::median((0..options.runs).map(|_| timed(|| send_many(&lab, number, 2_000))));
        row(&[
            &format!(
                "Commands a second that start a process, with history, on {number} real agents"
            ),
            &count(2_000.0 / seconds),
        ]);
    }
    if options.wants("disk") {
        disk_use();
    }
    if options.wants("1,000 agents") {
        let lab = Lab::start();
        let mut agents = start_agents(&lab, 1_000);
        let send = ctl(&lab, 2 * options.runs + 1, "send '*' ping");
        row(&[
            "`ctl send '*' ping` to 1,000 real agents, with history",
            &format!("{} ({} ssh calls)", time(send), short(send / ssh)),
        ]);
        sleep(SETTLE);
        let mut written = || {
            lab.broker.written_bytes()
                + agents
                    .iter_mut()
                    .map(|agent| agent.process().written_bytes())
                    .sum::<u64>()
        };
        let before = written();
        sleep(Duration::from_secs(21));
        row(&[
            "Bytes written by the broker and those agents over two heartbeats",
            &(written() - before).to_string(),
        ]);
    }
}

/// One `ctl send` after another, so that no two commands share a commit.
fn disk_use() {
    const COMMANDS: usize = 200;
    let mut lab = Lab::start();
    let mut agent = start_agents(&lab, 1).remove(0);
    let logs = ["broker.fsyncs", "agent.fsyncs"].map(|name| lab.path(name));
    agent.stop();
    lab.broker.end(Signal::TERM);
    lab.broker = Process::spawn(&mut stats::watching_fsyncs(
        &lab.broker_command(),
        &logs[0],
        Duration::ZERO,
    ));
    agent
        .spawn(stats::watching_fsyncs(
            &agent.command(),
            &logs[1],
            Duration::ZERO,
        ))
        .wait_for("up as");
    let processes = [&lab.broker, agent.process()];
    let measure = || {
        sleep(SETTLE);
        [0, 1].map(|side| {
            (
                fs::read_to_string(&logs[side])
                    .unwrap()
                    .matches("sync(")
                    .count() as f64,
                processes[side].written_bytes() as f64,
            )
        })
    };
    let before = measure();
    time_process(
        COMMANDS,
        &mut lab.ctl_command(&lab.admin(), "send pi0 true"),
    );
    for ((name, before), after) in ["the broker, with history", "the agent"]
        .into_iter()
        .zip(before)
        .zip(measure())
    {
        let [fsyncs, bytes] =
            [after.0 - before.0, after.1 - before.1].map(|total| total / COMMANDS as f64);
        row(&[
            &format!("Disk use of one lone command on {name}"),
            &format!("{} fsyncs, {} KiB", short(fsyncs), short(bytes / 1_024.0)),
        ]);
    }
}
