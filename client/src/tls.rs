//! Deciding whether the other end is the broker.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use roost_proto::Pin;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor,
    },
    crypto::{
        CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
    },
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};

use crate::Security;

pub fn provider() -> Arc<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is small and builds for every target"
    )]
    Arc::new(rustls::crypto::ring::default_provider())
}

/// `None` for a connection without TLS.
pub fn client_config(security: &Security) -> Result<Option<Arc<ClientConfig>>> {
    let builder =
        || ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let cas = match security {
        Security::Plain => return Ok(None),
        Security::Pinned(pin) => {
            let verifier = Arc::new(Pinned {
                pin: pin.clone(),
                algorithms: provider().signature_verification_algorithms,
            });
            let mut config = builder()?
                .dangerous()
                .with_custom_certificate_verifier(verifier)
                .with_no_client_auth();
            config.alpn_protocols = vec![Pin::ALPN.into()];
            return Ok(Some(Arc::new(config)));
        }
        Security::SystemCas => rustls_native_certs::load_native_certs().certs,
        Security::CaFile(path) => (CertificateDer::pem_file_iter(path).and_then(Iterator::collect))
            .with_context(|| format!("cannot read the CA file {}", path.display()))?,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(cas);
    ensure!(
        !roots.is_empty(),
        "there is no CA certificate to trust; name a PEM file with ?ca=FILE, or use ?pin="
    );
    Ok(Some(Arc::new(
        builder()?
            .with_root_certificates(roots)
            .with_no_client_auth(),
    )))
}

/// Trusts a certificate that the pinned CA signed. Names and dates are not checked: the CA is the broker's own and
/// signs for nobody else, the broker may move, and the box's clock may say 1970.
#[derive(Debug)]
struct Pinned {
    pin: Pin,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let ca = chain
            .iter()
            .find(|certificate| Pin::of(certificate) == self.pin);
        let mut roots = RootCertStore::empty();
        roots.add(
            ca.ok_or(Error::General("its CA is not the one in the pin".into()))?
                .clone(),
        )?;
        let leaf = ParsedCertificate::try_from(leaf)?;
        let verify = |time| {
            verify_server_cert_signed_by_trust_anchor(
                &leaf,
                &roots,
                chain,
                time,
                self.algorithms.all,
            )
        };
        // Asking as of 1970 makes the library name the first moment at which the certificate holds.
        match verify(UnixTime::since_unix_epoch(std::time::Duration::ZERO)) {
            Err(Error::InvalidCertificate(CertificateError::NotValidYetContext {
                not_before,
                ..
            })) => verify(not_before),
            other => other,
        }
        .map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
