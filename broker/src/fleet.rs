//! Starting the fleet service inside the broker, and what it may ask of the broker.

use std::{collections::BTreeMap, net::SocketAddr, ops::Bound, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures_util::{FutureExt, future::BoxFuture};
use roost_acl::{Directory, Login, NewLogin};
use roost_auth::password::Verifier;
use roost_client::Profile;
use roost_fleet::{BrokerMetrics, CopyKey, Fleet, KnownCommand};
use roost_host::report::{self, Hinted};
use roost_proto::{
    LoginName, Name, Secret, SecretHash,
    needs::Component,
    usage::{Excess, Share, Usage},
    verbs::{Denial, Whereabouts},
};
use roost_store::clock::uptime_ms;
use tokio::{net::TcpListener, sync::watch, task::spawn_blocking, time::timeout};

use crate::{
    commands::{self, Briefing, Commands},
    config::Config,
    data_dir::{self, ADMIN_FILE},
    mqtt::{Attempt, Handle, Policy},
    reload::Reloader,
    tls::Tls,
};

/// How long clients wait for a fleet service that cannot connect, before they are let in without it.
const CONNECT_PATIENCE: Duration = Duration::from_secs(3);

/// A fleet service that is yet to start.
pub(crate) struct Launch {
    directory: watch::Receiver<Directory>,
    briefing: Briefing,
    secret: Secret,
}

/// What it takes from the running broker.
pub(crate) struct Surroundings<'a> {
    pub(crate) config: &'a Config,
    pub(crate) hub: Handle,
    pub(crate) tls: Option<Arc<Tls>>,
    pub(crate) plain: SocketAddr,
    pub(crate) web: Vec<std::net::TcpListener>,
    pub(crate) reloader: Arc<Reloader>,
    pub(crate) verifier: Arc<Verifier>,
    pub(crate) was_copied: bool,
}

impl Launch {
    /// Adds the service's login, which lives in memory only, with a new secret at each start.
    pub(crate) fn prepare(directory: &watch::Sender<Directory>) -> Self {
        let secret = Secret::generate();
        let login = Login {
            hash: Some(secret.hash()),
            ..Login::of_role(Component::Fleet.role())
        };
        directory.send_modify(|directory| _ = directory.logins.insert(Name::fleet().into(), login));
        Self {
            directory: directory.subscribe(),
            briefing: Briefing::default(),
            secret,
        }
    }

    pub(crate) fn policy(&self) -> Box<dyn Policy> {
        Box::new(Commands::new(self.directory.clone(), self.briefing.clone()))
    }

    pub(crate) async fn start(self, surroundings: Surroundings<'_>) -> Result<Fleet> {
        let Surroundings {
            config,
            hub,
            tls,
            plain,
            web,
            reloader,
            verifier,
            was_copied,
        } = surroundings;
        self.provide_admin(config, plain, &hub).await?;
        let fleet = Fleet::start(roost_fleet::Config {
            data: config.data.clone(),
            profile: data_dir::local_profile(plain, Name::fleet(), self.secret),
            directory: self.directory,
            broker: Some(Arc::new(OwnBroker {
                hub,
                tls,
                reloader,
                briefing: self.briefing,
            })),
            web: web
                .into_iter()
                .map(TcpListener::from_std)
                .collect::<Result<_, _>>()?,
            verifier,
            retention: config.history,
            files: config.files,
            was_copied,
        })
        .await?;
        _ = timeout(CONNECT_PATIENCE, fleet.connected()).await;
        Ok(fleet)
    }

    /// Keeps `admin.toml` pointing at this broker. Without the file, the login `admin` gets a new password.
    async fn provide_admin(&self, config: &Config, plain: SocketAddr, hub: &Handle) -> Result<()> {
        let path = config.data.join(ADMIN_FILE);
        let read = path.clone();
        let old =
            spawn_blocking(move || read.try_exists()?.then(|| Profile::load(&read)).transpose())
                .await?;
        let old = old.hint(format!("remove {} to get a new one", path.display()))?;
        let name = Name::known("admin");
        let password = old
            .as_ref()
            .map_or_else(Secret::generate, |old| old.password.clone());
        let has_logins = self
            .directory
            .borrow()
            .logins
            .keys()
            .any(|name| name.check_unreserved().is_ok());
        if old.is_none() || !has_logins {
            let login = NewLogin {
                name: name.clone().into(),
                role: Component::Admin.role(),
                hash: password.hash(),
                replace: true,
            };
            if let Err(error) = hub.add_login(login).await {
                tracing::warn!("cannot make the login `admin`: {}", report::line(&error));
                return Ok(());
            }
        }
        let profile = data_dir::local_profile(plain, name, password);
        if old.as_ref() == Some(&profile) {
            return Ok(());
        }
        spawn_blocking(move || profile.save(&path)).await?
    }
}

#[derive(Debug)]
struct OwnBroker {
    hub: Handle,
    tls: Option<Arc<Tls>>,
    reloader: Arc<Reloader>,
    briefing: Briefing,
}

impl roost_fleet::Broker for OwnBroker {
    fn whereabouts(&self) -> Option<Whereabouts> {
        self.tls.as_ref()?.whereabouts()
    }

    fn add_login(&self, login: NewLogin) -> BoxFuture<'_, Result<()>> {
        self.hub.add_login(login).boxed()
    }

    fn set_password(&self, name: LoginName, hash: SecretHash) -> BoxFuture<'_, Result<()>> {
        self.hub
            .change(move |hub| hub.set_password(&name, hash))
            .boxed()
    }

    fn lock_out(&self, name: LoginName) -> BoxFuture<'_, Result<()>> {
        self.hub.call(move |hub| hub.lock_out(&name)).boxed()
    }

    fn set_role(&self, name: LoginName, role: Name) -> BoxFuture<'_, Result<usize>> {
        let set = async {
            let ended = self
                .hub
                .revise(move |hub| hub.set_role(&name, role))
                .await?;
            self.hub.settle().await?;
            Ok(ended)
        };
        set.boxed()
    }

    fn rename(&self, old: Name, new: Name) -> BoxFuture<'_, Result<()>> {
        self.hub
            .change(move |hub| hub.rename(&old.into(), &new.into()))
            .boxed()
    }

    fn reload(&self) -> BoxFuture<'_, Result<()>> {
        self.reloader.reload().boxed()
    }

    fn remove_login(&self, name: LoginName) -> BoxFuture<'_, Result<()>> {
        if let Some(agent) = name.as_name() {
            self.set_deadlines(agent, BTreeMap::new());
        }
        let remove = async {
            self.hub.revise(move |hub| hub.remove_login(&name)).await?;
            self.hub.settle().await
        };
        remove.boxed()
    }

    fn clear_retained(&self, login: LoginName) -> BoxFuture<'_, Result<u64>> {
        self.hub.clear_retained(login).boxed()
    }

    fn delivered(&self) -> BoxFuture<'_, Result<()>> {
        let wait = async {
            let fleet = LoginName::from(Name::fleet());
            match self
                .hub
                .call(move |hub| hub.when_drained(&fleet, &fleet))
                .await?
            {
                Some(drained) => drained.await.context("the broker has stopped"),
                None => Ok(()),
            }
        };
        wait.boxed()
    }

    fn withdraw(&self, command: KnownCommand) -> BoxFuture<'_, Result<()>> {
        let agent = command.agent.clone().into();
        self.hub
            .withdraw(agent, move |queued| commands::is_copy_of(queued, &command))
            .boxed()
    }

    fn bar(&self, command: KnownCommand, lasts: Duration) {
        self.briefing.barred.add(command, lasts, uptime_ms());
    }

    fn unbar(&self, command: KnownCommand) {
        self.briefing.barred.lift(command);
    }

    fn unbar_login(&self, name: &Name) {
        self.briefing.barred.forget_login(name);
    }

    fn unsent_copies(&self, agent: Name) -> BoxFuture<'_, Result<Vec<CopyKey>>> {
        self.hub
            .call(move |hub| {
                hub.unsent_rows(&agent.into())
                    .into_iter()
                    .map(|row| CopyKey(row.into()))
                    .collect()
            })
            .boxed()
    }

    fn set_deadlines(&self, agent: Name, by_action: BTreeMap<Name, Duration>) {
        self.briefing.deadlines.set(agent, by_action);
    }

    fn denials(&self) -> BoxFuture<'_, Result<Vec<Denial>>> {
        let list = async {
            let (denials, now) = self.hub.call(|hub| hub.denials()).await?;
            let on_the_wire = denials.into_iter().map(|denial| {
                let login = denial.attempt.login().cloned();
                let (operation, topic, address) = match denial.attempt {
                    Attempt::Topic {
                        operation, topic, ..
                    } => (operation.to_string(), topic, None),
                    Attempt::Connect { address, .. } => {
                        ("connect".into(), String::new(), Some(address))
                    }
                };
                Denial {
                    login,
                    role: denial.role.and_then(|role| Name::exact(&role)),
                    operation,
                    topic,
                    address,
                    client_id: denial.client_id,
                    count: denial.count,
                    last: now.show(denial.last),
                    fix: denial.fix,
                }
            });
            Ok(on_the_wire.collect())
        };
        list.boxed()
    }

    fn usage(
        &self,
        from: Bound<LoginName>,
        logins: usize,
        clients: usize,
    ) -> BoxFuture<'_, Result<Vec<Usage>>> {
        self.hub
            .call(move |hub| hub.usage(from.as_ref(), logins, clients))
            .boxed()
    }

    fn notable_shares(&self) -> BoxFuture<'_, Result<Vec<(LoginName, Share)>>> {
        self.hub.call(|hub| hub.notable_shares()).boxed()
    }

    fn excesses(&self) -> BoxFuture<'_, Result<Vec<Excess>>> {
        self.hub.call(|hub| hub.excesses()).boxed()
    }

    fn metrics(&self) -> BoxFuture<'_, Result<BrokerMetrics>> {
        let read = self.hub.call(|hub| {
            let metrics = hub.metrics();
            BrokerMetrics {
                is_store_failing: metrics.is_store_failing,
                values: metrics.named(),
            }
        });
        read.boxed()
    }
}
