//! The `ttl` of each action that has one, as its box last told the fleet service.

use std::{
    collections::BTreeMap,
    sync::{Arc, RwLock},
    time::Duration,
};

use foldhash::HashMap;
use roost_proto::{Name, Route};

/// By box and action. Clones share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Deadlines(Arc<RwLock<HashMap<Name, BTreeMap<Name, Duration>>>>);

impl Deadlines {
    pub(crate) fn set(&self, agent: Name, by_action: BTreeMap<Name, Duration>) {
        let mut all = self.0.write().expect("not poisoned");
        if by_action.is_empty() {
            all.remove(&agent);
        } else {
            all.insert(agent, by_action);
        }
    }

    pub(super) fn of(&self, route: &Route) -> Option<Duration> {
        let all = self.0.read().expect("not poisoned");
        all.get(&route.agent)?.get(&route.action).copied()
    }
}
