//! Large states of the broker, at the usual size and at ten times that, and its memory under churn.

use std::time::Duration;

use roost_client::Profile;
use roost_rig::{
    Lab, Setup, Signal,
    mqtt::{self, Filter, Packet, Publish, QoS, Subscribe, Unsubscribe},
};

use crate::{
    Options, block_on,
    broker::QUEUEING,
    link::{Link, Transport},
    server::{Kind, LOGIN, Server},
    stats::{self, count, megabytes, row, time, timed},
    traffic::Traffic,
};

pub(crate) fn run(options: &Options) {
    stats::heading(&["Scale", "Result"]);
    let parts: [(&str, fn()); 4] = [
        ("backlog", backlog),
        ("retained", retained),
        ("roles", roles),
        ("churn", churn),
    ];
    parts
        .into_iter()
        .filter(|(name, _)| options.wants(name))
        .for_each(|(_, part)| part());
}

fn backlog() {
    for total in [100_000, 1_000_000] {
        let mut lab = Lab::start();
        let traffic = Traffic::new(QUEUEING, &lab.login(LOGIN, "device"));
        block_on(async {
            traffic
                .run(&mut traffic.connect().await, Duration::ZERO, total / 50)
                .await
        });
        let filled = lab.broker.memory_kib("VmHWM");
        lab.broker.end(Signal::KILL);
        let start = timed(|| lab.start_broker());
        let drain = timed(|| block_on(traffic.drain()));
        let peak = megabytes(filled.max(lab.broker.memory_kib("VmHWM")));
        let result = format!(
            "peak RSS {peak}; start after SIGKILL {}; drained in {}",
            time(start),
            time(drain)
        );
        row(&[
            &format!("A backlog of {} messages", count(total as f64)),
            &result,
        ]);
    }
}

/// Sends packets 100 at a time, and reads `answers` packets for each.
async fn exchange(link: &mut Link, packets: impl Iterator<Item = Packet>, answers: usize) {
    let mut packets = packets.peekable();
    while packets.peek().is_some() {
        for _ in 0..answers
            * packets
                .by_ref()
                .take(100)
                .map(|packet| link.put(&packet))
                .count()
        {
            let answer = link.packet().await;
            assert!(
                !matches!(&answer, Packet::Disconnect(_))
                    && !matches!(&answer, Packet::PubAck(ack) if ack.properties.is_some()),
                "{answer:?}"
            );
        }
    }
}

fn id(index: usize) -> u16 {
    (index % 60_000) as u16 + 1
}

fn publish(index: usize, topic: String, retain: bool) -> Packet {
    Packet::Publish(Publish {
        pkid: id(index),
        retain,
        ..mqtt::message(&topic, [b'x'; 200])
    })
}

fn subscribe(index: usize, filter: String) -> Packet {
    Packet::Subscribe(Subscribe {
        pkid: id(index),
        filters: vec![Filter::new(filter, QoS::AtMostOnce)],
        properties: None,
    })
}

async fn connect(login: &Profile) -> Link {
    Link::connect(
        login,
        Transport::Tcp,
        mqtt::hello(&roost_proto::random_id()),
    )
    .await
}

/// As a large Home Assistant does: a filter for each retained state, and then a new state for each.
fn retained() {
    for number in [5_000, 50_000] {
        let [ours, theirs] = [Kind::Roost, Kind::Mosquitto].map(|kind| {
            let server = Server::start(kind, Transport::Tcp, Duration::ZERO);
            let topic =
                |index: usize| format!("zigbee2mqtt/device{}/state{}", index / 10, index % 10);
            block_on(async {
                let mut devices = connect(server.login()).await;
                let mut home = connect(server.login()).await;
                let mut laps = vec![std::time::Instant::now()];
                exchange(
                    &mut devices,
                    (0..number).map(|index| publish(index, topic(index), true)),
                    1,
                )
                .await;
                laps.push(std::time::Instant::now());
                exchange(
                    &mut home,
                    (0..number).map(|index| subscribe(index, topic(index))),
                    2,
                )
                .await;
                laps.push(std::time::Instant::now());
                exchange(
                    &mut devices,
                    (0..number).map(|index| publish(index, topic(index), false)),
                    1,
                )
                .await;
                for _ in 0..number {
                    assert!(matches!(home.packet().await, Packet::Publish(_)));
                }
                laps.push(std::time::Instant::now());
                laps.windows(2)
                    .map(|lap| time((lap[1] - lap[0]).as_secs_f64()))
                    .collect::<Vec<_>>()
                    .join(", ")
            })
        });
        let name = format!(
            "Retain {} states, subscribe to each, then publish a first message on each",
            count(number as f64)
        );
        row(&[&name, &format!("{ours} (Mosquitto: {theirs})")]);
    }
}

fn roles() {
    for number in [1_000, 10_000] {
        let role = |index| {
            format!(
                "[roles.r{index}]\npublish = ['site/{index}/#', 'roost/cmd/box{index}/+/{{id}}']\nsubscribe = ['site/#']\nwhen_full = 'drop-oldest'\n"
            )
        };
        let mut lab = Lab::with(Setup {
            roles: &(0..number).map(role).collect::<String>(),
            config: "",
        });
        let reload = timed(|| lab.edit_rules(|rules| format!("{rules}\n")));
        let check = stats::time_process(3, &mut lab.command("ctl", "acl check broker/rules.toml"));
        row(&[
            &format!("{} roles", count(f64::from(number))),
            &format!("reload {}; `ctl acl check` {}", time(reload), time(check)),
        ]);
    }
}

/// Prints the broker's RSS after each quarter of the work.
fn levels_off(name: &str, total: usize, work: impl AsyncFn(&Profile, std::ops::Range<usize>)) {
    let lab = Lab::start();
    let login = lab.login(LOGIN, "device");
    let mut sizes = Vec::new();
    let seconds = timed(|| {
        block_on(async {
            let mut listener = connect(&login).await;
            listener.subscribe("churn/+/never", QoS::AtMostOnce).await;
            for part in [0, 1, 2, 3].map(|quarter| total / 4 * quarter..total / 4 * (quarter + 1)) {
                work(&login, part).await;
                sizes.push(megabytes(lab.broker.memory_kib("VmRSS")));
            }
        });
    });
    row(&[
        name,
        &format!(
            "RSS after each quarter: {}; in {}",
            sizes.join(", "),
            time(seconds)
        ),
    ]);
}

fn churn() {
    levels_off(
        "1,000,000 distinct topics",
        1_000_000,
        async |login, part| {
            exchange(
                &mut connect(login).await,
                part.map(|index| publish(index, format!("churn/{index}/state"), false)),
                1,
            )
            .await;
        },
    );
    levels_off(
        "200,000 distinct filters: subscribe, one message, unsubscribe",
        200_000,
        async |login, part| {
            let packets = part.flat_map(|index| {
                let filter = format!("churn/{index}/#");
                let topic = format!("churn/{index}/state");
                let unsubscribe = Packet::Unsubscribe(Unsubscribe {
                    pkid: id(index),
                    filters: vec![filter.clone()],
                    properties: None,
                });
                [
                    subscribe(index, filter),
                    Packet::Publish(Publish::new(topic, QoS::AtMostOnce, "x", None)),
                    unsubscribe,
                ]
            });
            exchange(&mut connect(login).await, packets, 1).await;
        },
    );
    levels_off(
        "100,000 connections with random client ids",
        100_000,
        async |login, part| {
            for _ in part {
                connect(login).await.leave().await;
            }
        },
    );
}
