//! Reaching another broker: TLS, and a list of addresses.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use roost_client::{Address, Profile, Security};
use roost_rig::{Proxy, run};

use super::{Mosquitto, Site, vacant};

fn address(socket: std::net::SocketAddr) -> Address {
    Address {
        host: socket.ip().to_string(),
        port: socket.port(),
    }
}

fn new_ca(site: &Site, file: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, file);
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    fs::write(site.path(file), ca.pem()).unwrap();
    ca
}

#[test]
#[ignore = "needs mosquitto"]
fn tls_trusts_a_given_ca_or_the_systems_and_checks_the_brokers_name() {
    let site = Site::new("mosquitto");
    let tls = vacant();
    let key = KeyPair::generate().unwrap();
    let params = CertificateParams::new([tls.ip().to_string()]).unwrap();
    fs::create_dir(site.path("mosquitto")).unwrap();
    let certificate = params.signed_by(&key, &new_ca(&site, "ca.pem")).unwrap();
    fs::write(site.path("mosquitto/server.pem"), certificate.pem()).unwrap();
    fs::write(site.path("mosquitto/server.key"), key.serialize_pem()).unwrap();
    new_ca(&site, "stranger.pem");
    let broker = Mosquitto::on(site, format!("{} {tls}", vacant()));
    let site = &broker.site;
    let secure = |name, security| Profile {
        addresses: vec![address(tls)],
        security,
        ..broker.login(name)
    };
    let given = |name, file| secure(name, Security::CaFile(site.path(file)));
    let with_system = |file| {
        let mut ping = site.command("ctl", &secure("ana", Security::SystemCas), "send pi1 ping");
        run(ping.env("SSL_CERT_FILE", site.path(file)))
    };

    let _pi1 = site.agent(given("pi1", "ca.pem"));
    assert_eq!(
        site.ctl(&given("ana", "ca.pem"), "send pi1 ping")
            .ok()
            .stdout,
        "pong\n"
    );
    assert_eq!(with_system("ca.pem").ok().stdout, "pong\n");
    broker.process.wait_for(" as ana (p5");

    site.ctl(&given("ana", "stranger.pem"), "send pi1 ping")
        .exits(6)
        .says("TLS failed")
        .says("?ca=");
    with_system("stranger.pem").exits(6).says("TLS failed");
    site.ctl(
        &Proxy::to(tls).reroute(&given("ana", "ca.pem")),
        "send pi1 ping",
    )
    .exits(6)
    .says("TLS failed");
    site.ctl(&given("ana", "missing.pem"), "send pi1 ping")
        .exits(2)
        .says("cannot read the CA file");
}

#[test]
#[ignore = "needs mosquitto"]
fn the_agent_and_ctl_pass_over_dead_addresses_and_move_on_when_theirs_dies() {
    let broker = Mosquitto::start();
    let [first, second] = [(); 2].map(|()| Proxy::to(broker.addresses.parse().unwrap()));
    let addresses = [vacant(), first.address, second.address]
        .map(address)
        .to_vec();
    let login = |name| Profile {
        addresses: addresses.clone(),
        ..broker.login(name)
    };
    let mut pi1 = broker.site.agent(login("pi1"));
    broker.site.ctl(&login("ana"), "send pi1 note n=1").ok();
    drop(first);
    pi1.process().wait_for_nth("up as", 2);
    broker.site.ctl(&login("ana"), "send pi1 note n=2").ok();
    assert_eq!(pi1.lines("notes"), ["1", "2"]);
}

#[test]
#[ignore = "needs mosquitto"]
fn an_address_that_lets_clients_in_and_then_serves_none_is_passed_over() {
    let broker = Mosquitto::start();
    let sick = Proxy::to(broker.addresses.parse().unwrap());
    sick.judge(|to_server, piece| (to_server && piece[0] == 0x82).then_some((0, false)));
    let login = |name| {
        let mut login = broker.login(name);
        login.addresses.insert(0, address(sick.address));
        login
    };
    let _pi1 = broker.site.agent(login("pi1"));
    assert_eq!(
        broker.site.ctl(&login("ana"), "send pi1 ping").ok().stdout,
        "pong\n"
    );
}
