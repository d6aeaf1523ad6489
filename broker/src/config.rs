//! The broker's settings, as `broker.toml` spells them.

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use roost_acl::{Directory, Rules};
use roost_client::Address;
use roost_host::{files, report::Hinted, settings};
use roost_proto::Name;
use serde::Deserialize;

use crate::{
    listeners::{Listen, Listeners},
    mqtt::{self, AnonymousOn, Limits},
    tls::Certificate,
};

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
    /// The status page, metrics and health. They are the fleet service's.
    pub web: Listen,
    /// The `host` or `host:port` under which boxes reach the TLS listener. By default the host name and each address.
    pub advertise: Vec<String>,
    pub certificate: Option<Certificate>,
    /// The role of clients that have no login. Without one, they are refused.
    pub anonymous: Option<Name>,
    pub anonymous_on: AnonymousOn,
    /// Whether a client whose name is no login counts as one of those.
    pub anonymous_any_name: bool,
    pub limits: Limits,
    #[cfg(feature = "fleet")]
    pub history: roost_fleet::Retention,
    #[cfg(feature = "fleet")]
    pub files: roost_fleet::FileLimits,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            data: files::default_data_dir("roost"),
            rules: None,
            listen: Listen::localhost(1883),
            listen_tls: Listen(vec![(Ipv6Addr::UNSPECIFIED, 8883).into()]),
            web: Listen::localhost(8780),
            anonymous: None,
            anonymous_on: AnonymousOn::All,
            anonymous_any_name: false,
            advertise: Vec::new(),
            certificate: None,
            limits: Limits::default(),
            #[cfg(feature = "fleet")]
            history: roost_fleet::Retention::default(),
            #[cfg(feature = "fleet")]
            files: roost_fleet::FileLimits::default(),
        }
    }
}

impl Config {
    /// Reads a config file. Relative paths in it count from the file's own directory.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let mut config: Self = settings::load(path)?;
        let dir = path.and_then(Path::parent).unwrap_or(Path::new(""));
        let certificate = config
            .certificate
            .iter_mut()
            .flat_map(|own| [&mut own.chain, &mut own.key]);
        for path in [&mut config.data]
            .into_iter()
            .chain(&mut config.rules)
            .chain(certificate)
        {
            *path = dir.join(&*path);
        }
        Ok(config)
    }

    /// Every listener on a free port of the loopback address.
    pub fn on_loopback(data: impl Into<PathBuf>) -> Self {
        let free = Listen(vec![(Ipv4Addr::LOCALHOST, 0).into()]);
        Self {
            data: data.into(),
            listen: free.clone(),
            listen_tls: free.clone(),
            web: free,
            ..Self::default()
        }
    }

    /// Finds what would stop a start or a reload, or leave the owner's certificate unused. It changes nothing.
    pub fn check(&self) -> Result<()> {
        self.check_settings()?;
        if let Some(certificate) = self
            .certificate
            .as_ref()
            .filter(|_| !self.listen_tls.0.is_empty())
        {
            certificate.read()?;
        }
        let mut rules = Rules::shipped();
        if self.rules.is_some() || self.rules_path().exists() {
            rules = roost_auth::load_rules(&self.rules_path())?;
        }
        self.check_anonymous(&rules)?;
        let logins = mqtt::stored_logins(&self.data)?;
        mqtt::check_roles_are_kept(&Directory::new(rules.clone(), logins), &rules)
    }

    pub(crate) fn check_anonymous(&self, rules: &Rules) -> Result<()> {
        self.anonymous
            .as_ref()
            .map_or(Ok(()), |role| mqtt::check_anonymous(rules, role))
    }

    pub(crate) fn check_settings(&self) -> Result<()> {
        self.limits.check()?;
        if self.listen.0.is_empty() {
            let error =
                anyhow!("the plain listener cannot be off: the fleet service connects to it");
            return Err(error.hint("keep it on 127.0.0.1, where no other machine reaches it"));
        }

        if let Some(address) = self.listen_tls.0.first() {
            self.advertised(address.port())?;
        }
        Ok(())
    }

    pub(crate) fn bind(&self) -> Result<Listeners> {
        Ok(Listeners {
            plain: self.listen.bind("--listen")?,
            tls: self.listen_tls.bind("--listen-tls")?,
            web: if cfg!(feature = "fleet") {
                self.web.bind("--web")?
            } else {
                Vec::new()
            },
        })
    }

    pub(crate) fn advertised(&self, default_port: u16) -> Result<Vec<Address>> {
        let parse = |text: &String| {
            Address::parse(text, default_port).with_context(|| format!("cannot advertise `{text}`"))
        };
        self.advertise.iter().map(parse).collect()
    }

    pub fn rules_path(&self) -> PathBuf {
        self.rules
            .clone()
            .unwrap_or_else(|| self.data.join("rules.toml"))
    }
}
