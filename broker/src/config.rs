//! The broker's settings, as `broker.toml` spells them.

use std::{
    net::{Ipv4Addr, SocketAddr, ToSocketAddrs},
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use roost_acl::Directory;
use roost_client::Address;
use roost_host::{files, report::Hinted, settings};
use roost_text::time::Span;
use serde::Deserialize;

/// An address to listen on, or `off`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Listen(pub Option<SocketAddr>);

impl FromStr for Listen {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        match typed.trim() {
            "off" => Ok(Self(None)),
            address => (address.to_socket_addrs().ok().and_then(|mut found| found.next()))
                .map(|address| Self(Some(address)))
                .ok_or(format!(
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

/// The owner's own certificate chain and key, as PEM files.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Certificate {
    pub chain: PathBuf,
    pub key: PathBuf,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub data: PathBuf,
    /// By default `rules.toml` in the data directory, which the first start writes.
    pub rules: Option<PathBuf>,
    /// Plain MQTT, and MQTT over WebSocket. It cannot be off: the fleet service connects here.
    pub listen: Listen,
    /// The same two over TLS.
    pub listen_tls: Listen,
    /// The status page, metrics and health.
    pub web: Listen,
    /// The `host` or `host:port` under which boxes reach the TLS listener. By default the host name and each address.
    pub advertise: Vec<String>,
    pub certificate: Option<Certificate>,
    pub limits: Limits,
    pub history: roost_fleet::Retention,
}

impl Default for Config {
    fn default() -> Self {
        let on = |ip: Ipv4Addr, port| Listen(Some((ip, port).into()));
        Self {
            data: files::default_data_dir("roost"),
            rules: None,
            listen: on(Ipv4Addr::LOCALHOST, 1883),
            listen_tls: on(Ipv4Addr::UNSPECIFIED, 8883),
            web: on(Ipv4Addr::LOCALHOST, 8780),
            advertise: Vec::new(),
            certificate: None,
            limits: Limits::default(),
            history: roost_fleet::Retention::default(),
        }
    }
}

impl Config {
    /// Reads a config file. Relative paths in it count from the file's own directory.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let mut config: Self = settings::load(path)?;
        let dir = path.and_then(Path::parent).unwrap_or(Path::new(""));
        let certificate = config.certificate.iter_mut().flat_map(|own| [&mut own.chain, &mut own.key]);
        for path in [&mut config.data].into_iter().chain(&mut config.rules).chain(certificate) {
            *path = dir.join(&*path);
        }
        Ok(config)
    }

    /// Every listener on a free port of the loopback address.
    pub fn on_loopback(data: impl Into<PathBuf>) -> Self {
        let free = Listen(Some((Ipv4Addr::LOCALHOST, 0).into()));
        Self { data: data.into(), listen: free, listen_tls: free, web: free, ..Self::default() }
    }

    /// Finds what would stop a start or a reload, or leave the owner's certificate unused. It changes nothing.
    pub fn check(&self) -> Result<()> {
        self.check_settings()?;
        if let Some(certificate) = self.certificate.as_ref().filter(|_| self.listen_tls.0.is_some()) {
            certificate.read()?;
        }
        if self.rules.is_some() || self.rules_path().exists() {
            let rules = roost_auth::load_rules(&self.rules_path())?;
            let logins = crate::store::stored_logins(&self.data)?;
            crate::data_dir::check_roles_are_kept(&Directory { rules: rules.clone(), logins }, &rules)?;
        }
        Ok(())
    }

    pub(crate) fn check_settings(&self) -> Result<()> {
        self.limits.check()?;
        self.plain_address()?;
        if let Some(address) = self.listen_tls.0 {
            self.advertised(address.port())?;
        }
        Ok(())
    }

    pub(crate) fn plain_address(&self) -> Result<SocketAddr> {
        (self.listen.0.context("the plain listener cannot be off: the fleet service connects to it"))
            .hint("keep it on 127.0.0.1, where no other machine reaches it")
    }

    pub(crate) fn advertised(&self, default_port: u16) -> Result<Vec<Address>> {
        let parse = |text: &String| {
            Address::parse(text, default_port).with_context(|| format!("cannot advertise `{text}`"))
        };
        self.advertise.iter().map(parse).collect()
    }

    pub fn rules_path(&self) -> PathBuf {
        self.rules.clone().unwrap_or_else(|| self.data.join("rules.toml"))
    }
}

/// `docs/operations.md` says what happens at each.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub packet_bytes: u32,
    pub queue_messages: usize,
    pub queue_bytes: usize,
    pub store_bytes: u64,
    pub connections: usize,
    pub connections_per_login: usize,
    pub sessions_per_login: usize,
    pub subscriptions_per_session: usize,
    pub subscriptions: usize,
    pub topic_bytes: usize,
    pub topic_depth: usize,
    pub retained_messages: usize,
    pub retained_bytes: usize,
    pub handshake: Span,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            // Twice the largest packet of Zigbee2MQTT.
            packet_bytes: 2 << 20,
            queue_messages: 100_000,
            queue_bytes: 64 << 20,
            store_bytes: 1 << 30,
            connections: 20_000,
            connections_per_login: 10_000,
            sessions_per_login: 1_000,
            // Home Assistant subscribes to each entity's topics one by one.
            subscriptions_per_session: 50_000,
            subscriptions: 1_000_000,
            topic_bytes: 4_096,
            topic_depth: 64,
            retained_messages: 100_000,
            retained_bytes: 128 << 20,
            handshake: Span(Duration::from_secs(10)),
        }
    }
}

impl Limits {
    fn check(&self) -> Result<()> {
        ensure!(
            (1_024..=268_435_455).contains(&self.packet_bytes),
            "limits.packet_bytes must be from 1024 to 268435455"
        );
        // The longest of Roost's own topics is a notice with three names.
        ensure!(
            self.topic_bytes >= 256 && self.topic_depth >= 6,
            "limits.topic_bytes must be at least 256, and topic_depth 6"
        );
        ensure!(
            self.queue_messages > 0 && self.queue_bytes > 0,
            "limits.queue_messages and queue_bytes must not be 0"
        );
        ensure!(!self.handshake.0.is_zero(), "limits.handshake must not be 0");
        Ok(())
    }

    /// Why a topic or filter is past the limits, if it is.
    pub(crate) fn topic_excess(&self, topic: &str) -> Option<String> {
        if topic.len() > self.topic_bytes {
            Some(format!("the topic is longer than {} bytes (limits.topic_bytes)", self.topic_bytes))
        } else if topic.len() >= self.topic_depth
            && topic.bytes().filter(|&byte| byte == b'/').count() >= self.topic_depth
        {
            Some(format!("the topic has more than {} levels (limits.topic_depth)", self.topic_depth))
        } else {
            None
        }
    }
}
