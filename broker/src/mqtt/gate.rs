//! Who may connect, and what each login may do: the logins, the ACL, and the limits on what a client asks for.

mod admission;
mod denials;
pub(super) mod logins;
mod review;
mod verdict;

use std::{net::IpAddr, sync::Arc};

use anyhow::Result;
use roost_acl::{Directory, Operation, Role, Rules};
use roost_host::report::Hinted;
use roost_proto::LoginName;
use roost_store::clock::Now;
use tokio::sync::watch;

use self::denials::Denials;
pub(crate) use self::denials::{Attempt, Denial};
pub(super) use self::{
    admission::{Identity, check_client_id},
    review::{Forbidden, Review},
};
use super::{
    limits::Limits,
    publication::Publication,
    wire::{Code, Fault},
};

/// Fails if the rules lack a role that logins hold, or give too much to clients without one.
pub(crate) fn check_roles_are_kept(directory: &Directory, rules: &Rules) -> Result<()> {
    if let Some(anonymous) = directory.login(&LoginName::anonymous()) {
        check_anonymous(rules, &anonymous.role)?;
    }
    let kept = directory
        .check_roles_are_kept(rules)
        .map_err(anyhow::Error::from);
    kept.hint(
        "correct the role's name or put it back; to end a role for good, first remove its logins",
    )
}

pub(crate) fn check_anonymous(rules: &Rules, role: &roost_proto::Name) -> Result<()> {
    let checked = Directory::check_anonymous(rules, role).map_err(anyhow::Error::from);
    checked.hint("set `anonymous` to a role such as `device`")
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

    pub(super) fn role_of(&self, login: &LoginName) -> Option<Arc<Role>> {
        self.directory().role_of(login).cloned()
    }

    /// The login may have changed while its password was checked.
    pub(super) fn admit(&self, identity: &Identity) -> Result<Arc<Role>, Fault> {
        identity.check(&self.directory())?;
        // Not `NotAuthorized`, after which some clients never try again.
        self.role_of(&identity.login()).ok_or(Fault::new(
            Code::Unavailable,
            "the login's role is missing from the rules",
        ))
    }

    /// The quick form of [`Gate::authorize_publish`], which neither says why nor counts.
    #[inline]
    pub(super) fn allows_publish(
        &self,
        login: &LoginName,
        role: &Role,
        topic: &str,
        retain: bool,
    ) -> bool {
        self.limits.topic_excess(topic).is_none() && role.allows_publish(login, topic, retain)
    }

    /// The limits on topics, then the ACL.
    pub(super) fn authorize_publish(
        &mut self,
        login: &LoginName,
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
        login: &LoginName,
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

    /// `typed` is the name that a client has failed to log in with.
    pub(super) fn note_failed_login(
        &mut self,
        typed: Option<&str>,
        address: IpAddr,
        client_id: &str,
        now: &Now,
    ) {
        let directory = self.directory.borrow();
        let login = match typed {
            Some(typed) => directory
                .candidates(typed)
                .into_iter()
                .next()
                .map(|(login, _)| login),
            None => Some(LoginName::anonymous()),
        };
        let role = login.as_ref().and_then(|login| directory.login(login));
        let role = role.map(|login| login.role.to_string());
        self.denials
            .note_failed_login(login, role, address, client_id, now);
    }

    /// Its earlier failures have been cured.
    pub(super) fn note_login(&mut self, login: &LoginName, address: IpAddr, client_id: &str) {
        for login in [None, Some(LoginName::anonymous()), Some(login.clone())] {
            self.denials.forget_failed_login(login, address, client_id);
        }
    }

    /// Changes the logins or the rules. A change that fails must leave them as they were.
    pub(super) fn edit<T>(
        &mut self,
        change: impl FnOnce(&mut Directory) -> Result<T>,
    ) -> Result<T> {
        let mut outcome = None;
        self.directory
            .send_if_modified(|directory| outcome.insert(change(directory)).is_ok());
        outcome.expect("the change has run")
    }

    pub(super) fn forget_failed_logins(&mut self, of: &LoginName) {
        self.denials.retain(|attempt| {
            !matches!(attempt, Attempt::Connect { .. }) || attempt.login() != Some(of)
        });
    }

    /// Those that the logins and rules no longer cause.
    pub(super) fn forget_stale_denials(&mut self) {
        let directory = self.directory.borrow();
        self.denials.retain(|attempt| match attempt {
            Attempt::Topic {
                login,
                operation,
                topic,
            } => {
                let role = directory.role_of(login);
                role.is_some_and(|role| role.grant_for(*operation, login, topic).is_none())
            }
            Attempt::Connect { .. } => true,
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
