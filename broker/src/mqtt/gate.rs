//! Who may connect, and what each login may do: the logins, the ACL, and the limits on what a client asks for.

mod admission;
mod denials;
mod review;
mod verdict;

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use roost_acl::{Directory, Login, NewLogin, Operation, Role, Rules};
use roost_host::report::Hinted;
use roost_proto::{Incarnation, Name, SecretHash};
use roost_store::clock::Now;
use tokio::sync::watch;

pub(crate) use self::denials::Denial;
use self::denials::Denials;
pub(super) use self::{
    admission::check_client_id,
    review::{Forbidden, Review},
};
use super::{
    limits::Limits,
    publication::Publication,
    wire::{Code, Fault},
};

/// Fails if the rules lack a role that logins hold.
pub(crate) fn check_roles_are_kept(directory: &Directory, rules: &Rules) -> Result<()> {
    let kept = directory
        .check_roles_are_kept(rules)
        .map_err(anyhow::Error::from);
    kept.hint(
        "correct the role's name or put it back; to end a role for good, first remove its logins",
    )
}

pub(super) struct Added {
    pub(super) login: Login,
    /// Its clients know only an old password.
    pub(super) locks_out: bool,
}

pub(super) struct Gate {
    directory: watch::Sender<Directory>,
    denials: Denials,
    limits: Limits,
}

impl Gate {
    pub(super) fn new(directory: watch::Sender<Directory>, limits: Limits) -> Self {
        Self {
            directory,
            denials: Denials::default(),
            limits,
        }
    }

    pub(super) fn directory(&self) -> watch::Ref<'_, Directory> {
        self.directory.borrow()
    }

    pub(super) fn role_of(&self, login: &Name) -> Option<Arc<Role>> {
        self.directory().role_of(login).cloned()
    }

    /// The role of a login whose password has been proved. The login may have changed while that was checked.
    pub(super) fn admit(&self, proved: &(Name, SecretHash)) -> Result<Arc<Role>, Fault> {
        let (login, _) = proved;
        if self.directory().credentials(login).as_ref() != Some(proved) {
            return Err(Fault::new(Code::BadLogin, "the login has been removed"));
        }
        // Not `NotAuthorized`, after which some clients never try again.
        self.role_of(login).ok_or(Fault::new(
            Code::Unavailable,
            "the login's role is missing from the rules",
        ))
    }

    /// The quick form of [`Gate::authorize_publish`], which neither says why nor counts.
    #[inline]
    pub(super) fn allows_publish(
        &self,
        login: &Name,
        role: &Role,
        topic: &str,
        retain: bool,
    ) -> bool {
        self.limits.topic_excess(topic).is_none() && role.allows_publish(login, topic, retain)
    }

    /// The limits on topics, then the ACL.
    pub(super) fn authorize_publish(
        &mut self,
        login: &Name,
        role: &Role,
        publication: &Publication,
        now: &Now,
    ) -> Result<(), Fault> {
        let topic = &publication.message.topic;
        if let Some(excess) = self.limits.topic_excess(topic) {
            return Err(Fault::new(Code::BadTopic, excess));
        }
        let attempt = if publication.retain {
            Operation::Retain
        } else {
            Operation::Publish
        };
        self.denials.judge(login, role, attempt, topic, now)
    }

    /// The same for a filter, which may be a shared one.
    pub(super) fn authorize_subscribe(
        &mut self,
        login: &Name,
        role: &Role,
        filter: &str,
        now: &Now,
    ) -> Result<(), Fault> {
        if let Some(excess) = self.limits.topic_excess(filter) {
            return Err(Fault::new(Code::BadFilter, excess));
        }
        let inner = roost_proto::filter::split_shared(filter).map_or(filter, |(_, inner)| inner);
        self.denials
            .judge(login, role, Operation::Subscribe, inner, now)
    }

    /// Adding the same login again is no error, so a request whose answer was lost can be repeated.
    pub(super) fn add_login(&mut self, new: &NewLogin) -> Result<Added> {
        let NewLogin {
            name,
            role,
            hash,
            replace,
        } = new;
        Directory::check_new(&self.directory().rules, name, role)?;
        let mut login = Login {
            role: role.clone(),
            incarnation: Some(Incarnation::of(hash)),
            hash: Some(hash.clone()),
        };
        let mut locks_out = false;
        let old = self.directory().logins.get(name).cloned();
        match old {
            None => {}
            Some(old) if old.is_unclaimed() && old.role == *role => {}
            Some(old) if old.role == *role && (*replace || old.hash == login.hash) => {
                locks_out = old.hash != login.hash;
                login.incarnation = old.incarnation;
            }
            Some(old) => {
                let error = anyhow!("the login `{name}` exists, with role `{}`", old.role);
                return Err(error.hint(format!(
                    "choose another name; `ctl user remove {name}` would free this one, and delete all that is queued for it"
                )));
            }
        }
        self.extend_logins([(name.clone(), login.clone())]);
        Ok(Added { login, locks_out })
    }

    /// Without any check.
    pub(super) fn extend_logins(&mut self, logins: impl IntoIterator<Item = (Name, Login)>) {
        self.directory
            .send_modify(|directory| directory.logins.extend(logins));
    }

    pub(super) fn remove_login(&mut self, name: &Name) -> Result<()> {
        name.check_unreserved()?;
        let existed = self
            .directory
            .send_if_modified(|directory| directory.logins.remove(name).is_some());
        ensure!(existed, "there is no login `{name}`");
        self.forget_stale_denials();
        Ok(())
    }

    pub(super) fn set_rules(&mut self, rules: Rules) {
        self.directory
            .send_modify(|directory| directory.rules = rules);
        self.forget_stale_denials();
    }

    fn forget_stale_denials(&mut self) {
        let directory = self.directory.borrow();
        self.denials.retain(|login, operation, topic| {
            directory
                .role_of(login)
                .is_some_and(|role| !role.allows(operation, login, topic))
        });
    }

    /// The latest first.
    pub(super) fn denials(&self) -> Vec<Denial> {
        self.denials.list()
    }

    pub(super) fn denials_total(&self) -> u64 {
        self.denials.total()
    }
}
