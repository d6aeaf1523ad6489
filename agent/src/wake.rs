//! Wake-on-LAN.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddrV4, UdpSocket},
    str::FromStr,
};

use anyhow::{Context, Error, Result};
use serde::Deserialize;

/// The discard port, by custom. A sleeping card looks at no port.
const PORT: u16 = 9;

/// A machine that can be woken. As text it is `MAC@ADDRESS:PORT`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Written")]
pub struct Sleeper {
    mac: [u8; 6],
    to: SocketAddrV4,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    mac: String,
    to: Option<String>,
}

impl TryFrom<Written> for Sleeper {
    type Error = Error;

    fn try_from(Written { mac, to }: Written) -> Result<Self> {
        let byte = |pair: &str| {
            u8::from_str_radix(pair, 16)
                .ok()
                .filter(|_| pair.len() == 2)
        };
        let bytes: Option<Vec<u8>> = mac.split([':', '-']).map(byte).collect();
        let mac = bytes
            .and_then(|bytes| bytes.try_into().ok())
            .context("`mac` is not a MAC address, such as 00:11:22:aa:bb:cc")?;
        let to = match to {
            None => SocketAddrV4::new(Ipv4Addr::BROADCAST, PORT),
            Some(to) => to
                .parse()
                .or_else(|_| to.parse().map(|address| SocketAddrV4::new(address, PORT)))
                .context("`to` is not an IPv4 address, such as 192.168.1.255")?,
        };
        Ok(Self { mac, to })
    }
}

impl FromStr for Sleeper {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (mac, to) = text.split_once('@').context("it is not MAC@ADDRESS:PORT")?;
        Self::try_from(Written {
            mac: mac.into(),
            to: Some(to.into()),
        })
    }
}

impl fmt::Display for Sleeper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}@{}",
            self.mac.map(|byte| format!("{byte:02x}")).join(":"),
            self.to
        )
    }
}

impl Sleeper {
    /// Sends the magic packet: six bytes of 0xFF, then the MAC address 16 times. Nothing answers it.
    pub fn wake(&self) -> Result<()> {
        let packet = [vec![0xff; 6], self.mac.repeat(16)].concat();
        let send = || {
            let source = if self.to.ip().is_loopback() {
                Ipv4Addr::LOCALHOST
            } else {
                Ipv4Addr::UNSPECIFIED
            };
            let socket = UdpSocket::bind((source, 0))?;
            socket.set_broadcast(true)?;
            socket.send_to(&packet, self.to)
        };
        send()
            .map(drop)
            .with_context(|| format!("cannot send to {}", self.to))
    }
}
