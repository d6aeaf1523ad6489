//! How far each run of a plan has got, so that it can be resumed from any machine.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, anyhow, ensure};
use roost_host::report::Hinted;
use roost_proto::{
    Digest, MAX_TTL, Name, Status,
    verbs::{self, Note},
};
use roost_store::{
    clock::Stamp,
    db::{Cached, Columns, Tally},
};
use rusqlite::{Connection, Row, params};

use crate::store::Tx;

/// Agents remember an id for a day longer than this.
const RESUMABLE: Duration = MAX_TTL;

/// Of one login: a daily plan of five steps on a thousand boxes, for as long as runs are kept. They take up to 100 MB.
const MAX_ROWS: u64 = 500_000;
const ROWS: Tally = Tally {
    name: "run_rows_by_sender",
    tables: &["run", "note"],
    login: "row.sender",
    amount: "1",
};

/// Starts or resumes a run, adds notes to one of its steps, and gives all notes of that step.
pub(crate) fn update(tx: Tx<'_>, sender: &Name, run: verbs::Run) -> Result<BTreeMap<Name, Note>> {
    let verbs::Run {
        id,
        plan,
        step,
        notes,
    } = run;
    ensure!(
        step.len() <= 32 && plan.0.len() <= 64,
        "the step's name or the plan's digest is too long"
    );
    let (own_rows, _) = ROWS.split(tx.db, sender)?;
    if own_rows > MAX_ROWS {
        let error = anyhow!(
            "login `{sender}` is over its share of runs: it has {MAX_ROWS} steps on record"
        );
        return Err(error.hint("wait until its oldest runs have aged out, or use another login"));
    }
    start_or_resume(tx, sender, &id, &plan)?;
    for (agent, Note { retries, outcome }) in notes {
        tx.db.run(
            "INSERT INTO note VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT DO UPDATE SET retries = ?5, outcome = ?6",
            params![
                &**sender,
                &*id,
                step,
                &*agent,
                retries,
                outcome.map(Status::as_str)
            ],
        )?;
    }
    let sql =
        "SELECT agent, retries, outcome FROM note WHERE sender = ?1 AND run = ?2 AND step = ?3";
    let note = |row: &Row<'_>| {
        Ok((
            row.parsed(0)?,
            Note {
                retries: row.get(1)?,
                outcome: row.parsed_or_null(2)?,
            },
        ))
    };
    Ok(tx
        .db
        .rows(sql, [&**sender, &*id, &step], note)?
        .into_iter()
        .collect())
}

fn start_or_resume(Tx { db, now }: Tx<'_>, sender: &str, id: &str, plan: &Digest) -> Result<()> {
    db.run(
        "INSERT OR IGNORE INTO run VALUES (?1, ?2, ?3, ?4)",
        params![sender, id, plan.0, now.stamp()],
    )?;
    let sql = "SELECT plan, started FROM run WHERE sender = ?1 AND id = ?2";
    let (known, started): (String, Stamp) =
        db.query_row(sql, [sender, id], |row| row.try_into())?;
    if known != plan.0 {
        let error = anyhow!(
            "the run `{id}` began with another plan, or with other boxes behind its targets"
        );
        return Err(error.hint(
            "put the plan and the tags back as they were, or start anew under another --id",
        ));
    }
    if now.since(started) > RESUMABLE {
        let error = anyhow!(
            "the run `{id}` is over 30 days old, and the boxes may have forgotten its steps"
        );
        return Err(error.hint("check the boxes, then start anew under another --id"));
    }
    Ok(())
}

pub(super) fn forget(db: &Connection, sender: &Name) -> Result<()> {
    db.run("DELETE FROM note WHERE sender = ?1", [&**sender])?;
    db.run("DELETE FROM run WHERE sender = ?1", [&**sender])?;
    Ok(())
}

pub(super) fn prune(Tx { db, now }: Tx<'_>, max_age: Duration) -> Result<()> {
    let oldest_kept = now.certainly_ago(max_age.max(2 * RESUMABLE));
    db.run(
        "DELETE FROM note WHERE (sender, run) IN (SELECT sender, id FROM run WHERE started < ?1)",
        [oldest_kept],
    )?;
    db.run("DELETE FROM run WHERE started < ?1", [oldest_kept])?;
    Ok(())
}
