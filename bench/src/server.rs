//! The brokers under test.

use std::{
    net::{SocketAddr, TcpListener, TcpStream},
    process::Command,
    time::Duration,
};

use roost_client::{Address, Caller, Profile, Security};
use roost_proto::{Name, Secret, needs::Component, verbs::UserAdd};
use roost_rig::{Lab, Process, Signal, eventually, loopback};

use crate::{block_on, link::Transport, stats};

/// The login that all load runs under. Its shipped role, `device`, has a grant with exceptions.
pub(crate) const LOGIN: &str = "bench";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Roost,
    Mosquitto,
    RabbitMq,
}

pub(crate) enum Server {
    Roost(Box<Lab>, Profile),
    Other {
        process: Process,
        login: Profile,
        _dir: tempfile::TempDir,
    },
}

fn at(address: SocketAddr) -> Vec<Address> {
    vec![Address {
        host: address.ip().to_string(),
        port: address.port(),
    }]
}

/// The same login on the TLS listener.
pub(crate) fn over_tls(lab: &Lab, login: &Profile) -> Profile {
    Profile {
        addresses: at(lab.tls),
        security: Security::CaFile(lab.path("broker/ca.pem")),
        ..login.clone()
    }
}

/// Adds logins on one connection, which is quicker than a `ctl` for each.
pub(crate) fn add_logins(
    lab: &Lab,
    role: &str,
    names: impl Iterator<Item = String>,
) -> Vec<Profile> {
    block_on(async {
        let admin = lab.admin();
        let mut logins = Vec::new();
        let mut caller = Caller::connect(Component::Admin, &admin).await.unwrap();
        for name in names {
            let (name, password): (Name, _) = (name.parse().unwrap(), Secret::generate());
            caller
                .ask(&UserAdd {
                    name: name.clone().into(),
                    role: role.parse().unwrap(),
                    hash: password.hash(),
                })
                .await
                .unwrap();
            logins.push(Profile {
                name,
                password,
                ..admin.clone()
            });
        }
        logins
    })
}

impl Server {
    /// `fsync` makes each of Roost's take that much longer.
    pub(crate) fn start(kind: Kind, transport: Transport, fsync: Duration) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut login = Profile {
            name: Name::known(LOGIN),
            password: Secret::generate(),
            addresses: Vec::new(),
            security: Security::Plain,
        };
        let process = match kind {
            Kind::Roost => {
                let mut lab = Lab::start();
                let login = lab.login(LOGIN, "device");
                if !fsync.is_zero() {
                    lab.broker.end(Signal::TERM);
                    lab.broker = Process::spawn(&mut stats::watching_fsyncs(
                        &lab.broker_command(),
                        "/dev/null".as_ref(),
                        fsync,
                    ));
                    lab.broker.wait_for("listening:");
                }
                let login = if transport == Transport::Tls {
                    over_tls(&lab, &login)
                } else {
                    login
                };
                return Self::Roost(Box::new(lab), login);
            }
            Kind::Mosquitto => start_mosquitto(dir.path(), transport, &mut login),
            Kind::RabbitMq => start_rabbitmq(dir.path(), &mut login),
        };
        Self::Other {
            process,
            login,
            _dir: dir,
        }
    }

    pub(crate) fn login(&self) -> &Profile {
        let (Self::Roost(_, login) | Self::Other { login, .. }) = self;
        login
    }

    pub(crate) fn process(&self) -> &Process {
        match self {
            Self::Roost(lab, _) => &lab.broker,
            Self::Other { process, .. } => process,
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Self::Other { process, .. } = self {
            process.end(Signal::TERM);
        }
    }
}

pub(crate) fn free_address() -> SocketAddr {
    TcpListener::bind((loopback(), 0))
        .unwrap()
        .local_addr()
        .unwrap()
}

/// At its fastest: no logins, no ACL and nothing on disk.
fn start_mosquitto(dir: &std::path::Path, transport: Transport, login: &mut Profile) -> Process {
    let address = free_address();
    let spare = free_address();
    let listener = |address: SocketAddr| format!("listener {} {}\n", address.port(), address.ip());
    let mut config = "user root\nallow_anonymous true\nset_tcp_nodelay true\nmax_inflight_messages 100\nmax_queued_messages 0\nlog_dest none\n".to_owned();
    // It does not start with a WebSocket listener alone.
    config += &(listener(spare) + &listener(address));
    match transport {
        Transport::Tcp => {}
        Transport::WebSocket => config += "protocol websockets\nsocket_domain ipv4\n",
        Transport::Tls => {
            let mut make = Command::new("openssl");
            make.current_dir(dir).args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem -subj /CN=bench".split(' '));
            roost_rig::run(make.args([
                "-addext",
                &format!("subjectAltName=IP:{}", address.ip()),
                "-addext",
                "basicConstraints=CA:FALSE",
            ]))
            .ok();
            config += "certfile cert.pem\nkeyfile key.pem\n";
            login.security = Security::CaFile(dir.join("cert.pem"));
        }
    }
    std::fs::write(dir.join("mosquitto.conf"), config).unwrap();
    let process = Process::spawn(
        Command::new("/usr/sbin/mosquitto")
            .current_dir(dir)
            .args(["-c", "mosquitto.conf"]),
    );
    eventually("Mosquitto listens", || TcpStream::connect(address).ok());
    login.addresses = at(address);
    process
}

fn start_rabbitmq(dir: &std::path::Path, login: &mut Profile) -> Process {
    std::fs::write(dir.join("rules.toml"), roost_acl::SHIPPED).unwrap();
    std::fs::write(dir.join("logins.toml"), format!("{LOGIN}.role = 'device'")).unwrap();
    let mut cluster = Command::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../examples/rabbitmq/cluster"
    ));
    cluster
        .env("ROOST_PASSWORD", &login.password.0)
        .env("CTL", roost_rig::binary("ctl"))
        .arg(dir.join("nodes"))
        .arg("3");
    let process = Process::spawn(cluster.args([dir.join("rules.toml"), dir.join("logins.toml")]));
    login.addresses = at(process
        .wait_for("ready ")
        .split(' ')
        .nth(1)
        .unwrap()
        .parse()
        .unwrap());
    process
}
