//! The fleet service as a process of its own, on somebody else's broker.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};
use roost_acl::{Directory, Rules};
use roost_auth::load_rules;
use roost_client::Profile;
use roost_host::{
    files::{self, Lock},
    report,
};
use roost_program::service::{self, Asked, Signals};
use tokio::{net::TcpListener, sync::watch};

use crate::{
    config::{Config, FileLimits, Retention},
    service::Fleet,
};

#[derive(Debug)]
pub struct Standalone {
    pub data: PathBuf,
    pub profile: Profile,
    /// By default the shipped rules.
    pub rules: Option<PathBuf>,
    /// Without this list, whatever sends a heartbeat is a box, and each login sees only its own jobs.
    pub logins: Option<PathBuf>,
    pub web: Vec<std::net::TcpListener>,
    pub retention: Retention,
    pub files: FileLimits,
}

impl Standalone {
    /// Runs until SIGTERM. SIGHUP reads the rules and the logins again.
    pub async fn run(self) -> Result<()> {
        let Self {
            data,
            profile,
            rules,
            logins,
            web,
            retention,
            files,
        } = self;
        ensure!(
            profile.name.is_fleet(),
            "the fleet service must log in as `fleet`: agents and ctl know it by that name"
        );
        let read_directory = || {
            let rules = rules.as_deref().map_or(Ok(Rules::shipped()), load_rules)?;
            let list = logins
                .as_deref()
                .map(files::read_text)
                .transpose()?
                .unwrap_or_default();
            Directory::from_list(rules, &list).with_context(|| {
                format!(
                    "cannot use the logins in {}",
                    logins.clone().unwrap_or_default().display()
                )
            })
        };
        let _lock = Lock::take(&data, "fleet service")?;
        let mut signals = Signals::listen()?;
        let directory = watch::Sender::new(read_directory()?);
        let page = match web.first() {
            Some(web) => web.local_addr()?.to_string(),
            None => "off".into(),
        };
        let fleet = Fleet::start(Config {
            data,
            profile,
            directory: directory.subscribe(),
            broker: None,
            web: web
                .into_iter()
                .map(TcpListener::from_std)
                .collect::<Result<_, _>>()?,
            verifier: Arc::default(),
            retention,
            files,
            was_copied: false,
        })
        .await?;
        let obey = async {
            while signals.next().await == Asked::Reload {
                match read_directory() {
                    Ok(read) => {
                        directory.send_replace(read);
                        tracing::info!("reloaded the rules and the logins");
                    }
                    Err(error) => tracing::error!("cannot reload: {}", report::line(&error)),
                }
            }
        };
        let live = async {
            let ready = async {
                fleet.connected().await;
                tracing::info!("the fleet service is connected: web={page}");
            };
            tokio::join!(ready, service::keep_systemd_informed(async || ()));
        };
        tokio::select! {
            () = obey => {}
            () = live => {}
            () = fleet.died() => {}
        }
        fleet.stop().await
    }
}
