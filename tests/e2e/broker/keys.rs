//! The server's keys, and both families of addresses.

use std::{
    net::{SocketAddr, TcpStream},
    process::Command,
};

use roost_rig::{Agent, Process, Signal, run};

use super::{bridges::at, *};

/// What a Tasmota from before October 2025 offers.
const RSA_ONLY: &str = "-tls1_2 -cipher ECDHE-RSA-AES128-GCM-SHA256";

fn openssl(lab: &Lab, script: &str) -> String {
    run(Command::new("bash")
        .args(["-o", "pipefail", "-c", script])
        .current_dir(lab.path("")))
    .ok()
    .stdout
}

fn public_key(lab: &Lab, options: &str) -> String {
    let connect = format!(
        "openssl s_client -connect {} -CAfile broker/ca.pem -verify_return_error {options}",
        lab.tls
    );
    openssl(
        lab,
        &format!("{connect} </dev/null | openssl x509 -noout -pubkey | openssl pkey -pubin -text"),
    )
}

#[test]
#[ignore = "needs openssl"]
fn each_key_stays_across_reloads_restarts_and_a_backup_and_an_old_device_gets_rsa() {
    let mut lab = Lab::with(Setup {
        roles: "",
        config: "limits.handshake = '60s'",
    });
    let keys = |lab: &Lab| ["", "-tls1_2", RSA_ONLY].map(|options| public_key(lab, options));
    let first = keys(&lab);
    assert!(
        first[0].contains("P-256") && first[0] == first[1] && first[2].contains("2048 bit"),
        "{first:?}"
    );
    lab.ctl("acl reload").ok();
    assert_eq!(keys(&lab), first);
    run(&mut lab.command("roost-broker", "--data broker backup copy")).ok();
    lab.broker.end(Signal::KILL);
    std::fs::remove_dir_all(lab.path("broker")).unwrap();
    std::fs::rename(lab.path("copy"), lab.path("broker")).unwrap();
    lab.start_broker();
    assert_eq!(keys(&lab), first);

    lab.write("broker/server-rsa.key", "");
    lab.restart_broker(Signal::TERM);
    lab.broker.wait_for("server-rsa.key holds no key");
    assert_eq!(public_key(&lab, ""), first[0]);
}

#[test]
#[ignore = "needs openssl"]
fn an_owners_version_1_certificate_is_served_and_a_small_device_gets_small_records() {
    let mut lab = Lab::start();
    openssl(
        &lab,
        "openssl req -new -newkey rsa:2048 -nodes -keyout key.pem -subj /CN=old -out csr && openssl x509 -req -in csr -signkey key.pem -out cert.pem",
    );
    lab.write(
        "broker/broker.toml",
        "certificate = { chain = '../cert.pem', key = '../key.pem' }",
    );
    lab.restart_broker(Signal::TERM);
    let lamp = lab.login("lamp", "device");
    Mqtt::connect(&lamp).put(retained("big", "x".repeat(5_000) + "end"));
    let mut packets = bytes::BytesMut::new();
    let subscribe = Subscribe {
        pkid: 1,
        filters: vec![Filter::new("big", QoS::AtMostOnce)],
        properties: None,
    };
    for packet in [
        Packet::Connect(
            Connect {
                keep_alive: 1,
                ..hello("a")
            },
            None,
            Some(Login::new("lamp", &lamp.password.0)),
        ),
        Packet::Subscribe(subscribe),
    ] {
        packet.write(&mut packets, None).unwrap();
    }
    lab.write("packets", packets);
    let talk = format!(
        "openssl s_client -connect {} {RSA_ONLY} -ign_eof -msg -msgfile records <packets | tr -cd ' -~'",
        lab.tls
    );
    let said = openssl(&lab, &talk);
    assert!(
        said.contains("CN = old") && said.contains("xxxend"),
        "{said}"
    );
    let records = std::fs::read_to_string(lab.path("records")).unwrap();
    let length = |line: &str| {
        usize::from_str_radix(&line.trim().strip_prefix("17 03 03 ")?.replace(' ', ""), 16).ok()
    };
    let longest = records.lines().filter_map(length).max().unwrap();
    // With its nonce and its tag.
    assert!((1_000..=1_024 + 24).contains(&longest), "{longest}");
}

#[test]
#[ignore = "needs IPv6 on the loopback interface"]
fn localhost_is_both_families_and_a_box_joins_over_ipv6() {
    let mut lab = Lab::start();
    lab.broker.end(Signal::TERM);
    let arguments = "--data broker --listen localhost:0 --listen-tls [::1]:0 --web localhost:0";
    lab.broker = Process::spawn(&mut lab.command("roost-broker", arguments));
    let line = lab.broker.wait_for("listening:");
    let over_ipv6 = |key: &str| {
        let address: SocketAddr = line
            .split(' ')
            .find_map(|word| word.strip_prefix(key)?.parse().ok())
            .unwrap();
        SocketAddr::from((std::net::Ipv6Addr::LOCALHOST, address.port()))
    };
    let lamp = lab.login("lamp", "device");
    let _clients = [
        Mqtt::connect(&lamp),
        Mqtt::connect(&at(over_ipv6("mqtt="), &lamp)),
    ];
    lab.ctl("clients lamp")
        .ok()
        .says("[::1]:")
        .says("127.0.0.1:");
    TcpStream::connect(over_ipv6("web=")).unwrap();

    let token = lab.ctl("--json enroll pi1").ok().json().remove(0);
    assert_eq!(token["addresses"][0], over_ipv6("tls=").to_string());
    let mut pi1 = Agent::new(lab.path("pi1"), None, "");
    let mut join = pi1.command();
    join.args(["--join", token["token"].as_str().unwrap()]);
    pi1.spawn(join).wait_for("up as");
}
