//! A RabbitMQ cluster of three nodes. The first run installs RabbitMQ with micromamba.

use std::{fs, thread};

use roost_client::Profile;
use roost_rig::{
    Agent, Process, eventually,
    mqtt::{
        ConnectReturnCode, Filter, Mqtt, PubAckReason, Publish, QoS, SubscribeReasonCode, hello,
        message, resume,
    },
};
use rustix::process::{Pid, Signal, kill_process};

use super::{Site, take_on};
use crate::main_job::assert_one_control_topic;

struct Cluster {
    _process: Process,
    addresses: Vec<String>,
    password: String,
    site: Site,
}

/// Waits for as long as `progress` keeps changing, until it has reached `goal`.
#[track_caller]
fn follow(what: &str, goal: usize, mut progress: impl FnMut() -> usize) {
    let mut reached = 0;
    while reached < goal {
        reached = eventually(&format!("{what}: {reached} of {goal}"), || {
            Some(progress()).filter(|now| *now > reached)
        });
    }
}

impl Cluster {
    fn start(nodes: usize, agents: usize) -> Self {
        let site = Site::new("rabbitmq");
        let password = roost_proto::random_id();
        site.edit("logins.toml", |logins| {
            (5..=agents).fold(logins, |all, n| all + &format!("pi{n}.role = 'agent'\n"))
        });
        let mut script = site.script(
            "examples/rabbitmq/cluster",
            &format!("cluster {nodes} rules.toml logins.toml"),
        );
        let mut process = Process::spawn(script.env("ROOST_PASSWORD", &password));
        // The script has a time limit of its own, which leaves room for the installation.
        while !process.stdout().ends_with('\n') && !process.has_ended() {
            thread::sleep(std::time::Duration::from_millis(100));
        }
        let addresses = process
            .wait_for("ready ")
            .split(' ')
            .skip(1)
            .map(Into::into)
            .collect();
        Self {
            _process: process,
            addresses,
            password,
            site,
        }
    }

    /// With every node's address, starting at this one's.
    fn login(&self, name: &str, node: usize) -> Profile {
        let mut addresses = self.addresses.clone();
        addresses.rotate_left(node % self.addresses.len());
        format!("mqtt://{name}:{}@{}", self.password, addresses.join(","))
            .parse()
            .unwrap()
    }

    fn kill_first_node(&self) {
        let pid = fs::read_to_string(self.site.path("cluster/node1/pid")).unwrap();
        kill_process(
            Pid::from_raw(pid.trim().parse().unwrap()).unwrap(),
            Signal::KILL,
        )
        .unwrap();
    }
}

#[test]
#[ignore = "needs RabbitMQ or micromamba"]
fn two_thousand_commands_across_the_sigkill_of_a_node_take_effect_exactly_once() {
    const AGENTS: usize = 20;
    const ROUNDS: usize = 100;
    let cluster = Cluster::start(3, AGENTS);
    let site = &cluster.site;
    let admin = cluster.login("admin", 0);
    let _fleet = site.fleet(&cluster.login("fleet", 0));
    let agents: Vec<Agent> = (1..=AGENTS)
        .map(|n| site.agent(cluster.login(&format!("pi{n}"), n)))
        .collect();
    (1..=AGENTS).for_each(|n| site.wait_until(&admin, &format!("pi{n}"), "up"));
    let effects = || agents.iter().map(|agent| agent.lines("notes").len()).sum();
    // It never says goodbye to the node that dies, and its subscriptions must not hold up the agents' replies afterwards.
    let mut stranded = Process::spawn(&mut site.command("ctl", &admin, "watch"));
    stranded.wait_for("pi1");

    let send = |round| {
        let line = format!("send pi* note n={round} --id round{round} --wait 40s");
        // As a script would: these two exits say that a repeat under the same id is safe.
        let mut tries = (0..5)
            .map(|_| site.ctl(&admin, &line))
            .inspect(|ran| eprint!("{}", ran.stderr));
        tries
            .find(|ran| !matches!(ran.code, Some(4 | 6)))
            .expect("a result")
            .ok();
    };
    thread::scope(|scope| {
        for first in 0..4 {
            scope.spawn(move || (first..ROUNDS).step_by(4).for_each(send));
        }
        follow("commands have run", AGENTS * ROUNDS / 3, effects);
        cluster.kill_first_node();
        stranded.end(Signal::KILL);
        assert!(effects() < AGENTS * ROUNDS);
    });

    // Each box runs its commands in order, so a copy that is still queued comes before this.
    send(ROUNDS);
    for agent in &agents {
        let mut notes: Vec<usize> = agent
            .lines("notes")
            .iter()
            .map(|note| note.parse().unwrap())
            .collect();
        notes.sort();
        assert_eq!(notes, (0..=ROUNDS).collect::<Vec<_>>());
    }
    let history = site
        .ctl(&admin, "--json jobs --status ok --limit 5000")
        .ok()
        .json();
    assert_eq!(history.len(), AGENTS * (ROUNDS + 1));
    let mut pi1 = Mqtt::connect(&cluster.login("pi1", 1));
    eventually("replies are plainly accepted", || {
        (pi1.publish(message("roost/reply/admin/pi1", "")).reason == PubAckReason::Success)
            .then_some(())
    });
}

#[test]
#[ignore = "needs RabbitMQ or micromamba"]
fn one_agent_can_neither_read_anothers_commands_nor_take_its_session() {
    let cluster = Cluster::start(3, 2);
    let site = &cluster.site;
    let admin = cluster.login("admin", 0);
    let pi2 = cluster.login("pi2", 1);
    let mut pi1 = site.agent(cluster.login("pi1", 2));
    site.ctl(&admin, "agents")
        .exits(3)
        .says("no fleet service is running");
    site.ctl(&admin, "send pi3 ping")
        .exits(3)
        .says("no such agent");
    pi1.stop();
    site.ctl(&admin, "send pi1 note n=1 --detach").ok();
    for connect in [resume("pi1"), hello("pi1")] {
        assert_eq!(
            Mqtt::try_connect(&pi2, connect, None).1.code,
            ConnectReturnCode::NotAuthorized
        );
    }
    let mut reader = Mqtt::connect(&pi2);
    for filter in [
        "roost/cmd/pi1/#",
        "roost/cmd/+/#",
        "roost/cmd/*/#",
        "roost/cmd/#",
        "roost/reply/#",
        "#",
    ] {
        let ack = reader.subscribe_with(vec![Filter::new(filter, QoS::AtLeastOnce)], None);
        assert_eq!(
            ack.return_codes,
            [SubscribeReasonCode::NotAuthorized],
            "{filter}"
        );
    }
    assert_eq!(
        reader.publish(message("roost/reply/admin/pi1", "")).reason,
        PubAckReason::NotAuthorized
    );

    let mut ana = Mqtt::connect(&cluster.login("ana", 2));
    ana.subscribe("roost/reply/ana/#");
    let retained = message("roost/cmd/pi1/note/ana", r#"{"id":"kept","args":{"n":9}}"#);
    ana.publish(Publish {
        retain: true,
        ..retained
    });
    pi1.start();
    assert!(
        String::from_utf8_lossy(&take_on(&mut ana, "roost/reply/ana/pi1").payload)
            .contains("refused")
    );
    site.ctl(&admin, "send pi1 note n=2").ok();
    assert_eq!(pi1.lines("notes"), ["1", "2"]);

    // Home Assistant's role has an `except`, which RabbitMQ can express.
    let mut ha = Mqtt::connect(&cluster.login("ha", 0));
    ha.subscribe("homeassistant/#");
    for filter in ["#", "+/cmd/#", "roost/cmd/#"] {
        let ack = ha.subscribe_with(vec![Filter::new(filter, QoS::AtLeastOnce)], None);
        assert_eq!(
            ack.return_codes,
            [SubscribeReasonCode::NotAuthorized],
            "{filter}"
        );
    }
    let (mut fleet, _) = site.fleet(&cluster.login("fleet", 0));
    take_on(&mut ha, "homeassistant/device/roost/porch/config");
    site.wait_until(&admin, "pi1", "up");
    let mut restarted = Mqtt::connect(&cluster.login("ha", 1));
    restarted.subscribe("homeassistant/device/+/porch/config");
    Mqtt::connect(&cluster.login("ha", 1)).publish(message("homeassistant/status", "online"));
    restarted.take();
    ["pi2", "porch"]
        .iter()
        .for_each(|name| assert_one_control_topic(&cluster.login(name, 0), false));
    fleet.end(Signal::TERM).ok();
    site.ctl(&admin, "agents")
        .exits(3)
        .says("no fleet service is running");
}
