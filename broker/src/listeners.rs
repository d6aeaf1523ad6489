//! Where the broker listens.

use std::{
    io::ErrorKind,
    net::{SocketAddr, TcpListener, ToSocketAddrs},
    str::FromStr,
};

use anyhow::{Result, anyhow};
use roost_host::report::Hinted;
use serde::Deserialize;
use tokio::net::TcpSocket;

/// A whole fleet reconnects at once after a restart.
const BACKLOG: u32 = 16_384;

/// An address to listen on, or `off`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Listen(pub Option<SocketAddr>);

impl Listen {
    /// `option` names the flag that changes the address.
    pub fn bind(self, option: &str) -> Result<Option<TcpListener>> {
        self.0.map(|address| bind(address, option)).transpose()
    }
}

impl FromStr for Listen {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        if typed.trim() == "off" {
            return Ok(Self(None));
        }
        match typed
            .trim()
            .to_socket_addrs()
            .ok()
            .and_then(|mut found| found.next())
        {
            Some(address) => Ok(Self(Some(address))),
            None => Err(format!(
                "{} is not an address with a port, such as 0.0.0.0:1883",
                roost_text::quoted(typed)
            )),
        }
    }
}

impl TryFrom<String> for Listen {
    type Error = String;

    fn try_from(typed: String) -> Result<Self, String> {
        typed.parse()
    }
}

pub(crate) fn bind(address: SocketAddr, option: &str) -> Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)?.into_std()
    };
    bind().map_err(|error| {
        let hint = match error.kind() {
            ErrorKind::AddrInUse => {
                format!(
                    "another program has this port, perhaps Mosquitto; stop it, or name another with {option}"
                )
            }
            _ => format!("name an address of this machine, and a port above 1023, with {option}"),
        };
        anyhow!(error).context(format!("cannot listen on {address}")).hint(hint)
    })
}

/// Sockets that are bound already, for [`Broker::start_on`](crate::Broker::start_on).
#[derive(Debug)]
pub struct Listeners {
    /// MQTT, and MQTT over WebSocket.
    pub plain: TcpListener,
    /// The same two over TLS.
    pub tls: Option<TcpListener>,
    /// The status page, which is part of the fleet service.
    pub web: Option<TcpListener>,
}

/// Where a running broker listens.
#[derive(Clone, Copy, Debug)]
pub struct Addresses {
    pub plain: SocketAddr,
    pub tls: Option<SocketAddr>,
    pub web: Option<SocketAddr>,
}

impl Listeners {
    /// Makes them fit for an event loop, and tells where they are.
    pub(crate) fn prepare(&self) -> Result<Addresses> {
        let prepare = |listener: &TcpListener| {
            listener.set_nonblocking(true)?;
            listener.local_addr()
        };
        Ok(Addresses {
            plain: prepare(&self.plain)?,
            tls: self.tls.as_ref().map(prepare).transpose()?,
            web: self.web.as_ref().map(prepare).transpose()?,
        })
    }
}
