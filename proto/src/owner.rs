//! The owner's key, and the warrants with which it lets one box take a config or an agent.

use std::{fmt, str::FromStr};

use data_encoding::BASE64URL_NOPAD;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use crate::{Blob, Encoding, Invalid, Name, errand::Errand, name::text_type};

const PUBLIC_PREFIX: &str = "owner1_";
const SECRET_PREFIX: &str = "roost-owner-secret-1_";
/// Keeps these signatures apart from any other that the key could make.
const PURPOSE: &str = "Roost warrant 1";

fn key_bytes(text: &str, prefix: &str) -> Option<[u8; 32]> {
    let bytes = BASE64URL_NOPAD.decode(text.strip_prefix(prefix)?.as_bytes());
    bytes.ok()?.try_into().ok()
}

/// The public half, which a box has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct OwnerKey(String);

text_type!(OwnerKey);

impl FromStr for OwnerKey {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match key_bytes(text, PUBLIC_PREFIX) {
            Some(_) => Ok(Self(text.into())),
            None => Err(Invalid(format!(
                "an owner's public key starts with {PUBLIC_PREFIX}, as `ctl key show` prints it"
            ))),
        }
    }
}

/// The secret half, which stays on the owner's machine.
pub struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    /// A new one, as the text to keep.
    pub fn generate() -> String {
        format!(
            "{SECRET_PREFIX}{}",
            BASE64URL_NOPAD.encode(&crate::random_bytes::<32>())
        )
    }

    pub fn public(&self) -> OwnerKey {
        OwnerKey(format!(
            "{PUBLIC_PREFIX}{}",
            BASE64URL_NOPAD.encode(self.0.public_key().as_ref())
        ))
    }

    /// The errand that `make` builds around its warrant.
    pub fn sign(&self, terms: Terms, make: impl Fn(Warrant) -> Errand) -> Errand {
        let mut warrant = Warrant {
            terms,
            signature: Blob::default(),
        };
        let statement = warrant.terms.statement(&make(warrant.clone()));
        warrant.signature = Blob(self.0.sign(&statement).as_ref().into());
        make(warrant)
    }
}

impl FromStr for SigningKey {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let pair = key_bytes(text.trim(), SECRET_PREFIX)
            .and_then(|seed| Ed25519KeyPair::from_seed_unchecked(&seed).ok());
        pair.map(Self).ok_or(Invalid(
            "it is not a key that `ctl key new` has made".into(),
        ))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// The box that it is for.
    pub to: Name,
    /// What that was called before. A rename is the broker's word, so a box goes by it only once its owner has too.
    pub was: Option<Name>,
    /// A box takes only a higher one than its last. `ctl` uses the milliseconds since 1970.
    pub serial: u64,
}

impl Terms {
    fn statement(&self, errand: &Errand) -> Vec<u8> {
        Encoding::Cbor.encode(&(
            PURPOSE,
            errand.action(),
            errand.content(),
            &self.to,
            &self.was,
            self.serial,
        ))
    }
}

/// As text it is one word.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warrant {
    pub terms: Terms,
    signature: Blob,
}

impl OwnerKey {
    pub fn has_signed(&self, errand: &Errand) -> bool {
        let Some((warrant, key)) = errand.warrant().zip(key_bytes(self, PUBLIC_PREFIX)) else {
            return false;
        };
        let statement = warrant.terms.statement(errand);
        UnparsedPublicKey::new(&ED25519, key)
            .verify(&statement, &warrant.signature.0)
            .is_ok()
    }
}

impl fmt::Display for Warrant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Terms { to, was, serial } = &self.terms;
        f.write_str(&BASE64URL_NOPAD.encode(&Encoding::Cbor.encode(&(
            to,
            was,
            serial,
            &self.signature,
        ))))
    }
}

impl FromStr for Warrant {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let bytes = BASE64URL_NOPAD.decode(text.as_bytes()).ok();
        let fields = bytes.and_then(|bytes| Encoding::Cbor.decode(&bytes).ok());
        let (to, was, serial, signature) =
            fields.ok_or(Invalid("the warrant is damaged".into()))?;
        Ok(Self {
            terms: Terms { to, was, serial },
            signature,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Content;

    #[test]
    fn a_warrant_holds_only_for_its_key_action_content_box_and_serial() {
        let [key, other] = [(); 2].map(|()| SigningKey::generate().parse::<SigningKey>().unwrap());
        let content = Content {
            hash: [1; 32],
            bytes: 5,
        };
        let terms = Terms {
            to: Name::known("pi1"),
            was: None,
            serial: 7,
        };
        let signed = key.sign(terms, |warrant| Errand::PushConfig(content, warrant));
        let warrant: Warrant = signed.warrant().unwrap().to_string().parse().unwrap();
        let holds = |warrant: &Warrant| {
            key.public()
                .has_signed(&Errand::PushConfig(content, warrant.clone()))
        };
        assert!(holds(&warrant) && !other.public().has_signed(&signed));
        assert!(
            !key.public()
                .has_signed(&Errand::Upgrade(content, warrant.clone()))
        );
        assert!(!key.public().has_signed(&Errand::PushConfig(
            Content {
                bytes: 6,
                ..content
            },
            warrant.clone()
        )));
        let changes: [fn(&mut Terms); 3] = [
            |terms| terms.to = Name::known("pi2"),
            |terms| terms.was = Some(Name::known("pi2")),
            |terms| terms.serial += 1,
        ];
        for change in changes {
            let mut forged = warrant.clone();
            change(&mut forged.terms);
            assert!(!holds(&forged));
        }
    }
}
