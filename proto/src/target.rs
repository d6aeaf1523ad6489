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
    /// Leaves these out, wherever it stands in the list.
    Not(Box<Term>),
}

impl Term {
    pub fn without_sign(&self) -> &Self {
        match self {
            Self::Not(term) => term,
            term => term,
        }
    }
    /// Reads a comma-separated list of names, globs and `@tag`s, each of which may have a `!` before it.
    pub fn list(target: &str) -> Result<Vec<Self>, Invalid> {
        let plain = |typed: &str| match typed.strip_prefix('@') {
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
        let term = |typed: &str| match typed.strip_prefix('!') {
            Some(left_out) => Ok(Self::Not(plain(left_out.trim_start())?.into())),
            None => plain(typed),
        };
        let terms: Vec<_> = target
            .split(',')
            .map(str::trim)
            .map(term)
            .collect::<Result<_, _>>()?;
        if terms.iter().all(|term| matches!(term, Self::Not(_))) {
            let all_but = quoted(&format!("*,{target}")).to_string();
            return Err(Invalid(format!(
                "the target only leaves boxes out; all others are {all_but}"
            )));
        }
        match terms
            .iter()
            .filter(|term| !matches!(term.without_sign(), Self::Name(_)))
            .count()
        {
            ..=MAX_SEARCHES => Ok(terms),
            _ => Err(Invalid(format!(
                "a target has at most {MAX_SEARCHES} globs and tags"
            ))),
        }
    }
}
