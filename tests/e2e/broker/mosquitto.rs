//! A real Mosquitto, and its clients.

use std::{
    net::{SocketAddr, TcpListener},
    process::Command,
};

use roost_rig::{Lab, Process, Ran, loopback, run};

pub(super) fn vacant() -> SocketAddr {
    TcpListener::bind((loopback(), 0))
        .unwrap()
        .local_addr()
        .unwrap()
}

/// Its config is `NAME.conf` in the lab's directory.
pub(super) fn start(lab: &Lab, name: &str, address: SocketAddr, settings: &str) -> Process {
    // Only root's Mosquitto heeds `user`. Another user could not read the lab.
    let text = format!(
        "user root\nlistener {} {}\n{settings}\n",
        address.port(),
        address.ip()
    );
    let conf = lab.write(&format!("{name}.conf"), text);
    let path = std::env::var("PATH").unwrap() + ":/usr/sbin";
    let mosquitto = Process::spawn(
        Command::new("mosquitto")
            .env("PATH", path)
            .arg("-c")
            .arg(conf)
            .current_dir(lab.path("")),
    );
    mosquitto.wait_for("running");
    mosquitto
}

/// Runs `mosquitto_pub` or `mosquitto_sub`.
pub(super) fn client(program: &str, address: SocketAddr, arguments: &[&str]) -> Ran {
    let place = [
        "-h",
        &address.ip().to_string(),
        "-p",
        &address.port().to_string(),
    ];
    run(Command::new(program).args(place).args(arguments))
}

/// A stock bridge to the broker at this address.
pub(super) fn bridge(to: SocketAddr, name: &str, password: &str) -> String {
    format!(
        "allow_anonymous true\nconnection shed\naddress {to}\nremote_username {name}\nremote_password {password}\n\
         topic shed/# both 1\nrestart_timeout 1\n"
    )
}
