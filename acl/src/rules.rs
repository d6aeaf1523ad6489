//! A rules file, and what each role in it may do.

use std::{collections::BTreeMap, fmt, str::FromStr, sync::Arc};

use roost_proto::{Invalid, Name, Topic, topic};
use serde::Deserialize;

use crate::{Grant, pattern::ID};

/// The text of `acl/rules.toml`.
pub const SHIPPED: &str = include_str!("../rules.toml");

/// The lines that define a shipped role.
pub(crate) fn shipped_section(role: &str) -> Option<&'static str> {
    let start = SHIPPED.find(&format!("\n[roles.{role}]\n"))?;
    SHIPPED[start..].trim().split("\n\n").next()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rules {
    roles: BTreeMap<Name, Arc<Role>>,
    text: String,
}

impl FromStr for Rules {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct File {
            roles: BTreeMap<String, Role>,
        }
        let file: File = toml::from_str(text).map_err(|error| Invalid(error.to_string()))?;
        let mut roles = BTreeMap::new();
        for (key, role) in file.roles {
            let name: Name = key.parse()?;
            if roles
                .insert(
                    name.clone(),
                    Arc::new(Role {
                        name: name.to_string(),
                        ..role
                    }),
                )
                .is_some()
            {
                return Err(Invalid(format!(
                    "the role `{name}` is defined twice: names ignore case"
                )));
            }
        }
        Ok(Self {
            roles,
            text: text.into(),
        })
    }
}

impl Rules {
    pub fn shipped() -> Self {
        SHIPPED.parse().expect("the shipped rules parse")
    }

    pub fn role(&self, name: &str) -> Result<&Arc<Role>, Invalid> {
        self.roles.get(name).ok_or_else(|| {
            let known = roost_text::listed(self.roles.keys().take(30).map(|name| &**name));
            let cure = shipped_section(name).map(|lines| {
                format!(". To get it, add these lines to the rules and reload:\n{lines}")
            });
            Invalid(format!(
                "the rules have no role `{name}`; they have {known}{}",
                cure.unwrap_or_default()
            ))
        })
    }

    pub fn roles(&self) -> impl Iterator<Item = &Role> {
        self.roles.values().map(|role| &**role)
    }

    /// The file as it was written.
    pub fn text(&self) -> &str {
        &self.text
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Publish,
    Subscribe,
    Retain,
}

impl Operation {
    pub const ALL: [Self; 3] = [Self::Publish, Self::Subscribe, Self::Retain];
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Publish => "publish",
            Self::Subscribe => "subscribe",
            Self::Retain => "retain",
        })
    }
}

impl FromStr for Operation {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let known = Self::ALL
            .into_iter()
            .find(|operation| operation.to_string() == text);
        known.ok_or(Invalid("use publish, subscribe or retain".into()))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WhenFull {
    #[default]
    Refuse,
    DropOldest,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WhenRefused {
    #[default]
    Disconnect,
    Log,
}

/// The default role is granted nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Role {
    #[serde(skip)]
    pub name: String,
    publish: Vec<Grant>,
    subscribe: Vec<Grant>,
    retain: Vec<Grant>,
    pub persistent: bool,
    pub when_full: WhenFull,
    pub when_refused: WhenRefused,
    /// As in Mosquitto: a filter may be wider than any grant, and a will that is not allowed is only dropped.
    pub lenient: bool,
}

/// How much a subscriber gets of what its filter matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Whole,
    /// Each message must be judged by its topic.
    Partial,
    Refused,
}

impl Role {
    /// Stands for a role that the rules lack. Its sessions wait for it, and hold up nobody meanwhile.
    pub fn missing() -> Self {
        Self {
            persistent: true,
            when_full: WhenFull::DropOldest,
            ..Self::default()
        }
    }
    /// With `{client}` filled in.
    pub fn for_client(self: &Arc<Self>, client_id: &str) -> Arc<Self> {
        if !self.names_client() {
            return self.clone();
        }
        let mut role = Self::clone(self);
        for grant in role
            .publish
            .iter_mut()
            .chain(&mut role.subscribe)
            .chain(&mut role.retain)
        {
            grant.topic.fill_in_client(client_id);
        }
        role.into()
    }

    pub(crate) fn names_client(&self) -> bool {
        self.all_grants().any(|grant| grant.topic.names_client())
    }

    pub(crate) fn all_grants(&self) -> impl Iterator<Item = &Grant> {
        Operation::ALL
            .into_iter()
            .flat_map(|operation| self.grants(operation))
    }

    pub fn grants(&self, operation: Operation) -> &[Grant] {
        match operation {
            Operation::Publish => &self.publish,
            Operation::Subscribe => &self.subscribe,
            Operation::Retain => &self.retain,
        }
    }

    /// The first grant that allows a topic, or some of a filter. One that holds all of it comes before the others.
    pub fn grant_for(&self, operation: Operation, id: &str, topic: &str) -> Option<&Grant> {
        let grants = || self.grants(operation).iter();
        let allows_part =
            |grant: &&Grant| grant.admits(id, topic) || (self.lenient && grant.reaches(id, topic));
        let whole = grants().find(|grant| grant.covers(id, topic));
        whole.or_else(|| grants().find(allows_part))
    }

    /// Whether one grant holds the whole of a topic or filter.
    #[inline]
    pub fn allows(&self, operation: Operation, id: &str, topic: &str) -> bool {
        self.grants(operation)
            .iter()
            .any(|grant| grant.covers(id, topic))
    }

    pub fn access_to(&self, id: &str, filter: &str) -> Access {
        match self.grant_for(Operation::Subscribe, id, filter) {
            Some(grant) if grant.covers(id, filter) => Access::Whole,
            Some(_) => Access::Partial,
            None => Access::Refused,
        }
    }

    /// Whether the login may send this request to the fleet service.
    pub fn allows_verb(&self, id: &str, verb: &'static str) -> bool {
        let verb = Name::known(verb);
        let request = Name::exact(id).map(|sender| Topic::Request { verb, sender });
        request.is_some_and(|request| self.allows(Operation::Publish, id, &request.to_string()))
    }

    /// A grant that gives the login something of Roost's own topics.
    pub fn grant_into_roost(&self, id: &str) -> Option<&Grant> {
        self.all_grants()
            .find(|grant| grant.reaches(id, topic::ROOST))
    }

    /// Whether its logins beat, take commands or ask the fleet service, and so must have a [`Name`].
    pub(crate) fn needs_plain_name(&self) -> bool {
        let speaks = |grant: &Grant| {
            [topic::HEARTBEATS, topic::REQUESTS]
                .iter()
                .any(|filter| grant.reaches(ID, filter))
        };
        self.takes_commands() || self.publish.iter().any(speaks)
    }

    /// Whether a grant spells out this box's name in one of Roost's topics.
    pub fn mentions(&self, name: &Name) -> bool {
        let mut patterns = self
            .all_grants()
            .flat_map(|grant| grant.except.iter().chain([&grant.topic]));
        patterns.any(|pattern| {
            pattern.overlaps(ID, topic::ROOST)
                && pattern.levels(ID).skip(2).any(|level| level == &**name)
        })
    }

    /// Whether its logins are agents: it has the grant `roost/cmd/{id}/#` itself, not just a wider one.
    pub fn takes_commands(&self) -> bool {
        // Two names, since a grant that spells out one of them is not a grant for `{id}`.
        let own =
            |grant: &Grant, id| grant.topic.filter(id) == topic::commands_for(&Name::known(id));
        self.subscribe
            .iter()
            .any(|grant| own(grant, "a") && own(grant, "b") && grant.except.is_empty())
    }
}

#[cfg(test)]
pub(crate) mod tests;
