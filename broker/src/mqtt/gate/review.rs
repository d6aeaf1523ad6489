//! Holding the stored queues to new rules, a few rows at a time. No I/O.

use bytestring::ByteString;
use foldhash::{HashMap, HashSet};
use roost_acl::Directory;
use roost_proto::LoginName;

use super::verdict::{Verdict, verdict};
use crate::mqtt::{
    policy::Policy,
    store::{Commit, RowId, RowSummary, SessionKey},
};

/// The stored messages that may not be delivered.
#[derive(Default)]
pub(crate) struct Forbidden {
    pub(crate) to_remove: HashSet<RowId>,
    pub(crate) to_withhold: HashSet<RowId>,
}

pub(crate) struct Review {
    /// Tells its rows from those that were fetched for one that it has replaced.
    number: u64,
    /// Rows that are still on their way to the disk must be judged too.
    awaited: Option<Commit>,
    /// Later ones were let in under the new rules.
    last_row: RowId,
    receivers: HashMap<SessionKey, (LoginName, ByteString)>,
    forbidden: Forbidden,
}

impl Review {
    pub(crate) fn new(
        replaced: Option<Self>,
        receivers: HashMap<SessionKey, (LoginName, ByteString)>,
        awaited: Option<Commit>,
        last_row: RowId,
    ) -> Self {
        Self {
            number: replaced.map_or_else(|| fastrand::u64(..1 << 63), |it| it.number + 1),
            awaited,
            last_row,
            receivers,
            forbidden: Forbidden::default(),
        }
    }

    pub(crate) fn number(&self) -> u64 {
        self.number
    }

    /// True if the scan can start now that this commit has ended.
    pub(crate) fn note_commit(&mut self, ended: Commit) -> bool {
        self.awaited.take_if(|awaited| *awaited <= ended).is_some()
    }

    /// Gives the row to go on after, unless it is done.
    pub(crate) fn judge(
        &mut self,
        rows: &[RowSummary],
        directory: &Directory,
        policy: &dyn Policy,
    ) -> Option<RowId> {
        for row in rows.iter().take_while(|row| row.id <= self.last_row) {
            let Some((login, client_id)) = self.receivers.get(&row.session) else {
                continue;
            };
            let envelope = policy.envelope(&row.topic);
            let depends_on_author = row.is_vouched && row.packet_id.is_none();
            match verdict(
                directory,
                (login, client_id),
                &row.topic,
                envelope,
                depends_on_author,
            ) {
                Verdict::Remove => _ = self.forbidden.to_remove.insert(row.id),
                Verdict::Withhold => _ = self.forbidden.to_withhold.insert(row.id),
                Verdict::Deliver => {}
            }
        }
        rows.last()
            .map(|row| row.id)
            .filter(|&row| row < self.last_row)
    }

    pub(crate) fn into_findings(self) -> Forbidden {
        self.forbidden
    }
}
