//! The broker's own CA, its certificates, and the addresses that they and join tokens name.

use std::{
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    sync::{Arc, RwLock},
};

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use roost_client::{Address, tls::provider};
use roost_host::{files, report::Hinted};
use roost_proto::{Pin, verbs::Whereabouts};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use serde::Deserialize;
use tokio_rustls::TlsAcceptor;

pub(crate) const CA_FILE: &str = "ca.pem";
pub(crate) const CA_KEY_FILE: &str = "ca.key";
/// More would make a token too long to paste.
const MAX_ADVERTISED: usize = 6;

/// The owner's own certificate chain and key, as PEM files.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Certificate {
    pub chain: PathBuf,
    pub key: PathBuf,
}

#[derive(Debug)]
pub(crate) struct Tls {
    data: PathBuf,
    bound: SocketAddr,
    advertise: Vec<Address>,
    owners: Option<Certificate>,
    current: RwLock<Option<Certificates>>,
}

#[derive(Debug)]
struct Certificates {
    pin: Pin,
    ours: Arc<CertifiedKey>,
    owners: Option<Arc<CertifiedKey>>,
}

/// rcgen's default validity is kept, 1975 to 4096: neither the broker nor its devices need a right clock.
fn named(name: &str, alternatives: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(alternatives)?;
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}

/// P-256, which every small device speaks, and which ring computes many times faster than rcgen's default.
fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

fn ca_params() -> Result<CertificateParams> {
    let mut params = named("Roost CA", Vec::new())?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

/// Makes the CA if there is none. The certificate is written last, so a start that is cut short leaves none.
pub(crate) fn provide_ca(data: &Path) -> Result<()> {
    if !data.join(CA_FILE).try_exists()? {
        let key = new_key()?;
        files::write(&data.join(CA_KEY_FILE), key.serialize_pem())?;
        files::write(&data.join(CA_FILE), ca_params()?.self_signed(&key)?.pem())?;
    }
    Ok(())
}

impl Certificate {
    pub(crate) fn read(&self) -> Result<Arc<CertifiedKey>> {
        let Self { chain, key } = self;
        let read = || {
            let chain = CertificateDer::pem_file_iter(chain)?.collect::<Result<_, _>>()?;
            anyhow::Ok(Arc::new(CertifiedKey::from_der(
                chain,
                PrivateKeyDer::from_pem_file(key)?,
                &provider(),
            )?))
        };
        (read().with_context(|| {
            format!("cannot use the certificate {} with the key {}", chain.display(), key.display())
        }))
        .hint("both must be PEM files that the broker's user can read, and belong together; docs/operations.md has a hook for certbot")
    }
}

impl Tls {
    pub(crate) fn load(
        data: PathBuf,
        bound: SocketAddr,
        advertise: Vec<Address>,
        owners: Option<Certificate>,
    ) -> Result<Arc<Self>> {
        let tls = Self {
            data,
            bound,
            advertise,
            owners,
            current: RwLock::new(None),
        };
        tls.issue_anew()?;
        // Boxes never use the owner's certificate, so they must not be kept out by it.
        if let Err(error) = tls.read_owners() {
            tracing::error!(
                "the broker's own certificate stands in: {}",
                roost_host::report::line(&error)
            );
        }
        Ok(Arc::new(tls))
    }

    pub(crate) fn acceptor(self: &Arc<Self>) -> Result<TlsAcceptor> {
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?;
        let mut config = builder
            .with_no_client_auth()
            .with_cert_resolver(self.clone());
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }

    /// Issues a certificate for the machine's present names, and reads the owner's files again.
    pub(crate) fn renew(&self) -> Result<()> {
        self.issue_anew()?;
        self.read_owners()
    }

    fn issue_anew(&self) -> Result<()> {
        let (pin, ours) = (self
            .issue()
            .with_context(|| format!("cannot use the CA in {}", self.data.display())))
        .hint(
            "put back ca.pem and ca.key from a backup; or remove both, and enrol every box again",
        )?;
        let mut current = self.current.write().expect("not poisoned");
        let owners = current.take().and_then(|old| old.owners);
        *current = Some(Certificates { pin, ours, owners });
        Ok(())
    }

    fn read_owners(&self) -> Result<()> {
        let owners = self.owners.as_ref().map(Certificate::read).transpose()?;
        if let Some(current) = &mut *self.current.write().expect("not poisoned") {
            current.owners = owners;
        }
        Ok(())
    }

    fn issue(&self) -> Result<(Pin, Arc<CertifiedKey>)> {
        let ca = CertificateDer::from_pem_file(self.data.join(CA_FILE))?;
        let issuer = Issuer::new(
            ca_params()?,
            KeyPair::from_pem(&files::read_text(&self.data.join(CA_KEY_FILE))?)?,
        );
        let host = roost_host::host_name();
        let mut names = vec![
            format!("{host}.local"),
            host,
            "localhost".into(),
            "127.0.0.1".into(),
            "::1".into(),
        ];
        names.extend(self.advertise.iter().map(|address| address.host.clone()));
        names.extend(
            interface_addresses()
                .into_iter()
                .chain([self.bound.ip()])
                .filter(|ip| !ip.is_unspecified())
                .map(|ip| ip.to_string()),
        );
        names.retain(|name| name.is_ascii());
        names.sort();
        names.dedup();
        let mut params = named("Roost broker", names)?;
        params.use_authority_key_identifier_extension = true;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = new_key()?;
        let pin = Pin::of(&ca);
        let leaf = params.signed_by(&key, &issuer)?.der().clone();
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        Ok((
            pin,
            Arc::new(CertifiedKey::from_der(vec![leaf, ca], key, &provider())?),
        ))
    }

    #[cfg_attr(
        not(feature = "fleet"),
        expect(dead_code, reason = "it goes into join tokens")
    )]
    pub(crate) fn whereabouts(&self) -> Option<Whereabouts> {
        let at = |host: String| {
            Address {
                host,
                port: self.bound.port(),
            }
            .to_string()
        };
        let addresses = if !self.advertise.is_empty() {
            self.advertise.iter().map(Address::to_string).collect()
        } else if self.bound.ip().is_unspecified() {
            // Addresses come first: a static agent cannot resolve `.local` names. The name outlasts a new DHCP lease.
            let reachable = interface_addresses()
                .into_iter()
                .filter(|ip| ip.is_ipv4() || self.bound.is_ipv6());
            reachable
                .take(MAX_ADVERTISED - 1)
                .map(|ip| ip.to_string())
                .chain([roost_host::host_name()])
                .map(at)
                .collect()
        } else {
            vec![at(self.bound.ip().to_string())]
        };
        Some(Whereabouts {
            addresses,
            pin: self
                .current
                .read()
                .expect("not poisoned")
                .as_ref()?
                .pin
                .clone(),
        })
    }
}

/// The addresses that another machine might reach, those of container bridges last.
fn interface_addresses() -> Vec<IpAddr> {
    let mut interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    interfaces.retain(|interface| !interface.is_loopback() && !interface.is_link_local());
    interfaces.sort_by_key(|it| {
        (
            ["docker", "br-", "veth", "virbr"]
                .iter()
                .any(|kind| it.name.starts_with(kind)),
            it.ip().is_ipv6(),
        )
    });
    interfaces.iter().map(if_addrs::Interface::ip).collect()
}

impl ResolvesServerCert for Tls {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let current = self.current.read().expect("not poisoned");
        let Certificates { ours, owners, .. } = current.as_ref()?;
        let pinned = hello
            .alpn()
            .is_some_and(|mut offered| offered.any(|name| name == Pin::ALPN));
        Some(owners.as_ref().filter(|_| !pinned).unwrap_or(ours).clone())
    }
}
