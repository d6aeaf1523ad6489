//! Changes to logins and rules, and making all that exists obey them at once.

use anyhow::{Result, anyhow, ensure};
use foldhash::{HashMap, HashSet};
use roost_acl::{Directory, Login, Operation, Role, Rules};
use roost_host::report::Hinted;
use roost_proto::{
    CommandId, Dropped, Encoding, Incarnation, Name, Request, SecretHash, Topic, filter, needs::Component,
    verbs::Denial,
};

use super::{
    Hub, SessionId,
    publish::Publication,
    queue::{Body, Waiting},
    session::Session,
};
use crate::{
    store::{Change, RowSummary},
    wire::{Code, Fault},
};

/// What the rules in force mean for a queued message.
#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Deliver,
    /// It stays, unsent, until its grant is back. A slip in the rules must not destroy a command.
    Withhold,
    Remove,
}

fn verdict(directory: &Directory, session: &Session, row: &RowSummary<'_>) -> Verdict {
    let Some(login) = directory.logins.get(&session.login) else { return Verdict::Remove };
    let readable = session.login.is_fleet()
        || session.role.allows(Operation::Subscribe, &session.login, row.topic)
        || directory.rules.role(&login.role).is_err();
    if !session.is_addressee_of(row.topic) {
        return if readable { Verdict::Deliver } else { Verdict::Remove };
    }
    if let Some(Topic::Command(route)) = Topic::parse(row.topic).filter(|_| row.packet_id == 0 && row.vouched)
    {
        if !directory.logins.contains_key(&route.sender) {
            return Verdict::Remove;
        }
        let role = directory.role_of(&route.sender);
        if !role.is_some_and(|role| role.allows(Operation::Publish, &route.sender, row.topic)) {
            return Verdict::Withhold;
        }
    }
    if readable { Verdict::Deliver } else { Verdict::Withhold }
}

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
        let mut login =
            Login { role: role.clone(), incarnation: Some(Incarnation::of(&hash)), hash: Some(hash) };
        let old = self.directory.borrow().logins.get(name).cloned();
        match old {
            None => {}
            Some(old) if old.is_unclaimed() && old.role == *role => {}
            Some(old) if old.role == *role && (replace || old.hash == login.hash) => {
                login.incarnation = old.incarnation;
                for id in self.session_ids(|it| it == name && old.hash != login.hash) {
                    self.disconnect(id, "the login has a new password");
                }
            }
            Some(old) => {
                return Err(anyhow!("the login `{name}` exists, with role `{}`", old.role).hint(format!(
                    "choose another name; `ctl user remove {name}` would free this one, and delete all that is queued for it"
                )));
            }
        }
        self.directory.send_modify(|directory| _ = directory.logins.insert(name.clone(), login.clone()));
        self.store.change(Change::Login(name.clone(), Some(login)));
        self.provide_session(name);
        Ok(())
    }

    /// The fleet service's login lives in memory only, with a new secret at each start.
    pub(crate) fn add_fleet_login(&mut self, hash: SecretHash) {
        let login = Login { hash: Some(hash), ..Login::of_role(Component::Fleet.role()) };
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

    /// Empty for a name that is no login.
    pub(super) fn incarnation_of(&self, login: &str) -> String {
        let directory = self.directory.borrow();
        let incarnation = directory.logins.get(login).and_then(|login| login.incarnation.as_deref());
        incarnation.unwrap_or_default().into()
    }

    pub(crate) fn list_denials(&self) -> Vec<Denial> {
        self.denials.list(self.clock.now())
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
            if session.connection.is_none() && !session.may_persist() {
                self.end_session(id);
            } else {
                self.pump(id);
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
        let is_removed = !self.directory.borrow().logins.contains_key(&session.login);
        let mut reason = is_removed.then(|| "the login has been removed".to_owned());
        if role.is_none() && !is_removed {
            session.role = Role::missing().into();
            return None;
        }
        let (login, role) = (session.login.clone(), role.unwrap_or_default());
        session.role = role.clone();
        session.is_guarded = !is_removed && (session.is_guarded || role.takes_commands());
        // The fleet service's session is the history's only source, so no edit of the rules may cut it off.
        if login.is_fleet() {
            return None;
        }
        let forbidden = |will: &Publication| !role.allows_publish(&login, &will.message.topic, will.retain);
        session.delayed_will.take_if(|will| forbidden(&will.1));
        if let Some(connection) = session.connection {
            self.connections[connection].will.take_if(|will| forbidden(&will.publication));
        }
        if session.key.is_some() && !session.may_persist() {
            reason.get_or_insert("the role may no longer keep a session".into());
        }
        let refused = |text: &bytestring::ByteString| {
            let (_, inner) = filter::split_shared(text)?;
            Some((text.clone(), role.refusal(Operation::Subscribe, &login, inner)?))
        };
        for (text, refusal) in session.subscriptions.keys().filter_map(refused).collect::<Vec<_>>() {
            self.unsubscribe(id, &text);
            reason.get_or_insert(refusal.cause);
        }
        reason.inspect(|reason| self.complain(format_args!("revoked for login {login}: {reason}")))
    }

    /// Removes or withholds what may no longer be delivered, and releases what may be again.
    fn enforce_on_queues(&mut self) -> Result<()> {
        let by_key: HashMap<_, _> =
            self.sessions.iter().filter_map(|(_, session)| Some((session.key?, session))).collect();
        let directory = self.directory.borrow();
        let (mut doomed, mut withheld) = (HashSet::default(), HashSet::default());
        let scanned = self.store.scan(|row| {
            match by_key.get(&row.session).map(|session| verdict(&directory, session, &row)) {
                Some(Verdict::Remove) => _ = doomed.insert(row.id),
                Some(Verdict::Withhold) => _ = withheld.insert(row.id),
                Some(Verdict::Deliver) | None => {}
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
            // A scan that failed has not seen all that must stay withheld.
            let held = self.sessions[id].queue.withhold(|row| withheld.contains(&row), scanned.is_ok());
            if held > 0 {
                tracing::warn!("withholding {held} commands for {login} until the rules allow them again");
            }
        }
        scanned
    }

    /// Takes each copy of a command that has never been sent out of its agent's queue.
    pub(crate) fn withdraw(&mut self, agent: &Name, sender: &Name, command: &CommandId) {
        for id in self.session_ids(|login| login == agent) {
            let withdrawn = self.sessions[id].queue.extract(|waiting| {
                let Body::Stored { row, is_command: true, .. } = waiting.body else { return false };
                let Ok(parcel) = self.store.read(row) else { return false };
                let Some(Topic::Command(route)) = Topic::parse(&parcel.message.topic) else { return false };
                let encoding = Encoding::of(parcel.message.content_type());
                route.sender == *sender
                    && Request::read(&route.action, encoding, &parcel.message.payload).id.as_ref()
                        == Some(command)
            });
            withdrawn.iter().for_each(|waiting| self.discard(id, waiting, Dropped::Withdrawn));
        }
    }

    /// The copies of commands that wait for an agent, and have never been sent.
    pub(crate) fn unsent_copies(&self, agent: &Name) -> Vec<String> {
        let sessions = self.session_ids(|login| login == agent);
        let rows =
            sessions.into_iter().flat_map(|id| self.sessions[id].queue.unsent().filter_map(Waiting::row));
        rows.map(|row| row.to_string()).collect()
    }
}
