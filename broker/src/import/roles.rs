//! The imported logins' roles, in the rules file. No I/O.
//!
//! Each has a comment with a digest of its lines. A later import replaces it only while they still match that.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use roost_proto::{Digest, Name};
use toml_edit::{Array, DocumentMut, InlineTable, Item, Table, Value, value};

use super::{
    acl::{Access, Acl, Grant},
    conf::Security,
    report::{Report, counted},
};

/// The role of all logins where there is no ACL file, and the start of every other's name.
const STEM: &str = "mosquitto";

/// Whether it is one that an import gives this login.
pub(super) fn is_imported(role: &Name, user: &str) -> bool {
    &**role == STEM || *role == name_for(Some(user))
}

pub(super) struct RoleBook<'a> {
    document: DocumentMut,
    acls: &'a BTreeMap<PathBuf, Acl>,
    provided: BTreeSet<Name>,
}

impl<'a> RoleBook<'a> {
    pub(super) fn open(rules: &str, acls: &'a BTreeMap<PathBuf, Acl>) -> Result<Self> {
        rules.parse::<roost_acl::Rules>()?;
        let document: DocumentMut = rules.parse()?;
        document["roles"]
            .as_table()
            .context("its roles are not under [roles.NAME] headings")?;
        Ok(Self {
            document,
            acls,
            provided: BTreeSet::new(),
        })
    }

    /// The role for a login of Mosquitto's, or for its clients without one.
    pub(super) fn provide(
        &mut self,
        user: Option<&str>,
        security: &Security,
        report: &mut Report,
    ) -> Name {
        let (name, role) = match &security.acl_file {
            Some(file) => (name_for(user), role(&self.acls[file], user)),
            None if security.has_plugin => (name_for(user), role(&Acl::default(), user)),
            None => (Name::known(STEM), role(&Acl::open_to_all(), None)),
        };
        if self.provided.insert(name.clone()) {
            self.put(&name, role, report);
        }
        name
    }

    fn put(&mut self, name: &Name, mut role: Table, report: &mut Report) {
        let roles = &mut self.document["roles"];
        let new_heading = heading(&role);
        match roles.get(&**name) {
            None => role.decor_mut().set_prefix(format!("\n{new_heading}")),
            Some(Item::Table(old)) if prefix(old).ends_with(&heading(old)) => {
                role.decor_mut()
                    .set_prefix(prefix(old).replace(&heading(old), &new_heading));
                role.set_position(old.position());
            }
            Some(_) => {
                return report.warn(format_args!(
                    "the rights of role `{name}`: it has been edited here, and stays as it is"
                ));
            }
        }
        roles[&**name] = Item::Table(role);
    }

    pub(super) fn finish(self, file: &Path, report: &mut Report) -> String {
        if !self.provided.is_empty() {
            report.did(format_args!(
                "{} in {}, with the same rights, except under roost/ and Roost's discovery topics",
                counted(self.provided.len(), "role"),
                file.display()
            ));
        }
        self.document.to_string()
    }
}

fn prefix(role: &Table) -> &str {
    role.decor()
        .prefix()
        .and_then(|prefix| prefix.as_str())
        .unwrap_or_default()
}

fn heading(role: &Table) -> String {
    let Digest(digest) = Digest::of(&role.to_string());
    format!(
        "# From Mosquitto. Another import brings it up to date, unless it has been edited ({digest:.8}).\n"
    )
}

/// No two logins get the same.
fn name_for(user: Option<&str>) -> Name {
    let Some(user) = user else {
        return Name::known("mosquitto_anonymous");
    };
    Name::exact(&format!("{STEM}-{user}")).unwrap_or_else(|| {
        let plain = |c: char| {
            if c.is_ascii_alphanumeric() {
                c.to_ascii_lowercase()
            } else {
                '-'
            }
        };
        let plain: String = user.chars().map(plain).collect();
        let Digest(digest) = Digest::of(&user);
        Name::exact(&format!("{STEM}_{plain:.40}-{digest:.8}")).expect("made of a name's letters")
    })
}

fn role(acl: &Acl, user: Option<&str>) -> Table {
    let mut role = Table::new();
    for (key, access) in [
        ("publish", Access::Write),
        ("subscribe", Access::Read),
        ("retain", Access::Write),
    ] {
        role[key] = value(list(acl.grants(user, access)));
    }
    role["persistent"] = value(true);
    role["when_full"] = value("drop-oldest");
    role["when_refused"] = value("log");
    role["lenient"] = value(true);
    role
}

fn list(grants: Vec<Grant>) -> Array {
    let entry = |Grant { topic, except, .. }| match except.is_empty() {
        true => Value::from(topic),
        false => InlineTable::from_iter([
            ("topic", Value::from(topic)),
            ("except", Value::from_iter(except)),
        ])
        .into(),
    };
    let mut list = Array::from_iter(grants.into_iter().map(entry));
    if list.len() > 2 {
        for entry in list.iter_mut() {
            entry.decor_mut().set_prefix("\n  ");
        }
        list.set_trailing_comma(true);
        list.set_trailing("\n");
    }
    list
}
