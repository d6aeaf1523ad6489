//! Assembling a broker, and reloading and stopping it.

use std::sync::Arc;

use anyhow::Result;
use roost_acl::{NewLogin, Rules};
use roost_auth::password::Verifier;
use roost_client::Profile;
use roost_host::{files::Lock, report};
use roost_proto::{Name, Secret};
use tokio::task::spawn_blocking;

use crate::{
    config::Config,
    data_dir,
    listeners::{self, Addresses, Listeners},
    machine,
    mqtt::{self, Door, Limits, Listener, Server, Setup},
    reload::Reloader,
    tls::{self, Tls},
};

/// A running broker with its fleet service. Dropping it stops the broker without waiting.
///
/// The broker has threads of its own. The fleet service runs on the runtime that calls [`Broker::start`]. No method
/// blocks that runtime.
#[derive(Debug)]
pub struct Broker {
    addresses: Addresses,
    reloader: Arc<Reloader>,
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
        config.check_anonymous(&rules)?;
        tls::provide_ca(&config.data)?;
        let listeners = given.map_or_else(|| config.bind(), Ok)?;
        let addresses = listeners.prepare()?;
        let load_tls = |first: std::net::SocketAddr| {
            Tls::load(
                config.data.clone(),
                listeners::addresses_of(&listeners.tls)?,
                config.advertised(first.port())?,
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
        let plain = listeners
            .plain
            .into_iter()
            .map(|socket| Listener { socket, tls: None });
        let secured = listeners.tls.into_iter().map(|socket| Listener {
            socket,
            tls: tls.clone().map(|tls| tls as _),
        });
        let sockets = plain.chain(secured).collect();
        let directory = data_dir::empty_directory(rules.clone(), config.anonymous.clone());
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
            door: Door {
                verifier: verifier.clone(),
                anonymous_on: config.anonymous.is_some().then_some(config.anonymous_on),
                ignores_unknown_names: config.anonymous_any_name,
            },
        })
        .await?;
        // The rules may have changed while the broker was down.
        if let Err(error) = mqtt::check_roles_are_kept(&logins.borrow(), &rules) {
            tracing::error!(
                "some logins must wait, and their queues are kept: {}",
                report::line(&error)
            );
        }
        server.handle().revise(|hub| hub.set_rules(rules)).await?;
        let reloader = Arc::new(Reloader::new(
            config.clone(),
            tls.clone(),
            server.handle().clone(),
        ));

        #[cfg(feature = "fleet")]
        let fleet = launch
            .start(crate::fleet::Surroundings {
                config: &config,
                hub: server.handle().clone(),
                tls,
                reloader: reloader.clone(),
                plain: addresses.plain,
                web: listeners.web,
                verifier,
                was_copied: resources.was_copied,
            })
            .await?;
        server.open();
        Ok(Self {
            addresses,
            reloader,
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
            name: name.clone().into(),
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
        self.reloader.reload().await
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
