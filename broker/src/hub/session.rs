//! Sessions: how they begin, end and come back from disk.

use std::sync::Arc;

use anyhow::Result;
use bytestring::ByteString;
use foldhash::HashMap;
use roost_acl::{Role, WhenFull};
use roost_proto::{Dropped, Name, topic};

use super::{
    ConnectionId, Hub, SessionId,
    publish::Publication,
    queue::{Body, InFlight, Queue, Stage, Waiting},
    subscribe::Subscription,
};
use crate::{
    deadline::Deadline,
    store::{Change, Commit, SessionKey, SessionRecord},
};

pub(super) struct Session {
    pub(super) login: Name,
    pub(super) client_id: ByteString,
    pub(super) role: Arc<Role>,
    pub(super) serial: u64,
    /// It holds commands, or their history. Whatever its role says, it is kept and drops nothing.
    pub(super) is_guarded: bool,
    /// `None` for a session that ends with its connection.
    pub(super) key: Option<SessionKey>,
    /// The commit that holds its last change.
    pub(super) saved_by: Commit,
    pub(super) expiry_s: u32,
    pub(super) ends: Deadline,
    /// Made for an agent that has not connected yet.
    pub(super) unclaimed: bool,
    pub(super) connection: Option<ConnectionId>,
    pub(super) subscriptions: HashMap<ByteString, Subscription>,
    pub(super) queue: Queue,
    /// QoS 2 packet ids that the client has not released, each with the commit that stores its message.
    pub(super) received: HashMap<u16, Commit>,
    pub(super) delayed_will: Option<Box<(Deadline, Publication)>>,
    /// Messages dropped from its full queue since that was last logged.
    pub(super) dropped: u64,
    /// The monotonic time before which further drops are only counted.
    pub(super) quiet_until: i64,
    /// Whether the hub has it on its list of stalled sessions.
    pub(super) stalled: bool,
    /// Its place among the targets of the message that is being routed, if it is one.
    pub(super) target: usize,
}

/// What one login has at present.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Usage {
    pub(super) connections: usize,
    pub(super) stored_sessions: usize,
}

impl Session {
    pub(super) fn may_persist(&self) -> bool {
        self.role.persistent || self.is_guarded
    }

    pub(super) fn when_full(&self) -> WhenFull {
        if self.is_guarded { WhenFull::Refuse } else { self.role.when_full }
    }

    /// The history must have every command, however late.
    pub(super) fn heeds_expiry(&self) -> bool {
        !self.login.is_fleet()
    }
    /// Whether the topic is a command for this session's login.
    pub(super) fn is_addressee_of(&self, topic: &str) -> bool {
        matches!(topic::addressee(topic), Some(agent) if agent == &*self.login)
    }
}

impl Hub {
    pub(super) fn start_session(
        &mut self,
        login: &Name,
        client_id: ByteString,
        key: Option<SessionKey>,
    ) -> SessionId {
        let role = self.directory.borrow().role_of(login).cloned().unwrap_or_default();
        self.counts.sessions_started += 1;
        let session = Session {
            login: login.clone(),
            client_id: client_id.clone(),
            is_guarded: login.is_fleet() || role.takes_commands(),
            role,
            serial: self.counts.sessions_started,
            key,
            saved_by: 0,
            expiry_s: 0,
            ends: Deadline::NEVER,
            unclaimed: false,
            connection: None,
            subscriptions: HashMap::default(),
            queue: Queue::default(),
            received: HashMap::default(),
            delayed_will: None,
            dropped: 0,
            quiet_until: 0,
            stalled: false,
            target: 0,
        };
        let id = self.sessions.insert(session);
        self.by_client.insert((login.clone(), client_id), id);
        self.count(login, |usage| usage.stored_sessions += usize::from(key.is_some()));
        id
    }

    pub(super) fn count(&mut self, login: &Name, change: impl FnOnce(&mut Usage)) {
        let usage = self.usage.entry(login.clone()).or_default();
        change(usage);
        if *usage == Usage::default() {
            self.usage.remove(login);
        }
    }

    /// Writes a change to a stored session. Its acknowledgements wait for `saved_by`.
    pub(super) fn save(&mut self, id: SessionId, change: impl FnOnce(SessionKey) -> Change) {
        if let Some(key) = self.sessions[id].key {
            self.store.change(change(key));
            self.sessions[id].saved_by = self.store.barrier();
        }
    }

    pub(super) fn save_session(&mut self, id: SessionId) {
        let Session { login, client_id, expiry_s, ends, unclaimed, .. } = &self.sessions[id];
        let (login, client_id, expiry_s, ends, unclaimed) =
            (login.clone(), client_id.clone(), *expiry_s, ends.stamp(), *unclaimed);
        self.save(id, |key| {
            Change::Session(SessionRecord { key, login, client_id, expiry_s, ends, unclaimed })
        });
    }

    /// Starts the time for which a session outlasts its connection.
    pub(super) fn start_expiry(&mut self, id: SessionId) {
        let session = &mut self.sessions[id];
        if session.expiry_s != u32::MAX {
            session.ends = Deadline::after(self.clock.now(), Some(session.expiry_s));
            self.save_session(id);
        }
    }

    /// Ends a session that has no connection.
    pub(super) fn end_session(&mut self, id: SessionId) {
        self.drop_queued(id, Dropped::Revoked, |_| true, |_| true);
        for (_, subscription) in std::mem::take(&mut self.sessions[id].subscriptions) {
            self.leave_audience(id, &subscription);
        }
        self.log_drops(id);
        self.save(id, Change::EndSession);
        let session = self.sessions.remove(id);
        self.count(&session.login, |usage| usage.stored_sessions -= usize::from(session.key.is_some()));
        self.own_publications.extend(session.delayed_will.map(|will| will.1));
        self.by_client.remove(&(session.login, session.client_id));
    }

    /// Ends a session for good. If it was an agent's own, an empty one takes its place.
    pub(super) fn expire_session(&mut self, id: SessionId) {
        let login = self.sessions[id].login.clone();
        self.end_session(id);
        self.provide_session(&login);
    }

    /// Makes sure that commands queue for an agent, even one that has never connected.
    pub(super) fn provide_session(&mut self, login: &Name) {
        if !self.directory.borrow().role_of(login).is_some_and(|role| role.takes_commands()) {
            return;
        }
        let client_id = ByteString::from(&**login);
        let id = self.by_client.get(&(login.clone(), client_id.clone())).copied().unwrap_or_else(|| {
            let key = self.store.new_key();
            let id = self.start_session(login, client_id, Some(key));
            (self.sessions[id].expiry_s, self.sessions[id].unclaimed) = (u32::MAX, true);
            self.save_session(id);
            id
        });
        let filter = ByteString::from(topic::commands_for(login));
        if self.sessions[id].key.is_some() && !self.sessions[id].subscriptions.contains_key(&filter) {
            self.subscribe(id, filter, Subscription::FOR_COMMANDS);
        }
    }

    pub(super) fn restore(&mut self) -> Result<()> {
        let stored = self.store.restore()?;
        self.directory.send_modify(|directory| directory.logins = stored.logins);
        let mut by_key = HashMap::default();
        for record in stored.sessions {
            let id = self.start_session(&record.login, record.client_id, Some(record.key));
            let session = &mut self.sessions[id];
            (session.expiry_s, session.ends, session.unclaimed) =
                (record.expiry_s, Deadline::from_stamp(record.ends), record.unclaimed);
            if record.ends.is_none() {
                self.start_expiry(id);
            }
            by_key.insert(record.key, id);
        }
        for (key, filter, options) in stored.subscriptions {
            by_key.get(&key).into_iter().for_each(|&id| self.join_audience(id, filter.clone(), options));
        }
        for (key, packet_id) in stored.received {
            by_key.get(&key).map(|&id| self.sessions[id].received.insert(packet_id, 0));
        }
        for (message, qos) in stored.retained {
            self.retained.set(&message.topic.clone(), Some((message, qos)));
        }
        let (mut bytes, mut in_doubt, mut untimed) = (0, 0, 0);
        self.store.scan(|row| {
            let Some(session) = by_key.get(&row.session).map(|&id| &mut self.sessions[id]) else { return };
            let (size, expires) = (row.size as u32, row.expires);
            bytes += u64::from(size);
            let is_command = session.is_addressee_of(row.topic);
            session.is_guarded |= is_command;
            if let Some(deadline) = expires.stamp().filter(|_| is_command) {
                in_doubt += usize::from(expires.is_in_doubt(self.clock.now()));
                untimed += usize::from(self.clock.now().has_lost_track_of(deadline));
            }
            if row.packet_id == 0 {
                session.queue.push(
                    Waiting { body: Body::Stored { row: row.id, size, is_command }, expires },
                    self.clock.now(),
                );
            } else {
                let stage = if row.released { Stage::PubComp } else { Stage::first(row.qos) };
                session.queue.restore_in_flight(InFlight {
                    packet_id: row.packet_id,
                    stage,
                    row: Some(row.id),
                    size,
                    expires,
                    resends: 0,
                });
            }
        })?;
        self.store.queued_bytes = bytes;
        if in_doubt > 0 {
            tracing::warn!(
                "{in_doubt} commands from before this boot wait until the clock tells how long the machine was off"
            );
        }
        if untimed > 0 {
            tracing::warn!(
                "{untimed} commands were queued before this machine ever knew the date; the time that it was off does not count against their deadlines"
            );
        }
        Ok(())
    }
}
