//! Names of boxes, senders, roles, actions and tags.

use std::{borrow::Borrow, fmt, ops::Deref, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

/// Why some text is not the name, id, filter or token that was expected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// 1 to 63 of `a-z 0-9 _ -`, starting with a letter or digit. It always fills exactly one topic level.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(Arc<str>);

impl Name {
    /// One DNS label, so that any host name fits.
    pub const MAX_LEN: usize = 63;

    /// Takes text only if it is a name as it stands. Topics are case-sensitive, so their levels are not folded.
    pub fn exact(text: &str) -> Option<Self> {
        let plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
        let valid = text.len() <= Self::MAX_LEN
            && text.bytes().next().is_some_and(plain)
            && text
                .bytes()
                .all(|byte| plain(byte) || byte == b'_' || byte == b'-');
        valid.then(|| Self(text.into()))
    }

    /// A name written in Roost's own source.
    ///
    /// # Panics
    /// If the text is not a name.
    pub fn known(text: &'static str) -> Self {
        Self::exact(text).expect("a valid name")
    }

    /// The login of the fleet service, and the agent name under which it answers.
    pub fn fleet() -> Self {
        Self::known("fleet")
    }

    pub fn is_fleet(&self) -> bool {
        &*self.0 == "fleet"
    }

    pub(crate) fn into_text(self) -> Arc<str> {
        self.0
    }

    /// Refuses the two names that Roost keeps for itself.
    pub fn check_unreserved(&self) -> Result<(), Invalid> {
        match &*self.0 {
            "roost" | "fleet" => Err(Invalid(format!(
                "the name `{self}` is reserved for Roost itself"
            ))),
            _ => Ok(()),
        }
    }
}

impl FromStr for Name {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::exact(&text.to_ascii_lowercase()).ok_or_else(|| {
            let text = roost_text::quoted(text);
            Invalid(format!(
                "{text} is not a name: use 1 to 63 of a-z, 0-9, _ and -, starting with a letter or digit"
            ))
        })
    }
}

/// Gives a type that wraps checked text its conversions from and to plain text.
macro_rules! text_type {
    ($type:ty) => {
        impl TryFrom<String> for $type {
            type Error = $crate::Invalid;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }

        impl std::ops::Deref for $type {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}
pub(crate) use text_type;

text_type!(Name);

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        self.deref()
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_is_folded_to_lower_case_but_topic_levels_are_not() {
        assert_eq!(&*"Pi-1".parse::<Name>().unwrap(), "pi-1");
        assert_eq!(Name::exact("Pi-1"), None);
    }

    #[test]
    fn text_that_could_leave_its_topic_level_is_not_a_name() {
        for text in [
            "",
            "a/b",
            "+",
            "#",
            "-a",
            "_a",
            "a b",
            "é",
            "a\0",
            "{id}",
            &"a".repeat(64),
        ] {
            assert!(text.parse::<Name>().is_err(), "{text:?}");
        }
        assert!("a".repeat(63).parse::<Name>().is_ok());
    }
}
