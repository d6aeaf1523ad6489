//! A large fleet with a long history. The boxes are connections of the load generator that speak as agents do.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::Instant,
};

use futures_util::future::join_all;
use roost_client::Profile;
use roost_rig::{
    Lab, Signal, eventually,
    mqtt::{self, Packet, PubAck, PubAckReason, Publish, QoS},
};
use tokio::task::JoinSet;

use crate::{
    Options, block_on,
    link::{Link, Transport},
    server::{add_logins, over_tls},
    stats::{self, count, megabytes, row, time, time_process, timed},
};

/// Below the broker's Receive Maximum.
const WINDOW: usize = 1_000;

/// Connects, subscribes and has a heartbeat accepted.
async fn come_up(login: &Profile) -> Link {
    let mut link = Link::connect(login, Transport::Tcp, mqtt::resume(&login.name)).await;
    link.subscribe(
        &roost_proto::topic::commands_for(&login.name),
        QoS::AtLeastOnce,
    )
    .await;
    let beat = mqtt::message(
        &format!("roost/control/heartbeat/{}", login.name),
        r#"{"status":"up","interval_s":3600,"load1":0.1,"uptime_s":9}"#,
    );
    link.put(&Packet::Publish(Publish { pkid: 1, ..beat }));
    assert!(
        matches!(link.packet().await, Packet::PubAck(ack) if ack.reason == PubAckReason::Success)
    );
    link
}

async fn answer_all(mut link: Link, reply_topic: String) {
    loop {
        if let Packet::Publish(command) = link.packet().await {
            let reply = [
                &command.payload[..command.payload.len() - 1],
                br#","status":"ok","exit_code":0,"stdout":"pong\n"}"#,
            ]
            .concat();
            link.put(&Packet::PubAck(PubAck::new(command.pkid, None)));
            link.put(&Packet::Publish(Publish {
                pkid: command.pkid,
                ..mqtt::message(&reply_topic, reply)
            }));
        }
    }
}

/// Sends one id to every box, and then the next, as `ctl send '*'` does. It waits for the history now and then.
async fn fill_history(lab: &Lab, logins: &[Profile], jobs: usize) {
    let mut boxes = JoinSet::new();
    for login in logins {
        boxes.spawn_local(answer_all(
            come_up(login).await,
            format!("roost/reply/admin/{}", login.name),
        ));
    }
    let mut admin = Link::connect(&lab.admin(), Transport::Tcp, mqtt::hello("filler")).await;
    admin
        .subscribe("roost/reply/admin/#", QoS::AtMostOnce)
        .await;
    let mut id = String::new();
    for start in (0..jobs).step_by(WINDOW) {
        for job in start..start + WINDOW {
            if job % logins.len() == 0 {
                id = roost_proto::random_id();
            }
            let command = mqtt::message(
                &format!("roost/cmd/{}/ping/admin", logins[job % logins.len()].name),
                format!(r#"{{"id":"{id}"}}"#),
            );
            admin.put(&Packet::Publish(Publish {
                pkid: (job - start) as u16 + 1,
                ..command
            }));
        }
        let waits = (start + WINDOW).is_multiple_of(10 * WINDOW);
        if waits {
            admin.put(&Packet::Publish(Publish::new(
                "roost/fleet/jobs/admin",
                QoS::AtMostOnce,
                r#"{"limit":1}"#,
                None,
            )));
        }
        for _ack_or_reply in 0..2 * WINDOW + usize::from(waits) {
            assert!(
                !matches!(admin.packet().await, Packet::PubAck(ack) if ack.reason != PubAckReason::Success)
            );
        }
    }
}

fn get(lab: &Lab, path: &str) {
    let basic =
        data_encoding::BASE64.encode(format!("admin:{}", lab.admin().password.0).as_bytes());
    let mut socket = TcpStream::connect(lab.web).unwrap();
    let mut response = String::new();
    socket
        .write_all(
            format!("GET {path} HTTP/1.0\r\nAuthorization: Basic {basic}\r\n\r\n").as_bytes(),
        )
        .unwrap();
    socket.read_to_string(&mut response).unwrap();
    assert!(response.contains(" 200 "), "{response:.200}");
}

pub(crate) fn run(options: &Options) {
    let sizes = [(1_000, 100_000), (10_000, 1_000_000)]
        .into_iter()
        .filter(|(boxes, _)| options.wants(&format!("{boxes} boxes")));
    let (heads, columns): (Vec<_>, Vec<_>) = sizes
        .map(|(boxes, jobs)| {
            (
                format!("{boxes} boxes, {} jobs", count(jobs as f64)),
                measure(boxes, jobs),
            )
        })
        .unzip();
    stats::heading(
        &["Fleet"]
            .into_iter()
            .chain(heads.iter().map(String::as_str))
            .collect::<Vec<_>>(),
    );
    for (index, (name, _)) in columns.first().into_iter().flatten().enumerate() {
        row(&[name]
            .into_iter()
            .chain(columns.iter().map(|column| &column[index].1))
            .map(String::as_str)
            .collect::<Vec<_>>());
    }
}

fn measure(boxes: usize, jobs: usize) -> Vec<(String, String)> {
    let mut lab = Lab::start();
    let mut figures = Vec::new();
    let mut note = |name: &str, figure: String| figures.push((name.to_owned(), figure));
    let started = Instant::now();
    let logins = add_logins(&lab, "agent", (0..boxes).map(|index| format!("box{index}")));
    note(
        "Adding the logins, one by one",
        time(started.elapsed().as_secs_f64()),
    );
    let seconds = timed(|| block_on(fill_history(&lab, &logins, jobs)));
    note(
        "Jobs a second into the history",
        count(jobs as f64 / seconds),
    );
    eventually("the history is whole", || {
        lab.ctl("--json jobs --status queued --limit 1")
            .ok()
            .stdout
            .is_empty()
            .then_some(())
    });
    note(
        "Peak RSS of the broker",
        megabytes(lab.broker.memory_kib("VmHWM")),
    );

    let id = lab.ctl("--json jobs --limit 1").ok().json()[0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    for line in [
        "agents",
        "jobs",
        "jobs --agent box7",
        "jobs --status failed",
        "job ID --agent box7",
        "job ID",
    ] {
        note(
            &format!("`ctl {line}`"),
            time(time_process(
                5,
                &mut lab.ctl_command(&lab.admin(), &line.replace("ID", &id)),
            )),
        );
    }
    for path in ["/api/state", "/metrics"] {
        note(
            &format!("Status page: `{path}`"),
            time(stats::median((0..5).map(|_| timed(|| get(&lab, path))))),
        );
    }
    let over_tls: Vec<_> = logins.iter().map(|login| over_tls(&lab, login)).collect();
    for (name, logins) in [
        ("All reconnect at once after that", logins),
        ("The same over TLS", over_tls),
    ] {
        lab.broker.end(Signal::TERM);
        let start = timed(|| lab.start_broker());
        if !name.contains("TLS") {
            note("Starting the broker", time(start));
        }
        note(
            name,
            block_on(async {
                let started = Instant::now();
                let _links = join_all(logins.iter().map(come_up)).await;
                time(started.elapsed().as_secs_f64())
            }),
        );
    }
    figures
}
