//! The hub's thread.

use std::{path::PathBuf, rc::Rc, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use roost_acl::Directory;

use roost_host::files::Lock;
use roost_store::clock::Reading;
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot, watch},
    task::{JoinSet, LocalSet, spawn_local},
    time::{MissedTickBehavior, sleep, timeout},
};

use super::{
    handle::{Call, Handle},
    hub::{Hub, TICK},
    limits::Limits,
    net::{self, Door, Net, TlsSettings},
    policy::Policy,
    shared::SharedHub,
};

/// How long clients have to read that the broker is stopping.
const FAREWELL: Duration = Duration::from_secs(1);

pub(crate) struct Listener {
    /// In non-blocking mode.
    pub(crate) socket: std::net::TcpListener,
    pub(crate) tls: Option<Arc<dyn TlsSettings>>,
}

pub(crate) struct Setup {
    pub(crate) data: PathBuf,
    /// Of the data directory. It is held until the store is closed.
    pub(crate) lock: Lock,
    pub(crate) limits: Limits,
    /// How many can be open at once, with those that have not logged in.
    pub(crate) sockets: usize,
    /// With the rules. The server adds the stored logins, and keeps it up to date.
    pub(crate) directory: watch::Sender<Directory>,
    pub(crate) policy: Box<dyn Policy>,
    pub(crate) listeners: Vec<Listener>,
    pub(crate) door: Door,
}

/// Dropping it stops the server without waiting.
#[derive(Debug)]
pub(crate) struct Server {
    handle: Handle,
    is_open: watch::Sender<bool>,
    stop: oneshot::Sender<()>,
    ended: oneshot::Receiver<Result<()>>,
}

/// The thread's ends of a [`Server`]'s channels.
struct Controls {
    calls: mpsc::Receiver<Call>,
    is_open: watch::Receiver<bool>,
    stop: oneshot::Receiver<()>,
}

impl Server {
    /// Returns once the store has been read. Until [`Server::open`], only a witness is let in.
    pub(crate) async fn start(setup: Setup) -> Result<Self> {
        let (handle, call_receiver) = Handle::channel();
        let (stop, stop_receiver) = oneshot::channel();
        let (end, ended) = oneshot::channel();
        let is_open = watch::Sender::new(false);
        let controls = Controls {
            calls: call_receiver,
            is_open: is_open.subscribe(),
            stop: stop_receiver,
        };
        std::thread::Builder::new()
            .name("hub".into())
            .spawn(move || _ = end.send(run(setup, controls)))?;
        let server = Self {
            handle,
            is_open,
            stop,
            ended,
        };
        if let Err(stopped) = server.handle.call(|_| ()).await {
            return server.stop().await.and(Err(stopped));
        }
        Ok(server)
    }

    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
    }

    pub(crate) fn open(&self) {
        self.is_open.send_replace(true);
    }

    /// Returns only if the server has died. [`Server::stop`] then says why.
    pub(crate) async fn died(&self) {
        self.handle.closed().await;
    }

    pub(crate) async fn stop(self) -> Result<()> {
        drop(self.stop);
        self.ended
            .await
            .context("the broker's thread has panicked")?
    }
}

fn run(setup: Setup, controls: Controls) -> Result<()> {
    let Setup {
        data,
        lock: _lock,
        sockets,
        limits,
        directory,
        policy,
        listeners,
        door,
    } = setup;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let hub = SharedHub::open(&data, limits, directory, policy)?;
    let net = Rc::new(Net::new(
        hub,
        limits,
        sockets,
        door,
        controls.is_open.clone(),
    ));
    let outcome = runtime.block_on(async {
        LocalSet::new()
            .run_until(serve(net, listeners, controls))
            .await
    });
    // A password that is being checked must not hold up the stop.
    runtime.shutdown_background();
    outcome
}

async fn serve(net: Rc<Net>, listeners: Vec<Listener>, mut controls: Controls) -> Result<()> {
    let mut accepting = JoinSet::new();
    for Listener { socket, tls } in listeners {
        accepting.spawn_local(net::accept(
            net.clone(),
            TcpListener::from_std(socket)?,
            tls,
        ));
    }
    // A task like the connections', so that it runs after those that are ready, and one commit takes all they bring.
    let committer = net.clone();
    spawn_local(async move { committer.hub().keep_committing().await });
    let umpire = net.clone();
    spawn_local(async move { umpire.rounds().keep_going().await });
    let hub = net.hub();
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            () = hub.crashed() => bail!("the broker has hit a bug, and stops to protect its store"),
            _ = &mut controls.stop => break,
            Some(call) = controls.calls.recv() => hub.step(|hub| call(&mut hub.orders())),
            _ = ticks.tick() => hub.step(|hub| hub.tick(Reading::take())),
        }
    }
    accepting.abort_all();
    let stored = hub.step(Hub::shut_down);
    let farewells = async {
        while hub.peek(|hub| hub.has_unwritten()) {
            sleep(Duration::from_millis(5)).await;
        }
    };
    _ = timeout(FAREWELL, farewells).await;
    stored
}
