//! One entry in a role's `publish`, `subscribe` or `retain` list.

use std::fmt;

use roost_proto::filter;
use serde::{Deserialize, Deserializer, de};

use crate::pattern::{ID, Pattern, escaped};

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

    /// Whether the filter lies inside its `topic`, and is not wholly left out.
    pub(crate) fn admits(&self, id: &str, filter: &str) -> bool {
        self.topic.covers(id, filter) && !self.leaves_out(id, filter)
    }

    /// Whether it grants some of what the filter matches.
    pub(crate) fn reaches(&self, id: &str, filter: &str) -> bool {
        filter::intersection(&self.topic.filter(id), filter)
            .is_some_and(|common| !self.leaves_out(id, &common))
    }

    fn leaves_out(&self, id: &str, filter: &str) -> bool {
        self.except.iter().any(|except| except.covers(id, filter))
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
                let grant = Grant::deserialize(de::value::MapAccessDeserializer::new(map))?;
                if grant.except.iter().any(Pattern::names_client) {
                    return Err(de::Error::custom(
                        "{client} cannot stand in `except`: a client chooses its own id",
                    ));
                }
                Ok(grant)
            }
        }
        deserializer.deserialize_any(Visitor)
    }
}

/// As it is written in a rules file.
impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A JSON string is also a TOML string, which Rust's `{:?}` is not.
        let quote = |pattern: &Pattern| serde_json::Value::from(pattern.written()).to_string();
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
pub(crate) fn narrowest_grant(id: &str, topic: &str) -> Option<Grant> {
    let spelt = |level: &str| {
        if level == id {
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
