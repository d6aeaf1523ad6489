//! One entry in a role's `publish`, `subscribe` or `retain` list.

use roost_proto::Name;
use std::fmt;

use roost_proto::{Invalid, filter};
use roost_text::quoted;
use serde::{Deserialize, Deserializer, de};

/// The level that stands for the login's own name.
pub(crate) const ID: &str = "{id}";

/// A filter in which a level may be `{id}`. A brace that is meant as it stands is doubled.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Pattern {
    written: String,
    /// `None` stands for `{id}`.
    levels: Box<[Option<Box<str>>]>,
}

/// A topic's level as a pattern spells it.
pub(crate) fn escaped(level: &str) -> String {
    level.replace('{', "{{").replace('}', "}}")
}

fn unescaped(level: &str) -> String {
    level.replace("{{", "{").replace("}}", "}")
}

impl TryFrom<String> for Pattern {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        let why = if !filter::is_filter(&text) {
            "+ and # must each fill a whole level, and # must come last"
        } else if text
            .split('/')
            .any(|level| level != ID && escaped(&unescaped(level)) != level)
        {
            "the only placeholder is {id}, and it must fill a whole level; double a brace that is meant as it stands"
        } else if text.trim() != text || text.contains(char::is_control) {
            "it has a blank at one end, or a control character"
        } else if text.starts_with("$share/") {
            "grant the filter inside a shared subscription, without $share/<group>/"
        } else {
            let levels = text
                .split('/')
                .map(|level| (level != ID).then(|| unescaped(level).into()))
                .collect();
            return Ok(Self {
                written: text,
                levels,
            });
        };
        Err(Invalid(format!(
            "{} is not a topic filter: {why}",
            quoted(&text)
        )))
    }
}

impl Pattern {
    pub(crate) fn levels<'a>(&'a self, id: &'a str) -> impl Iterator<Item = &'a str> {
        self.levels
            .iter()
            .map(move |level| level.as_deref().unwrap_or(id))
    }

    pub(crate) fn filter(&self, id: &str) -> String {
        self.levels(id).collect::<Vec<_>>().join("/")
    }

    pub(crate) fn covers(&self, id: &str, filter: &str) -> bool {
        filter::levels_cover(self.levels(id), filter)
    }

    pub(crate) fn overlaps(&self, id: &str, filter: &str) -> bool {
        filter::levels_overlap(self.levels(id), filter)
    }
}

/// A filter, less the parts that are left out of it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct Grant {
    pub(crate) topic: Pattern,
    #[serde(default)]
    pub(crate) except: Vec<Pattern>,
}

impl Grant {
    /// Whether every topic that `filter` can match is granted to the login `id`.
    pub(crate) fn covers(&self, id: &str, filter: &str) -> bool {
        self.topic.covers(id, filter)
            && !self.except.iter().any(|except| except.overlaps(id, filter))
    }
}

/// Takes a plain filter or a table. An untagged enum would hide which key of the table was wrong.
impl<'de> Deserialize<'de> for Grant {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;
        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Grant;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(r#"a topic filter, or { topic = "…", except = ["…"] }"#)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Grant, E> {
                Ok(Grant {
                    topic: text.to_owned().try_into().map_err(E::custom)?,
                    except: Vec::new(),
                })
            }

            fn visit_map<M: de::MapAccess<'de>>(self, map: M) -> Result<Grant, M::Error> {
                Grant::deserialize(de::value::MapAccessDeserializer::new(map))
            }
        }
        deserializer.deserialize_any(Visitor)
    }
}

/// As it is written in a rules file.
impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A JSON string is also a TOML string, which Rust's `{:?}` is not.
        let quote = |pattern: &Pattern| serde_json::Value::from(&*pattern.written).to_string();
        if self.except.is_empty() {
            return f.write_str(&quote(&self.topic));
        }
        let except: Vec<_> = self.except.iter().map(quote).collect();
        write!(
            f,
            "{{ topic = {}, except = [{}] }}",
            quote(&self.topic),
            except.join(", ")
        )
    }
}

/// The narrowest grant that allows `topic` to the login, and its like to the role's other logins.
pub(crate) fn narrowest_grant(id: &Name, topic: &str) -> Option<Grant> {
    let spelt = |level: &str| {
        if level == &**id {
            ID.into()
        } else {
            escaped(level)
        }
    };
    let mut levels: Vec<String> = topic.split('/').map(spelt).collect();
    // A grant cannot have a blank at either end, since that is nearly always a slip.
    if topic.starts_with(char::is_whitespace) {
        *levels.first_mut()? = "+".into();
    }
    if topic.ends_with(char::is_whitespace) {
        *levels.last_mut()? = "+".into();
    }
    let grant = Grant {
        topic: levels.join("/").try_into().ok()?,
        except: Vec::new(),
    };
    grant.covers(id, topic).then_some(grant)
}
