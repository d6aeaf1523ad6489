//! The join token: all that a blank box needs to find, trust and join one broker.

use std::str::FromStr;

use data_encoding::BASE64URL_NOPAD;
use serde::{Deserialize, Serialize};

use crate::{Digest, Encoding, Invalid, Name, Pin, Secret, owner::OwnerKey};

const PREFIX: &str = "roost1_";
/// Format 2 also has an owner. A token without one keeps format 1, which every agent reads.
const MANAGED_PREFIX: &str = "roost2_";
const CHECK_LEN: usize = 6;
/// The longest token, wrapped at twenty columns.
const MAX_PIECES: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    /// The broker's TLS listener as `host:port`, under each of its names and addresses.
    pub addresses: Vec<String>,
    pub pin: Pin,
    /// A login that may do nothing but join.
    pub login: Name,
    pub secret: Secret,
    pub owner: Option<Owner>,
}

/// Whose configs and agents a box is to take.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub key: OwnerKey,
    /// The box's, unless the broker is to choose it.
    pub name: Option<Name>,
}

impl Token {
    /// One word that is safe in a shell. It holds the secret.
    pub fn encode(&self) -> String {
        let fields = (&self.addresses, &self.pin, &self.login, &self.secret);
        let (prefix, bytes) = match &self.owner {
            None => (PREFIX, Encoding::Cbor.encode(&fields)),
            Some(owner) => (MANAGED_PREFIX, Encoding::Cbor.encode(&(fields, owner))),
        };
        let body = BASE64URL_NOPAD.encode(&bytes);
        format!("{prefix}{body}{}", &Digest::of(&body).0[..CHECK_LEN])
    }

    fn decode(prefix: &str, word: &str) -> Option<Self> {
        let (body, check) = word.split_at(word.len().checked_sub(CHECK_LEN)?);
        let bytes = BASE64URL_NOPAD.decode(body.as_bytes()).ok();
        let bytes = bytes.filter(|_| Digest::of(&body).0.starts_with(check))?;
        let ((addresses, pin, login, secret), owner) = match prefix {
            PREFIX => (Encoding::Cbor.decode(&bytes).ok()?, None),
            _ => Encoding::Cbor.decode(&bytes).ok()?,
        };
        Some(Self {
            owner,
            addresses,
            pin,
            login,
            secret,
        })
    }
}

impl FromStr for Token {
    type Err = Invalid;

    /// Takes the token alone or the whole line that `ctl enroll` printed, even if an editor has wrapped it.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let starts = [PREFIX, MANAGED_PREFIX].map(|prefix| Some((text.find(prefix)?, prefix)));
        let Some((start, prefix)) = starts.into_iter().flatten().min() else {
            return Err(Invalid(format!(
                "there is no join token here: a token starts with {PREFIX} or {MANAGED_PREFIX}"
            )));
        };
        // Only the check digits can tell a wrapped line from text that follows the token.
        let mut word = String::new();
        let rest = &text[start + prefix.len()..];
        let pieces = rest.split(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '-' | '_'));
        let found = pieces
            .filter(|piece| !piece.is_empty())
            .take(MAX_PIECES)
            .find_map(|piece| {
                word += piece;
                Self::decode(prefix, &word)
            });
        found.ok_or(Invalid(
            "the join token is damaged: part of it is missing or changed".into(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token() -> Token {
        let addresses = vec!["nas:8883".into(), "[::1]:8883".into()];
        Token {
            addresses,
            pin: Pin::of(b"ca"),
            login: Name::known("join-1"),
            secret: Secret::generate(),
            owner: None,
        }
    }

    #[test]
    fn a_token_survives_the_ways_in_which_people_save_it() {
        let token = token();
        let word = token.encode();
        for saved in [
            format!("\u{feff}{word} \r\n\r\n"),
            format!("sudo roost-agent --join '{word}'\n"),
            format!("# for the garage\n{word}\nmade on Monday\n"),
            format!("{}\r\n{}", &word[..70], &word[70..]),
        ] {
            assert_eq!(saved.parse().as_ref(), Ok(&token), "{saved}");
        }
    }

    #[test]
    fn a_cut_or_mistyped_token_is_refused() {
        let word = token().encode();
        for at in 0..word.len() {
            assert!(word[..at].parse::<Token>().is_err());
            let other = if &word[at..=at] == "a" { "b" } else { "a" };
            assert!(
                format!("{}{other}{}", &word[..at], &word[at + 1..])
                    .parse::<Token>()
                    .is_err()
            );
        }
    }
}
