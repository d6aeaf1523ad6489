//! A topic filter with placeholders.

use roost_proto::{Invalid, filter};
use roost_text::quoted;
use serde::Deserialize;

/// The level that stands for the login's own name.
pub(crate) const ID: &str = "{id}";
/// The level that stands for the client id.
pub(crate) const CLIENT: &str = "{client}";
/// No topic has this level.
const NO_LEVEL: &str = "\0";

#[derive(Clone, Debug, PartialEq, Eq)]
enum Level {
    Text(Box<str>),
    Id,
    /// Until it is filled in, it counts as `+`: a client may choose any id.
    Client,
}

/// A brace that is meant as it stands is doubled.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Pattern {
    written: String,
    levels: Box<[Level]>,
}

/// A topic's level as a pattern spells it.
pub fn escaped(level: &str) -> String {
    level.replace('{', "{{").replace('}', "}}")
}

fn unescaped(level: &str) -> String {
    level.replace("{{", "{").replace("}}", "}")
}

/// A name that would be a wildcard, several levels or a way into the `$` topics matches nothing.
fn level_for(name: &str) -> &str {
    let is_plain = !name.starts_with('$') && !name.contains(['+', '#', '/']);
    if is_plain { name } else { NO_LEVEL }
}

impl TryFrom<String> for Pattern {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        let level = |written: &str| match written {
            ID => Some(Level::Id),
            CLIENT => Some(Level::Client),
            _ if escaped(&unescaped(written)) == written => {
                Some(Level::Text(unescaped(written).into()))
            }
            _ => None,
        };
        let why = if !filter::is_filter(&text) {
            "+ and # must each fill a whole level, and # must come last"
        } else if text.trim() != text || text.contains(char::is_control) {
            "it has a blank at one end, or a control character"
        } else if text.starts_with("$share/") {
            "grant the filter inside a shared subscription, without $share/<group>/"
        } else if let Some(levels) = text.split('/').map(level).collect() {
            return Ok(Self {
                written: text,
                levels,
            });
        } else {
            "the only placeholders are {id} and {client}, and each must fill a whole level; double a brace that is meant as it stands"
        };
        Err(Invalid(format!(
            "{} is not a topic filter: {why}",
            quoted(&text)
        )))
    }
}

impl Pattern {
    pub(crate) fn written(&self) -> &str {
        &self.written
    }

    pub(crate) fn levels<'a>(&'a self, id: &'a str) -> impl Iterator<Item = &'a str> {
        self.levels.iter().map(move |level| match level {
            Level::Text(text) => text,
            Level::Id => level_for(id),
            Level::Client => "+",
        })
    }

    pub(crate) fn filter(&self, id: &str) -> String {
        self.levels(id).collect::<Vec<_>>().join("/")
    }

    /// All that it can match, for one login or another.
    pub(crate) fn widest(&self) -> String {
        self.filter(ID).replace(ID, "+")
    }

    pub(crate) fn covers(&self, id: &str, filter: &str) -> bool {
        filter::levels_cover(self.levels(id), filter)
    }

    pub(crate) fn overlaps(&self, id: &str, filter: &str) -> bool {
        filter::levels_overlap(self.levels(id), filter)
    }

    pub(crate) fn names_client(&self) -> bool {
        self.levels.contains(&Level::Client)
    }

    pub(crate) fn fill_in_client(&mut self, client_id: &str) {
        for level in self
            .levels
            .iter_mut()
            .filter(|level| **level == Level::Client)
        {
            *level = Level::Text(level_for(client_id).into());
        }
    }
}
