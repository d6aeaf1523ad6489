//! Links that are slow, and names with an address that swallows packets.

use std::{
    net::{SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use roost_client::{Address, Profile};
use roost_rig::{Agent, Lab, PATIENCE, Proxy, eventually, loopback};

/// `noise` prints random bytes, and `count` says how long its argument is.
const ACTIONS: &str = r#"
[actions.noise]
run = ["head", "-c", "{bytes}", "/dev/urandom"]
args.bytes = { type = "integer" }

[actions.count]
run = ["sh", "-c", "printf %s \"$0\" | wc -c", "{text}"]
args.text = { pattern = "x+" }
"#;

fn box_on_slow_link(lab: &Lab, name: &str, config: &str, kilobits: usize) -> (Agent, Proxy) {
    let proxy = Proxy::to(lab.plain);
    let login = proxy.reroute(&lab.login(name, "agent"));
    let mut agent = Agent::new(lab.path(name), Some(login), &format!("{config}\n{ACTIONS}"));
    agent.start();
    eventually("it has told its actions", || {
        (lab.ctl(&format!("actions {name}")).code == Some(0)).then_some(())
    });
    proxy.throttle(Some(kilobits));
    (agent, proxy)
}

/// Sends a large command to one box and gets a large result from another. Both stay up, and each crosses once.
fn assert_large_packets_cross(config: &str, kilobits: usize, bytes: usize) {
    let lab = Lab::start();
    let (mut talker, uplink) = box_on_slow_link(&lab, "talker", config, kilobits);
    let (mut listener, downlink) = box_on_slow_link(&lab, "listener", config, kilobits);
    let mut sends = [
        lab.spawn_ctl(&format!("send talker noise bytes={bytes} --wait 10m")),
        lab.spawn_ctl(&format!(
            "send listener count text={} --wait 10m",
            "x".repeat(bytes)
        )),
    ];
    let give_up = std::time::Instant::now() + 3 * PATIENCE;
    while !sends.iter_mut().all(|send| send.has_ended()) {
        for line in lab.ctl("--json agents").ok().json() {
            assert_eq!(line["state"], "up", "{line}");
        }
        assert!(std::time::Instant::now() < give_up, "they have not arrived");
        std::thread::sleep(Duration::from_millis(500));
    }
    assert_eq!(sends[0].wait().ok().raw_stdout.len(), bytes);
    assert_eq!(sends[1].wait().ok().stdout, format!("{bytes}\n"));
    for (agent, carried) in [
        (&mut talker, uplink.carried(true)),
        (&mut listener, downlink.carried(false)),
    ] {
        assert_eq!(agent.process().log().matches("up as").count(), 1);
        assert!(carried < bytes * 3 / 2, "{carried} bytes have crossed");
    }
}

#[test]
fn packets_that_take_many_keep_alives_cross_once_and_the_boxes_stay_up() {
    assert_large_packets_cross("heartbeat = '2s'", 64, 120_000);
}

#[test]
#[ignore = "takes over a minute"]
fn the_largest_command_and_result_cross_at_16_kbit_with_default_settings() {
    assert_large_packets_cross("", 16, 129_000);
}

#[test]
fn the_time_that_a_command_spends_on_a_slow_link_counts_against_its_deadline() {
    let lab = Lab::start();
    let _pi1 = box_on_slow_link(&lab, "pi1", "", 64);
    let send = format!(
        "send pi1 count text={} --ttl 2s --wait 60s",
        "x".repeat(40_000)
    );
    lab.ctl(&send).exits(3).says("expired");
}

/// A listener whose backlog is full, so that the kernel drops each further SYN.
fn black_hole(address: SocketAddr) -> (TcpListener, Vec<TcpStream>) {
    let listener = TcpListener::bind(address).unwrap();
    rustix::net::listen(&listener, 0).unwrap();
    let connect = || TcpStream::connect_timeout(&address, Duration::from_millis(300)).ok();
    (listener, std::iter::from_fn(connect).take(10).collect())
}

#[test]
#[ignore = "needs libnss-wrapper"]
fn a_name_whose_first_address_swallows_packets_is_reached_at_its_second() {
    let lab = Lab::start();
    let dead = SocketAddr::from((loopback(), lab.plain.port()));
    let _hole = black_hole(dead);
    let hosts = lab.write(
        "hosts",
        format!(
            "{} broker.test\n{} broker.test\n",
            dead.ip(),
            lab.plain.ip()
        ),
    );
    let addresses = vec![Address {
        host: "broker.test".into(),
        port: lab.plain.port(),
    }];
    let mut pi1 = Agent::new(
        lab.path("pi1"),
        Some(Profile {
            addresses,
            ..lab.login("pi1", "agent")
        }),
        "",
    );
    let mut command = pi1.command();
    command
        .env("LD_PRELOAD", "libnss_wrapper.so")
        .env("NSS_WRAPPER_HOSTS", hosts);
    pi1.spawn(command).wait_for("up as");
    lab.ctl("send pi1 ping --wait 60s").ok();
}
