//! What a target such as `pi1,web-*,@garage` stands for.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow};
use roost_host::report::Hinted;
use roost_proto::{Name, Term};
use roost_text::closest;
use wildmatch::WildMatch;

use crate::roster::Member;

/// The boxes among those that pass `eligible`, in order of name. Every term must find one: a typo is never a silent no-op.
pub(crate) fn resolve(
    members: &BTreeMap<Name, Member>,
    target: &str,
    eligible: impl Fn(&Member) -> bool,
) -> Result<BTreeSet<Name>> {
    let candidates = || members.iter().filter(|(_, member)| eligible(member));
    let mut chosen = BTreeSet::new();
    for term in Term::list(target)? {
        let (found, missing, suggestion): (Vec<_>, _, _);
        match &term {
            Term::Name(name) => {
                found =
                    members.get_key_value(name).filter(|(_, member)| eligible(member)).into_iter().collect();
                missing = if members.contains_key(name) {
                    format!(
                        "`{name}` is a sensor, and takes no commands: its role may not subscribe to roost/cmd/{{id}}/#"
                    )
                } else {
                    format!("no such agent: `{name}`")
                };
                suggestion = found
                    .is_empty()
                    .then(|| closest(name, candidates().map(|(name, _)| &**name)).map(String::from))
                    .flatten();
            }
            Term::Tag(tag) => {
                found = candidates().filter(|(_, member)| member.record.tags.contains(tag)).collect();
                missing = format!("no agent has the tag `{tag}`");
                let tags = candidates().flat_map(|(_, member)| &member.record.tags).map(|tag| &**tag);
                suggestion =
                    found.is_empty().then(|| closest(tag, tags).map(|tag| format!("@{tag}"))).flatten();
            }
            Term::Glob(glob) => {
                let pattern = WildMatch::new(glob);
                found = candidates().filter(|(name, _)| pattern.matches(name)).collect();
                (missing, suggestion) = (format!("no agent matches `{glob}`"), None);
            }
        }
        if found.is_empty() {
            return Err(anyhow!(missing)
                .hint(suggestion.map_or("`ctl agents` lists the boxes".into(), |word| {
                    format!("did you mean `{word}`?")
                })));
        }
        chosen.extend(found.into_iter().map(|(name, _)| name.clone()));
    }
    Ok(chosen)
}
