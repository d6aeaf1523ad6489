//! Which logins an import adds or changes. No I/O.

use std::collections::BTreeMap;

use roost_acl::{Directory, Login};
use roost_proto::{Incarnation, LoginName, SecretHash};

use super::{
    conf::Security,
    passwords::Entry,
    report::{Report, counted},
    roles::{self, RoleBook},
};
use crate::mqtt::ImportedLogin;

/// A login of Mosquitto's, and what decides its rights there.
pub(super) struct Found {
    pub(super) entry: Entry,
    pub(super) security: Security,
}

/// What Roost has already.
pub(super) struct Known<'a> {
    pub(super) logins: BTreeMap<LoginName, Login>,
    /// The hashes that earlier imports have found.
    pub(super) imported: &'a BTreeMap<LoginName, SecretHash>,
}

/// Where a login of Mosquitto's goes.
enum Place {
    Name(LoginName),
    /// The owner has removed or renamed it here, and Mosquitto still has the same password for it.
    Removed,
    Taken,
}

impl Known<'_> {
    /// No login of Roost's own is ever changed, so one that has the name already gets a neighbour.
    fn place_for(&self, name: &LoginName, hash: &SecretHash) -> Place {
        let suffixed = format!("{name}{}", Directory::IMPORT_SUFFIX).parse().ok();
        let names = || [name].into_iter().chain(&suffixed);
        if let Some(name) = names().find(|name| self.is_imported(name)) {
            return Place::Name(name.clone());
        }
        if names().any(|name| self.imported.get(name) == Some(hash)) {
            return Place::Removed;
        }
        let free = names().find(|name| !name.is_roosts_own() && !self.logins.contains_key(*name));
        free.cloned().map_or(Place::Taken, Place::Name)
    }

    fn is_imported(&self, name: &LoginName) -> bool {
        let both = self.logins.get(name).zip(self.imported.get(name));
        both.is_some_and(|(login, hash)| login.incarnation == Some(Incarnation::of(hash)))
    }
}

pub(super) fn plan(
    found: Vec<Found>,
    known: &Known<'_>,
    roles: &mut RoleBook<'_>,
    report: &mut Report,
) -> Vec<ImportedLogin> {
    let mut first_lines = BTreeMap::new();
    let mut changed = Vec::new();
    for Found {
        entry: Entry {
            name: typed,
            hash,
            line,
        },
        security,
    } in found
    {
        let name = match known.place_for(&typed, &hash) {
            Place::Name(name) => name,
            Place::Removed => {
                report.leave_out(
                    &line,
                    format_args!("the login `{typed}`: it has been removed here"),
                );
                continue;
            }
            Place::Taken => {
                report.leave_out(
                    &line,
                    format_args!("the login `{typed}`: Roost has one of that name"),
                );
                continue;
            }
        };
        if let Some((first_line, first_rights)) = first_lines.get(&name) {
            let rights = security.describe_rights();
            report.leave_out(&line, format_args!("the login `{typed}` a second time, with {rights}: on every port it has the password of {first_line}, and {first_rights}"));
            continue;
        }
        first_lines.insert(name.clone(), (line, security.describe_rights()));
        if name != typed {
            report.did(format_args!("`{typed}` as `{name}`, since Roost uses that name itself. Its clients still log in as `{typed}`"));
        }
        let mut login = Login {
            role: roles.provide(Some(&typed), &security, report),
            incarnation: Some(Incarnation::of(&hash)),
            hash: Some(hash.clone()),
        };
        // What the owner has changed here since stays, unless Mosquitto's password has changed too.
        if let Some(old) = known.logins.get(&name) {
            let is_same_there = known.imported.get(&name) == Some(&hash);
            if is_same_there {
                login.hash.clone_from(&old.hash);
            }
            if !roles::is_imported(&old.role, &typed) {
                login.role = old.role.clone();
            }
            if is_same_there && login.role == old.role {
                continue;
            }
        }
        changed.push(ImportedLogin {
            name,
            login,
            found_hash: hash,
        });
    }
    let names = roost_text::listed(changed.iter().map(|it| &*it.name));
    let unchanged = first_lines.len() - changed.len();
    if !changed.is_empty() {
        report.did(format_args!(
            "{}, with the same passwords: {}",
            counted(changed.len(), "login"),
            roost_text::clipped(&names, 2_000)
        ));
    }
    if unchanged > 0 {
        report.did(format_args!(
            "nothing new for {} imported before",
            counted(unchanged, "login")
        ));
    }
    changed
}
