//! Which files the open jobs need.

use anyhow::Result;
use roost_proto::{
    Args, CommandId, Content, Name,
    errand::{self, Errand},
};
use roost_store::db::{Cached, Columns};
use rusqlite::{Connection, Row};

use super::rows::OPEN;

/// One whose sender and box are still the logins that they were.
pub(crate) struct OpenJob {
    pub(crate) sender: Name,
    pub(crate) agent: Name,
    pub(crate) id: Option<CommandId>,
    /// What its box may fetch.
    pub(crate) content: Option<Content>,
    /// Its box may send a file.
    pub(crate) is_get: bool,
}

const SELECT: &str = "SELECT sender, agent, id, action, args FROM job";

fn read(row: &Row<'_>) -> rusqlite::Result<OpenJob> {
    let args: Args = row.cbor(4)?;
    Ok(OpenJob {
        sender: row.parsed(0)?,
        agent: row.parsed(1)?,
        id: row.parsed_or_null(2)?,
        content: errand::content_for(&args),
        is_get: matches!(Errand::of(&row.parsed(3)?, &args), Some(Ok(Errand::Get(_)))),
    })
}

/// At least all that have a file.
pub(super) fn all(db: &Connection) -> Result<Vec<OpenJob>> {
    let sql = format!(
        "{SELECT} INDEXED BY job_not_ok WHERE {OPEN} AND orphaned = 0 AND instr(args, CAST('@' AS BLOB))"
    );
    Ok(db.rows(&sql, [], read)?)
}

pub(super) fn with_id(
    db: &Connection,
    agent: &Name,
    sender: &Name,
    id: &CommandId,
) -> Result<Vec<OpenJob>> {
    let sql = format!(
        "{SELECT} INDEXED BY job_by_id WHERE id = ?1 AND agent = ?2 AND sender = ?3 AND {OPEN} AND orphaned = 0"
    );
    Ok(db.rows(&sql, [&**id, &**agent, &**sender], read)?)
}
