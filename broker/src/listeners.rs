//! Where the broker listens.

use std::{
    io::{self, ErrorKind},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs},
    str::FromStr,
};

use anyhow::{Context, Result, anyhow};
use roost_host::report::Hinted;
use rustix::io::Errno;
use serde::Deserialize;
use socket2::{Domain, Socket, Type};

/// A whole fleet reconnects at once after a restart.
const BACKLOG: i32 = 16_384;

/// Addresses to listen on, with commas between, or `off`. `localhost` and `[::]` stand for both families.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Listen(pub Vec<SocketAddr>);

impl Listen {
    pub(crate) fn localhost(port: u16) -> Self {
        Self(vec![
            (Ipv4Addr::LOCALHOST, port).into(),
            (Ipv6Addr::LOCALHOST, port).into(),
        ])
    }

    /// `option` names the flag that changes the address.
    pub fn bind(&self, option: &str) -> Result<Vec<TcpListener>> {
        let mut bound: Vec<TcpListener> = Vec::new();
        for mut address in self.0.iter().copied() {
            let has_own_ipv4 = self
                .0
                .iter()
                .any(|other| other.is_ipv4() && other.port() == address.port());
            if let Some(first) = bound.first().filter(|_| address.port() == 0) {
                address.set_port(first.local_addr()?.port());
            }
            let listener = match bind(address, has_own_ipv4) {
                Err(error)
                    if lacks_ipv6(&error)
                        && address.is_ipv6()
                        && has_own_ipv4
                        && is_general(address) =>
                {
                    continue;
                }
                Err(error) if lacks_ipv6(&error) && address.ip() == Ipv6Addr::UNSPECIFIED => {
                    bind((Ipv4Addr::UNSPECIFIED, address.port()).into(), false)
                }
                outcome => outcome,
            };
            bound.push(listener.map_err(|error| explain(error, address, option))?);
        }
        Ok(bound)
    }
}

impl FromStr for Listen {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let mut addresses = Vec::new();
        for typed in typed
            .split(',')
            .map(str::trim)
            .filter(|_| typed.trim() != "off")
        {
            let port = typed
                .strip_prefix("localhost:")
                .and_then(|port| port.parse().ok());
            if let Some(port) = port {
                addresses.extend(Self::localhost(port).0);
                continue;
            }
            let found = typed
                .to_socket_addrs()
                .ok()
                .and_then(|mut found| found.next());
            let typed = roost_text::quoted(typed);
            addresses.push(found.ok_or(format!(
                "{typed} is not an address with a port, such as 0.0.0.0:1883"
            ))?);
        }
        Ok(Self(addresses))
    }
}

impl TryFrom<String> for Listen {
    type Error = String;

    fn try_from(typed: String) -> Result<Self, String> {
        typed.parse()
    }
}

/// Whether it stands for whatever the machine has, and not for an address that the owner expects it to have.
fn is_general(address: SocketAddr) -> bool {
    address.ip().is_loopback() || address.ip().is_unspecified()
}

fn bind(address: SocketAddr, only_v6: bool) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(only_v6)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    socket.set_nonblocking(true)?;
    Ok(socket.into())
}

fn lacks_ipv6(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL)
    )
}

fn explain(error: io::Error, address: SocketAddr, option: &str) -> anyhow::Error {
    let hint = match error.kind() {
        ErrorKind::AddrInUse => {
            format!(
                "another program has this port, perhaps Mosquitto; stop it, or name another with {option}"
            )
        }
        _ => format!("name an address of this machine, and a port above 1023, with {option}"),
    };
    anyhow!(error)
        .context(format!("cannot listen on {address}"))
        .hint(hint)
}

/// Sockets that are bound already, for [`Broker::start_on`](crate::Broker::start_on).
#[derive(Debug)]
pub struct Listeners {
    /// MQTT, and MQTT over WebSocket. There must be one.
    pub plain: Vec<TcpListener>,
    /// The same two over TLS.
    pub tls: Vec<TcpListener>,
    /// The status page, which is part of the fleet service.
    pub web: Vec<TcpListener>,
}

/// Where a running broker listens: the first address of each kind.
#[derive(Clone, Copy, Debug)]
pub struct Addresses {
    pub plain: SocketAddr,
    pub tls: Option<SocketAddr>,
    pub web: Option<SocketAddr>,
}

pub(crate) fn addresses_of(listeners: &[TcpListener]) -> io::Result<Vec<SocketAddr>> {
    listeners.iter().map(TcpListener::local_addr).collect()
}

impl Listeners {
    /// Makes them fit for an event loop, and tells where they are.
    pub(crate) fn prepare(&self) -> Result<Addresses> {
        for listener in self.plain.iter().chain(&self.tls).chain(&self.web) {
            listener.set_nonblocking(true)?;
        }
        let first = |listeners: &[TcpListener]| {
            let addresses = addresses_of(listeners)?;
            for other in addresses.iter().skip(1).filter(|it| !it.ip().is_loopback()) {
                tracing::info!("also listening on {other}, as on {}", addresses[0]);
            }
            io::Result::Ok(addresses.first().copied())
        };
        Ok(Addresses {
            plain: first(&self.plain)?.context("there is no plain listener")?,
            tls: first(&self.tls)?,
            web: first(&self.web)?,
        })
    }
}
