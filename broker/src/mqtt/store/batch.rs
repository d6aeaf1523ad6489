//! All that one commit writes.

use std::sync::LazyLock;

use roost_store::{clock::Stamp, db};
use rusqlite::{Connection, types::ValueRef};

use super::{
    change::Change,
    ids::RowId,
    retained,
    row::{Flags, NewRow, Progress, checksum},
};
use crate::mqtt::message::{Message, SendOptions};

/// Rows go in this many to a statement, which halves their cost.
const ROWS_PER_INSERT: usize = 32;
const COLUMNS: usize = 10;
/// An emptied batch keeps its buffers up to this size.
const KEPT_BYTES: usize = 1 << 20;

/// What a failed commit gave up.
#[derive(Debug, Default)]
pub(crate) struct Unstored {
    /// In ascending order.
    rows: Vec<RowId>,
}

impl Unstored {
    pub(crate) fn has(&self, row: Option<RowId>) -> bool {
        row.is_some_and(|row| self.rows.binary_search(&row).is_ok())
    }
}

#[derive(Debug)]
struct Pending {
    id: RowId,
    row: NewRow,
    flags: Flags,
    expires: Option<Stamp>,
    /// Where its subscription identifiers, topic, properties and payload start in the batch's bytes, and where they end.
    bounds: [usize; 5],
}

#[derive(Debug, Default)]
pub(super) struct Batch {
    rows: Vec<Pending>,
    bytes: Vec<u8>,
    changes: Vec<Change>,
    retained: Vec<retained::Write>,
    retained_bytes: usize,
    removed: Vec<RowId>,
    /// The commit before it has failed.
    is_retry: bool,
}

impl Batch {
    pub(super) fn is_empty(&self) -> bool {
        !self.is_retry && self.retained.is_empty() && self.has_only_retained()
    }

    fn has_only_retained(&self) -> bool {
        self.rows.is_empty() && self.changes.is_empty() && self.removed.is_empty()
    }

    pub(super) fn changes(&self) -> usize {
        self.changes.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes.len()
            + self.retained_bytes
            + self.rows.len() * size_of::<Pending>()
            + self.changes.len() * size_of::<Change>()
    }

    pub(super) fn insert(
        &mut self,
        id: RowId,
        row: NewRow,
        message: &Message,
        options: &SendOptions,
    ) {
        let mut bounds = [self.bytes.len(); 5];
        self.bytes.extend(
            options
                .subscription_ids
                .iter()
                .flat_map(|id| id.to_be_bytes()),
        );
        let parts = [
            message.topic.as_bytes(),
            &message.properties,
            &message.payload,
        ];
        for (bound, part) in bounds[1..].iter_mut().zip(parts) {
            *bound = self.bytes.len();
            self.bytes.extend_from_slice(part);
        }
        bounds[4] = self.bytes.len();
        let flags = Flags::new(options, row);
        self.rows.push(Pending {
            id,
            row,
            flags,
            expires: message.expires.stamp(),
            bounds,
        });
    }

    pub(super) fn remove(&mut self, row: RowId) {
        self.removed.push(row);
    }

    pub(super) fn change(&mut self, change: Change) {
        self.changes.push(change);
    }

    pub(super) fn retain(&mut self, write: retained::Write) {
        let (topic, retained) = &write;
        let content = retained
            .as_ref()
            .map_or(topic.len(), |it| it.message.size());
        self.retained_bytes += content + size_of::<retained::Write>();
        self.retained.push(write);
    }

    pub(super) fn clear(&mut self) {
        let capacity = self.bytes.capacity()
            + self.removed.capacity() * size_of::<RowId>()
            + self.changes.capacity() * size_of::<Change>()
            + self.retained.capacity() * size_of::<retained::Write>();
        if capacity > KEPT_BYTES {
            *self = Self::default();
        }
        self.rows.clear();
        self.bytes.clear();
        self.changes.clear();
        self.retained.clear();
        self.retained_bytes = 0;
        self.removed.clear();
        self.is_retry = false;
    }

    /// Takes on what a failed batch must try again, and gives the rest. Retained messages are their keeper's business.
    pub(super) fn take_over(&mut self, failed: &mut Self) -> Unstored {
        self.changes.splice(..0, failed.changes.drain(..));
        self.removed.append(&mut failed.removed);
        self.is_retry = true;
        let mut rows = Vec::new();
        for pending in failed.rows.drain(..) {
            if pending.row.is_refusable {
                rows.push(pending.id);
                continue;
            }
            let [start, .., end] = pending.bounds;
            let bounds = pending.bounds.map(|bound| bound - start + self.bytes.len());
            self.bytes.extend_from_slice(&failed.bytes[start..end]);
            self.rows.push(Pending { bounds, ..pending });
        }
        rows.sort_unstable();
        Unstored { rows }
    }

    /// The retained messages go first: if the rest then fails, they can be put back, and a queued message cannot.
    pub(super) fn commit(
        &mut self,
        queues: &Connection,
        retained: &Connection,
    ) -> anyhow::Result<()> {
        if self.is_retry {
            db::overwrite_failed_commit(retained)?;
            db::overwrite_failed_commit(queues)?;
        }
        if !self.retained.is_empty() {
            db::transact(retained, |db| {
                for write in &self.retained {
                    retained::write(db, write)?;
                }
                Ok(())
            })?;
        }
        if !self.has_only_retained() {
            db::transact(queues, |db| Ok(self.write(db)?))?;
        }
        Ok(())
    }

    fn write(&mut self, db: &Connection) -> rusqlite::Result<()> {
        static INSERT_MANY: LazyLock<String> = LazyLock::new(|| insert_sql(ROWS_PER_INSERT));
        static INSERT_ONE: LazyLock<String> = LazyLock::new(|| insert_sql(1));
        let (full, rest) = self.rows.as_chunks::<ROWS_PER_INSERT>();
        for rows in full {
            self.write_rows(db, &INSERT_MANY, rows)?;
        }
        for row in rest.chunks(1) {
            self.write_rows(db, &INSERT_ONE, row)?;
        }
        for change in &self.changes {
            change.write(db)?;
        }
        self.removed.sort_unstable();
        let mut delete = db.prepare_cached("DELETE FROM message WHERE id BETWEEN ?1 AND ?2")?;
        for run in self.removed.chunk_by(|row, next| row.0 + 1 == next.0) {
            delete.execute([run[0].0, run[run.len() - 1].0])?;
        }
        Ok(())
    }

    fn write_rows(&self, db: &Connection, sql: &str, rows: &[Pending]) -> rusqlite::Result<usize> {
        let mut insert = db.prepare_cached(sql)?;
        for (index, value) in rows.iter().flat_map(|row| self.columns(row)).enumerate() {
            insert.raw_bind_parameter(index + 1, value)?;
        }
        insert.raw_execute()
    }

    fn columns(&self, pending: &Pending) -> [ValueRef<'_>; COLUMNS] {
        let [ids, topic, properties, payload, end] = pending.bounds;
        [
            ValueRef::Integer(pending.id.0),
            ValueRef::Integer(pending.row.session.0),
            ValueRef::Integer(Progress::new(pending.row.packet_id, false).0),
            ValueRef::Integer(pending.flags.0.into()),
            pending
                .expires
                .map_or(ValueRef::Null, |stamp| ValueRef::Integer(stamp.0)),
            ValueRef::Blob(&self.bytes[ids..topic]),
            ValueRef::Text(&self.bytes[topic..properties]),
            ValueRef::Blob(&self.bytes[properties..payload]),
            ValueRef::Blob(&self.bytes[payload..end]),
            ValueRef::Integer(checksum(pending.expires, &[&self.bytes[topic..end]]).into()),
        ]
    }
}

fn insert_sql(rows: usize) -> String {
    let row = format!("({})", ["?"; COLUMNS].join(","));
    format!(
        "INSERT OR REPLACE INTO message VALUES {}",
        vec![row; rows].join(",")
    )
}
