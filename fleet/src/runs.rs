//! How far each run of a plan has got, so that it can be resumed from any machine.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, anyhow};
use roost_host::report::Hinted;
use roost_proto::{
    MAX_TTL, Name, Status,
    verbs::{self, Note},
};
use roost_store::{
    clock::Stamp,
    db::{Cached, Columns},
};
use rusqlite::{Connection, params};

use crate::{Retention, history::History, service::Service};

/// Agents remember an id for a day longer than this.
const RESUMABLE: Duration = MAX_TTL;

impl Service {
    pub(crate) async fn run(
        &self,
        sender: &Name,
        verbs::Run { id, plan, step, notes }: verbs::Run,
    ) -> Result<BTreeMap<Name, Note>> {
        anyhow::ensure!(
            step.len() <= 32 && plan.0.len() <= 64,
            "the step's name or the plan's digest is too long"
        );
        let sender = sender.clone();
        let update = move |History { db, now }: History<'_>| {
            let (sender, id) = (&*sender, &*id);
            db.run(
                "INSERT OR IGNORE INTO run VALUES (?1, ?2, ?3, ?4)",
                params![sender, id, plan.0, now.stamp()],
            )?;
            let known = db.first(
                "SELECT plan, started FROM run WHERE sender = ?1 AND id = ?2",
                [sender, id],
                |row| <(String, Stamp)>::try_from(row),
            )?;
            match known {
                Some((known, _)) if known != plan.0 => {
                    let error = anyhow!(
                        "the run `{id}` began with another plan, or with other boxes behind its targets"
                    );
                    return Err(error.hint(
                        "put the plan and the tags back as they were, or start anew under another --id",
                    ));
                }
                Some((_, started)) if now.since(started) > RESUMABLE => {
                    let error = anyhow!(
                        "the run `{id}` is over 30 days old, and the boxes may have forgotten its steps"
                    );
                    return Err(error.hint("check the boxes, then start anew under another --id"));
                }
                _ => {}
            }
            for (agent, Note { retries, outcome }) in notes {
                db.run(
                    "REPLACE INTO note VALUES (?1, ?2, ?3, ?4, ?5, ?6)",
                    params![sender, id, step, &*agent, retries, outcome.map(Status::as_str)],
                )?;
            }
            let sql = "SELECT agent, retries, outcome FROM note WHERE sender = ?1 AND run = ?2 AND step = ?3";
            let notes = db.rows(sql, [sender, id, &step], |row| {
                Ok((row.parsed(0)?, Note { retries: row.get(1)?, outcome: row.parsed_or_null(2)? }))
            })?;
            Ok(notes.into_iter().collect())
        };
        self.commit(update).await
    }
}

pub(crate) fn forget(db: &Connection, sender: &Name) -> Result<()> {
    db.run("DELETE FROM note WHERE sender = ?1", [&**sender])?;
    Ok(db.run("DELETE FROM run WHERE sender = ?1", [&**sender]).map(drop)?)
}

pub(crate) fn prune(History { db, now }: History<'_>, retention: Retention) -> Result<()> {
    let oldest_kept = now.certainly_ago(retention.max_age.0.max(2 * RESUMABLE));
    db.run(
        "DELETE FROM note WHERE (sender, run) IN (SELECT sender, id FROM run WHERE started < ?1)",
        [oldest_kept],
    )?;
    db.run("DELETE FROM run WHERE started < ?1", [oldest_kept])?;
    Ok(())
}
