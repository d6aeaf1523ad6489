//! Which certificate and which settings each TLS client gets.

mod authority;
mod names;

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, Mutex, RwLock},
};

use anyhow::{Context, Result};
use futures_util::{FutureExt, future::BoxFuture};
use roost_client::{Address, tls::provider};
use roost_host::report::{self, Hinted};
use roost_proto::{Pin, verbs::Whereabouts};
use rustls::{
    InconsistentKeys, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use serde::Deserialize;

pub(crate) use self::authority::{FILES, provide_ca};
use self::{authority::ServerKey, names::Names};
use crate::mqtt::TlsSettings;

/// Tasmota on an ESP8266 cannot read a longer record, and rustls does not pass on that it says so. Such small devices
/// are the clients that lack TLS 1.3.
const SMALL_RECORD_BYTES: usize = 1_024;

/// The owner's own certificate chain and key, as PEM files.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Certificate {
    pub chain: PathBuf,
    pub key: PathBuf,
}

impl Certificate {
    pub(crate) fn read(&self) -> Result<Arc<CertifiedKey>> {
        let Self { chain, key } = self;
        let read = || {
            let chain: Vec<_> = CertificateDer::pem_file_iter(chain)?.collect::<Result<_, _>>()?;
            anyhow::ensure!(!chain.is_empty(), "there is no certificate in the file");
            let key = provider()
                .key_provider
                .load_private_key(PrivateKeyDer::from_pem_file(key)?)?;
            let certified = CertifiedKey::new(chain, key);
            // rustls cannot look into an X.509 version 1 certificate, which many guides for Mosquitto make.
            match certified.keys_match() {
                Err(error @ rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => {
                    Err(error.into())
                }
                _ => Ok(Arc::new(certified)),
            }
        };
        (read().with_context(|| format!("cannot use the certificate {} with the key {}", chain.display(), key.display())))
        .hint("both must be PEM files that the broker's user can read, and belong together; docs/operations.md has a hook for certbot")
    }
}

#[derive(Debug, Default)]
struct Certificates {
    pin: Option<Pin>,
    owners: Option<Arc<CertifiedKey>>,
    ecdsa: Option<Arc<CertifiedKey>>,
    /// From when a client first needs it. Making its key takes a small machine many seconds.
    rsa: Option<Arc<CertifiedKey>>,
}

#[derive(Debug, Default)]
struct Resolver(RwLock<Certificates>);

impl Resolver {
    /// The first that the client can check.
    fn choose(&self, hello: &ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let Certificates {
            owners, ecdsa, rsa, ..
        } = &*self.0.read().expect("not poisoned");
        let is_pinned = hello
            .alpn()
            .is_some_and(|mut offered| offered.any(|name| name == Pin::ALPN));
        let owners = owners.iter().filter(|_| !is_pinned);
        owners
            .chain(ecdsa)
            .chain(rsa)
            .find(|it| can_check(hello, it))
            .cloned()
    }
}

/// Before TLS 1.3, each cipher suite names a kind of key.
fn can_check(hello: &ClientHello<'_>, certified: &CertifiedKey) -> bool {
    let provider = provider();
    let mut offered = provider
        .cipher_suites
        .iter()
        .filter(|suite| hello.cipher_suites().contains(&suite.suite()));
    offered.any(|suite| suite.usable_for_signature_algorithm(certified.key.algorithm()))
        && certified
            .key
            .choose_scheme(hello.signature_schemes())
            .is_some()
}

impl ResolvesServerCert for Resolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.choose(&hello)
    }
}

#[derive(Debug)]
pub(crate) struct Tls {
    data: PathBuf,
    names: Names,
    owners: Option<Certificate>,
    resolver: Arc<Resolver>,
    usual: Arc<ServerConfig>,
    for_small_devices: Arc<ServerConfig>,
    /// Held while a certificate is issued, so that only one key is made.
    issuing: Mutex<()>,
    /// Held by the one client that waits for a thread to make the RSA key.
    awaiting_rsa: Arc<tokio::sync::Mutex<()>>,
}

impl Tls {
    pub(crate) fn load(
        data: PathBuf,
        bound: Vec<SocketAddr>,
        advertise: Vec<Address>,
        owners: Option<Certificate>,
    ) -> Result<Arc<Self>> {
        let resolver = Arc::new(Resolver::default());
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?;
        let mut usual = builder
            .with_no_client_auth()
            .with_cert_resolver(resolver.clone());
        usual.send_tls13_tickets = 0;
        let mut for_small_devices = usual.clone();
        for_small_devices.max_fragment_size = Some(SMALL_RECORD_BYTES);
        let tls = Self {
            data,
            names: Names { bound, advertise },
            owners,
            resolver,
            usual: usual.into(),
            for_small_devices: for_small_devices.into(),
            issuing: Mutex::default(),
            awaiting_rsa: Arc::default(),
        };
        tls.issue_anew()?;
        // Boxes never use the owner's certificate, so they must not be kept out by it.
        if let Err(error) = tls.read_owners() {
            tracing::error!(
                "the broker's own certificate stands in: {}",
                report::line(&error)
            );
        }
        Ok(Arc::new(tls))
    }

    /// Issues certificates for the machine's present names, and reads the owner's files again.
    pub(crate) fn renew(&self) -> Result<()> {
        self.issue_anew()?;
        self.read_owners()
    }

    fn issue_anew(&self) -> Result<()> {
        self.issue(ServerKey::Ecdsa)?;
        if ServerKey::Rsa.exists(&self.data) {
            self.issue_rsa();
        }
        Ok(())
    }

    /// Few clients need it, so the others go on without.
    fn issue_rsa(&self) {
        if let Err(error) = self.issue(ServerKey::Rsa) {
            tracing::error!("cannot make an RSA certificate: {}", report::line(&error));
        }
    }

    fn issue(&self, key: ServerKey) -> Result<()> {
        let _turn = self.issuing.lock().expect("not poisoned");
        let key_pair = key.provide(&self.data).hint(
            "put that file back from a backup; or remove it, and correct the devices that pin its fingerprint",
        )?;
        let (pin, certified) = authority::issue(
            &self.data,
            &key_pair,
            self.names.for_certificate(),
        )
        .with_context(|| format!("cannot use the CA in {}", self.data.display()))
        .hint(
            "put back ca.pem and ca.key from a backup; or remove them, and enrol every box again",
        )?;
        let mut current = self.resolver.0.write().expect("not poisoned");
        current.pin = Some(pin);
        match key {
            ServerKey::Ecdsa => current.ecdsa = Some(certified),
            ServerKey::Rsa => current.rsa = Some(certified),
        }
        Ok(())
    }

    fn read_owners(&self) -> Result<()> {
        let owners = self.owners.as_ref().map(Certificate::read).transpose()?;
        self.resolver.0.write().expect("not poisoned").owners = owners;
        Ok(())
    }

    /// It goes on if the client gives up, and is there for the next try.
    async fn provide_rsa(self: Arc<Self>) {
        let turn = self.awaiting_rsa.clone().lock_owned().await;
        if self.resolver.0.read().expect("not poisoned").rsa.is_some() {
            return;
        }
        let issue = move || {
            self.issue_rsa();
            drop(turn);
        };
        _ = tokio::task::spawn_blocking(issue).await;
    }

    #[cfg_attr(
        not(feature = "fleet"),
        expect(dead_code, reason = "it goes into join tokens")
    )]
    pub(crate) fn whereabouts(&self) -> Option<Whereabouts> {
        let pin = self.resolver.0.read().expect("not poisoned").pin.clone()?;
        Some(Whereabouts {
            addresses: self.names.for_token(),
            pin,
        })
    }
}

impl TlsSettings for Tls {
    fn for_client(
        self: Arc<Self>,
        hello: &ClientHello<'_>,
    ) -> BoxFuture<'static, Arc<ServerConfig>> {
        let is_served = self.resolver.choose(hello).is_some();
        let is_tls13 = |suite: &rustls::CipherSuite| u16::from(*suite) >> 8 == 0x13;
        let has_tls13 = hello.cipher_suites().iter().any(is_tls13);
        let config = if has_tls13 {
            &self.usual
        } else {
            &self.for_small_devices
        }
        .clone();
        async move {
            if !is_served {
                self.provide_rsa().await;
            }
            config
        }
        .boxed()
    }
}
