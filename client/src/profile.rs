//! Where the broker is, how to trust it, and who to log in as.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use roost_host::{files, report::Hinted, settings};
use roost_proto::{Name, Pin, Secret, Token};
use serde::Deserialize;

/// The environment variable that holds a profile as a URL.
pub const URL_VARIABLE: &str = "ROOST_URL";

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: u16,
}

impl Address {
    /// Reads `host` or `host:port`.
    pub fn parse(text: &str, default_port: u16) -> Result<Self> {
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !port.ends_with(']') => (
                host,
                port.parse()
                    .context("the port is not a number up to 65535")?,
            ),
            _ => (text, default_port),
        };
        let bare = host
            .strip_prefix('[')
            .and_then(|host| host.strip_suffix(']'));
        ensure!(
            bare.is_some() || !host.contains(':'),
            "an IPv6 address needs [brackets]"
        );
        let host = bare.unwrap_or(host);
        let valid = !host.is_empty()
            && host
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || ".-_:".contains(c));
        ensure!(valid, "the host is not a name or an address");
        Ok(Self {
            host: host.into(),
            port,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Security {
    Plain,
    /// TLS, trusting the system's CAs.
    SystemCas,
    /// TLS, trusting the CAs in a PEM file.
    CaFile(PathBuf),
    /// TLS, trusting one CA whatever the broker's address and whatever the time.
    Pinned(Pin),
}

/// Written as `mqtt[s]://name:password@host[:port][,host[:port]…][?pin=…|?ca=FILE]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    pub name: Name,
    pub password: Secret,
    /// Tried in turn.
    pub addresses: Vec<Address>,
    pub security: Security,
}

/// A broker's URL in which the login may be missing, or have any name.
#[derive(Clone, Debug)]
pub struct Url {
    pub login: Option<(String, Secret)>,
    pub addresses: Vec<Address>,
    pub security: Security,
}

fn explained<T>(parsed: Result<T>) -> Result<T> {
    parsed
        .context("the broker's URL is not valid")
        .hint("write it as mqtt[s]://name:password@host:port")
}

impl FromStr for Url {
    type Err = anyhow::Error;

    fn from_str(url: &str) -> Result<Self> {
        explained(Self::read(url))
    }
}

impl FromStr for Profile {
    type Err = anyhow::Error;

    fn from_str(url: &str) -> Result<Self> {
        let parse = || {
            // Without one, the password would be taken for the port.
            ensure!(
                url.contains('@') || !url.contains("://"),
                "it has no login before an @"
            );
            let Url {
                login,
                addresses,
                security,
            } = Url::read(url)?;
            let (name, password) = login.context("it has no login before an @")?;
            Ok(Self {
                name: name.parse()?,
                password,
                addresses,
                security,
            })
        };
        explained(parse())
    }
}

impl Url {
    /// No error repeats the URL, because it holds the password.
    fn read(url: &str) -> Result<Self> {
        let decode = |text| anyhow::Ok(percent_decode_str(text).decode_utf8()?.into_owned());
        let (scheme, mut rest) = url
            .trim()
            .split_once("://")
            .context("it does not start with mqtt:// or mqtts://")?;
        let mut login = None;
        if let Some((before, after)) = rest.rsplit_once('@') {
            let (name, password) = before.split_once(':').context("it has no password")?;
            login = Some((decode(name)?, Secret(decode(password)?)));
            rest = after;
        }
        let (hosts, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (security, port) = match (&*scheme.to_ascii_lowercase(), query.split_once('=')) {
            ("mqtt", _) if query.is_empty() => (Security::Plain, 1883),
            ("mqtt", _) => bail!("pin= and ca= need mqtts://"),
            ("mqtts", _) if query.is_empty() => (Security::SystemCas, 8883),
            ("mqtts", Some(("pin", pin))) => (Security::Pinned(decode(pin)?.parse()?), 8883),
            ("mqtts", Some(("ca", file))) => (Security::CaFile(decode(file)?.into()), 8883),
            ("mqtts", _) => bail!("after the ? it takes either pin=… or ca=FILE"),
            _ => bail!("it does not start with mqtt:// or mqtts://"),
        };
        let addresses = hosts
            .trim_end_matches('/')
            .split(',')
            .map(|host| Address::parse(host.trim(), port));
        Ok(Self {
            login,
            addresses: addresses.collect::<Result<_>>()?,
            security,
        })
    }
}

impl<'de> Deserialize<'de> for Profile {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(|error| serde::de::Error::custom(roost_host::report::line(&error)))
    }
}

impl Profile {
    /// The login that a join token carries.
    pub fn of_token(token: &Token) -> Result<Self> {
        let addresses: Vec<_> = token
            .addresses
            .iter()
            .map(|address| Address::parse(address, 8883))
            .collect::<Result<_>>()?;
        ensure!(!addresses.is_empty(), "the token has no address");
        let security = Security::Pinned(token.pin.clone());
        Ok(Self {
            name: token.login.clone(),
            password: token.secret.clone(),
            addresses,
            security,
        })
    }

    /// The profile in `ROOST_URL`, if that is set.
    pub fn from_environment() -> Result<Option<Self>> {
        let url = std::env::var_os(URL_VARIABLE).filter(|url| !url.is_empty());
        let parse =
            |url: std::ffi::OsString| url.to_str().ok_or(anyhow!("it is not UTF-8"))?.parse();
        url.map(parse)
            .transpose()
            .with_context(|| format!("cannot use {URL_VARIABLE}"))
    }

    /// Reads a file with the one key `url`.
    pub fn load(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct File {
            url: Profile,
        }
        Ok(settings::load::<File>(Some(path))?.url)
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        files::write(path, self.file_text())
    }

    /// The content of a file that [`Profile::load`] reads.
    pub fn file_text(&self) -> String {
        let comment =
            "# A Roost login. Keep it secret. If the broker moves, edit the addresses after the @.";
        format!("{comment}\nurl = \"{}\"\n", self.url())
    }

    /// Holds the password.
    pub fn url(&self) -> String {
        self.url_for(&self.name, &self.password)
    }

    /// The same broker's, for a login that may have any name.
    pub fn url_for(&self, name: &str, password: &Secret) -> String {
        let (scheme, query) = match &self.security {
            Security::Plain => ("mqtt", String::new()),
            Security::SystemCas => ("mqtts", String::new()),
            Security::CaFile(file) => (
                "mqtts",
                format!(
                    "?ca={}",
                    utf8_percent_encode(&file.to_string_lossy(), ESCAPED)
                ),
            ),
            Security::Pinned(pin) => ("mqtts", format!("?pin={pin}")),
        };
        format!(
            "{scheme}://{}:{}@{}{query}",
            utf8_percent_encode(name, ESCAPED),
            utf8_percent_encode(&password.0, ESCAPED),
            self.hosts()
        )
    }

    pub fn hosts(&self) -> String {
        self.addresses
            .iter()
            .map(Address::to_string)
            .collect::<Vec<_>>()
            .join(",")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_with_awkward_parts_reads_back_the_same() {
        let profile: Profile =
            " mqtts://Pi1:p@ss:w/%23?@nas,[::1]:18883,10.0.0.2:1/?ca=/etc/my%20ca.pem\r\n"
                .parse()
                .unwrap();
        assert_eq!((&*profile.name, &*profile.password.0), ("pi1", "p@ss:w/#?"));
        assert_eq!(profile.hosts(), "nas:8883,[::1]:18883,10.0.0.2:1");
        assert_eq!(profile.security, Security::CaFile("/etc/my ca.pem".into()));
        assert_eq!(profile.url().parse::<Profile>().unwrap(), profile);
    }

    #[test]
    fn a_bad_url_says_why_and_keeps_its_password_to_itself() {
        for (url, why) in [
            ("http://a:hunter2@h", "mqtt://"),
            ("mqtt://a:hunter2", "no login"),
            ("mqtt://a:hunter2@h:x", "port"),
            ("mqtt://a:hunter2@::1", "brackets"),
            ("mqtt://a:hunter2@h?pin=00", "need mqtts"),
            ("mqtts://a:hunter2@h?pni=00", "either pin"),
            ("mqtts://a:hunter2@h?pin=00", "64 hex"),
        ] {
            let error = format!("{:#}", url.parse::<Profile>().unwrap_err());
            assert!(
                error.contains(why) && !error.contains("hunter2"),
                "{url}: {error}"
            );
        }
    }
}
