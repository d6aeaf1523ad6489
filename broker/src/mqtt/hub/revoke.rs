//! Changes to logins and rules, and making all that exists obey them at once.

use anyhow::{Result, ensure};
use bytestring::ByteString;
use roost_acl::{NewLogin, Operation, Role, Rules};
use roost_proto::{LoginName, Name, SecretHash, filter};

use super::{close, lifecycle, parts::Parts, review};
use crate::mqtt::{
    gate::logins,
    ids::SessionId,
    message::Message,
    policy::{Loss, Treatment},
    publication::Publication,
    session::{Body, Session},
    store::Change,
    wire::{Code, Fault},
};

pub(super) fn add_login(parts: &mut Parts, new: &NewLogin) -> Result<()> {
    if parts.gate.edit(|directory| logins::add(directory, new))? {
        lock_out(parts, &new.name);
    }
    save_login(parts, &new.name);
    Ok(())
}

/// Its clients stay until [`lock_out`].
pub(super) fn set_password(parts: &mut Parts, name: &LoginName, hash: SecretHash) -> Result<()> {
    parts
        .gate
        .edit(|directory| logins::set_password(directory, name, hash))?;
    parts.gate.forget_failed_logins(name);
    save_login(parts, name);
    Ok(())
}

pub(super) fn lock_out(parts: &mut Parts, name: &LoginName) {
    for id in parts.sessions.ids_of(name) {
        disconnect(parts, id, "the login has a new password".into());
    }
}

/// Gives how many subscriptions of its persistent sessions have ended.
pub(super) fn set_role(parts: &mut Parts, name: &LoginName, role: Name) -> Result<usize> {
    let before = count_stored_subscriptions(parts, name);
    parts
        .gate
        .edit(|directory| logins::set_role(directory, name, role))?;
    enforce(parts, &parts.sessions.ids_of(name));
    // What it has addressed to others stands or falls with its grants too.
    review::begin(parts, |session| {
        session.login() == name || session.is_guarded()
    });
    let ended = before - count_stored_subscriptions(parts, name);
    save_login(parts, name);
    Ok(ended)
}

fn count_stored_subscriptions(parts: &Parts, name: &LoginName) -> usize {
    let ids = parts.sessions.ids_of(name).into_iter();
    let stored = ids.filter(|&id| parts.sessions[id].is_stored());
    stored
        .map(|id| parts.subscriptions.filters_of(id).count())
        .sum()
}

/// Its sessions end, so nothing may wait in them.
pub(super) fn rename(parts: &mut Parts, old: &LoginName, new: &LoginName) -> Result<()> {
    let sessions = parts.sessions.ids_of(old);
    let is_idle = sessions
        .iter()
        .all(|&id| parts.sessions[id].queue().len() == 0);
    ensure!(is_idle, "messages are still queued for `{old}`");
    parts
        .gate
        .edit(|directory| logins::rename(directory, old, new))?;
    parts.store.change(Change::Rename {
        old: old.clone(),
        new: new.clone(),
    });
    enforce(parts, &sessions);
    lifecycle::provide(parts, new);
    Ok(())
}

fn save_login(parts: &mut Parts, name: &LoginName) {
    let login = parts.gate.directory().login(name).cloned();
    parts.store.change(Change::Login(name.clone(), login));
    lifecycle::provide(parts, name);
}

pub(super) fn remove_login(parts: &mut Parts, name: &LoginName) -> Result<()> {
    parts
        .gate
        .edit(|directory| logins::remove(directory, name))?;
    parts.gate.forget_failed_logins(name);
    parts.wills.forget_login(name);
    save_login(parts, name);
    enforce(parts, &parts.sessions.ids_of(name));
    // What it has addressed to others goes with it. Only a main session knows who its authors are.
    let author = parts.shares.account(name);
    review::begin(parts, |session| {
        let may_have_some = !session.is_main() || session.queue().has_author(&author);
        session.is_guarded() && may_have_some
    });
    Ok(())
}

pub(super) fn set_rules(parts: &mut Parts, rules: Rules) -> Result<()> {
    parts.gate.edit(|directory| {
        directory.rules = rules;
        Ok(())
    })?;
    enforce(parts, &parts.sessions.ids());
    review::begin(parts, Session::is_stored);
    let logins: Vec<LoginName> = parts.gate.directory().logins.keys().cloned().collect();
    for login in &logins {
        lifecycle::provide(parts, login);
    }
    Ok(())
}

fn disconnect(parts: &mut Parts, id: SessionId, reason: String) {
    if parts.sessions.contains(id)
        && let Some(connection) = parts.sessions[id].connection()
    {
        close::close(
            parts,
            connection,
            Some(Fault::new(Code::NotAuthorized, reason)),
        );
    }
}

/// Ends whatever the present logins and rules do not allow these sessions, other than their stored messages.
fn enforce(parts: &mut Parts, ids: &[SessionId]) {
    parts.gate.forget_stale_denials();
    for &id in ids {
        let reason = enforce_on_session(parts, id);
        enforce_on_held_messages(parts, id);
        if let Some(reason) = reason {
            let login = parts.sessions[id].login().clone();
            parts.complain(format_args!("revoked for login {login}: {reason}"));
            disconnect(parts, id, reason);
        }
        if parts.sessions.contains(id)
            && !parts.sessions[id].may_persist()
            && parts.sessions[id].connection().is_none()
        {
            lifecycle::end(parts, id);
        }
    }
}

/// Applies the session's present role to its will and subscriptions. Gives the reason if its client must be told,
/// which MQTT can only do by disconnecting it.
fn enforce_on_session(parts: &mut Parts, id: SessionId) -> Option<String> {
    let login = parts.sessions[id].login().clone();
    let role = parts.gate.role_of(&login);
    parts.account_of(&login, &role.clone().unwrap_or_default());
    let session = &mut parts.sessions[id];
    let mut reason = None;
    if let Some(role) = role {
        let treatment = parts.policy.treatment(&login, &role);
        session.set_role(role, &treatment);
    } else if parts.gate.directory().logins.contains_key(&login) {
        // All that it has waits until its role is back.
        session.set_role(Role::missing().into(), &Treatment::Ordinary);
        return None;
    } else {
        session.disown();
        reason = Some("the login has been removed or renamed".to_owned());
    }
    if session.is_witness() {
        return None;
    }
    let role = session.role().clone();
    let is_forbidden =
        |will: &Publication| !role.allows_publish(&login, &will.message.topic, will.retain);
    session.take_will_if(|_, will| is_forbidden(will));
    if let Some(connection) = session.connection() {
        parts.connections[connection].cancel_will_if(is_forbidden);
    }
    if session.is_stored() && !session.may_persist() {
        reason.get_or_insert("the role may no longer keep a session".into());
    }
    let refused = |text: &ByteString| {
        let (_, inner) = filter::split_shared(text)?;
        Some((
            text.clone(),
            role.refusal(Operation::Subscribe, &login, inner)?,
        ))
    };
    let refusals: Vec<_> = parts
        .subscriptions
        .filters_of(id)
        .filter_map(refused)
        .collect();
    for (text, refusal) in refusals {
        lifecycle::unsubscribe(parts, id, &text);
        reason.get_or_insert(refusal.cause);
    }
    for text in parts.subscriptions.filters_of(id) {
        parts.sessions[id].note_subscription(text);
    }
    reason
}

fn enforce_on_held_messages(parts: &mut Parts, id: SessionId) {
    let session = &mut parts.sessions[id];
    let login = session.login().clone();
    let role = session.role().clone();
    let is_readable = |message: &Message| role.allows(Operation::Subscribe, &login, &message.topic);
    session
        .queue_mut()
        .retain_live(|outbound| is_readable(&outbound.message));
    if !session.is_stored() {
        let removed = parts.sender().discard_all(id, Loss::Revoked, |waiting| {
            matches!(&waiting.body, Body::Held(held) if !is_readable(&held.outbound.message))
        });
        review::log_removed(&login, removed);
    }
}
