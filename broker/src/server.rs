//! Starting, reloading and stopping a broker.

use std::{net::SocketAddr, rc::Rc, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use roost_acl::Rules;
use roost_auth::password::Verifier;
use roost_client::Profile;
use roost_fleet::{Broker as _, Fleet, NewLogin};
use roost_host::{files::Lock, report::Hinted};
use roost_program::service;
use roost_proto::{Name, Secret, needs::Component};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot, watch},
    task::{LocalSet, spawn_local},
    time::{MissedTickBehavior, timeout},
};
use tokio_rustls::TlsAcceptor;

use crate::{
    Config,
    admin::{Admin, Call},
    data_dir::{self, ADMIN_FILE},
    hub::{Hub, Shared, TICK},
    net::{
        Net,
        tls::{self, Tls},
    },
};

/// How long clients wait for a fleet service that cannot connect, before they are let in without it.
const FLEET_PATIENCE: Duration = Duration::from_secs(3);

/// Where a running broker listens.
#[derive(Clone, Copy, Debug)]
pub struct Addresses {
    pub plain: SocketAddr,
    pub tls: Option<SocketAddr>,
    pub web: Option<SocketAddr>,
}

/// A running broker with its fleet service. Dropping it stops the broker without waiting.
///
/// The broker has threads of its own. The fleet service runs on the runtime that calls [`Broker::start`].
#[derive(Debug)]
pub struct Broker {
    config: Config,
    addresses: Addresses,
    admin: Admin,
    fleet: Fleet,
    stop: oneshot::Sender<()>,
    ended: oneshot::Receiver<Result<()>>,
}

/// What the hub's thread starts with.
struct Parts {
    listeners: Vec<(std::net::TcpListener, Option<TlsAcceptor>)>,
    verifier: Arc<Verifier>,
    open: watch::Receiver<bool>,
    calls: mpsc::Receiver<Call>,
    stop: oneshot::Receiver<()>,
}

impl Broker {
    /// Returns once clients are served. The first start fills the data directory.
    pub async fn start(config: Config) -> Result<Self> {
        config.check_settings()?;
        let was_copied = !Lock::was_ever_taken(&config.data);
        let lock = Lock::take(&config.data, "broker")?;
        let rules = data_dir::load_rules(&config)?;
        tls::provide_ca(&config.data)?;

        let plain = service::bind(config.plain_address()?, "--listen")?;
        let secure = config.listen_tls.0.map(|address| service::bind(address, "--listen-tls")).transpose()?;
        let web = config.web.0.map(|address| service::bind(address, "--web")).transpose()?;
        let address_of = |listener: &Option<std::net::TcpListener>| {
            listener.as_ref().map(|it| it.local_addr()).transpose()
        };
        let addresses =
            Addresses { plain: plain.local_addr()?, tls: address_of(&secure)?, web: address_of(&web)? };
        let tls = addresses.tls.map(|bound| Tls::load(&config, bound)).transpose()?;
        let mut listeners = vec![(plain, None)];
        listeners.extend(secure.zip(tls.as_ref().map(Tls::acceptor).transpose()?.map(Some)));

        let ((calls, call_receiver), (stop, stop_receiver)) = (mpsc::channel(256), oneshot::channel());
        let (open, verifier) = (watch::Sender::new(false), Arc::new(Verifier::default()));
        let parts = Parts {
            listeners,
            verifier: verifier.clone(),
            open: open.subscribe(),
            calls: call_receiver,
            stop: stop_receiver,
        };
        let mut ended = spawn_hub(config.clone(), rules.clone(), parts, lock)?;
        let (admin, secret) = (Admin { calls, tls }, Secret::generate());

        // The rules may have changed while the broker was down.
        let hash = secret.hash();
        let prepare = move |hub: &mut Hub| {
            hub.add_fleet_login(hash);
            if let Err(error) = data_dir::check_roles_are_kept(&hub.directory.borrow(), &rules) {
                tracing::error!(
                    "some logins must wait, and their queues are kept: {}",
                    roost_host::report::line(&error)
                );
            }
            hub.set_rules(rules).map(|()| hub.directory.subscribe())
        };
        let Ok(directory) = admin.call(prepare).await else {
            return Err((&mut ended).await?.err().unwrap_or(anyhow!("the broker has stopped")));
        };
        provide_admin(&config, addresses.plain, &admin).await?;
        let fleet = Fleet::start(roost_fleet::Config {
            data: config.data.clone(),
            profile: data_dir::local_profile(addresses.plain, Name::fleet(), secret),
            directory: directory?,
            broker: Some(Arc::new(admin.clone())),
            web: web.map(TcpListener::from_std).transpose()?,
            verifier,
            retention: config.history,
            was_copied,
        })
        .await?;
        _ = timeout(FLEET_PATIENCE, fleet.connected()).await;
        open.send_replace(true);
        Ok(Self { config, addresses, admin, fleet, stop, ended })
    }

    pub fn addresses(&self) -> Addresses {
        self.addresses
    }

    /// Adds a login with a generated password, and gives a profile for the plain listener.
    pub async fn add_login(&self, name: &str, role: &str) -> Result<Profile> {
        let (name, password): (Name, _) = (name.parse()?, Secret::generate());
        self.admin
            .add_login(NewLogin {
                name: name.clone(),
                role: role.parse()?,
                hash: password.hash(),
                replace: false,
            })
            .await?;
        Ok(data_dir::local_profile(self.addresses.plain, name, password))
    }

    /// Reads the rules and certificates again. Whichever of them is broken stays as it was.
    pub async fn reload(&self) -> Result<()> {
        let renewed =
            self.admin.tls.as_deref().map_or(Ok(()), Tls::renew).context("the old certificate stays in use");
        let rules = data_dir::load_rules(&self.config).context("the old rules stay in force")?;
        let replace = |hub: &mut Hub| {
            data_dir::check_roles_are_kept(&hub.directory.borrow(), &rules)
                .context("the old rules stay in force")?;
            hub.set_rules(rules)
        };
        self.admin.change(replace).await.and(renewed)
    }

    /// Returns once the broker's thread has had a turn. An error means that it has died.
    pub async fn probe(&self) -> Result<()> {
        self.admin.call(|_| ()).await
    }

    /// Returns only if the broker has died. [`Broker::stop`] then says why.
    pub async fn died(&self) {
        tokio::select! {
            () = self.admin.calls.closed() => {}
            () = self.fleet.died() => {}
        }
    }

    /// Tells every client, stores what is pending, and frees the ports and the data directory.
    pub async fn stop(self) -> Result<()> {
        let fleet = self.fleet.stop().await;
        drop(self.stop);
        self.ended.await.context("the broker's thread has panicked")?.and(fleet)
    }
}

/// Keeps `admin.toml` pointing at this broker. Without the file, the login `admin` gets a new password.
async fn provide_admin(config: &Config, plain: SocketAddr, admin: &Admin) -> Result<()> {
    let (path, name) = (config.data.join(ADMIN_FILE), Name::known("admin"));
    let old = path
        .try_exists()?
        .then(|| Profile::load(&path).hint(format!("remove {} to get a new one", path.display())))
        .transpose()?;
    let has_logins =
        admin.call(|hub| hub.directory.borrow().logins.keys().any(|name| !name.is_fleet())).await?;
    let password = old.as_ref().map_or_else(Secret::generate, |old| old.password.clone());
    if old.is_none() || !has_logins {
        let login = NewLogin {
            name: name.clone(),
            role: Component::Admin.role(),
            hash: password.hash(),
            replace: true,
        };
        if let Err(error) = admin.add_login(login).await {
            tracing::warn!("cannot make the login `admin`: {}", roost_host::report::line(&error));
            return Ok(());
        }
    }
    let profile = data_dir::local_profile(plain, name, password);
    if old.as_ref() == Some(&profile) { Ok(()) } else { profile.save(&path) }
}

fn spawn_hub(
    config: Config,
    rules: Rules,
    parts: Parts,
    lock: Lock,
) -> Result<oneshot::Receiver<Result<()>>> {
    let (end, ended) = oneshot::channel();
    let life = move || {
        let outcome = service::block_on(async {
            let hub = Shared::open(&config.data, config.limits, rules)?;
            let net = Net::new(hub, config.limits, parts.verifier.clone(), parts.open.clone());
            LocalSet::new().run_until(serve(net, parts)).await
        });
        drop(lock);
        _ = end.send(outcome);
    };
    std::thread::Builder::new().name("hub".into()).spawn(life)?;
    Ok(ended)
}

async fn serve(net: Rc<Net>, Parts { listeners, mut calls, mut stop, .. }: Parts) -> Result<()> {
    let mut tasks = Vec::new();
    for (listener, tls) in listeners {
        tasks.push(spawn_local(net.clone().accept(TcpListener::from_std(listener)?, tls)));
    }
    // A task like the connections', so that it runs after those that are ready, and one commit takes all they bring.
    let committer = net.clone();
    spawn_local(async move {
        loop {
            committer.hub.store_news.notified().await;
            committer.hub.step(Hub::tend_store);
        }
    });
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            () = net.hub.crashed.notified() => return Err(anyhow!("the broker has hit a bug, and stops to protect its store")),
            _ = &mut stop => break,
            Some(call) = calls.recv() => net.hub.step(call),
            _ = ticks.tick() => net.hub.step(Hub::tick),
        }
    }
    tasks.iter().for_each(tokio::task::JoinHandle::abort);
    let stored = net.hub.step(Hub::shut_down);
    let farewells = async {
        while net.hub.peek(|hub| {
            hub.connections.iter().any(|(_, connection)| !connection.outbox.unwritten().is_empty())
        }) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    _ = timeout(Duration::from_secs(1), farewells).await;
    stored
}
