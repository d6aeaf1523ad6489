//! The name under which a client logs in.

use std::{borrow::Borrow, fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Invalid, Name, filter::is_clean_text, name::text_type};

/// Any printable text, since devices come with the names that another broker gave them. Only one that is also a
/// [`Name`] can stand in Roost's own topics.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct LoginName(Arc<str>);

text_type!(LoginName);

impl LoginName {
    pub const MAX_BYTES: usize = 256;
    const ANONYMOUS: &str = "<anonymous>";

    /// What all clients without a login share.
    pub fn anonymous() -> Self {
        Self(Self::ANONYMOUS.into())
    }

    pub fn is_anonymous(&self) -> bool {
        &*self.0 == Self::ANONYMOUS
    }

    pub fn is_fleet(&self) -> bool {
        &*self.0 == "fleet"
    }

    /// Reserved, or that of the login which a broker makes for its owner.
    pub fn is_roosts_own(&self) -> bool {
        self.check_unreserved().is_err() || &*self.0 == "admin"
    }

    pub fn as_name(&self) -> Option<Name> {
        Name::exact(self)
    }

    /// In lower case if that makes it a [`Name`], as a new login's name is.
    pub fn folded(&self) -> Self {
        self.parse::<Name>()
            .map_or_else(|_| self.clone(), Into::into)
    }

    /// Refuses the names that Roost keeps for itself.
    pub fn check_unreserved(&self) -> Result<(), Invalid> {
        if self.is_anonymous() {
            return Err(Invalid(format!(
                "`{self}` stands for the clients that have no login"
            )));
        }
        self.as_name()
            .map_or(Ok(()), |name| name.check_unreserved())
    }
}

impl FromStr for LoginName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let why = if !(1..=Self::MAX_BYTES).contains(&text.len()) {
            "it must have 1 to 256 bytes"
        } else if !is_clean_text(text) || text.trim_ascii() != text {
            "it has a control character, or a blank at one end"
        } else {
            return Ok(Self(text.into()));
        };
        let text = roost_text::quoted(text);
        Err(Invalid(format!("{text} cannot be a login's name: {why}")))
    }
}

impl From<Name> for LoginName {
    fn from(name: Name) -> Self {
        Self(name.into_text())
    }
}

impl From<&Name> for LoginName {
    fn from(name: &Name) -> Self {
        name.clone().into()
    }
}

impl PartialEq<Name> for LoginName {
    fn eq(&self, name: &Name) -> bool {
        **self == **name
    }
}

impl Borrow<str> for LoginName {
    fn borrow(&self) -> &str {
        self
    }
}

impl fmt::Debug for LoginName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
