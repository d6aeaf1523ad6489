//! Assembling a broker, and reloading and stopping it.

use std::sync::Arc;

use anyhow::{Context, Result};
use roost_acl::{NewLogin, Rules};
use roost_auth::password::Verifier;
use roost_client::Profile;
use roost_host::{files::Lock, report};
use roost_proto::{Name, Secret};
use tokio::task::spawn_blocking;

use crate::{
    config::Config,
    data_dir,
    listeners::{Addresses, Listeners},
    machine,
    mqtt::{self, Limits, Listener, Server, Setup},
    tls::{self, Tls},
};

/// A running broker with its fleet service. Dropping it stops the broker without waiting.
///
/// The broker has threads of its own. The fleet service runs on the runtime that calls [`Broker::start`]. No method
/// blocks that runtime.
#[derive(Debug)]
pub struct Broker {
    config: Arc<Config>,
    addresses: Addresses,
    tls: Option<Arc<Tls>>,
    server: Server,
    #[cfg(feature = "fleet")]
    fleet: roost_fleet::Fleet,
}

/// All that a start takes from the machine, other than the stores.
struct Resources {
    lock: Lock,
    #[cfg(feature = "fleet")]
    was_copied: bool,
    limits: Limits,
    sockets: usize,
    rules: Rules,
    listeners: Listeners,
    addresses: Addresses,
    tls: Option<Arc<Tls>>,
}

impl Resources {
    fn acquire(config: &Config, given: Option<Listeners>) -> Result<Self> {
        config.check_settings()?;
        #[cfg(feature = "fleet")]
        let was_copied = !Lock::was_ever_taken(&config.data);
        let lock = Lock::take(&config.data, "broker")?;
        let rules = data_dir::load_rules(config)?;
        tls::provide_ca(&config.data)?;
        let listeners = given.map_or_else(|| config.bind(), Ok)?;
        let addresses = listeners.prepare()?;
        let load_tls = |bound: std::net::SocketAddr| {
            Tls::load(
                config.data.clone(),
                bound,
                config.advertised(bound.port())?,
                config.certificate.clone(),
            )
        };
        let tls = addresses.tls.map(load_tls).transpose()?;
        let sockets = machine::sockets();
        let limits = config.limits.fitted(machine::memory_bytes(), sockets);
        if limits.connections < config.limits.connections {
            tracing::info!(
                "the limit on open files leaves room for {} connections; `ulimit -Hn` or LimitNOFILE raises it",
                limits.connections
            );
        }
        Ok(Self {
            limits,
            sockets,
            lock,
            #[cfg(feature = "fleet")]
            was_copied,
            rules,
            listeners,
            addresses,
            tls,
        })
    }
}

impl Broker {
    /// Returns once clients are served. The first start fills the data directory.
    pub async fn start(config: Config) -> Result<Self> {
        Self::assemble(config.into(), None).await
    }

    /// The same, on these sockets in place of the config's addresses.
    pub async fn start_on(config: Config, listeners: Listeners) -> Result<Self> {
        Self::assemble(config.into(), Some(listeners)).await
    }

    async fn assemble(config: Arc<Config>, given: Option<Listeners>) -> Result<Self> {
        let shared = config.clone();
        let resources = spawn_blocking(move || Resources::acquire(&shared, given)).await??;
        let Resources {
            lock,
            rules,
            listeners,
            addresses,
            tls,
            ..
        } = resources;
        let mut sockets = vec![Listener {
            socket: listeners.plain,
            tls: None,
        }];
        if let Some((socket, tls)) = listeners.tls.zip(tls.as_ref()) {
            sockets.push(Listener {
                socket,
                tls: Some(tls.acceptor()?),
            });
        }
        let directory = data_dir::empty_directory(rules.clone());
        let logins = directory.subscribe();
        let verifier = Arc::new(Verifier::default());

        #[cfg(feature = "fleet")]
        let launch = crate::fleet::Launch::prepare(&directory);
        #[cfg(feature = "fleet")]
        let policy = launch.policy();
        #[cfg(not(feature = "fleet"))]
        let policy = Box::new(mqtt::Plain);

        let server = Server::start(Setup {
            data: config.data.clone(),
            lock,
            limits: resources.limits,
            sockets: resources.sockets,
            directory,
            policy,
            listeners: sockets,
            verifier: verifier.clone(),
        })
        .await?;
        // The rules may have changed while the broker was down.
        if let Err(error) = mqtt::check_roles_are_kept(&logins.borrow(), &rules) {
            tracing::error!(
                "some logins must wait, and their queues are kept: {}",
                report::line(&error)
            );
        }
        let enforced = server.handle().revise(|hub| {
            hub.set_rules(rules);
            Ok(())
        });
        enforced.await?;

        #[cfg(feature = "fleet")]
        let fleet = launch
            .start(crate::fleet::Surroundings {
                config: &config,
                hub: server.handle().clone(),
                tls: tls.clone(),
                plain: addresses.plain,
                web: listeners.web,
                verifier,
                was_copied: resources.was_copied,
            })
            .await?;
        server.open();
        Ok(Self {
            config,
            addresses,
            tls,
            server,
            #[cfg(feature = "fleet")]
            fleet,
        })
    }

    pub fn addresses(&self) -> Addresses {
        self.addresses
    }

    /// Adds a login with a generated password, and gives a profile for the plain listener.
    pub async fn add_login(&self, name: &str, role: &str) -> Result<Profile> {
        let name: Name = name.parse()?;
        let password = Secret::generate();
        let login = NewLogin {
            name: name.clone(),
            role: role.parse()?,
            hash: password.hash(),
            replace: false,
        };
        self.server.handle().add_login(login).await?;
        Ok(data_dir::local_profile(
            self.addresses.plain,
            name,
            password,
        ))
    }

    /// Reads the rules and certificates again. Whichever of them is broken stays as it was.
    pub async fn reload(&self) -> Result<()> {
        const OLD_RULES: &str = "the old rules stay in force";
        let tls = self.tls.clone();
        let renewed = spawn_blocking(move || tls.as_deref().map_or(Ok(()), Tls::renew)).await?;
        let config = self.config.clone();
        let rules = spawn_blocking(move || data_dir::load_rules(&config))
            .await?
            .context(OLD_RULES)?;
        let replaced = self.server.handle().revise(|hub| {
            hub.check_roles_are_kept(&rules).context(OLD_RULES)?;
            hub.set_rules(rules);
            Ok(())
        });
        replaced.await?;
        self.server.handle().settle().await?;
        renewed.context("the old certificate stays in use")
    }

    /// Returns once the broker's thread has had a turn. An error means that it has died.
    pub async fn probe(&self) -> Result<()> {
        self.server.handle().call(|_| ()).await
    }

    /// Returns only if the broker has died. [`Broker::stop`] then says why.
    pub async fn died(&self) {
        #[cfg(feature = "fleet")]
        tokio::select! {
            () = self.server.died() => {}
            () = self.fleet.died() => {}
        }
        #[cfg(not(feature = "fleet"))]
        self.server.died().await;
    }

    /// Tells every client, stores what is pending, and frees the ports and the data directory.
    pub async fn stop(self) -> Result<()> {
        #[cfg(feature = "fleet")]
        let fleet_stopped = self.fleet.stop().await;
        self.server.stop().await?;
        #[cfg(feature = "fleet")]
        fleet_stopped?;
        Ok(())
    }
}
