//! The broker's own CA, and the keys that it certifies.

use std::{path::Path, sync::Arc};

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use roost_client::tls::provider;
use roost_host::files;
use roost_proto::Pin;
use rsa::{
    PrivateKey,
    pkcs8::{EncodePrivateKey, LineEnding},
    rand_core::UnwrapErr,
};
use rustls::{
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};

const CA_FILE: &str = "ca.pem";
const CA_KEY_FILE: &str = "ca.key";
pub(crate) const FILES: [&str; 4] = [
    CA_FILE,
    CA_KEY_FILE,
    ServerKey::Ecdsa.file(),
    ServerKey::Rsa.file(),
];

/// The most that an ESP8266 takes.
const RSA_BITS: usize = 2_048;

/// Each is kept for good, since devices pin it.
#[derive(Clone, Copy, Debug)]
pub(super) enum ServerKey {
    Ecdsa,
    Rsa,
}

impl ServerKey {
    const fn file(self) -> &'static str {
        match self {
            Self::Ecdsa => "server.key",
            Self::Rsa => "server-rsa.key",
        }
    }

    pub(super) fn exists(self, data: &Path) -> bool {
        data.join(self.file()).exists()
    }

    /// Makes it if there is none.
    pub(super) fn provide(self, data: &Path) -> Result<KeyPair> {
        let path = data.join(self.file());
        if !path.try_exists()? {
            let pem = match self {
                Self::Ecdsa => new_key()?.serialize_pem(),
                Self::Rsa => {
                    let key = PrivateKey::new(&mut UnwrapErr(getrandom::SysRng), RSA_BITS)?;
                    key.to_pkcs8_pem(LineEnding::LF)?.to_string()
                }
            };
            files::write(&path, pem)?;
        }
        read_key(&path)
    }
}

fn read_key(path: &Path) -> Result<KeyPair> {
    let key = KeyPair::from_pem(&files::read_text(path)?);
    key.map_err(|error| anyhow::anyhow!("{} holds no key: {error}", path.display()))
}

/// rcgen's default validity is kept, 1975 to 4096: neither the broker nor its devices need a right clock.
fn named(name: &str, alternatives: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(alternatives)?;
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}

/// P-256, which nearly every small device speaks, and which ring computes many times faster than rcgen's default.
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

/// A certificate for these names, and the CA's pin.
pub(super) fn issue(
    data: &Path,
    key: &KeyPair,
    names: Vec<String>,
) -> Result<(Pin, Arc<CertifiedKey>)> {
    let ca = CertificateDer::from_pem_file(data.join(CA_FILE))?;
    let issuer = Issuer::new(ca_params()?, read_key(&data.join(CA_KEY_FILE))?);
    let mut params = named("Roost broker", names)?;
    params.use_authority_key_identifier_extension = true;
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    // By default it comes from the key, and a browser refuses two certificates with one serial number.
    params.serial_number = Some(roost_proto::random_bytes::<16>().to_vec().into());
    let pin = Pin::of(&ca);
    let leaf = params.signed_by(key, &issuer)?.der().clone();
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    Ok((
        pin,
        Arc::new(CertifiedKey::from_der(vec![leaf, ca], key, &provider())?),
    ))
}
