//! The values that an action's argument takes. A box's config and its answer to `info` spell them alike.

use regex_lite::Regex;
use roost_text::{clipped, listed, quoted};
use serde::{Deserialize, Serialize};

use crate::Scalar;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    #[default]
    Text,
    Integer,
    Boolean,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Argument {
    #[serde(default, rename = "type")]
    kind: Kind,
    #[serde(skip_serializing_if = "Option::is_none")]
    one_of: Option<Vec<Scalar>>,
    /// A regular expression that must match the whole value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pattern: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    min: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    default: Option<Scalar>,
    /// Text may start with `-`, which a program could take for an option.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    dash: bool,
}

/// It is compiled alone first, since `a)|(b` would break out of the anchors.
fn whole(pattern: &str) -> Result<Regex, regex_lite::Error> {
    Regex::new(pattern).and_then(|_| Regex::new(&format!(r"\A(?:{pattern})\z")))
}

impl Argument {
    /// What is wrong with the way it is written, if anything.
    pub fn flaw(&self) -> Option<String> {
        let rules = [
            self.one_of.is_some(),
            self.pattern.is_some(),
            self.kind != Kind::Text,
        ];
        Some(if rules.into_iter().filter(|&set| set).count() > 1 {
            "use only one of `one_of`, `pattern` and `type`".into()
        } else if self.kind != Kind::Integer && self.min.or(self.max).is_some() {
            "`min` and `max` need type = \"integer\"".into()
        } else if self.dash && (self.kind != Kind::Text || self.one_of.is_some()) {
            "`dash` is for text, with or without a `pattern`".into()
        } else if self.one_of.as_ref().is_some_and(Vec::is_empty) || self.range().is_empty() {
            "no value would do".into()
        } else if let Some(pattern) = &self.pattern
            && let Err(error) = whole(pattern)
        {
            format!("{} is not a regular expression: {error}", quoted(pattern))
        } else if self.default().is_some_and(|default| !self.allows(default)) {
            format!("its default is not {}", self.takes())
        } else {
            return None;
        })
    }

    pub fn default(&self) -> Option<&str> {
        self.default.as_ref().map(|default| default.0.as_str())
    }

    /// Whether the box's owner wrote every value that it can have.
    pub fn is_closed(&self) -> bool {
        self.one_of.is_some()
    }

    /// Negative numbers must be asked for, since they look like options.
    fn range(&self) -> std::ops::RangeInclusive<i64> {
        self.min.unwrap_or(0)..=self.max.unwrap_or(i64::MAX)
    }

    pub(crate) fn allows(&self, value: &str) -> bool {
        let matches =
            |pattern: &String| whole(pattern).is_ok_and(|pattern| pattern.is_match(value));
        match (&self.one_of, self.kind) {
            (Some(values), _) => values.iter().any(|allowed| allowed.0 == value),
            // Only as it is usually written, since a program may read 010 as eight.
            (_, Kind::Integer) => value.parse().is_ok_and(|number: i64| {
                self.range().contains(&number) && number.to_string() == value
            }),
            (_, Kind::Boolean) => matches!(value, "true" | "false"),
            (_, Kind::Text) => {
                (self.dash || !value.starts_with('-'))
                    && !value.contains('\0')
                    && self.pattern.as_ref().is_none_or(matches)
            }
        }
    }

    /// The values that it takes, in words.
    pub fn takes(&self) -> String {
        let words = match (&self.one_of, &self.pattern, self.kind, self.max) {
            (Some(values), ..) => format!("one of {}", listed(values.iter().map(|value| &value.0))),
            (_, Some(pattern), ..) if self.dash => format!("text that matches {pattern}"),
            (.., Kind::Text, _) if self.dash => "any text".into(),
            (_, Some(pattern), ..) => {
                format!("text that matches {pattern} and does not start with -")
            }
            (.., Kind::Integer, Some(max)) => {
                format!("a whole number from {} to {max}", self.range().start())
            }
            (.., Kind::Integer, None) => format!("a whole number from {}", self.range().start()),
            (.., Kind::Boolean, _) => "true or false".into(),
            (.., Kind::Text, _) => "text that does not start with -".into(),
        };
        clipped(&words, 300).into_owned()
    }
}
