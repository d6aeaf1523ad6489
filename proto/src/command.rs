//! A command, and what makes two commands the same.

use std::{collections::BTreeMap, fmt, str::FromStr};

use roost_text::quoted;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::{DecodeError, Encoding, Invalid, Name, name::text_type, secret::sha256_hex};

/// Linux takes no single argument longer than this.
pub const MAX_COMMAND_BYTES: usize = 128 * 1024;

/// The actions that every agent has.
pub mod builtin {
    pub const PING: &str = "ping";
    pub const INFO: &str = "info";
    pub const CANCEL: &str = "cancel";
    /// With this argument, `info` lists the commands whose final reply is still to come. Only for the fleet service.
    pub const INFO_OPEN: &str = "open";
    pub const ALL: [&str; 3] = [PING, INFO, CANCEL];

    /// The arguments of `cancel`. All but the first are the fleet service's alone.
    pub mod cancel_arg {
        pub const ID: &str = "id";
        pub const SENDER: &str = "sender";
        /// With these two, a box can answer for a command that it has not had.
        pub const ACTION: &str = "action";
        pub const DIGEST: &str = "digest";
        /// It does so only if this is its journal.
        pub const JOURNAL: &str = "journal";
        /// Nothing is ended. A command that the box has not had gets this status.
        pub const OVERDUE: &str = "overdue";
        /// The same, and nobody is told: the history has that status already.
        pub const CLOSED: &str = "closed";
        pub const ALL: [&str; 7] = [ID, SENDER, ACTION, DIGEST, JOURNAL, OVERDUE, CLOSED];
    }
}

/// 1 to 64 characters, none of them a control character. An id belongs to its sender and agent.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct CommandId(String);

text_type!(CommandId);

impl CommandId {
    pub fn random() -> Self {
        Self(crate::random_id())
    }
}

impl FromStr for CommandId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if (1..=64).contains(&text.chars().count()) && roost_text::printable(text) == text {
            Ok(Self(text.into()))
        } else {
            Err(Invalid(format!(
                "{} is not a command id: use 1 to 64 printable characters",
                quoted(text)
            )))
        }
    }
}

impl<'de> Deserialize<'de> for CommandId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Scalar::deserialize(deserializer)?
            .0
            .parse()
            .map_err(de::Error::custom)
    }
}

/// Arguments by name. Numbers and booleans are read as their text, since each ends up in an argv.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Args(pub BTreeMap<String, String>);

impl std::ops::Deref for Args {
    type Target = BTreeMap<String, String>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<'de> Deserialize<'de> for Args {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let args =
            Option::<BTreeMap<String, Scalar>>::deserialize(deserializer)?.unwrap_or_default();
        Ok(Self(
            args.into_iter()
                .map(|(key, value)| (key, value.0))
                .collect(),
        ))
    }
}

/// Text, or the text of a whole number or a boolean.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Scalar(pub String);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;
        macro_rules! as_text {
            ($($visit:ident: $type:ty),*) => {
                $(fn $visit<E>(self, value: $type) -> Result<Scalar, E> { Ok(Scalar(value.to_string())) })*
            };
        }
        impl de::Visitor<'_> for Visitor {
            type Value = Scalar;

            // Fractions are left out: 1.10 would become "1.1", which is another version number.
            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("text, a whole number or a boolean (put a fraction in quotes)")
            }

            as_text!(visit_str: &str, visit_bool: bool, visit_i64: i64, visit_u64: u64);
        }
        deserializer.deserialize_any(Visitor)
    }
}

/// The payload of a command. An unknown key is an error: ignoring a misspelt `args` would run the defaults.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Command {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<CommandId>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub args: Args,
    /// Asks for `running` and output before the final reply.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub progress: bool,
}

impl Command {
    pub fn decode(encoding: Encoding, payload: &[u8]) -> Result<Self, DecodeError> {
        if payload.len() > MAX_COMMAND_BYTES {
            return Err(DecodeError(format!(
                "it is {} bytes long, and the limit is {MAX_COMMAND_BYTES}",
                payload.len()
            )));
        }
        encoding.decode(payload)
    }
}

/// Equal for two commands exactly if they have the same action and decoded arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest(pub String);

impl Digest {
    pub fn of(content: &impl Serialize) -> Self {
        Self(sha256_hex(&Encoding::Cbor.encode(content))[..24].into())
    }

    pub fn of_command(action: &Name, args: &Args) -> Self {
        Self::of(&(action, args))
    }
}

/// What can be made of a command's payload, however broken, so that even its refusal finds its job.
#[derive(Clone, Debug)]
pub struct Request {
    pub id: Option<CommandId>,
    pub digest: Digest,
    pub progress: bool,
    pub args: Result<Args, DecodeError>,
}

impl Request {
    pub fn read(action: &Name, encoding: Encoding, payload: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct OnlyId {
            id: CommandId,
        }
        match Command::decode(encoding, payload) {
            Ok(Command { id, args, progress }) => Self {
                id,
                digest: Digest::of_command(action, &args),
                progress,
                args: Ok(args),
            },
            Err(error) => Self {
                id: encoding.decode::<OnlyId>(payload).ok().map(|only| only.id),
                digest: Digest::of(&(action, sha256_hex(payload))),
                progress: false,
                args: Err(error),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(json: &str) -> Request {
        Request::read(&Name::known("set"), Encoding::Json, json.as_bytes())
    }

    #[test]
    fn sameness_ignores_encoding_key_order_and_progress() {
        let json = read(r#"{"progress":true,"args":{"b":2,"a":"x"},"id":"1"}"#);
        let command = Command {
            id: json.id.clone(),
            args: json.args.clone().unwrap(),
            progress: false,
        };
        let cbor = Request::read(
            &Name::known("set"),
            Encoding::Cbor,
            &Encoding::Cbor.encode(&command),
        );
        assert_eq!(json.digest, cbor.digest);
        assert_ne!(
            json.digest,
            read(r#"{"args":{"b":3,"a":"x"},"id":"1"}"#).digest
        );
    }

    #[test]
    fn a_broken_command_keeps_its_id_and_says_what_is_wrong() {
        for (json, why) in [
            (r#"{"id":"7","arg":{}}"#, "unknown field `arg`"),
            (
                r#"{"id":"7","args":{"v":1.10}}"#,
                "put a fraction in quotes",
            ),
            (r#"{"id":"7","args":{"v":[1]}}"#, "whole number"),
        ] {
            let request = read(json);
            assert_eq!(request.id.as_deref(), Some("7"));
            assert!(request.args.unwrap_err().0.contains(why), "{json}");
        }
    }

    #[test]
    fn an_empty_payload_is_an_empty_command() {
        for encoding in [Encoding::Json, Encoding::Cbor] {
            assert_eq!(Command::decode(encoding, b""), Ok(Command::default()));
        }
    }

    #[test]
    fn deep_nesting_and_false_lengths_are_refused() {
        let name = Name::known("set");
        let nested = [b"\xa1\x61x".as_slice(), &[0x81; 1_000_000]].concat();
        let huge_text = b"\xa1\x62id\x7b\x7f\xff\xff\xff\xff\xff\xff\xff".to_vec();
        for payload in [nested, huge_text] {
            assert!(Request::read(&name, Encoding::Cbor, &payload).args.is_err());
        }
        assert!(
            read(&format!(r#"{{"x":{}"#, "[".repeat(1_000_000)))
                .args
                .is_err()
        );
    }
}
