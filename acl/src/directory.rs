//! Who exists, and what each may do.

use std::{collections::BTreeMap, sync::Arc};

use roost_proto::{Incarnation, Invalid, Name, SecretHash, needs::Component};
use serde::Deserialize;

use crate::{Role, Rules};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    pub role: Name,
    /// Missing where another broker keeps the password.
    #[serde(rename = "page_password_hash")]
    pub hash: Option<SecretHash>,
    /// Missing on another broker.
    #[serde(skip)]
    pub incarnation: Option<Incarnation>,
}

/// A login to be added.
#[derive(Clone, Debug)]
pub struct NewLogin {
    pub name: Name,
    pub role: Name,
    pub hash: SecretHash,
    /// An existing login of this role gets the new password, and keeps its session.
    pub replace: bool,
}

impl Login {
    /// One whose password is not known here.
    pub fn of_role(role: Name) -> Self {
        Self {
            role,
            hash: None,
            incarnation: None,
        }
    }

    /// Whether it only keeps a name and a queue for a box that has yet to join.
    pub fn is_unclaimed(&self) -> bool {
        self.hash == Some(SecretHash::unclaimed())
    }
}

/// The rules in force and the logins that they apply to.
#[derive(Clone, Debug)]
pub struct Directory {
    pub rules: Rules,
    pub logins: BTreeMap<Name, Login>,
}

impl Directory {
    /// Reads the list of another broker's logins, which has a line `name = { role = "…" }` for each.
    /// The fleet service's login is always among them.
    pub fn from_list(rules: Rules, list: &str) -> Result<Self, Invalid> {
        let listed: BTreeMap<String, Login> =
            toml::from_str(list).map_err(|error| Invalid(error.to_string()))?;
        let mut logins = BTreeMap::from([(Name::fleet(), Login::of_role(Component::Fleet.role()))]);
        for (key, login) in listed
            .into_iter()
            .filter(|(key, login)| key != "fleet" || !login.role.is_fleet())
        {
            // The other broker does not fold names, so folding here would grant to a login that does not exist.
            let name =
                Name::exact(&key).ok_or(Invalid(format!("{key:?} is not a name in lower case")))?;
            Self::check_new(&rules, &name, &login.role)?;
            logins.insert(name, login);
        }
        Ok(Self { rules, logins })
    }

    /// Whether a login with this name and role may exist.
    pub fn check_new(rules: &Rules, name: &Name, role: &Name) -> Result<(), Invalid> {
        name.check_unreserved()?;
        rules.role(role)?;
        match *role == Component::Fleet.role() {
            true => Err(Invalid(
                "the role `fleet` is for the fleet service alone".into(),
            )),
            false => Ok(()),
        }
    }

    /// Refuses rules that lack a role which logins hold. That is far more often a slip than a wish to lock them out.
    pub fn check_roles_are_kept(&self, rules: &Rules) -> Result<(), Invalid> {
        let Some(lost) = self
            .logins
            .values()
            .find(|login| rules.role(&login.role).is_err())
        else {
            return Ok(());
        };
        let holders: Vec<_> = self
            .logins
            .iter()
            .filter(|(_, login)| login.role == lost.role)
            .collect();
        let named = roost_text::listed(holders.iter().take(5).map(|(name, _)| &***name));
        let more = if holders.len() > 5 {
            format!(" and {} more", holders.len() - 5)
        } else {
            String::new()
        };
        Err(Invalid(format!(
            "the rules lack the role `{}`, which is held by {named}{more}",
            lost.role
        )))
    }

    /// `None` if the login does not exist, or its role no longer does.
    pub fn role_of(&self, login: &str) -> Option<&Arc<Role>> {
        self.rules.role(&self.logins.get(login)?.role).ok()
    }

    /// The login's name and password hash, from the name as a client typed it.
    pub fn credentials(&self, typed: &str) -> Option<(Name, SecretHash)> {
        let (name, login) = self.logins.get_key_value(&typed.parse::<Name>().ok()?)?;
        Some((name.clone(), login.hash.clone()?))
    }
}
