//! Random secrets and ids, and the hashes that travel in their place.

use std::{fmt, str::FromStr};

use data_encoding::{BASE32_DNSSEC, HEXLOWER};
use ring::{digest, pbkdf2, rand::SecureRandom};
use serde::{Deserialize, Serialize};

use crate::{Invalid, name::text_type};

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    ring::rand::SystemRandom::new()
        .fill(&mut bytes)
        .expect("the kernel provides random bytes");
    bytes
}

pub(crate) fn sha256_hex(bytes: &[u8]) -> String {
    HEXLOWER.encode(digest::digest(&digest::SHA256, bytes).as_ref())
}

fn is_sha256_hex(text: &str) -> bool {
    HEXLOWER
        .decode(text.as_bytes())
        .is_ok_and(|bytes| bytes.len() == digest::SHA256_OUTPUT_LEN)
}

/// 80 random bits as 16 digits and lower-case letters.
pub fn random_id() -> String {
    BASE32_DNSSEC.encode(&random_bytes::<10>())
}

/// A password. It has no `Display`, and its `Debug` hides it, so that it cannot slip into a log.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret(pub String);

impl Secret {
    /// 160 random bits: too many to guess, so one round of SHA-256 is enough to store it.
    pub fn generate() -> Self {
        Self(BASE32_DNSSEC.encode(&random_bytes::<20>()))
    }

    /// Bytes that only its holder can make again. For one that a person may have chosen that is slow, as guessing then is.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        let rounds = if self.0.len() < 32 { 200_000 } else { 1 };
        let rounds = std::num::NonZero::new(rounds).expect("not 0");
        let mut bytes = [0; 32];
        pbkdf2::derive(
            pbkdf2::PBKDF2_HMAC_SHA256,
            rounds,
            purpose.as_bytes(),
            self.0.as_bytes(),
            &mut bytes,
        );
        bytes
    }

    /// The hash of a generated secret. A password that a person chose needs argon2.
    pub fn hash(&self) -> SecretHash {
        SecretHash::of_generated(self.0.as_bytes())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// `sha256:<hex>` of a generated secret. Of a chosen password, an argon2 PHC string or one of Mosquitto's two own forms.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct SecretHash(String);

text_type!(SecretHash);

impl SecretHash {
    pub fn of_generated(secret: &[u8]) -> Self {
        Self(format!("sha256:{}", sha256_hex(secret)))
    }

    /// Matches no password. A box that has been enrolled has this until it joins.
    pub fn unclaimed() -> Self {
        Self(format!("sha256:{:064}", 0))
    }

    /// Whether this is the hash of a chosen password, and so slow to verify.
    pub fn is_chosen(&self) -> bool {
        ["$argon2", "$6$", "$7$"]
            .iter()
            .any(|kind| self.0.starts_with(kind))
    }
}

impl FromStr for SecretHash {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let hash = Self(text.into());
        let valid = text.strip_prefix("sha256:").is_some_and(is_sha256_hex)
            || (hash.is_chosen() && text.len() < 256);
        valid.then_some(hash).ok_or(Invalid(
            "a password hash is sha256:<64 hex digits>, or starts with $argon2, $6$ or $7$".into(),
        ))
    }
}

/// Tells a login from an earlier one of the same name. It stays when the login gets a new password.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Incarnation(String);

text_type!(Incarnation);

impl Incarnation {
    /// From the login's first password, so that an `admin.toml` is still the same sender after its store is lost.
    pub fn of(first: &SecretHash) -> Self {
        Self(sha256_hex(first.as_bytes())[..12].into())
    }
}

impl FromStr for Incarnation {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.len() {
            1..=32 => Ok(Self(text.into())),
            _ => Err(Invalid("an incarnation has 1 to 32 bytes".into())),
        }
    }
}

/// The SHA-256 of a CA certificate's DER form, in hex.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Pin(String);

text_type!(Pin);

impl Pin {
    /// A client that checks a pin offers this ALPN name, and so gets the certificate from the broker's own CA even
    /// where the owner has installed another.
    pub const ALPN: &[u8] = b"roost-pinned";

    pub fn of(certificate_der: &[u8]) -> Self {
        Self(sha256_hex(certificate_der))
    }
}

impl FromStr for Pin {
    type Err = Invalid;

    /// Also takes the upper-case form with colons that `openssl x509 -fingerprint -sha256` prints.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let hex = text.replace(':', "").to_ascii_lowercase();
        is_sha256_hex(&hex)
            .then_some(Self(hex))
            .ok_or(Invalid("a pin is 64 hex digits".into()))
    }
}
