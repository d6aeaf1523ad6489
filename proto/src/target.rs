//! The boxes that a command is for, as people type them.

use roost_text::quoted;
use wildmatch::WildMatch;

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
    /// Whether a name is among those that it stands for. `None` for a tag, which only the fleet service can tell.
    pub fn matcher(&self) -> impl Fn(&Name) -> Option<bool> {
        let pattern = match self.without_sign() {
            Self::Name(name) => Some(WildMatch::new(name)),
            Self::Glob(glob) => Some(WildMatch::new(glob)),
            Self::Tag(_) | Self::Not(_) => None,
        };
        move |name| Some(pattern.as_ref()?.matches(name))
    }

    /// False if no tags could make a target stand for this name.
    pub fn may_include(terms: &[Self], name: &Name) -> bool {
        let (left_out, chosen): (Vec<_>, Vec<_>) =
            terms.iter().partition(|term| matches!(term, Self::Not(_)));
        chosen
            .iter()
            .any(|term| term.matcher()(name) != Some(false))
            && left_out
                .iter()
                .all(|term| term.matcher()(name) != Some(true))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tag_lets_a_target_include_a_name_that_it_does_not_show() {
        let includes =
            |target| Term::may_include(&Term::list(target).unwrap(), &Name::known("nas"));
        assert_eq!(
            ["nas", "n*", "pi1,@home", "*,!@home"].map(includes),
            [true; 4]
        );
        assert_eq!(
            ["pi1", "pi*", "*,!nas", "@home,!n?s"].map(includes),
            [false; 4]
        );
    }
}
