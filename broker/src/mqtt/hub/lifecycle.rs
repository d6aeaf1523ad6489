//! How sessions and their subscriptions begin and end, in memory and on disk together.

use bytestring::ByteString;
use rmqtt_codec::types::QoS;
use roost_proto::LoginName;

use super::parts::Parts;
use crate::mqtt::{
    ids::SessionId,
    policy::{Loss, Treatment},
    session::Session,
    store::{Change, SubscriptionOptions},
};

/// What an addressee is expected to ask for itself, so that its own SUBSCRIBE changes nothing.
const PROVIDED: SubscriptionOptions = SubscriptionOptions {
    qos: QoS::AtLeastOnce,
    no_local: false,
    retain_as_published: true,
    id: None,
};

/// Gives a session its login's role, and a place. Nothing is written.
pub(super) fn register(parts: &mut Parts, mut session: Session) -> SessionId {
    let role = parts.gate.role_of(session.login()).unwrap_or_default();
    parts.account_of(session.login(), &role);
    let treatment = parts.policy.treatment(session.login(), &role);
    session.set_role(role, &treatment);
    parts.sessions.insert(session)
}

pub(super) fn start(parts: &mut Parts, mut session: Session) -> SessionId {
    session.save_record(&mut parts.store);
    register(parts, session)
}

/// Ends a session that has no connection.
pub(super) fn end(parts: &mut Parts, id: SessionId) {
    parts.sender().discard_all(id, Loss::Revoked, |_| true);
    parts.sender().finish_all(id, |_| true);
    parts.subscriptions.remove_all(id);
    let session = &mut parts.sessions[id];
    session.log_drops(parts.clock.now());
    session.save(&mut parts.store, Change::EndSession);
    parts
        .own_publications
        .extend(session.take_will_if(|_, _| true));
    parts.sessions.remove(id);
}

/// Ends a session for good. If it was an addressee's own, an empty one takes its place.
pub(super) fn expire(parts: &mut Parts, id: SessionId) {
    let login = parts.sessions[id].login().clone();
    end(parts, id);
    provide(parts, &login);
}

/// Makes sure that messages queue for an addressee, even one that has never connected.
pub(super) fn provide(parts: &mut Parts, login: &LoginName) {
    let Treatment::Addressee { filter } = parts.treatment_of(login) else {
        return;
    };
    let id = parts
        .sessions
        .find(login, &(**login).into())
        .unwrap_or_else(|| {
            let key = parts.store.new_session_key();
            let account = parts.shares.account(login);
            start(parts, Session::unclaimed(&account, key))
        });
    if parts.sessions[id].is_stored() && parts.subscriptions.options(id, &filter).is_none() {
        subscribe(parts, id, filter.into(), PROVIDED);
    }
}

/// Adds or changes a subscription. Repeating one writes nothing.
pub(super) fn subscribe(
    parts: &mut Parts,
    id: SessionId,
    filter: ByteString,
    options: SubscriptionOptions,
) {
    parts.sessions[id].note_subscription(&filter);
    if parts.subscriptions.options(id, &filter) != Some(options) {
        parts.sessions[id].save(&mut parts.store, |key| {
            Change::Subscription(key, filter.clone(), Some(options))
        });
        parts
            .subscriptions
            .insert(id, parts.sessions[id].account(), filter, options);
    }
}

/// False if there was no such subscription.
pub(super) fn unsubscribe(parts: &mut Parts, id: SessionId, filter: &str) -> bool {
    let existed = parts.subscriptions.remove(id, filter);
    if existed {
        parts.sessions[id].save(&mut parts.store, |key| {
            Change::Subscription(key, filter.into(), None)
        });
    }
    existed
}
