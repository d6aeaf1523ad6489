//! Changes to logins and rules, and making all that exists obey them at once.

use anyhow::Result;
use bytestring::ByteString;
use foldhash::{HashMap, HashSet};
use roost_acl::{NewLogin, Operation, Role, Rules};
use roost_proto::{Name, filter};

use super::{close, commit, lifecycle, parts::Parts};
use crate::mqtt::{
    gate::{Verdict, verdict},
    ids::SessionId,
    message::Message,
    policy::{Loss, Treatment},
    publication::Publication,
    session::Body,
    store::{Change, RowId},
    wire::{Code, Fault},
};

pub(super) fn add_login(parts: &mut Parts, new: &NewLogin) -> Result<()> {
    let added = parts.gate.add_login(new)?;
    if added.locks_out {
        for id in parts.sessions.ids_of(&new.name) {
            disconnect(parts, id, "the login has a new password".into());
        }
    }
    parts
        .store
        .change(Change::Login(new.name.clone(), Some(added.login)));
    lifecycle::provide(parts, &new.name);
    Ok(())
}

pub(super) fn remove_login(parts: &mut Parts, name: &Name) -> Result<()> {
    parts.gate.remove_login(name)?;
    parts.store.change(Change::Login(name.clone(), None));
    enforce(parts)
}

pub(super) fn set_rules(parts: &mut Parts, rules: Rules) -> Result<()> {
    parts.gate.set_rules(rules);
    enforce(parts)?;
    let logins: Vec<Name> = parts.gate.directory().logins.keys().cloned().collect();
    for login in &logins {
        lifecycle::provide(parts, login);
    }
    Ok(())
}

pub(super) fn withdraw(parts: &mut Parts, login: &Name, pick: impl Fn(&Message) -> bool) {
    for id in parts.sessions.ids_of(login) {
        parts
            .sender()
            .discard_all(id, Loss::Withdrawn, |waiting, store| match waiting.body {
                Body::Stored {
                    row,
                    is_addressed: true,
                    ..
                } => store.read(row).is_ok_and(|it| pick(&it.message)),
                _ => false,
            });
    }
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

/// Ends whatever the present logins and rules do not allow.
fn enforce(parts: &mut Parts) -> Result<()> {
    // Messages that are still on their way to the disk must be judged too.
    _ = commit::flush(parts);
    let mut to_disconnect = Vec::new();
    for id in parts.sessions.ids() {
        if let Some(reason) = enforce_on_session(parts, id) {
            let login = parts.sessions[id].login().clone();
            parts.complain(format_args!("revoked for login {login}: {reason}"));
            to_disconnect.push((id, reason));
        }
    }
    let scanned = enforce_on_queues(parts);
    for (id, reason) in to_disconnect {
        disconnect(parts, id, reason);
    }
    for id in parts.sessions.ids() {
        let session = &parts.sessions[id];
        if session.connection().is_none() && !session.may_persist() {
            lifecycle::end(parts, id);
        } else {
            parts.sender().pump(id);
        }
    }
    scanned
}

/// Applies the session's present role to its will and subscriptions. Gives the reason if its client must be told,
/// which MQTT can only do by disconnecting it.
fn enforce_on_session(parts: &mut Parts, id: SessionId) -> Option<String> {
    let session = &mut parts.sessions[id];
    let login = session.login().clone();
    let mut reason = None;
    if let Some(role) = parts.gate.role_of(&login) {
        let treatment = parts.policy.treatment(&login, &role);
        session.set_role(role, &treatment);
    } else if parts.gate.directory().logins.contains_key(&login) {
        // All that it has waits until its role is back.
        session.set_role(Role::missing().into(), &Treatment::Ordinary);
        return None;
    } else {
        session.disown();
        reason = Some("the login has been removed".to_owned());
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
    reason
}

/// The stored messages that may not be delivered.
#[derive(Default)]
struct Forbidden {
    to_remove: HashSet<RowId>,
    to_withhold: HashSet<RowId>,
}

/// Removes or withholds what may no longer be delivered, and releases what may be again.
fn enforce_on_queues(parts: &mut Parts) -> Result<()> {
    let mut forbidden = Forbidden::default();
    let scanned = find_forbidden(parts, &mut forbidden);
    let is_doomed = |row: RowId| forbidden.to_remove.contains(&row);
    for id in parts.sessions.ids() {
        let login = parts.sessions[id].login().clone();
        let role = parts.sessions[id].role().clone();
        let is_readable =
            |message: &Message| role.allows(Operation::Subscribe, &login, &message.topic);
        parts.sessions[id]
            .queue_mut()
            .retain_live(|outbound| is_readable(&outbound.message));
        let mut removed =
            parts
                .sender()
                .discard_all(id, Loss::Revoked, |waiting, _| match &waiting.body {
                    Body::Stored { row, .. } => is_doomed(*row),
                    Body::Held(outbound) => !is_readable(&outbound.message),
                });
        removed += parts
            .sender()
            .finish_all(id, |sent| sent.row.is_some_and(is_doomed));
        if removed > 0 {
            tracing::warn!(
                "removed {removed} queued messages of login {login}: their grant or their sender is gone"
            );
        }
        // A scan that failed has not seen all that must stay withheld.
        let withheld = parts.sessions[id]
            .queue_mut()
            .withhold(|row| forbidden.to_withhold.contains(&row), scanned.is_ok());
        if withheld > 0 {
            tracing::warn!(
                "withholding {withheld} messages for {login} until the rules allow them again"
            );
        }
    }
    scanned
}

fn find_forbidden(parts: &Parts, forbidden: &mut Forbidden) -> Result<()> {
    let judged = parts
        .sessions
        .iter()
        .map(|(_, session)| session)
        .filter(|session| !session.is_witness());
    let logins: HashMap<_, _> = judged
        .filter_map(|session| Some((session.key()?, session.login())))
        .collect();
    let directory = parts.gate.directory();
    parts.store.reader().scan(|row| {
        let Some(login) = logins.get(&row.session) else {
            return;
        };
        let envelope = parts.policy.envelope(row.topic);
        let depends_on_author = row.is_vouched && row.packet_id.is_none();
        match verdict(&directory, login, row.topic, envelope, depends_on_author) {
            Verdict::Remove => _ = forbidden.to_remove.insert(row.id),
            Verdict::Withhold => _ = forbidden.to_withhold.insert(row.id),
            Verdict::Deliver => {}
        }
    })
}
