//! Message rates, beside other brokers.

use std::time::Duration;

use roost_rig::mqtt::{self, Packet, Publish, QoS};

use crate::{
    Options, block_on,
    link::{Link, Transport},
    server::{Kind, Server},
    stats::{self, count, median, quantile, short, time},
    traffic::{Shape, Traffic, Workload},
};

pub(crate) const fn workload(shape: Shape, qos: QoS, window: u64) -> Workload {
    Workload {
        shape,
        qos,
        window,
        payload: 64,
        properties: false,
        transport: Transport::Tcp,
    }
}

const fn request_reply(pairs: usize, window: u64) -> Workload {
    workload(
        Shape::RequestReply { pairs, live: false },
        QoS::AtLeastOnce,
        window,
    )
}

pub(crate) const QUEUEING: Workload =
    workload(Shape::Queueing { sessions: 50 }, QoS::AtLeastOnce, 16);
const FAN_IN: Workload = workload(Shape::FanIn { publishers: 50 }, QoS::AtLeastOnce, 64);
const FAN_OUT: Workload = workload(Shape::FanOut { subscribers: 100 }, QoS::AtMostOnce, 512);

struct Run {
    rate: f64,
    p50: f64,
    p99: f64,
    cpu: f64,
    peak_kib: f64,
}

fn measure(server: &Server, workload: Workload, length: Duration) -> Run {
    block_on(async {
        let traffic = Traffic::new(workload, server.login());
        let pid = server.process().pid();
        let mut tasks = traffic.connect().await;
        let cpu_before = stats::cpu(pid);
        let measured = traffic.run(&mut tasks, length, u64::MAX).await;
        let cpu = stats::cpu(pid) - cpu_before;
        let count = measured.count as f64;
        traffic.drain().await;
        let [p50, p99] =
            [0.5, 0.99].map(|share| quantile(measured.latencies.iter().copied(), share));
        Run {
            rate: count / measured.seconds,
            p50,
            p99,
            cpu: cpu / count,
            peak_kib: server.process().memory_kib("VmHWM") as f64,
        }
    })
}

/// Runs Roost and a peer in turn, each on a new process, and prints one row.
fn compare(options: &Options, name: &str, workload: Workload, peer: Option<&Server>) {
    let mut runs = [Vec::new(), Vec::new()];
    for _ in 0..options.runs {
        let fresh = |kind| {
            measure(
                &Server::start(kind, workload.transport, Duration::ZERO),
                workload,
                options.length(),
            )
        };
        runs[0].push(fresh(Kind::Roost));
        runs[1].push(peer.map_or_else(
            || fresh(Kind::Mosquitto),
            |peer| measure(peer, workload, options.length()),
        ));
    }
    let both = |figure: fn(&Run) -> f64| [0, 1].map(|side| median(runs[side].iter().map(figure)));
    let pair = |figures: [f64; 2], show: &dyn Fn(f64) -> String| match figures {
        [ours, _] if ours.is_nan() => String::new(),
        _ => figures.map(show).join(" / "),
    };
    // The script that runs the other peer's nodes says nothing of their use of the machine.
    let ours_or_both = |figures: [f64; 2], show: &dyn Fn(f64) -> String| {
        if peer.is_some() {
            show(figures[0])
        } else {
            pair(figures, show)
        }
    };
    let rates = both(|run| run.rate);
    stats::row(&[
        name,
        &count(rates[0]),
        &count(rates[1]),
        &format!("{}x", short(rates[0] / rates[1])),
        &pair(both(|run| run.p50), &time),
        &pair(both(|run| run.p99), &time),
        &ours_or_both(both(|run| run.cpu), &time),
        &ours_or_both(both(|run| run.peak_kib), &|kib| {
            stats::megabytes(kib as u64)
        }),
    ]);
}

fn table(options: &Options, peer_name: &str, peer: Option<&Server>, rows: &[(&str, Workload)]) {
    stats::heading(&[
        "Per second",
        "Roost",
        peer_name,
        "Ratio",
        "Median",
        "p99",
        "CPU for each",
        "Peak RSS",
    ]);
    rows.iter()
        .filter(|(name, _)| options.wants(name))
        .for_each(|(name, workload)| compare(options, name, *workload, peer));
}

pub(crate) fn targets(options: &Options) {
    let rows = [
        (
            "Request/reply, 50 pairs x 16 in flight",
            request_reply(50, 16),
        ),
        ("Request/reply, 100 pairs x 1", request_reply(100, 1)),
        ("Request/reply, 1 pair x 1", request_reply(1, 1)),
        ("Queueing for 50 absent sessions", QUEUEING),
        ("Fan-in, 50 to 1, QoS 1", FAN_IN),
        (
            "Fan-in, 50 to 1, QoS 0",
            Workload {
                qos: QoS::AtMostOnce,
                window: 256,
                ..FAN_IN
            },
        ),
        ("Fan-out, 1 to 100, QoS 0", FAN_OUT),
    ];
    table(options, "Mosquitto", None, &rows);
    let name = "Memory for each idle connection with its own filter";
    if options.wants(name) {
        let [ours, theirs] =
            [Kind::Roost, Kind::Mosquitto].map(|kind| format!("{} KiB", short(idle_kib(kind))));
        stats::row(&[name, &ours, &theirs, "", "", "", "", ""]);
    }
    if options.rabbitmq {
        table(
            options,
            "RabbitMQ",
            Some(&Server::start(
                Kind::RabbitMq,
                Transport::Tcp,
                Duration::ZERO,
            )),
            &rows[..4],
        );
    }
}

/// Each connection has had one message under its filter.
fn idle_kib(kind: Kind) -> f64 {
    const CONNECTIONS: usize = 5_000;
    let server = Server::start(kind, Transport::Tcp, Duration::ZERO);
    block_on(async {
        let before = server.process().memory_kib("VmRSS");
        let mut links = Vec::new();
        for index in 0..CONNECTIONS {
            let mut link = Link::connect(
                server.login(),
                Transport::Tcp,
                mqtt::hello(&index.to_string()),
            )
            .await;
            let topic = format!("idle/{index}");
            link.subscribe(&format!("{topic}/#"), QoS::AtLeastOnce)
                .await;
            link.put(&Packet::Publish(Publish::new(
                topic,
                QoS::AtMostOnce,
                "x",
                None,
            )));
            assert!(matches!(link.packet().await, Packet::Publish(_)));
            links.push(link);
        }
        (server.process().memory_kib("VmRSS") - before) as f64 / CONNECTIONS as f64
    })
}

pub(crate) fn wide(options: &Options) {
    let over = |transport, workload| Workload {
        transport,
        ..workload
    };
    let sized = |payload, workload| Workload {
        payload,
        properties: true,
        ..workload
    };
    let live_pairs = |pairs, window| {
        workload(
            Shape::RequestReply { pairs, live: true },
            QoS::AtLeastOnce,
            window,
        )
    };
    let rows = [
        (
            "TLS: request/reply, 50 x 16",
            over(Transport::Tls, request_reply(50, 16)),
        ),
        ("TLS: fan-out", over(Transport::Tls, FAN_OUT)),
        (
            "WebSocket: request/reply, 50 x 16",
            over(Transport::WebSocket, request_reply(50, 16)),
        ),
        ("WebSocket: fan-out", over(Transport::WebSocket, FAN_OUT)),
        ("Request/reply, 500 x 16", request_reply(500, 16)),
        (
            "Fan-out, 1 to 1,000",
            workload(Shape::FanOut { subscribers: 1_000 }, QoS::AtMostOnce, 64),
        ),
        (
            "64 B with properties: request/reply, 50 x 16",
            sized(64, request_reply(50, 16)),
        ),
        (
            "1 KiB with properties: request/reply, 50 x 16",
            sized(1 << 10, request_reply(50, 16)),
        ),
        (
            "64 KiB with properties: request/reply, 8 x 4",
            sized(64 << 10, request_reply(8, 4)),
        ),
        (
            "1 MiB with properties: request/reply, 4 x 2",
            sized(1 << 20, request_reply(4, 2)),
        ),
        (
            "64 KiB: the same with clean sessions",
            sized(64 << 10, live_pairs(8, 4)),
        ),
        (
            "1 MiB: the same with clean sessions",
            sized(1 << 20, live_pairs(4, 2)),
        ),
    ];
    table(options, "Mosquitto", None, &rows);

    stats::heading(&[
        "Slow disk",
        "Requests in flight",
        "Round trips per second",
        "Live round trip beside them: median",
        "p99",
    ]);
    for (ms, window) in [(5, 16), (5, 160), (50, 16), (50, 160)]
        .into_iter()
        .filter(|_| options.wants("Slow disk"))
    {
        let server = Server::start(Kind::Roost, Transport::Tcp, Duration::from_millis(ms));
        let [stored, live] = [request_reply(50, window), live_pairs(1, 1)]
            .map(|workload| Traffic::new(workload, server.login()));
        let (stored, live) = block_on(async {
            let mut stored_tasks = stored.connect().await;
            let mut live_tasks = live.connect().await;
            tokio::join!(
                stored.run(&mut stored_tasks, options.length(), u64::MAX),
                live.run(&mut live_tasks, options.length(), u64::MAX)
            )
        });
        let [p50, p99] =
            [0.5, 0.99].map(|share| time(quantile(live.latencies.iter().copied(), share)));
        stats::row(&[
            &format!("fsync takes {ms} ms"),
            &(50 * window).to_string(),
            &count(stored.count as f64 / stored.seconds),
            &p50,
            &p99,
        ]);
    }
}
