//! Who exists, and what each may do.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use roost_proto::{Incarnation, Invalid, LoginName, Name, SecretHash, needs::Component};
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

/// A login's name, and the hash of its password.
pub type Credentials = (LoginName, SecretHash);

/// A login to be added.
#[derive(Clone, Debug)]
pub struct NewLogin {
    pub name: LoginName,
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
    pub logins: BTreeMap<LoginName, Login>,
    /// Each name that a login has had, with the one that it has now.
    pub former_names: BTreeSet<(LoginName, LoginName)>,
}

impl Directory {
    /// Ends the name of an imported login whose own name was taken. Its clients leave it out.
    pub const IMPORT_SUFFIX: &str = "@mosquitto";

    pub fn new(rules: Rules, logins: BTreeMap<LoginName, Login>) -> Self {
        Self {
            rules,
            logins,
            former_names: BTreeSet::new(),
        }
    }
    /// Reads the list of another broker's logins, which has a line `name = { role = "…" }` for each.
    /// The fleet service's login is always among them.
    pub fn from_list(rules: Rules, list: &str) -> Result<Self, Invalid> {
        let listed: BTreeMap<String, Login> =
            toml::from_str(list).map_err(|error| Invalid(error.to_string()))?;
        let mut logins = BTreeMap::from([(
            Name::fleet().into(),
            Login::of_role(Component::Fleet.role()),
        )]);
        for (key, login) in listed
            .into_iter()
            .filter(|(key, login)| key != "fleet" || !login.role.is_fleet())
        {
            // The other broker does not fold names, so folding here would grant to a login that does not exist.
            let name =
                Name::exact(&key).ok_or(Invalid(format!("{key:?} is not a name in lower case")))?;
            let name = LoginName::from(name);
            Self::check_new(&rules, &name, &login.role)?;
            logins.insert(name, login);
        }
        Ok(Self::new(rules, logins))
    }

    /// Whether a login with this name and role may exist.
    pub fn check_new(rules: &Rules, name: &LoginName, role: &Name) -> Result<(), Invalid> {
        name.check_unreserved()?;
        if *role == Component::Fleet.role() {
            return Err(Invalid(
                "the role `fleet` is for the fleet service alone".into(),
            ));
        }
        if rules.role(role)?.needs_plain_name() && name.as_name().is_none() {
            return Err(Invalid(format!(
                "a login of the role `{role}` stands in Roost's topics, so its name must be 1 to 63 of a-z, 0-9, _ and -"
            )));
        }
        Ok(())
    }

    /// Whether clients without a login may have this role.
    pub fn check_anonymous(rules: &Rules, role: &Name) -> Result<(), Invalid> {
        match rules.role(role)?.grant_into_roost(&LoginName::anonymous()) {
            Some(grant) => Err(Invalid(format!(
                "clients without a login cannot have the role `{role}`: its grant {grant} reaches into roost/"
            ))),
            None => Ok(()),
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

    pub fn login(&self, name: &str) -> Option<&Login> {
        self.logins.get(name)
    }

    /// The login that a person means: the one of just this name, or else the one in lower case.
    pub fn resolve(&self, typed: &LoginName) -> LoginName {
        if self.logins.contains_key(typed) {
            typed.clone()
        } else {
            typed.folded()
        }
    }

    pub fn hash_of(&self, name: &str) -> Option<&SecretHash> {
        self.login(name)?.hash.as_ref()
    }

    /// The logins that a client may mean by this name. Its password tells which.
    pub fn candidates(&self, typed: &str) -> Vec<Credentials> {
        let Ok(name) = typed.parse::<LoginName>() else {
            return Vec::new();
        };
        let folded = name.folded();
        let imported = format!("{name}{}", Self::IMPORT_SUFFIX);
        let mut names = vec![&*name, &*folded, &*imported];
        names.dedup();
        let holders = names.into_iter().filter_map(|name| self.credentials(name));
        holders.chain(self.former_holders(typed)).collect()
    }

    /// Those of the candidates that have been renamed.
    pub fn former_holders(&self, typed: &str) -> Vec<Credentials> {
        let Ok(typed) = typed.parse::<LoginName>() else {
            return Vec::new();
        };
        let folded = typed.folded();
        let renamed = self.renamed_from(&folded);
        renamed.filter_map(|name| self.credentials(name)).collect()
    }

    fn credentials(&self, name: &str) -> Option<Credentials> {
        let (name, login) = self.logins.get_key_value(name)?;
        Some((name.clone(), login.hash.clone()?))
    }

    /// The present names of the logins that have had this one.
    pub fn renamed_from(&self, former: &LoginName) -> impl Iterator<Item = &LoginName> {
        // No login's name sorts below this.
        let first = (former.clone(), "!".parse().expect("a login's name"));
        let later = self.former_names.range(first..);
        later
            .take_while(move |(name, _)| name == former)
            .map(|(_, present)| present)
    }
}
