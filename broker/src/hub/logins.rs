//! Changes to logins and rules, and making all that exists obey them at once.

use anyhow::{Result, anyhow, ensure};
use foldhash::{HashMap, HashSet};
use roost_acl::{Directory, Login, Operation, Rules};
use roost_host::report::Hinted;
use roost_proto::{CommandId, Dropped, Encoding, Name, Request, SecretHash, Topic, filter, needs::Component};

use super::{
    Hub, SessionId,
    publish::Publication,
    queue::{Body, Waiting},
};
use crate::{
    store::{Change, RowSummary},
    wire::{Code, Fault},
};

impl Hub {
    /// Adding the same login again is no error, so a request whose answer was lost can be repeated.
    /// With `replace`, an existing login of this role gets the new password and keeps its session.
    pub(crate) fn add_login(
        &mut self,
        name: &Name,
        role: &Name,
        hash: SecretHash,
        replace: bool,
    ) -> Result<()> {
        Directory::check_new(&self.directory.borrow().rules, name, role)?;
        let login = Login { role: role.clone(), hash: Some(hash.clone()) };
        let old = self.directory.borrow().logins.get(name).cloned();
        if let Some(old) = old.filter(|old| *old != login) {
            if !replace || old.role != *role {
                return Err(anyhow!("the login `{name}` exists, with role `{}`", old.role)
                    .hint(format!("choose another name, or first `ctl user remove {name}`")));
            }
            for id in self.session_ids(|login| login == name) {
                self.disconnect(id, "the login has a new password");
            }
        }
        self.directory.send_modify(|directory| _ = directory.logins.insert(name.clone(), login));
        self.store.change(Change::Login(name.clone(), Some((role.clone(), hash))));
        self.provide_session(name);
        Ok(())
    }

    /// The fleet service's login lives in memory only, with a new secret at each start.
    pub(crate) fn add_fleet_login(&mut self, hash: SecretHash) {
        let login = Login { role: Component::Fleet.role(), hash: Some(hash) };
        self.directory.send_modify(|directory| _ = directory.logins.insert(Name::fleet(), login));
    }

    pub(crate) fn remove_login(&mut self, name: &Name) -> Result<()> {
        name.check_unreserved()?;
        ensure!(
            self.directory.send_if_modified(|directory| directory.logins.remove(name).is_some()),
            "there is no login `{name}`"
        );
        self.store.change(Change::Login(name.clone(), None));
        self.deadlines.remove(name);
        self.enforce()
    }

    pub(crate) fn set_rules(&mut self, rules: Rules) -> Result<()> {
        self.directory.send_modify(|directory| directory.rules = rules);
        self.enforce()?;
        let logins: Vec<Name> = self.directory.borrow().logins.keys().cloned().collect();
        logins.iter().for_each(|login| self.provide_session(login));
        Ok(())
    }

    pub(super) fn session_ids(&self, of: impl Fn(&Name) -> bool) -> Vec<SessionId> {
        self.sessions.iter().filter(|(_, session)| of(&session.login)).map(|(id, _)| id).collect()
    }

    fn disconnect(&mut self, id: SessionId, reason: &str) {
        if let Some(connection) = self.sessions.get(id).and_then(|session| session.connection) {
            self.close(connection, Some(Fault::new(Code::NotAuthorized, reason.to_owned())));
        }
    }

    /// Ends whatever the present logins and rules do not allow.
    fn enforce(&mut self) -> Result<()> {
        // Messages that are still on their way to the disk must be judged too.
        _ = self.flush();
        let mut to_disconnect = Vec::new();
        for id in self.session_ids(|_| true) {
            to_disconnect.extend(self.enforce_on_session(id).map(|reason| (id, reason)));
        }
        let swept = self.enforce_on_queues();
        for (id, reason) in to_disconnect {
            self.disconnect(id, &reason);
        }
        for id in self.session_ids(|_| true) {
            let session = &self.sessions[id];
            if session.connection.is_none() && !session.role.persistent {
                self.end_session(id);
            }
        }
        let directory = self.directory.borrow();
        self.denials.retain(|login, operation, topic| {
            directory.role_of(login).is_some_and(|role| !role.allows(operation, login, topic))
        });
        swept
    }

    /// Applies the session's present role to its will and subscriptions. Gives the reason if its client must be told,
    /// which MQTT can only do by disconnecting it.
    fn enforce_on_session(&mut self, id: SessionId) -> Option<String> {
        let session = &mut self.sessions[id];
        let role = self.directory.borrow().role_of(&session.login).cloned();
        let mut reason = role.is_none().then(|| "the login or its role has been removed".to_owned());
        let (login, role) = (session.login.clone(), role.unwrap_or_default());
        session.role = role.clone();
        let forbidden =
            |will: &Publication| role.lacks_for_publish(&login, &will.message.topic, will.retain).is_some();
        session.delayed_will.take_if(|will| forbidden(&will.1));
        if let Some(connection) = session.connection {
            self.connections[connection].will.take_if(|will| forbidden(&will.publication));
        }
        if session.key.is_some() && !role.persistent {
            reason.get_or_insert("the role may no longer keep a session".into());
        }
        let allowed = |text: &str| {
            filter::split_shared(text)
                .is_some_and(|(_, inner)| role.allows(Operation::Subscribe, &login, inner))
        };
        for text in session.subscriptions.keys().filter(|text| !allowed(text)).cloned().collect::<Vec<_>>() {
            self.unsubscribe(id, &text);
            reason.get_or_insert_with(|| role.refusal(Operation::Subscribe, &login, &text).cause);
        }
        reason.inspect(|reason| self.complain(format_args!("revoked for login {login}: {reason}")))
    }

    /// Removes what a session may no longer read, and unsent commands that their sender may no longer send.
    fn enforce_on_queues(&mut self) -> Result<()> {
        let by_key: HashMap<_, _> =
            self.sessions.iter().filter_map(|(_, session)| Some((session.key?, session))).collect();
        let (directory, mut doomed) = (self.directory.borrow(), HashSet::default());
        let sender_may = |topic: &str| match Topic::parse(topic) {
            Some(Topic::Command(route)) => directory
                .role_of(&route.sender)
                .is_some_and(|role| role.allows(Operation::Publish, &route.sender, topic)),
            _ => true,
        };
        let scanned = self.store.scan(|RowSummary { id, session, packet_id, vouched, topic, .. }| {
            let Some(session) = by_key.get(&session) else { return };
            let unsent_command = packet_id == 0 && vouched && session.is_addressee_of(topic);
            if !session.role.allows(Operation::Subscribe, &session.login, topic)
                || (unsent_command && !sender_may(topic))
            {
                doomed.insert(id);
            }
        });
        drop(directory);
        for id in self.session_ids(|_| true) {
            let (login, role) = (self.sessions[id].login.clone(), self.sessions[id].role.clone());
            let readable = |topic: &str| role.allows(Operation::Subscribe, &login, topic);
            self.sessions[id].queue.retain_live(|parcel| readable(&parcel.message.topic));
            let revoked = |waiting: &Waiting| match &waiting.body {
                Body::Stored { row, .. } => doomed.contains(row),
                Body::Held(parcel) => !readable(&parcel.message.topic),
            };
            let dropped = self.drop_queued(id, Dropped::Revoked, revoked, |sent| {
                sent.row.is_some_and(|row| doomed.contains(&row))
            });
            if dropped > 0 {
                tracing::warn!(
                    "removed {dropped} queued messages of login {login}: their grant or their sender is gone"
                );
            }
        }
        scanned
    }

    /// Takes each copy of a command that has never been sent out of its agent's queue.
    pub(crate) fn withdraw(&mut self, agent: &Name, sender: &Name, command: &CommandId) {
        for id in self.session_ids(|login| login == agent) {
            let withdrawn = self.sessions[id].queue.extract(|waiting| {
                let Body::Stored { row, is_command: true, .. } = waiting.body else { return false };
                let Ok(parcel) = self.store.read(row, waiting.expires) else { return false };
                let Some(Topic::Command(route)) = Topic::parse(&parcel.message.topic) else { return false };
                let encoding = Encoding::of(parcel.message.content_type().as_deref());
                route.sender == *sender
                    && Request::read(&route.action, encoding, &parcel.message.payload).id.as_ref()
                        == Some(command)
            });
            withdrawn.iter().for_each(|waiting| self.discard(waiting, Dropped::Withdrawn));
        }
    }
}
