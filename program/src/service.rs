//! Running as a service: logging, signals and systemd's readiness and watchdog.

use std::{os::unix::fs::MetadataExt, path::Path, time::Duration};

use anyhow::{Context, Result};
use rustix::thread::{Gid, Uid, set_thread_gid, set_thread_groups, set_thread_uid};
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing_subscriber::{filter::Targets, prelude::*};

/// Logs to stderr. `ROOST_LOG=debug` says more.
pub fn init_logging() -> Result<()> {
    let wanted = std::env::var("ROOST_LOG").unwrap_or_else(|_| "info".into());
    let targets: Targets = wanted.parse().context("ROOST_LOG is not a log level")?;
    // rumqttd makes a span for every message, at every level.
    let targets = targets.with_target("rumqttd", tracing::level_filters::LevelFilter::OFF);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_ansi(false);
    // A log on a full disk must not stop the service.
    let subscriber = tracing_subscriber::registry()
        .with(lines.log_internal_errors(false))
        .with(targets);
    Ok(tracing::subscriber::set_global_default(subscriber)?)
}

/// Runs a program's whole life on this one thread.
pub fn block_on<T>(main: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(main);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Asked {
    Reload,
    Stop,
}

/// What the service manager or the person at the terminal asks for.
#[derive(Debug)]
pub struct Signals {
    hangup: Signal,
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    pub fn listen() -> Result<Self> {
        Ok(Self {
            hangup: signal(SignalKind::hangup())?,
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    pub async fn until_stop(&mut self) {
        while self.next().await != Asked::Stop {}
    }

    pub async fn next(&mut self) -> Asked {
        tokio::select! {
            _ = self.hangup.recv() => Asked::Reload,
            _ = self.interrupt.recv() => Asked::Stop,
            _ = self.terminate.recv() => Asked::Stop,
        }
    }
}

/// Tells systemd that the service has started, and from then on that it is alive whenever `probe` returns.
/// It never returns.
pub async fn keep_systemd_informed(probe: impl AsyncFn()) {
    _ = sd_notify::notify(false, &[NotifyState::Ready]);
    let mut microseconds = 0;
    while sd_notify::watchdog_enabled(false, &mut microseconds) {
        probe().await;
        _ = sd_notify::notify(false, &[NotifyState::Watchdog]);
        tokio::time::sleep(Duration::from_micros(microseconds / 3)).await;
    }
    std::future::pending().await
}

/// The line that `systemctl status` shows.
pub fn set_status(status: &str) {
    _ = sd_notify::notify(false, &[NotifyState::Status(status)]);
}

/// Lets the process open as many sockets as its hard limit allows.
pub fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    );
}

/// If root runs this and the directory is a service's, the calling thread has that user's rights from here on.
/// Gives the user's name if so.
pub fn act_as_owner_of(dir: &Path) -> Result<Option<String>> {
    let owner = dir.metadata().map(|dir| dir.uid()).ok();
    let service = owner.filter(|&owner| owner != 0 && rustix::process::geteuid().is_root());
    let Some(user) = service.and_then(uzers::get_user_by_uid) else {
        return Ok(None);
    };
    act_as(&user)?;
    Ok(Some(user.name().to_string_lossy().into()))
}

/// The calling thread, which must be root's, has this user's rights and groups from here on.
pub fn act_as(user: &uzers::User) -> std::io::Result<()> {
    let groups = user.groups().unwrap_or_default();
    let groups: Vec<_> = groups
        .iter()
        .map(|group| Gid::from_raw(group.gid()))
        .collect();
    set_thread_groups(&groups)?;
    set_thread_gid(Gid::from_raw(user.primary_group_id()))?;
    Ok(set_thread_uid(Uid::from_raw(user.uid()))?)
}
