//! Commands that were sent to a login of this box which has since been removed. The history has given them up, so
//! they must never start.

use anyhow::Result;
use roost_proto::{Incarnation, Reply};
use roost_store::db::{Cached, Columns};

use super::{
    admission::{Admission, Login},
    rows::{Entry, Seq},
    step::Turn,
};

impl Turn<'_> {
    /// Gives up what an earlier login left unstarted. True if what has come by the network may start.
    pub(super) fn check_login(&self) -> Result<bool> {
        let Some(Login {
            credential,
            admission,
        }) = &self.step.login
        else {
            return Ok(true);
        };
        let read = |row: &rusqlite::Row<'_>| {
            Ok((
                row.parsed_or_null::<Incarnation>(0)?,
                row.get::<_, Option<String>>(1)?,
            ))
        };
        let (known, known_credential) = self
            .db
            .first("SELECT incarnation, credential FROM journal", [], read)?
            .unwrap_or_default();
        let incarnation = match admission {
            Admission::Awaited | Admission::Refused => return Ok(false),
            Admission::Unreachable => {
                return Ok(known_credential.is_none_or(|known| known == credential.0));
            }
            Admission::Admitted(incarnation) => incarnation,
        };
        if known.is_some() && incarnation.is_some() && known != *incarnation {
            self.give_up_unstarted()?;
        }
        if known != *incarnation || known_credential.as_ref() != Some(&credential.0) {
            self.db.run(
                "UPDATE journal SET incarnation = ?1, credential = ?2",
                (incarnation.as_deref(), &credential.0),
            )?;
        }
        Ok(true)
    }

    fn give_up_unstarted(&self) -> Result<()> {
        for seq in self.db.rows(
            "SELECT seq FROM command WHERE state < 2 AND state = 0",
            [],
            |row| row.get::<_, Seq>(0),
        )? {
            if let Some(entry) = Entry::open_by_seq(self.db, seq)? {
                self.finish(
                    &entry,
                    Reply::withdrawn("it was sent to a login of this box that has been removed"),
                )?;
            }
        }
        Ok(())
    }
}
