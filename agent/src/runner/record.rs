//! What a runner leaves on disk. The file has two slots that take turns, so that a power cut tears only the newer one.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
    sync::Arc,
};

use roost_proto::{Blob, Encoding};
use serde::{Deserialize, Serialize};

/// Starts a slot, and names its format. The length and the CRC-32 of the CBOR follow.
const MAGIC: &[u8; 8] = b"ROOSTR01";
/// Room for the head and the tail of both streams.
const SLOT_BYTES: usize = 288 * 1024;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// The action's process id and start time, once it has them.
    pub(crate) process: Option<(i32, i64)>,
    /// An uptime.
    pub(crate) started: i64,
    pub(crate) duration_ms: u64,
    pub(crate) limit_ms: u64,
    pub(crate) stdout: Blob,
    pub(crate) stderr: Blob,
    pub(crate) bytes_left_out: u64,
    pub(crate) end: Option<End>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum End {
    NotStarted(String),
    Exited(i32),
    Signalled(i32),
    TimedOut {
        is_gone: bool,
    },
    Cancelled {
        is_gone: bool,
    },
    /// It has asked for its reboot, or the box has begun to go down while it ran.
    Rebooting,
    /// The runner itself was told to end.
    Stopped,
}

pub(super) struct Writer {
    file: Arc<File>,
    /// How many records have been written.
    serial: u64,
}

impl Writer {
    pub(super) fn new(file: File) -> Self {
        Self {
            file: file.into(),
            serial: 0,
        }
    }

    pub(super) fn write(&mut self, record: &Record) -> io::Result<()> {
        let body = Encoding::Cbor.encode(&(self.serial, record));
        let length = (body.len() as u32).to_be_bytes();
        let checksum = crc32fast::hash(&body).to_be_bytes();
        let slot = [MAGIC.as_slice(), &length, &checksum, &body].concat();
        self.file
            .write_all_at(&slot, self.serial % 2 * SLOT_BYTES as u64)?;
        self.serial += 1;
        Ok(())
    }

    /// It begins at once, on another thread. If it fails, a power cut makes the job `interrupted`.
    pub(super) fn sync(&self) -> impl Future<Output = ()> + use<> {
        let file = self.file.clone();
        let synced = tokio::task::spawn_blocking(move || file.sync_all());
        async { _ = synced.await }
    }
}

/// What is in a record's file.
#[derive(Debug, PartialEq)]
pub(crate) enum Found {
    /// No runner has written to it.
    Blank,
    Record(Box<Record>),
    Unreadable,
}

pub(crate) fn read(file: io::Result<File>) -> Found {
    let mut bytes = Vec::new();
    match file.and_then(|file| file.take(2 * SLOT_BYTES as u64).read_to_end(&mut bytes)) {
        Ok(0) => Found::Blank,
        Ok(_) => newest(&bytes).map_or(Found::Unreadable, |record| Found::Record(record.into())),
        Err(_) => Found::Unreadable,
    }
}

fn newest(bytes: &[u8]) -> Option<Record> {
    let slots = bytes.chunks(SLOT_BYTES).filter_map(read_slot);
    let (_, record) = slots.max_by_key(|(serial, _)| *serial)?;
    Some(record)
}

fn read_slot(slot: &[u8]) -> Option<(u64, Record)> {
    let (length, rest) = slot.strip_prefix(MAGIC)?.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let body = rest.get(..u32::from_be_bytes(*length) as usize)?;
    let is_whole = crc32fast::hash(body).to_be_bytes() == *checksum;
    Encoding::Cbor.decode(body).ok().filter(|_| is_whole)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_format_1_opens_whole() {
        let record = newest(include_bytes!(
            "../../../tests/fixtures/runner-format-1.record"
        ))
        .unwrap();
        assert_eq!(
            (record.end, record.limit_ms),
            (Some(End::Exited(3)), 600_000)
        );
        assert_eq!([record.stdout.0, record.stderr.0], [b"out\n", b"err\n"]);
    }

    #[test]
    fn a_torn_write_of_the_largest_record_leaves_the_one_before() {
        let kept = vec![0xff; roost_proto::HEAD_BYTES + roost_proto::TAIL_BYTES];
        let record = |duration_ms| Record {
            duration_ms,
            stdout: Blob(kept.clone()),
            stderr: Blob(kept.clone()),
            ..Record::default()
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(read(file.reopen()), Found::Blank);
        let mut writer = Writer::new(file.reopen().unwrap());
        let mut rng = fastrand::Rng::with_seed(16);
        let mut before = Vec::new();
        for turn in 0..20 {
            writer.write(&record(turn)).unwrap();
            let after = std::fs::read(&file).unwrap();
            assert_eq!(newest(&after), Some(record(turn)));
            if turn > 1 {
                let cut = turn as usize % 2 * SLOT_BYTES + rng.usize(9..20);
                let torn = [&after[..cut], &before[cut..]].concat();
                assert_eq!(newest(&torn), Some(record(turn - 1)));
            }
            before = after;
        }
    }
}
