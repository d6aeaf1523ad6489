//! Clearing the spool of what no job needs.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use roost_host::report;
use roost_transfer::blocking;

use super::{
    key::{Account, Key, name_of_get},
    spool::Spool,
    stock::Needs,
};
use crate::{jobs::Jobs, link::Link};

const INTERVAL: Duration = Duration::from_secs(1);

pub(crate) async fn keep_sweeping(spool: Arc<Spool>, link: Link, jobs: Arc<Jobs>) {
    // What was left at the last look, and the history's version then.
    let mut kept: (Vec<Key>, u64) = Default::default();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let (looked, version) = (Instant::now(), jobs.version());
        let unclaimed = blocking({
            let spool = spool.clone();
            move || spool.unclaimed(looked)
        });
        let found = (unclaimed.await, version);
        if found.0.is_empty() || found == kept {
            continue;
        }
        match needs(&link, &jobs).await {
            Ok(needs) => {
                let spool = spool.clone();
                let sweep = move || {
                    spool.sweep(&found.0, &needs, looked);
                    (
                        found.0.into_iter().filter(|key| needs.has(key)).collect(),
                        version,
                    )
                };
                kept = blocking(sweep).await;
            }
            Err(error) => tracing::debug!("cannot clear the spool: {}", report::line(&error)),
        }
    }
}

async fn needs(link: &Link, jobs: &Jobs) -> Result<Needs> {
    jobs.catch_up().await?;
    let mut needs = Needs::default();
    for job in jobs.open_with_files().await? {
        let account = Account::of(&job.sender, &link.directory());
        if let Some(content) = job.content {
            needs.contents.insert((account, content));
        } else if let Some(id) = job.id.filter(|_| job.is_get) {
            needs.gets.insert((account, name_of_get(&job.agent, &id)));
        }
    }
    Ok(needs)
}
