//! What a target such as `pi1,web-*,@garage` stands for.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use roost_host::report::Hinted;
use roost_proto::{Name, Term};
use roost_text::closest;

use super::{member::Member, roster::Roster};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Among {
    AllBoxes,
    /// Those that take commands.
    Agents,
}

impl Among {
    fn includes(self, member: &Member) -> bool {
        self == Self::AllBoxes || member.takes_commands()
    }

    fn of(self, roster: &Roster) -> impl Iterator<Item = (&Name, &Member)> {
        roster
            .iter()
            .filter(move |(_, member)| self.includes(member))
    }
}

/// Every term must find a box: a typo is never a silent no-op.
pub(crate) fn resolve<'a>(
    roster: &'a Roster,
    target: &str,
    among: Among,
) -> Result<BTreeMap<Name, &'a Member>> {
    let mut chosen = BTreeMap::new();
    let mut left_out = BTreeMap::new();
    for term in Term::list(target)? {
        let found = find(roster, &term, among);
        if found.is_empty() {
            return Err(explain_miss(roster, &term, among));
        }
        match term {
            Term::Not(_) => left_out.extend(found),
            _ => chosen.extend(found),
        }
    }
    chosen.retain(|name, _| !left_out.contains_key(name));
    ensure!(
        !chosen.is_empty(),
        "the target leaves out every box that it names"
    );
    Ok(chosen)
}

fn find<'a>(roster: &'a Roster, term: &Term, among: Among) -> Vec<(Name, &'a Member)> {
    let owned = |(name, member): (&Name, &'a Member)| (name.clone(), member);
    match term {
        Term::Not(term) => find(roster, term, Among::AllBoxes),
        Term::Name(name) => {
            let member = roster.get(name).filter(|member| among.includes(member));
            Vec::from_iter(member.map(|member| (name.clone(), member)))
        }
        Term::Tag(tag) => among
            .of(roster)
            .filter(|(_, member)| member.record().tags.contains(tag))
            .map(owned)
            .collect(),
        Term::Glob(_) => {
            let matches = term.matcher();
            among
                .of(roster)
                .filter(|(name, _)| matches(name) == Some(true))
                .map(owned)
                .collect()
        }
    }
}

fn explain_miss(roster: &Roster, term: &Term, among: Among) -> anyhow::Error {
    let (error, suggestion) = match term {
        Term::Not(term) => return explain_miss(roster, term, Among::AllBoxes),
        Term::Name(name) => {
            let error = match roster.get(name) {
                Some(_) => anyhow!(
                    "`{name}` is a sensor, and takes no commands: its role may not subscribe to roost/cmd/{{id}}/#"
                ),
                None => anyhow!("no such agent: `{name}`"),
            };
            (
                error,
                closest(name, among.of(roster).map(|(name, _)| &**name)).map(String::from),
            )
        }
        Term::Tag(tag) => {
            let tags = among
                .of(roster)
                .flat_map(|(_, member)| &member.record().tags)
                .map(|tag| &**tag);
            (
                anyhow!("no agent has the tag `{tag}`"),
                closest(tag, tags).map(|tag| format!("@{tag}")),
            )
        }
        Term::Glob(glob) => (anyhow!("no agent matches `{glob}`"), None),
    };
    match suggestion {
        Some(word) => error.hint(format!("did you mean `{word}`?")),
        None => error.hint("`ctl agents` lists the boxes"),
    }
}
