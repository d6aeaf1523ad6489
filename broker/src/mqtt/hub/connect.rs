//! A CONNECT whose password has been proved.

use std::{net::SocketAddr, num::NonZeroU16};

use bytestring::ByteString;
use rmqtt_codec::v5;
use roost_acl::Role;
use roost_proto::{Name, SecretHash};

use super::{close, lifecycle, parts::Parts, route};
use crate::mqtt::{
    delivery::{Connection, Held, RECEIVE_MAXIMUM, TOPIC_ALIAS_MAXIMUM},
    gate,
    ids::{ConnectionId, SessionId},
    publication::Will,
    session::Session,
    shares::{Account, Resource},
    store::Commit,
    wire::{Code, Dialect, Fault},
};

pub(crate) struct Applicant {
    pub(crate) peer: SocketAddr,
    pub(crate) dialect: Dialect,
    pub(crate) login: (Name, SecretHash),
    pub(crate) connect: Box<v5::Connect>,
}

/// The session that a client has got.
struct Claim {
    session: SessionId,
    was_present: bool,
    /// What its CONNACK must wait for.
    commit: Option<Commit>,
}

pub(super) fn connect(parts: &mut Parts, applicant: Applicant) -> Result<ConnectionId, Fault> {
    let Applicant {
        peer,
        dialect,
        login,
        connect,
    } = applicant;
    let role = parts.gate.admit(&login)?;
    let (login, _) = login;
    let account = parts.account_of(&login, &role);
    gate::check_client_id(&connect.client_id)?;
    let will = connect
        .last_will
        .as_ref()
        .map(|will| read_will(parts, &account, &role, will))
        .transpose()?;
    let assigned_id = connect
        .client_id
        .is_empty()
        .then(|| ByteString::from(format!("auto-{}", roost_proto::random_id())));
    let client_id = assigned_id
        .clone()
        .unwrap_or_else(|| ByteString::from(&*connect.client_id));

    let old = parts.sessions.find(&login, &client_id);
    let may_persist = role.persistent || old.is_some_and(|old| parts.sessions[old].is_guarded());
    let is_expiry_cut = !may_persist && connect.session_expiry_interval_secs > 0;
    let expiry_s = if is_expiry_cut {
        0
    } else {
        connect.session_expiry_interval_secs
    };
    if is_expiry_cut {
        parts.complain(format_args!(
            "login {login} asked for a persistent session, which role {} may not have",
            role.name
        ));
    }
    make_way(parts, &account, old, expiry_s, will.as_ref())?;
    let claim = claim_session(parts, &account, client_id, connect.clean_start, expiry_s);

    let mut connection =
        Connection::new(&account, peer, dialect, &connect, will, parts.clock.now());
    connection.open(claim.session, claim.commit);
    let id = parts.connections.insert(connection);
    parts.sessions[claim.session].attach(id);
    tracing::debug!("login {login} connected from {peer}");

    let is_guarded = parts.sessions[claim.session].is_guarded();
    let greeting = is_guarded.then(|| parts.policy.greeting(&login)).flatten();
    let ack = v5::ConnectAck {
        session_present: claim.was_present,
        session_expiry_interval_secs: is_expiry_cut.then_some(expiry_s),
        receive_max: NonZeroU16::new(RECEIVE_MAXIMUM).expect("not 0"),
        max_packet_size: Some(parts.limits.packet_bytes),
        assigned_client_id: assigned_id,
        topic_alias_max: TOPIC_ALIAS_MAXIMUM,
        user_properties: greeting
            .into_iter()
            .map(|(key, value)| (key.into(), value.into()))
            .collect(),
        ..Default::default()
    };
    parts
        .connections
        .send_after(id, claim.commit, Held::Promise, |dialect, out| {
            dialect.accept(out, ack)
        });
    parts.connections[id].outbox_mut().fence();
    parts.sender().pump(claim.session);
    Ok(id)
}

fn read_will(
    parts: &mut Parts,
    account: &Account,
    role: &Role,
    will: &v5::LastWill,
) -> Result<Will, Fault> {
    let now = parts.clock.now();
    let will = Will::read(will, account.clone(), now)?;
    match parts
        .gate
        .authorize_publish(account.login(), role, will.publication(), now)
    {
        Ok(()) => Ok(will),
        Err(fault) => Err(Fault {
            reason: format!("the will is not allowed: {}", fault.reason).into(),
            ..fault
        }),
    }
}

/// Checks the login's shares, and ends the connection that has the session.
fn make_way(
    parts: &mut Parts,
    account: &Account,
    old: Option<SessionId>,
    expiry_s: u32,
    will: Option<&Will>,
) -> Result<(), Fault> {
    let old = old.map(|id| &parts.sessions[id]);
    let taken_over = old.and_then(Session::connection);
    let memory = Connection::memory_with(will);
    if taken_over.is_none() {
        account.check(Resource::Connections, 1)?;
    }
    // With its first, it can give up what it holds.
    let is_first = account.used(Resource::Connections) == 0;
    if !is_first && taken_over.is_none_or(|old| parts.connections[old].memory() < memory) {
        account.check(Resource::State, memory)?;
    }
    if expiry_s > 0 && !old.is_some_and(Session::is_stored) {
        account.check(Resource::Sessions, 1)?;
    }
    if let Some(connection) = taken_over {
        let fault = Fault::new(
            Code::TakenOver,
            "another client has connected with this client id",
        );
        close::close(parts, connection, Some(fault));
        route::publish_own(parts);
    }
    Ok(())
}

fn claim_session(
    parts: &mut Parts,
    account: &Account,
    client_id: ByteString,
    clean_start: bool,
    expiry_s: u32,
) -> Claim {
    let mut ended_by = None;
    if let Some(old) = parts.sessions.find(account.login(), &client_id) {
        if !clean_start && !parts.sessions[old].has_expired(parts.clock.now()) {
            let was_present = parts.sessions[old].resume(expiry_s, &mut parts.store);
            return Claim {
                session: old,
                was_present,
                commit: None,
            };
        }
        lifecycle::end(parts, old);
        route::publish_own(parts);
        ended_by = parts.store.barrier();
    }
    let key = (expiry_s > 0).then(|| parts.store.new_session_key());
    let session = lifecycle::start(parts, Session::new(account, client_id, key, expiry_s));
    let commit = parts.sessions[session]
        .until_saved(&mut parts.store)
        .or(ended_by);
    Claim {
        session,
        was_present: false,
        commit,
    }
}
