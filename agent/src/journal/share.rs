//! Each sender's share of the journal. An id is kept for a month, so one script in a loop could otherwise close the box
//! to everybody for that long.

use anyhow::Result;
use roost_proto::{JOURNAL_SHARE, Name, Reply, Status, builtin};
use roost_share::share_of;
use roost_store::db::Tally;
use rusqlite::Connection;

use super::rows::Entry;

/// For the finished commands of all senders, without their output. Half of it holds some 250,000 ids.
const FINISHED_BYTES: u64 = 160 << 20;
/// For those that are open. Half of it holds all that the broker queues for a box.
const OPEN_BYTES: u64 = 144 << 20;
/// In a smaller journal nobody can be near a share, and the tallies' memory is saved.
const SMALL_JOURNAL_BYTES: u64 = 12 << 20;

const FINISHED: Tally = Tally {
    name: "finished_by_sender",
    tables: &["command"],
    login: "row.sender",
    amount: "ifnull(160 + 2 * ifnull(length(row.id), 0) + length(row.reply), 0)",
};
const OPEN: Tally = Tally {
    name: "open_by_sender",
    tables: &["command"],
    login: "row.sender",
    amount: "ifnull(160 + length(row.pending), 0)",
};

/// How much of a share is in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    #[default]
    Light,
    OverHalf,
    Over,
    /// By an eighth, which takes days of ageing to undo.
    FarOver,
}

impl Level {
    fn of(db: &Connection, tally: Tally, whole: u64, sender: &Name) -> Result<Self> {
        let (own, others) = tally.split(db, sender)?;
        let share = share_of(whole, others);
        Ok(match own {
            _ if own > share + share / 8 => Self::FarOver,
            _ if own > share => Self::Over,
            _ if own > share / 2 => Self::OverHalf,
            _ => Self::Light,
        })
    }
}

/// What one sender has in the journal.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Standing {
    finished: Level,
    open: Level,
}

impl Standing {
    pub(super) fn of(db: &Connection, journal_bytes: u64, sender: &Name) -> Result<Self> {
        if journal_bytes < SMALL_JOURNAL_BYTES || sender.is_fleet() {
            return Ok(Self::default());
        }
        Ok(Self {
            finished: Level::of(db, FINISHED, FINISHED_BYTES, sender)?,
            open: Level::of(db, OPEN, OPEN_BYTES, sender)?,
        })
    }

    pub(super) fn is_over(self) -> bool {
        self.finished.max(self.open) >= Level::Over
    }

    /// A refused id is kept, so that a second copy is refused too, until the sender is so far over that any will be.
    pub(super) fn keeps_ids(self) -> bool {
        self.finished < Level::FarOver
    }

    /// For a command that is answered as soon as it has come.
    pub(super) fn keeps_id_of(self, entry: &Entry) -> bool {
        let is_harmless = [builtin::PING, builtin::INFO].contains(&&*entry.action);
        // A courier looks its result up by the id. The fleet service's own commands can all be repeated.
        match entry {
            _ if entry.pending.by_drive => true,
            _ if entry.sender.is_fleet() => false,
            _ if is_harmless => self.finished == Level::Light,
            _ => self.keeps_ids(),
        }
    }
}

pub(super) fn refusal(sender: &Name) -> Reply {
    let cure = "it gets room as its commands finish, and as their ids pass 31 days";
    Reply::because(
        Status::Refused,
        format!("login `{sender}` {JOURNAL_SHARE}; {cure}"),
    )
}
