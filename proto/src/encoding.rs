//! The two payload encodings.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// No payload of ours nests deeper than six levels. `serde_json` stops at 128 by itself.
const MAX_CBOR_DEPTH: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Json,
    Cbor,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct DecodeError(pub String);

impl Encoding {
    /// The encoding that a message's Content Type names. Anything but CBOR is JSON.
    pub fn of(content_type: Option<&str>) -> Self {
        match content_type {
            Some(named) if named.eq_ignore_ascii_case(Self::Cbor.content_type()) => Self::Cbor,
            _ => Self::Json,
        }
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Cbor => "application/cbor",
        }
    }

    /// # Panics
    /// If the value's `Serialize` fails, which that of no Roost payload does.
    pub fn encode<T: Serialize>(self, value: &T) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(128);
        match self {
            Self::Json => {
                serde_json::to_writer(&mut bytes, value).expect("payloads have text keys")
            }
            Self::Cbor => {
                ciborium::into_writer(value, &mut bytes).expect("writing to memory cannot fail")
            }
        }
        bytes
    }

    /// An empty payload reads as an empty object.
    pub fn decode<T: de::DeserializeOwned>(self, mut payload: &[u8]) -> Result<T, DecodeError> {
        let clipped = |error: String| DecodeError(roost_text::clipped(&error, 300).into_owned());
        match self {
            _ if payload.is_empty() => Self::Json.decode(b"{}"),
            Self::Json => serde_json::from_slice(payload)
                .map_err(|error| clipped(format!("bad JSON: {error}"))),
            Self::Cbor => {
                match ciborium::de::from_reader_with_recursion_limit(&mut payload, MAX_CBOR_DEPTH) {
                    Ok(value) if payload.is_empty() => Ok(value),
                    Ok(_) => Err("bytes follow its end".into()),
                    Err(ciborium::de::Error::Semantic(_, why)) => Err(why),
                    Err(ciborium::de::Error::Syntax(at)) => {
                        Err(format!("syntax error at byte {at}"))
                    }
                    Err(ciborium::de::Error::Io(_)) => Err("it ends too early".into()),
                    Err(ciborium::de::Error::RecursionLimitExceeded) => {
                        Err("it is nested too deeply".into())
                    }
                }
                .map_err(|why| clipped(format!("bad CBOR: {why}")))
            }
        }
    }
}

/// Bytes in CBOR, and lossy UTF-8 in JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Blob(pub Vec<u8>);

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.serialize_str(&String::from_utf8_lossy(&self.0))
        } else {
            serializer.serialize_bytes(&self.0)
        }
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;
        impl de::Visitor<'_> for Visitor {
            type Value = Blob;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("bytes or text")
            }

            fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Blob, E> {
                Ok(Blob(bytes.into()))
            }

            fn visit_byte_buf<E>(self, bytes: Vec<u8>) -> Result<Blob, E> {
                Ok(Blob(bytes))
            }

            fn visit_str<E>(self, text: &str) -> Result<Blob, E> {
                Ok(Blob(text.into()))
            }
        }
        deserializer.deserialize_any(Visitor)
    }
}
