//! The tables `token` and `joined`.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, ensure};
use roost_proto::{
    Name, SecretHash,
    verbs::{Invitation, TokenInfo},
};
use roost_store::db::{self, Cached, Columns};
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};

use crate::store::Tx;

/// The column `invitation`, as CBOR.
#[derive(Serialize, Deserialize)]
struct StoredInvitation {
    token: Name,
    name: Option<Name>,
    role: Name,
    tags: BTreeSet<Name>,
    reusable: bool,
    replace: bool,
}

impl From<Invitation> for StoredInvitation {
    fn from(
        Invitation {
            token,
            name,
            role,
            tags,
            reusable,
            replace,
        }: Invitation,
    ) -> Self {
        Self {
            token,
            name,
            role,
            tags,
            reusable,
            replace,
        }
    }
}

impl From<StoredInvitation> for Invitation {
    fn from(
        StoredInvitation {
            token,
            name,
            role,
            tags,
            reusable,
            replace,
        }: StoredInvitation,
    ) -> Self {
        Self {
            token,
            name,
            role,
            tags,
            reusable,
            replace,
        }
    }
}

#[derive(Default)]
pub(super) struct Tokens {
    /// The first to expire comes first.
    pub(super) valid: Vec<TokenInfo>,
    pub(super) expired: Vec<Name>,
}

/// One box's use of a token, known by the hash of the secret that it has made.
#[derive(Clone)]
pub(super) struct Use {
    pub(super) token: Name,
    pub(super) hash: SecretHash,
}

#[derive(Clone)]
pub(super) struct Progress {
    pub(super) name: Name,
    pub(super) is_complete: bool,
}

pub(super) fn insert(Tx { db, now }: Tx<'_>, invitation: Invitation, ttl: Duration) -> Result<()> {
    let stored = StoredInvitation::from(invitation);
    db.run(
        "INSERT OR IGNORE INTO token VALUES (?1, ?2, ?3)",
        params![&*stored.token, now.after(ttl), db::cbor(&stored)],
    )?;
    Ok(())
}

pub(super) fn all(Tx { db, now }: Tx<'_>) -> Result<Tokens> {
    let sql = "SELECT invitation, expires, (SELECT count(*) FROM joined WHERE token = login) FROM token ORDER BY expires";
    let read = |row: &Row<'_>| Ok((row.cbor::<StoredInvitation>(0)?, row.get(1)?, row.get(2)?));
    let mut tokens = Tokens::default();
    for (stored, expires, uses) in db.rows(sql, [], read)? {
        if now.until(expires) > 0 {
            tokens.valid.push(TokenInfo {
                invitation: stored.into(),
                expires: now.show(expires),
                uses,
            });
        } else {
            tokens.expired.push(stored.token);
        }
    }
    Ok(tokens)
}

pub(super) fn delete(Tx { db, .. }: Tx<'_>, token: &Name) -> Result<()> {
    db.run("DELETE FROM joined WHERE token = ?1", [&**token])?;
    let deleted = db.run("DELETE FROM token WHERE login = ?1", [&**token])?;
    ensure!(deleted > 0, "there is no token `{token}`");
    Ok(())
}

pub(super) fn progress(
    Tx { db, .. }: Tx<'_>,
    Use { token, hash }: &Use,
) -> Result<Option<Progress>> {
    let sql = "SELECT name, complete FROM joined WHERE token = ?1 AND hash = ?2";
    let read = |row: &Row<'_>| {
        Ok(Progress {
            name: row.parsed(0)?,
            is_complete: row.get(1)?,
        })
    };
    Ok(db.first(sql, [&**token, &**hash], read)?)
}

pub(super) fn note_progress(
    Tx { db, .. }: Tx<'_>,
    Use { token, hash }: &Use,
    progress: &Progress,
) -> Result<()> {
    db.run(
        "REPLACE INTO joined VALUES (?1, ?2, ?3, ?4)",
        (&**token, &**hash, &*progress.name, progress.is_complete),
    )?;
    Ok(())
}
