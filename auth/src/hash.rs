//! Making and checking the hash of a chosen password.

use std::num::NonZeroU32;

use anyhow::{Context, Result, anyhow, bail, ensure};
use argon2::{Argon2, Params, PasswordHash, PasswordHasher, PasswordVerifier};
use data_encoding::BASE64;
use ring::{digest, pbkdf2};
use roost_proto::SecretHash;

/// All chosen passwords are checked one at a time, so none may take long. Mosquitto's defaults are far below these.
const MAX_ITERATIONS: u32 = 1_000_000;
const MAX_ARGON2_KIB: u32 = 64 << 10;

/// With argon2id's default costs.
pub fn of_chosen(password: &str) -> Result<SecretHash> {
    let hash = Argon2::default()
        .hash_password(password.as_bytes())
        .map_err(|error| anyhow!("{error}"))?;
    Ok(hash.to_string().parse()?)
}

/// Fails for a hash that no password could be checked against.
pub fn read(text: &str) -> Result<SecretHash> {
    Scheme::of(text)?;
    Ok(text.parse()?)
}

/// It may take long.
pub(crate) fn matches(hash: &SecretHash, password: &[u8]) -> bool {
    match Scheme::of(hash) {
        Ok(Scheme::Argon2) => Argon2::default().verify_password(password, &**hash).is_ok(),
        Ok(Scheme::Sha512(Salted { salt, expected })) => {
            digest::digest(&digest::SHA512, &[password, &salt].concat()).as_ref() == expected
        }
        Ok(Scheme::Pbkdf2(iterations, Salted { salt, expected })) => pbkdf2::verify(
            pbkdf2::PBKDF2_HMAC_SHA512,
            iterations,
            &salt,
            password,
            &expected,
        )
        .is_ok(),
        Err(_) => false,
    }
}

enum Scheme {
    Argon2,
    /// Mosquitto 1: `$6$salt$hash`. It is not crypt(3)'s scheme of that number.
    Sha512(Salted),
    /// Mosquitto 2: `$7$iterations$salt$hash`.
    Pbkdf2(NonZeroU32, Salted),
}

struct Salted {
    salt: Vec<u8>,
    expected: Vec<u8>,
}

impl Scheme {
    fn of(hash: &str) -> Result<Self> {
        match hash.split('$').collect::<Vec<_>>()[..] {
            ["", "6", salt, expected] => Ok(Self::Sha512(Salted::read(salt, expected)?)),
            ["", "7", iterations, salt, expected] => {
                let iterations: NonZeroU32 = iterations
                    .parse()
                    .context("its count of iterations is no number")?;
                ensure!(
                    iterations.get() <= MAX_ITERATIONS,
                    "it takes over {MAX_ITERATIONS} iterations"
                );
                Ok(Self::Pbkdf2(iterations, Salted::read(salt, expected)?))
            }
            ["", kind, ..] if kind.starts_with("argon2") => {
                let parsed = PasswordHash::new(hash)
                    .ok()
                    .filter(|parsed| parsed.hash.is_some());
                let params = parsed.and_then(|parsed| Params::try_from(&parsed).ok());
                let params = params.context("it is not a whole argon2 hash")?;
                ensure!(
                    params.m_cost() <= MAX_ARGON2_KIB,
                    "it takes over 64 MiB to check"
                );
                Ok(Self::Argon2)
            }
            _ => bail!("it is not a hash that mosquitto_passwd writes"),
        }
    }
}

impl Salted {
    fn read(salt: &str, expected: &str) -> Result<Self> {
        let decode = |text: &str| {
            BASE64
                .decode(text.as_bytes())
                .context("its hash is not base64")
        };
        let expected = decode(expected)?;
        ensure!(
            expected.len() == digest::SHA512_OUTPUT_LEN,
            "its hash is cut short"
        );
        Ok(Self {
            salt: decode(salt)?,
            expected,
        })
    }
}
