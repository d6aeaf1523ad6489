//! TLS, certificates, WebSocket and the deadline for a handshake.

use std::{
    fs,
    io::{ErrorKind, Read},
    net::{SocketAddr, TcpStream},
};

use roost_client::{Address, Security};
use roost_proto::Pin;
use roost_rig::{PATIENCE, Signal};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::*;

const UPGRADE: &[u8] = b"GET /mqtt HTTP/1.1\r\nHost: roost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
    Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Protocol: mqtt\r\n\r\n";

fn stall(address: SocketAddr, first_bytes: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(address).unwrap();
    socket
        .set_read_timeout(Some(PATIENCE))
        .and(socket.set_write_timeout(Some(PATIENCE)))
        .unwrap();
    socket.write_all(first_bytes).unwrap();
    socket
}

/// One socket that has stopped at each stage of a handshake.
fn stall_everywhere(lab: &Lab) -> [TcpStream; 6] {
    [
        stall(lab.plain, b""),
        stall(lab.plain, b"\x10\x20\0\x04MQTT"),
        stall(lab.plain, b"GET / HTTP/1.1\r\n"),
        stall(lab.plain, UPGRADE),
        stall(lab.tls, b""),
        stall(lab.tls, b"\x16\x03\x01\x02\0\x01"),
    ]
}

#[track_caller]
fn wait_until_closed(mut socket: TcpStream) {
    let outcome = socket.read_to_end(&mut Vec::new());
    assert!(
        !outcome.is_err_and(|error| error.kind() == ErrorKind::WouldBlock),
        "the socket is still open"
    );
}

fn admin_over_tls(lab: &Lab, security: Security) -> Profile {
    let addresses = vec![Address {
        host: lab.tls.ip().to_string(),
        port: lab.tls.port(),
    }];
    Profile {
        addresses,
        security,
        ..lab.admin()
    }
}

fn pinned_admin(lab: &Lab) -> Profile {
    let ca = CertificateDer::from_pem_file(lab.path("broker/ca.pem")).unwrap();
    admin_over_tls(lab, Security::Pinned(Pin::of(&ca)))
}

/// Installs a certificate from a new CA as the owner's, and gives a profile that trusts only that CA.
fn issue(lab: &Lab, ca_name: &str) -> Profile {
    let mut ca = rcgen::CertificateParams::default();
    ca.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    ca.distinguished_name
        .push(rcgen::DnType::CommonName, ca_name);
    let [ca_key, key] = [(); 2].map(|()| rcgen::KeyPair::generate().unwrap());
    let trusted = lab.write(ca_name, ca.self_signed(&ca_key).unwrap().pem());
    let leaf = rcgen::CertificateParams::new([lab.tls.ip().to_string()]).unwrap();
    lab.write(
        "broker/own.pem",
        leaf.signed_by(&key, &rcgen::Issuer::new(ca, ca_key))
            .unwrap()
            .pem(),
    );
    lab.write("broker/own.key", key.serialize_pem());
    admin_over_tls(lab, Security::CaFile(trusted))
}

#[test]
fn stalled_handshakes_hold_up_nobody() {
    let (lab, lamp) = house_with("device", "handshake = '1h'");
    let _stalled = stall_everywhere(&lab);
    Mqtt::connect(&lamp).ping();
    lab.ctl_as(&pinned_admin(&lab), "user list").ok();
}

#[test]
fn a_stalled_handshake_is_closed_at_the_deadline() {
    let lab = Lab::with(Setup {
        config: "limits.handshake = '1s'",
        ..Setup::default()
    });
    stall_everywhere(&lab)
        .into_iter()
        .for_each(wait_until_closed);
    lab.broker.wait_for_nth("it took too long", 6);
}

#[test]
fn when_too_many_handshakes_are_under_way_the_oldest_gives_way() {
    roost_program::service::raise_file_limit();
    let (lab, lamp) = house_with("device", "handshake = '1h'\nconnections = 10");
    let mut idle: Vec<_> = (0..1_024).map(|_| stall(lab.plain, b"")).collect();
    Mqtt::connect(&lamp).ping();
    wait_until_closed(idle.swap_remove(0));
}

#[test]
fn nobody_can_make_the_broker_hold_megabytes_before_logging_in() {
    let lab = Lab::with(Setup {
        config: "limits.handshake = '1h'",
        ..Setup::default()
    });
    wait_until_closed(stall(lab.plain, b"\x10\x80\x80\x40"));

    let mut socket = stall(lab.plain, UPGRADE);
    let mut answer = [0; 12];
    socket.read_exact(&mut answer).unwrap();
    assert_eq!(&answer, b"HTTP/1.1 101");
    // A third of a binary frame of 3 MiB.
    _ = socket.write_all(&[&b"\x82\xff\0\0\0\0\0\x30\0\0"[..], &vec![0; 1 << 20]].concat());
    wait_until_closed(socket);
}

#[test]
fn the_brokers_ca_outlasts_restarts_and_reloads() {
    let mut lab = Lab::start();
    let copy = lab.write("copy.pem", fs::read(lab.path("broker/ca.pem")).unwrap());
    let profiles = [
        pinned_admin(&lab),
        admin_over_tls(&lab, Security::CaFile(copy)),
    ];
    lab.restart_broker(Signal::KILL);
    lab.edit_rules(|rules| format!("{rules}\n"));
    for profile in profiles {
        lab.ctl_as(&profile, "user list").ok();
    }
}

#[test]
fn the_owners_certificate_is_renewed_by_sighup_and_pinned_clients_never_notice() {
    let mut lab = Lab::start();
    let pinned = pinned_admin(&lab);
    let first = issue(&lab, "first");
    lab.write(
        "broker/broker.toml",
        "certificate = { chain = 'own.pem', key = 'own.key' }",
    );
    lab.restart_broker(Signal::TERM);
    let reach = |lab: &Lab, profiles: [&Profile; 3]| {
        profiles.map(|it| lab.ctl_as(it, "user list").code.unwrap())
    };
    let second = issue(&lab, "second");
    assert_eq!(reach(&lab, [&pinned, &first, &second]), [0, 0, 6]);

    lab.broker.signal(Signal::HUP);
    lab.broker.wait_for("reloaded ");
    assert_eq!(reach(&lab, [&pinned, &first, &second]), [0, 6, 0]);

    // A renewal that has replaced only one of the two files.
    lab.write(
        "broker/own.key",
        rcgen::KeyPair::generate().unwrap().serialize_pem(),
    );
    lab.broker.signal(Signal::HUP);
    assert!(
        lab.broker
            .wait_for("the old certificate stays in use")
            .contains("own.key")
    );
    assert_eq!(reach(&lab, [&pinned, &first, &second]), [0, 6, 0]);
}
