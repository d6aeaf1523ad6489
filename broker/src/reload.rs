//! Reading the rules and the certificates again.

use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::{sync::Mutex, task::spawn_blocking};

use crate::{config::Config, data_dir, mqtt::Handle, tls::Tls};

const OLD_RULES: &str = "the old rules stay in force";

#[derive(Debug)]
pub(crate) struct Reloader {
    config: Arc<Config>,
    tls: Option<Arc<Tls>>,
    hub: Handle,
    /// So that an earlier reading of the file cannot overtake a later one.
    turn: Mutex<()>,
}

impl Reloader {
    pub(crate) fn new(config: Arc<Config>, tls: Option<Arc<Tls>>, hub: Handle) -> Self {
        Self {
            config,
            tls,
            hub,
            turn: Mutex::default(),
        }
    }

    /// Whichever of the two is broken stays as it was.
    pub(crate) async fn reload(&self) -> Result<()> {
        let _turn = self.turn.lock().await;
        let tls = self.tls.clone();
        let renewed = spawn_blocking(move || tls.as_deref().map_or(Ok(()), Tls::renew)).await?;
        let config = self.config.clone();
        let rules = spawn_blocking(move || data_dir::load_rules(&config))
            .await?
            .context(OLD_RULES)?;
        let replaced = self.hub.revise(|hub| {
            hub.check_roles_are_kept(&rules).context(OLD_RULES)?;
            hub.set_rules(rules)
        });
        replaced.await?;
        self.hub.settle().await?;
        renewed.context("the old certificate stays in use")?;
        tracing::info!("reloaded {}", self.config.rules_path().display());
        Ok(())
    }
}
