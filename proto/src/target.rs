//! The boxes that a command is for, as people type them.

use roost_text::quoted;

use crate::{Invalid, Name};

/// Any number of names is fine. Each glob or tag costs a pass over the whole fleet.
const MAX_SEARCHES: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Term {
    Name(Name),
    /// `*` is any run of characters, and `?` any one.
    Glob(String),
    Tag(Name),
}

impl Term {
    /// Reads a comma-separated list of names, globs and `@tag`s.
    pub fn list(target: &str) -> Result<Vec<Self>, Invalid> {
        let term = |typed: &str| match typed.strip_prefix('@') {
            Some(tag) => tag.parse().map(Self::Tag),
            None if !typed.contains(['*', '?']) => typed.parse().map(Self::Name),
            None => match typed.replace(['*', '?'], "x").parse::<Name>() {
                Ok(_) => Ok(Self::Glob(typed.to_ascii_lowercase())),
                Err(_) => Err(Invalid(format!(
                    "{} is not a glob: use the characters of a name, * and ?",
                    quoted(typed)
                ))),
            },
        };
        let terms: Vec<_> = target
            .split(',')
            .map(str::trim)
            .map(term)
            .collect::<Result<_, _>>()?;
        match terms
            .iter()
            .filter(|term| !matches!(term, Self::Name(_)))
            .count()
        {
            ..=MAX_SEARCHES => Ok(terms),
            _ => Err(Invalid(format!(
                "a target has at most {MAX_SEARCHES} globs and tags"
            ))),
        }
    }
}
