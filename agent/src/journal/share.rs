//! Each sender's share of the journal. An id is kept for a month, so one script in a loop could otherwise close the box
//! to everybody for that long.

use anyhow::Result;
use roost_proto::{Name, Reply, Status};
use roost_share::share_of;
use roost_store::db::Tally;
use rusqlite::Connection;

/// For the commands of all senders, without their output. Half of it holds some 300,000 ids.
const WHOLE_BYTES: u64 = 192 << 20;

const BYTES: Tally = Tally {
    name: "bytes_by_sender",
    tables: &["command"],
    login: "row.sender",
    amount: "160 + 2 * ifnull(length(row.id), 0) + ifnull(length(row.pending), 0) + ifnull(length(row.reply), 0)",
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    HasRoom,
    /// It has used half of its share. A built-in that changes nothing is answered, and its id not kept.
    Heavy,
    /// Its commands are refused. Their ids are kept, so that a second copy is refused too.
    Over,
    /// Not even those are kept. It takes an eighth of the share to get from here back to running anything.
    FarOver,
}

impl Standing {
    pub(super) fn of(db: &Connection, journal_bytes: u64, sender: &Name) -> Result<Self> {
        // In a small journal nobody can be near a share, and the tally's memory is saved.
        if sender.is_fleet() || journal_bytes < WHOLE_BYTES / 16 {
            return Ok(Self::HasRoom);
        }
        let (own, others) = BYTES.split(db, sender)?;
        Ok(Self::with(own, share_of(WHOLE_BYTES, others)))
    }

    fn with(own: u64, share: u64) -> Self {
        match own {
            _ if own > share + share / 8 => Self::FarOver,
            _ if own > share => Self::Over,
            _ if own > share / 2 => Self::Heavy,
            _ => Self::HasRoom,
        }
    }
}

pub(super) fn refusal(sender: &Name) -> Reply {
    Reply::because(
        Status::Refused,
        format!(
            "login `{sender}` is over its share of this box's journal; it gets room as its commands finish, and their ids pass 31 days"
        ),
    )
}
