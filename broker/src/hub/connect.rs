//! How a connection whose login has been checked begins.

use std::{net::SocketAddr, num::NonZeroU16};

use bytestring::ByteString;
use foldhash::HashMap;
use rmqtt_codec::v5;
use roost_proto::{Name, SecretHash, property};

use super::{
    ConnectionId, Hub, SessionId,
    outbox::{Held, Outbox},
    publish::Publication,
};
use crate::{
    deadline::Deadline,
    store::Commit,
    wire::{Code, Dialect, Fault, is_clean_text},
};

/// How many publishes a client may have unanswered. With a 50 ms fsync that is 20,000 a second.
pub(super) const RECEIVE_MAXIMUM: u16 = 1_024;
/// How many messages a client that states no Receive Maximum is sent before it acknowledges one.
const DEFAULT_WINDOW: u16 = 128;
pub(super) const TOPIC_ALIAS_MAXIMUM: u16 = 256;
const MAX_CLIENT_ID_BYTES: usize = 1_024;

pub(crate) struct Connection {
    pub(crate) outbox: Outbox,
    pub(super) dialect: Dialect,
    /// `None` once the connection is closing. It stays in the hub until its task has written the rest.
    pub(super) session: Option<SessionId>,
    pub(super) peer: SocketAddr,
    pub(super) window: usize,
    /// One and a half keep-alives; 0 for none.
    pub(super) patience_ms: i64,
    pub(super) last_heard: i64,
    pub(super) aliases: HashMap<u16, ByteString>,
    /// QoS 2 publishes of this connection that it has not released.
    pub(super) unreleased: usize,
    pub(super) will: Option<Box<Will>>,
    /// Whether its last read gave the store something to write.
    pub(super) feeds_store: bool,
    /// The commit that its CONNACK waits for.
    pub(super) accepted_by: Commit,
}

pub(super) struct Will {
    pub(super) publication: Publication,
    pub(super) delay_s: u32,
    /// Its expiry starts when it is published.
    pub(super) expiry_s: Option<u32>,
}

/// A CONNECT with the login that its password has proved.
pub(crate) struct Arrival {
    pub(crate) peer: SocketAddr,
    pub(crate) dialect: Dialect,
    pub(crate) login: (Name, SecretHash),
    pub(crate) connect: Box<v5::Connect>,
}

impl Hub {
    pub(crate) fn connect(
        &mut self,
        Arrival { peer, dialect, login, connect }: Arrival,
    ) -> Result<ConnectionId, Fault> {
        // The login may have changed while its password was being checked.
        if self.directory.borrow().credentials(&login.0).as_ref() != Some(&login) {
            return Err(Fault::new(Code::BadLogin, "the login has been removed"));
        }
        let (login, _) = login;
        let role = self.directory.borrow().role_of(&login).cloned();
        // Not `NotAuthorized`, after which some clients never try again.
        let role = role.ok_or(Fault::new(Code::Unavailable, "the login's role is missing from the rules"))?;
        if connect.client_id.len() > MAX_CLIENT_ID_BYTES || !is_clean_text(&connect.client_id) {
            return Err(Fault::new(
                Code::BadClientId,
                "the client id has control characters, or is longer than 1024 bytes",
            ));
        }
        let will = match &connect.last_will {
            None => None,
            Some(will) => {
                let publication = self.read_will(will)?;
                if let Err(fault) = self.authorize(&login, &role, &publication) {
                    return Err(Fault {
                        reason: format!("the will is not allowed: {}", fault.reason).into(),
                        ..fault
                    });
                }
                let (delay_s, expiry_s) =
                    (will.will_delay_interval_sec.unwrap_or(0), will.message_expiry_interval.map(Into::into));
                Some(Box::new(Will { publication, delay_s, expiry_s }))
            }
        };
        let assigned = connect
            .client_id
            .is_empty()
            .then(|| ByteString::from(format!("auto-{}", roost_proto::random_id())));
        let client_id = assigned.clone().unwrap_or_else(|| ByteString::from(&*connect.client_id));
        let old = self.by_client.get(&(login.clone(), client_id.clone()));
        let may_persist = role.persistent || old.is_some_and(|&old| self.sessions[old].is_guarded);
        let expiry_s = if may_persist { connect.session_expiry_interval_secs } else { 0 };
        if expiry_s != connect.session_expiry_interval_secs {
            self.complain(format_args!(
                "login {login} asked for a persistent session, which role {} may not have",
                role.name
            ));
        }
        let (session, present, commit) =
            self.claim_session(&login, client_id, connect.clean_start, expiry_s)?;

        let id = self.connections.insert(Connection {
            outbox: Outbox::default(),
            dialect,
            session: Some(session),
            peer,
            window: connect.receive_max.map_or(DEFAULT_WINDOW, NonZeroU16::get).min(RECEIVE_MAXIMUM).into(),
            patience_ms: 1_500 * i64::from(connect.keep_alive),
            last_heard: self.clock.now().uptime(),
            aliases: HashMap::default(),
            unreleased: 0,
            will,
            feeds_store: false,
            accepted_by: commit,
        });
        self.sessions[session].connection = Some(id);
        self.counts.connections += 1;
        self.count(&login, |usage| usage.connections += 1);
        tracing::debug!("login {login} connected from {peer}");
        let mut user_properties = Vec::new();
        if self.sessions[session].is_guarded {
            user_properties.push((property::LOGIN.into(), self.incarnation_of(&login).into()));
        }
        let ack = v5::ConnectAck {
            session_present: present,
            session_expiry_interval_secs: (expiry_s != connect.session_expiry_interval_secs)
                .then_some(expiry_s),
            receive_max: NonZeroU16::new(RECEIVE_MAXIMUM).expect("not 0"),
            max_packet_size: Some(self.limits.packet_bytes),
            assigned_client_id: assigned,
            topic_alias_max: TOPIC_ALIAS_MAXIMUM,
            user_properties,
            ..Default::default()
        };
        self.send_after(id, commit, Held::Promise, |dialect, out| dialect.accept(out, ack));
        self.connections[id].outbox.fence();
        self.pump(session);
        Ok(id)
    }

    /// Resumes or starts the session. Gives whether it was present, and the commit that the CONNACK must wait for.
    fn claim_session(
        &mut self,
        login: &Name,
        client_id: ByteString,
        clean: bool,
        expiry_s: u32,
    ) -> Result<(SessionId, bool, Commit), Fault> {
        let key = (login.clone(), client_id);
        let old = self.by_client.get(&key).map(|&id| &self.sessions[id]);
        let taken_over = old.and_then(|old| old.connection);
        self.check_room(
            login,
            taken_over.is_none(),
            expiry_s > 0 && old.is_none_or(|old| old.key.is_none()),
        )?;
        if let Some(connection) = taken_over {
            self.close(
                connection,
                Some(Fault::new(Code::TakenOver, "another client has connected with this client id")),
            );
            self.publish_own();
        }
        let mut commit = 0;
        if let Some(&old) = self.by_client.get(&key) {
            let session = &mut self.sessions[old];
            if !clean && !session.ends.has_passed(self.clock.now()) {
                let present = !std::mem::take(&mut session.unclaimed);
                // An agent that comes and goes changes nothing on disk.
                let unchanged = present && session.expiry_s == expiry_s && session.ends == Deadline::NEVER;
                (session.expiry_s, session.ends, session.delayed_will) = (expiry_s, Deadline::NEVER, None);
                if !unchanged {
                    self.save_session(old);
                }
                return Ok((old, present, 0));
            }
            self.end_session(old);
            self.publish_own();
            commit = self.store.barrier();
        }
        let stored = (expiry_s > 0).then(|| self.store.new_key());
        let id = self.start_session(login, key.1, stored);
        self.sessions[id].expiry_s = expiry_s;
        self.save_session(id);
        let commit = commit.max(self.sessions[id].saved_by);
        Ok((id, false, if commit > self.store.settled() { commit } else { 0 }))
    }

    fn check_room(
        &self,
        login: &Name,
        adds_connection: bool,
        adds_stored_session: bool,
    ) -> Result<(), Fault> {
        let (connections, sessions) =
            self.usage.get(login).map_or((0, 0), |usage| (usage.connections, usage.stored_sessions));
        let limits = &self.limits;
        let reached = [
            (
                adds_connection && !login.is_fleet(),
                self.counts.connections,
                limits.connections,
                "connections",
            ),
            (adds_connection, connections, limits.connections_per_login, "connections_per_login"),
            (adds_stored_session, sessions, limits.sessions_per_login, "sessions_per_login"),
        ];
        match reached.into_iter().find(|&(adds, has, limit, _)| adds && has >= limit) {
            Some((_, _, limit, key)) => Err(Fault::new(
                Code::QuotaExceeded,
                format!("the limit of {limit} is reached (limits.{key})"),
            )),
            None => Ok(()),
        }
    }

    pub(crate) fn is_open(&self, id: ConnectionId) -> bool {
        self.connections[id].session.is_some()
    }

    /// Whether to read on. Not from a client that does not read its acknowledgements, nor from one that outruns the disk.
    pub(crate) fn wants_input(&mut self, id: ConnectionId) -> bool {
        let connection = &mut self.connections[id];
        if connection.feeds_store && (self.store.is_backed_up() || self.postponed.is_full()) {
            connection.last_heard = self.clock.now().uptime();
            if !std::mem::replace(&mut connection.outbox.listed, true) {
                self.holding.push(id);
            }
            return false;
        }
        connection.outbox.len() < 2 * self.limits.packet_bytes as usize + (1 << 20)
    }
}
