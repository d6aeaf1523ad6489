//! Power loss, by the order of system calls: nothing is promised before the fsync that covers it.
//!
//! A power cut keeps what was synced, so this order is what it takes to survive one.

use std::{fs, path::Path, process::Command};

use roost_rig::{
    Lab, Signal,
    mqtt::{Filter, Mqtt, Packet, Publish, QoS, Subscribe, message, resume},
    run,
};

use super::{ACTIONS, Mailbox, replace_broker, traced};

/// Records each call when it has ended. Every fsync is slowed, so that whatever does not wait for it overtakes it.
fn recorded(inner: &Command, preload: &str) -> Command {
    let calls = "trace=pwrite64,fsync,fdatasync,sendto,writev,recvfrom,execve";
    let slowly = "inject=fdatasync:delay_enter=20ms";
    let preload = format!("LD_PRELOAD={preload}");
    traced(
        &[
            "-z", "-y", "-xx", "-s", "70000", "-e", calls, "-e", slowly, "-E", &preload,
        ],
        inner,
    )
}

/// Builds a library that switches fsync off, and gives its path.
fn without_fsync(lab: &Lab) -> String {
    let source = lab.write(
        "off.c",
        "int fsync(int f) { return 0; } int fdatasync(int f) { return 0; }",
    );
    let library = lab.path("off.so").display().to_string();
    run(Command::new("cc")
        .args(["-shared", "-fPIC", "-o", &library])
        .arg(source))
    .ok();
    library
}

struct Trace {
    lines: Vec<String>,
    /// The store's write-ahead log.
    log: &'static str,
}

const SEND: &[&str] = &["sendto", "writev"];
const SYNC: &[&str] = &["fsync", "fdatasync"];

/// As strace prints them.
fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect()
}

impl Trace {
    fn read(dir: &Path, log: &'static str) -> Self {
        Self {
            lines: fs::read_to_string(dir.join("trace"))
                .unwrap()
                .lines()
                .map(Into::into)
                .collect(),
            log,
        }
    }

    /// The first of these calls, from a position on, that has all these bytes in its path or its data.
    fn find(&self, from: usize, calls: &[&str], needles: &[&[u8]]) -> Option<usize> {
        let needles: Vec<_> = needles.iter().map(|needle| hex(needle)).collect();
        (from..self.lines.len()).find(|&at| {
            let line = &self.lines[at];
            calls.iter().any(|call| line.contains(&format!("{call}(")))
                && needles.iter().all(|needle| line.contains(needle))
        })
    }

    /// Whether the text was written to the log, and the log then synced, before that position.
    fn is_durable(&self, text: &str, before: Option<usize>) -> bool {
        let written = self.find(0, &["pwrite64"], &[self.log.as_bytes(), text.as_bytes()]);
        let synced = self.find(
            written.expect("a write to the log"),
            SYNC,
            &[self.log.as_bytes()],
        );
        synced.is_some_and(|synced| synced < before.expect("the promise in the trace"))
    }
}

/// For each promise that the broker makes, whether it waited for its fsync.
fn promises_of_the_broker(preload: fn(&Lab) -> String) -> Vec<(String, bool)> {
    let mut lab = Lab::start();
    let mailbox = Mailbox::new(&lab);
    let pi1 = lab.login("pi1", "agent");
    let command = recorded(&lab.broker_command(), &preload(&lab));
    replace_broker(&mut lab, command);

    // Neither UTF-8 nor CBOR has a byte 0xfe of its own, so each of these packet ids marks one answer.
    let mut client = Mqtt::connect_with(&mailbox.login, resume("writer"));
    let mut promises = Vec::new();
    let mut promise = |text: &str| {
        let id = 0xfee0 + promises.len() as u16;
        promises.push((text.to_owned(), id.to_be_bytes().to_vec()));
        id
    };
    let filters = vec![Filter::new("a/subscription", QoS::AtLeastOnce)];
    for packet in [
        Packet::Subscribe(Subscribe {
            pkid: promise("a/subscription"),
            filters,
            properties: None,
        }),
        Packet::Publish(Publish {
            pkid: promise("is queued"),
            ..message("home/a", "is queued")
        }),
        Packet::Publish(Publish {
            pkid: promise("is kept"),
            retain: true,
            ..message("b", "is kept")
        }),
        Packet::Publish(Publish {
            pkid: promise("QoS 2"),
            qos: QoS::ExactlyOnce,
            ..message("home/c", "QoS 2")
        }),
    ] {
        client.send(&packet);
        client.receive().unwrap();
    }
    // These arrive while earlier commits are under way.
    for text in (0..20).map(|n| format!("burst {n}.")) {
        client.send(&Packet::Publish(Publish {
            pkid: promise(&text),
            ..message("home/d", &text)
        }));
        client.send(&Packet::Publish(Publish {
            pkid: 1,
            ..message("nobody/listens", "")
        }));
        Mqtt::connect(&mailbox.login);
    }
    (0..40).for_each(|_| _ = client.receive().unwrap());
    // A command that the store does not know as sent could later be reported as never run.
    let mut agent = Mqtt::connect_with(&pi1, resume("pi1"));
    Mqtt::connect(&lab.admin()).publish(message("roost/cmd/pi1/ping/admin", r#"{"id":"is sent"}"#));
    agent.take();
    lab.broker.end(Signal::TERM).ok();

    let queues = Trace::read(&lab.path(""), "broker.db-wal");
    let retained = Trace::read(&lab.path(""), "retained.db-wal");
    promises.push(("is sent".into(), b"is sent".into()));
    let waited = |(text, answer): (String, Vec<u8>)| {
        let trace = if text == "is kept" {
            &retained
        } else {
            &queues
        };
        let arrived = trace.find(0, &["recvfrom"], &[text.as_bytes()]).unwrap();
        let durable = trace.is_durable(&text, trace.find(arrived, SEND, &[&answer]));
        (text, durable)
    };
    promises.into_iter().map(waited).collect()
}

/// For each step that the agent takes, whether it waited for its fsync.
fn promises_of_the_agent(preload: fn(&Lab) -> String) -> Vec<(String, bool)> {
    let lab = Lab::start();
    let mut pi1 = lab.agent("pi1", ACTIONS);
    pi1.kill();
    pi1.spawn(recorded(&pi1.command(), &preload(&lab)))
        .wait_for("up as");
    let mut sender = Mqtt::connect(&lab.admin());
    for (id, n) in [("first-job", 71), ("second-job", 72)] {
        let command = format!(r#"{{"id":"{id}","args":{{"n":{n}}}}}"#);
        sender.publish(message("roost/cmd/pi1/once/admin", command));
    }
    lab.ctl("job second-job --wait").ok();
    pi1.stop();

    let trace = Trace::read(&pi1.dir, "journal.db-wal");
    let arrived = trace.find(0, &["recvfrom"], &[b"first-job"]).unwrap();
    // A PUBLISH has its packet id right after its topic.
    let (_, rest) = trace.lines[arrived]
        .split_once(&hex(b"roost/cmd/pi1/once/admin"))
        .unwrap();
    let [high, low] =
        [&rest[2..4], &rest[6..8]].map(|digits| u8::from_str_radix(digits, 16).unwrap());
    let spawn = |n: &[u8]| trace.find(0, &["execve"], &[n]);
    // The killed agent's last commit may be in the page cache only, and the new one acts on it.
    let inherited = trace
        .find(0, SYNC, &[trace.log.as_bytes()])
        .is_some_and(|at| Some(at) < trace.find(0, SEND, &[b"MQTT"]));
    let steps = [
        ("the first packet after a crash", inherited),
        (
            "the PUBACK",
            trace.is_durable(
                "first-job",
                trace.find(arrived, SEND, &[&[0x40, 2, high, low]]),
            ),
        ),
        (
            "the spawn",
            trace.is_durable("first-job", spawn(b"echo 71")),
        ),
        (
            "the reply",
            trace.is_durable(
                "did-71\n",
                trace.find(0, SEND, &[b"roost/reply", b"did-71"]),
            ),
        ),
        // It is marked as started in the commit that has the result before it.
        (
            "the spawn of a queued command",
            trace.is_durable("did-71\n", spawn(b"echo 72")),
        ),
    ];
    steps.map(|(step, waited)| (step.into(), waited)).into()
}

#[test]
#[ignore = "needs strace"]
fn the_broker_acknowledges_nothing_before_the_fsync_that_covers_it() {
    let promises = promises_of_the_broker(|_| String::new());
    assert!(promises.iter().all(|(_, waited)| *waited), "{promises:?}");
}

#[test]
#[ignore = "needs strace"]
fn the_agent_acknowledges_spawns_and_replies_only_after_the_fsync_that_covers_it() {
    let promises = promises_of_the_agent(|_| String::new());
    assert!(promises.iter().all(|(_, waited)| *waited), "{promises:?}");
}

#[test]
#[ignore = "needs strace"]
fn with_fsync_switched_off_every_one_of_these_checks_fails() {
    let promises = [
        promises_of_the_broker(without_fsync),
        promises_of_the_agent(without_fsync),
    ]
    .concat();
    assert!(promises.iter().all(|(_, waited)| !waited), "{promises:?}");
}
