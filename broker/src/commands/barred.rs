//! Commands that the job history has closed, and whose boxes do not know that yet. A repeat of one must not reach its box.

use std::{
    sync::{Arc, RwLock},
    time::Duration,
};

use foldhash::HashMap;
use roost_fleet::KnownCommand;
use roost_proto::{CommandId, Digest, Name, Request, Route};

/// By sender, id and digest: the uptime until which each is barred.
type OfOneBox = HashMap<(Name, CommandId, Digest), i64>;

/// Clones share it. It has no more than the history has of such jobs.
#[derive(Clone, Debug, Default)]
pub(crate) struct Barred(Arc<RwLock<HashMap<Name, OfOneBox>>>);

impl Barred {
    pub(crate) fn add(&self, command: KnownCommand, lasts: Duration, uptime: i64) {
        let mut all = self.0.write().expect("not poisoned");
        let of_box = all.entry(command.agent).or_default();
        // Before it grows, so that this costs a fixed share.
        if of_box.len() == of_box.capacity() {
            of_box.retain(|_, until| *until > uptime);
        }
        let until = uptime + lasts.as_millis() as i64;
        of_box.insert((command.sender, command.id, command.digest), until);
    }

    pub(crate) fn lift(&self, command: KnownCommand) {
        let mut all = self.0.write().expect("not poisoned");
        let Some(of_box) = all.get_mut(&command.agent) else {
            return;
        };
        of_box.remove(&(command.sender, command.id, command.digest));
        if of_box.is_empty() {
            all.remove(&command.agent);
        }
    }

    pub(crate) fn forget_login(&self, login: &Name) {
        let mut all = self.0.write().expect("not poisoned");
        all.remove(login);
        for of_box in all.values_mut() {
            of_box.retain(|(sender, ..), _| sender != login);
        }
    }

    /// The command is read only if its box has any.
    pub(super) fn has(&self, route: &Route, read: impl FnOnce() -> Request, uptime: i64) -> bool {
        let all = self.0.read().expect("not poisoned");
        let Some(of_box) = all.get(&route.agent) else {
            return false;
        };
        let Request {
            id: Some(id),
            digest,
            ..
        } = read()
        else {
            return false;
        };
        of_box
            .get(&(route.sender.clone(), id, digest))
            .is_some_and(|until| *until > uptime)
    }
}
