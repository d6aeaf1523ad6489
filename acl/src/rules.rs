//! A rules file, and what each role in it may do.

use std::{collections::BTreeMap, fmt, str::FromStr, sync::Arc};

use roost_proto::{Invalid, Name, Topic, topic};
use serde::Deserialize;

use crate::Grant;

/// The text of `acl/rules.toml`.
pub const SHIPPED: &str = include_str!("../rules.toml");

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
            Invalid(format!(
                "the rules have no role `{name}`; they have {known}"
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
    pub fn grants(&self, operation: Operation) -> &[Grant] {
        match operation {
            Operation::Publish => &self.publish,
            Operation::Subscribe => &self.subscribe,
            Operation::Retain => &self.retain,
        }
    }

    /// The first grant that holds the whole of a topic or filter.
    pub fn grant_for(&self, operation: Operation, id: &Name, topic: &str) -> Option<&Grant> {
        self.grants(operation)
            .iter()
            .find(|grant| grant.covers(id, topic))
    }

    pub fn allows(&self, operation: Operation, id: &Name, topic: &str) -> bool {
        self.grant_for(operation, id, topic).is_some()
    }

    /// Whether the login may send this request to the fleet service.
    pub fn allows_verb(&self, id: &Name, verb: &'static str) -> bool {
        self.allows(
            Operation::Publish,
            id,
            &Topic::Request {
                verb: Name::known(verb),
                sender: id.clone(),
            }
            .to_string(),
        )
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
