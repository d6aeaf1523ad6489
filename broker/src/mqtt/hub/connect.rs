//! A CONNECT whose password has been proved, or that needs none.

use std::{net::SocketAddr, num::NonZeroU16};

use bytestring::ByteString;
use rmqtt_codec::v5;
use roost_acl::Role;
use roost_proto::LoginName;

use super::{close, lifecycle, parts::Parts, route};
use crate::mqtt::{
    delivery::{Connection, Held, RECEIVE_MAXIMUM, TOPIC_ALIAS_MAXIMUM},
    gate::{self, Identity},
    ids::{ConnectionId, SessionId},
    session::Session,
    shares::{Account, Resource},
    store::Commit,
    will::Will,
    wire::{Code, Dialect, Fault},
};

pub(crate) struct Applicant {
    pub(crate) peer: SocketAddr,
    pub(crate) dialect: Dialect,
    pub(crate) identity: Identity,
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
        identity,
        mut connect,
    } = applicant;
    let role = parts.gate.admit(&identity)?;
    let login = identity.login();
    check_name_is_present(parts, &login, connect.username.as_deref())?;
    let account = parts.account_of(&login, &role);
    gate::check_client_id(&connect.client_id)?;
    parts.gate.note_login(&login, peer.ip(), &connect.client_id);
    let capped_keep_alive = parts
        .limits
        .capped_keep_alive(connect.keep_alive)
        .filter(|_| dialect.v5);
    connect.keep_alive = capped_keep_alive.unwrap_or(connect.keep_alive);
    let assigned_id = connect
        .client_id
        .is_empty()
        .then(|| ByteString::from(format!("auto-{}", roost_proto::random_id())));
    let client_id = assigned_id
        .clone()
        .unwrap_or_else(|| ByteString::from(&*connect.client_id));

    let mut will = read_will(parts, &account, &role.for_client(&client_id), &connect)?;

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

    arm_will(parts, claim.session, will.as_mut(), connect.keep_alive);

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
        server_keepalive_sec: capped_keep_alive,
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

/// A client under a former name would use the topics of that name, so it is told the present one instead.
fn check_name_is_present(
    parts: &Parts,
    login: &LoginName,
    typed: Option<&str>,
) -> Result<(), Fault> {
    let directory = parts.gate.directory();
    let typed = typed.and_then(|typed| typed.parse::<LoginName>().ok());
    if !typed.is_some_and(|typed| {
        directory
            .former_names
            .contains(&(typed.folded(), login.clone()))
    }) {
        return Ok(());
    }
    let property = parts.policy.renaming_property();
    Err(Fault {
        detail: property.map(|key| Box::new((key, login.to_string()))),
        ..Fault::new(
            Code::BadLogin,
            format!("the login has been renamed to `{login}`"),
        )
    })
}

fn read_will(
    parts: &mut Parts,
    account: &Account,
    role: &Role,
    connect: &v5::Connect,
) -> Result<Option<Will>, Fault> {
    let Some(will) = &connect.last_will else {
        return Ok(None);
    };
    let now = parts.clock.now();
    let will = Will::read(will, account.clone(), now)?;
    match parts
        .gate
        .authorize_publish(account.login(), role, will.publication(), now)
    {
        Ok(()) => Ok(Some(will)),
        Err(fault) if role.lenient && fault.code == Code::NotAuthorized => Ok(None),
        Err(fault) => Err(Fault {
            reason: format!("the will is not allowed: {}", fault.reason).into(),
            ..fault
        }),
    }
}

/// Has the will outlive a crash, in place of any that the client had before the last.
fn arm_will(parts: &mut Parts, session: SessionId, will: Option<&mut Will>, keep_alive_s: u16) {
    let session = &parts.sessions[session];
    let client_id = session.client_id();
    let mut armed = None;
    // The policy has its own way to tell that an addressee or a witness is gone.
    if let Some(will) = will.filter(|_| !session.is_guarded()) {
        let record = will.record(client_id, keep_alive_s, session.expiry_s());
        let record = parts.wills.arm(
            record,
            &mut parts.store,
            &mut parts.retained,
            parts.clock.now(),
        );
        will.hold(record.clone());
        armed = Some(record);
    }
    parts
        .wills
        .note_return(session.login(), client_id, armed.as_deref());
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
