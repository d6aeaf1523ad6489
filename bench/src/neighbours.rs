//! What a bystander feels while another login floods a small broker.

use std::{thread::sleep, time::Duration};

use roost_rig::{
    Lab,
    flood::{BOX, Flood, Kind},
    mqtt::QoS,
};

use crate::{
    Options,
    server::over_tls,
    stats::{self, count, megabytes, row, short, time, time_process},
};

/// The broker fits its own bound to this, as it does to a cgroup's.
const MEMORY_CAP: &str = "--data=268435456";
const SENDS: usize = 101;
/// For a flood to fill what it can, and for the broker to give back what it had taken.
const SETTLE: Duration = Duration::from_secs(5);

const FLOODS: [(&str, &str, Kind); 14] = [
    (
        "991 sessions with 1,010 filters each",
        "device",
        Kind::Subscriptions {
            sessions: 991,
            filters: 1_010,
        },
    ),
    (
        "300 readers that stall",
        "device",
        Kind::StalledReaders {
            readers: 300,
            bytes: 1_000,
        },
    ),
    (
        "23 readers that stall on 1 MB messages",
        "device",
        Kind::StalledReaders {
            readers: 23,
            bytes: 1_000_000,
        },
    ),
    (
        "1,000 abandoned sessions",
        "device",
        Kind::AbandonedSessions {
            sessions: 1_000,
            bytes: 200,
        },
    ),
    (
        "999 sessions on its own commands",
        "agent",
        Kind::AbandonedSessions {
            sessions: 999,
            bytes: 200,
        },
    ),
    ("new retained topics", "device", Kind::Retained),
    (
        "messages at QoS 0",
        "device",
        Kind::Messages {
            bytes: 0,
            qos: QoS::AtMostOnce,
        },
    ),
    (
        "heartbeats",
        "sensor",
        Kind::Messages {
            bytes: 0,
            qos: QoS::AtMostOnce,
        },
    ),
    ("fleet requests", "operator", Kind::Requests),
    (
        "replies of 128 kB",
        "agent",
        Kind::Messages {
            bytes: 128_000,
            qos: QoS::AtLeastOnce,
        },
    ),
    (
        "pings with a 125 kB argument",
        "operator",
        Kind::Commands { bytes: 125_000 },
    ),
    (
        "refused commands of 125 kB",
        "device",
        Kind::Commands { bytes: 125_000 },
    ),
    (
        "pings with long ids",
        "operator",
        Kind::Commands { bytes: 0 },
    ),
    (
        "300 unfinished packets of 2 MB",
        "device",
        Kind::PartialPackets(300),
    ),
];

pub(crate) fn run(options: &Options) {
    stats::heading(&[
        "Flood",
        "Messages sent",
        "Quiet",
        "During",
        "Ratio",
        "Peak RSS",
        "RSS after removal",
    ]);
    for (name, role, kind) in FLOODS.into_iter().filter(|(name, ..)| options.wants(name)) {
        let mut lab = Lab::start();
        lab.limit_broker(MEMORY_CAP);
        let _box = lab.agent(BOX, "[actions.true]\nrun = ['true']");
        let bystander = over_tls(&lab, &lab.login("ana", "operator"));
        let send = || {
            time_process(
                SENDS,
                &mut lab.ctl_command(&bystander, &format!("send {BOX} true")),
            )
        };
        let quiet = send();
        let flood = Flood { role, kind }.start(&lab);
        sleep(SETTLE);
        let during = send();
        let (sent, _) = flood.counts();
        lab.ctl("user remove flood --clear-retained").ok();
        drop(flood);
        sleep(3 * SETTLE);
        row(&[
            &format!("`{role}`: {name}"),
            &if sent > 0 {
                count(sent as f64)
            } else {
                String::new()
            },
            &time(quiet),
            &time(during),
            &format!("{}x", short(during / quiet)),
            &megabytes(lab.broker.memory_kib("VmHWM")),
            &megabytes(lab.broker.memory_kib("VmRSS")),
        ]);
    }
}
