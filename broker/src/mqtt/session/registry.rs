//! All sessions.

use std::ops::{Index, IndexMut};

use bytestring::ByteString;
use foldhash::{HashMap, HashSet};
use roost_proto::LoginName;
use slab::Slab;

use super::state::Session;
use crate::mqtt::ids::SessionId;

/// Names one session for good, where its id may go to a later one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SessionRef {
    id: SessionId,
    serial: u64,
}

#[derive(Default)]
pub(crate) struct Sessions {
    /// Each with its serial number.
    slab: Slab<(u64, Session)>,
    last_serial: u64,
    /// A session belongs to a login and a client id together, so no login can take over another's.
    by_client: HashMap<(LoginName, ByteString), SessionId>,
    /// Those whose next message cannot be had until a commit has ended, memory is free, or time has passed.
    stalled: HashSet<SessionId>,
}

impl Sessions {
    pub(crate) fn insert(&mut self, session: Session) -> SessionId {
        let client = (session.login().clone(), session.client_id().clone());
        self.last_serial += 1;
        let id = SessionId(self.slab.insert((self.last_serial, session)));
        self.by_client.insert(client, id);
        id
    }

    pub(crate) fn remove(&mut self, id: SessionId) {
        let (_, session) = self.slab.remove(id.0);
        self.stalled.remove(&id);
        self.by_client
            .remove(&(session.login().clone(), session.client_id().clone()));
    }

    pub(crate) fn len(&self) -> usize {
        self.slab.len()
    }

    /// Gives back the memory of sessions that have ended.
    pub(crate) fn shrink(&mut self) {
        self.slab.shrink_to_fit();
        self.by_client.shrink_to(2 * self.slab.len());
    }

    pub(crate) fn find(&self, login: &LoginName, client_id: &ByteString) -> Option<SessionId> {
        self.by_client
            .get(&(login.clone(), client_id.clone()))
            .copied()
    }

    pub(crate) fn contains(&self, id: SessionId) -> bool {
        self.slab.contains(id.0)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (SessionId, &Session)> {
        self.slab
            .iter()
            .map(|(id, (_, session))| (SessionId(id), session))
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (SessionId, &mut Session)> {
        self.slab
            .iter_mut()
            .map(|(id, (_, session))| (SessionId(id), session))
    }

    pub(crate) fn ids(&self) -> Vec<SessionId> {
        self.iter().map(|(id, _)| id).collect()
    }

    pub(crate) fn ids_of(&self, login: &LoginName) -> Vec<SessionId> {
        self.iter()
            .filter(|(_, session)| session.login() == login)
            .map(|(id, _)| id)
            .collect()
    }

    pub(crate) fn refer_to(&self, id: SessionId) -> SessionRef {
        SessionRef {
            id,
            serial: self.slab[id.0].0,
        }
    }

    /// `None` if that session has ended.
    pub(crate) fn resolve(&self, reference: SessionRef) -> Option<SessionId> {
        let (serial, _) = self.slab.get(reference.id.0)?;
        (*serial == reference.serial).then_some(reference.id)
    }

    pub(crate) fn stall(&mut self, id: SessionId) {
        self.stalled.insert(id);
    }

    pub(crate) fn take_stalled(&mut self) -> HashSet<SessionId> {
        std::mem::take(&mut self.stalled)
    }
}

impl Index<SessionId> for Sessions {
    type Output = Session;

    #[inline]
    fn index(&self, id: SessionId) -> &Session {
        &self.slab[id.0].1
    }
}

impl IndexMut<SessionId> for Sessions {
    #[inline]
    fn index_mut(&mut self, id: SessionId) -> &mut Session {
        &mut self.slab[id.0].1
    }
}
