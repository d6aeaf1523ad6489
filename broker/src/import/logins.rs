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
pub(super) struct Known {
    pub(super) logins: BTreeMap<LoginName, Login>,
    /// The hashes that earlier imports have found.
    pub(super) imported: BTreeMap<LoginName, SecretHash>,
}

impl Known {
    /// No login of Roost's own is ever changed, so one that has the name already gets a neighbour.
    fn name_for(&self, name: &LoginName) -> Option<LoginName> {
        let is_free = |name: &LoginName| {
            let is_roosts = name.check_unreserved().is_err()
                || &**name == "admin"
                || self.logins.contains_key(name);
            !is_roosts || self.imported.contains_key(name)
        };
        let suffixed = format!("{name}{}", Directory::IMPORT_SUFFIX).parse().ok();
        let was_suffixed = suffixed
            .as_ref()
            .is_some_and(|it| self.imported.contains_key(it));
        if is_free(name) && !was_suffixed {
            Some(name.clone())
        } else {
            suffixed.filter(is_free)
        }
    }
}

pub(super) fn plan(
    found: Vec<Found>,
    known: &Known,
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
        let Some(name) = known.name_for(&typed) else {
            report.leave_out(
                &line,
                format_args!("the login `{typed}`: Roost has one of that name"),
            );
            continue;
        };
        if let Some(first) = first_lines.get(&name) {
            report.leave_out(&line, format_args!("the login `{typed}` a second time: it has the password of {first}, and the rights of its first listener"));
            continue;
        }
        first_lines.insert(name.clone(), line);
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
            if !roles::is_imported(&old.role) {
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
