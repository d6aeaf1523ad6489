//! `[files]`: the paths that may be read and written. No I/O.

use std::path::{Component, Path};

use glob::{MatchOptions, Pattern};
use serde::{
    Deserialize, Deserializer,
    de::{self, value::MapAccessDeserializer},
};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Files {
    pub(crate) read: Grants,
    pub(crate) write: Grants,
}

impl Files {
    pub(super) fn add(&mut self, more: Self) {
        self.read.0.extend(more.read.0);
        self.write.0.extend(more.write.0);
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct Grants(Vec<Grant>);

impl Grants {
    /// The first that lists a path, which must have no link and no `..` in it.
    pub(crate) fn find(&self, path: &Path) -> Option<&Grant> {
        let options = MatchOptions {
            require_literal_separator: true,
            ..MatchOptions::new()
        };
        let is_plain = path.components().all(|part| part != Component::ParentDir);
        self.0
            .iter()
            .find(|grant| is_plain && grant.pattern.matches_path_with(path, options))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pattern: Pattern,
    /// By default the agent's.
    pub(crate) user: Option<String>,
    pub(crate) mode: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    path: String,
    user: Option<String>,
    mode: Option<Octal>,
}

/// A number would be read as decimal, so only text is taken.
struct Octal(u32);

impl<'de> Deserialize<'de> for Octal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mode = match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => u32::from_str_radix(&text, 8).ok(),
            _ => None,
        };
        let mode = mode.filter(|&mode| mode <= 0o777);
        mode.map(Self).ok_or(de::Error::custom(
            "`mode` is octal text in quotes, from 0000 to 0777",
        ))
    }
}

impl Written {
    fn into_grant(self) -> Result<Grant, String> {
        let Self { path, user, mode } = self;
        let shown = roost_text::quoted(&path);
        let levels = path
            .strip_prefix('/')
            .ok_or(format!("the path {shown} must start with /"))?;
        if levels
            .split('/')
            .any(|level| matches!(level, "" | "." | ".."))
        {
            return Err(format!(
                "the path {shown} must name files, with no empty level, `.` or `..`; /dir/* is all in a directory"
            ));
        }
        Ok(Grant {
            pattern: Pattern::new(&path)
                .map_err(|error| format!("the path {shown} is no pattern: {}", error.msg))?,
            user,
            mode: mode.map(|Octal(mode)| mode),
        })
    }
}

impl<'de> Deserialize<'de> for Grant {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;
        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Written;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a path, or a table with `path`, `user` and `mode`")
            }

            fn visit_str<E>(self, path: &str) -> Result<Written, E> {
                Ok(Written {
                    path: path.into(),
                    ..Written::default()
                })
            }

            fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<Written, A::Error> {
                Written::deserialize(MapAccessDeserializer::new(table))
            }
        }
        deserializer
            .deserialize_any(Visitor)?
            .into_grant()
            .map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Files, String> {
        roost_host::settings::parse(text).map_err(|error| error.to_string())
    }

    #[test]
    fn one_star_stays_in_its_level_and_two_go_below_and_the_first_entry_counts() {
        let files =
            parse("write = ['/a/*.pem', { path = '/a/**', user = 'www', mode = '0640' }, '/b']")
                .unwrap();
        let user = |path: &str| Some(files.write.find(path.as_ref())?.user.as_deref());
        assert_eq!(["/a/x.pem", "/a/.pem", "/b"].map(user), [Some(None); 3]);
        assert_eq!(["/a/y/x.pem", "/a/x"].map(user), [Some(Some("www")); 2]);
        assert_eq!(
            ["/a", "/ab", "/b/c", "/a/../c", "a/x", "/A/x"].map(user),
            [None; 6]
        );
        assert!(files.read.find("/b".as_ref()).is_none());
    }

    #[test]
    fn an_entry_that_would_not_do_what_it_seems_to_is_refused() {
        for (entry, why) in [
            ("'var/log/*'", "must start with /"),
            ("'/var/log/'", "/dir/*"),
            ("'/a/../b'", "`..`"),
            ("'/a/**b'", "no pattern"),
            ("{ path = '/a', mode = 644 }", "octal text"),
            ("{ path = '/a', mode = '4755' }", "octal text"),
            ("{ path = '/a', usr = 'x' }", "`usr`"),
        ] {
            let error = parse(&format!("write = [{entry}]")).unwrap_err();
            assert!(error.contains(why), "{error}");
        }
    }
}
