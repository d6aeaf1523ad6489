//! Reaching the hub from other threads, and what the fleet service may ask of it.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, anyhow};
use futures_util::{FutureExt, future::BoxFuture};
use roost_fleet::NewLogin;
use roost_host::report::Hinted;
use roost_proto::{
    CommandId, Name,
    verbs::{Denial, Whereabouts},
};
use tokio::sync::{mpsc, oneshot};

use crate::{hub::Hub, net::tls::Tls};

pub(crate) type Call = Box<dyn FnOnce(&mut Hub) + Send>;

#[derive(Clone, Debug)]
pub(crate) struct Admin {
    pub(crate) calls: mpsc::Sender<Call>,
    pub(crate) tls: Option<Arc<Tls>>,
}

impl Admin {
    pub(crate) async fn call<T: Send + 'static>(
        &self,
        step: impl FnOnce(&mut Hub) -> T + Send + 'static,
    ) -> Result<T> {
        let (answer, answered) = oneshot::channel();
        _ = self.calls.send(Box::new(|hub| _ = answer.send(step(hub)))).await;
        answered.await.context("the broker has stopped")
    }

    /// Makes a change, and waits until it is on disk.
    pub(crate) async fn change(
        &self,
        step: impl FnOnce(&mut Hub) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let saved = self.call(|hub| step(hub).map(|()| hub.when_saved())).await??;
        saved
            .await
            .context("the broker has stopped")?
            .map_err(|fault| anyhow!(fault.reason).hint(fault.hint.unwrap_or_default()))
    }
}

impl roost_fleet::Broker for Admin {
    fn whereabouts(&self) -> Option<Whereabouts> {
        self.tls.as_ref()?.whereabouts()
    }

    fn add_login(&self, login: NewLogin) -> BoxFuture<'_, Result<()>> {
        async move {
            let name = login.name.clone();
            let existed = self.call(move |hub| hub.directory.borrow().logins.contains_key(&name)).await?;
            let NewLogin { name, role, hash, replace } = login.clone();
            let added = self.change(move |hub| hub.add_login(&name, &role, hash, replace)).await;
            if added.is_err() && !existed {
                // Whoever is told that it failed never learns the password, so the login must not turn up later.
                let is_ours = move |hub: &Hub| {
                    hub.directory.borrow().credentials(&login.name).filter(|(_, hash)| *hash == login.hash)
                };
                self.call(move |hub| is_ours(hub).map(|(name, _)| hub.remove_login(&name))).await?;
            }
            added
        }
        .boxed()
    }

    fn remove_login(&self, name: Name) -> BoxFuture<'_, Result<()>> {
        self.change(move |hub| hub.remove_login(&name)).boxed()
    }

    fn withdraw(&self, agent: Name, sender: Name, id: CommandId) -> BoxFuture<'_, Result<()>> {
        self.call(move |hub| hub.withdraw(&agent, &sender, &id)).boxed()
    }

    fn unsent_copies(&self, agent: Name) -> BoxFuture<'_, Result<Vec<String>>> {
        self.call(move |hub| hub.unsent_copies(&agent)).boxed()
    }

    fn set_deadlines(&self, agent: Name, seconds: BTreeMap<Name, u32>) -> BoxFuture<'_, Result<()>> {
        self.call(move |hub| _ = hub.deadlines.insert(agent, seconds)).boxed()
    }

    fn denials(&self) -> BoxFuture<'_, Result<Vec<Denial>>> {
        self.call(|hub| hub.list_denials()).boxed()
    }

    fn metrics(&self) -> BoxFuture<'_, Result<Vec<(&'static str, u64)>>> {
        self.call(|hub| hub.metrics()).boxed()
    }
}
