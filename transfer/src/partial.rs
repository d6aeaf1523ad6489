//! A file that is arriving, and the hash that checks it.

use std::{fmt, fs::File, io, os::unix::fs::FileExt};

use anyhow::{Result, ensure};
use ring::digest::{Context, SHA256};
use roost_proto::Content;

const READ_BYTES: usize = 256 * 1024;
/// So much at most waits in the page cache. More would hold up the stores' own fsyncs on a slow card.
const SYNC_BYTES: u64 = 16 << 20;

/// What has arrived is not what was announced.
#[derive(Debug)]
pub struct Damaged;

impl fmt::Display for Damaged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("what has arrived does not match its hash: the file has changed while it was sent, or a disk has damaged it")
    }
}

impl std::error::Error for Damaged {}

#[derive(Clone)]
struct Hasher {
    context: Context,
    bytes: u64,
}

impl Hasher {
    fn new() -> Self {
        Self {
            context: Context::new(&SHA256),
            bytes: 0,
        }
    }

    fn of(file: &File, max_bytes: u64) -> io::Result<Self> {
        let mut hasher = Self::new();
        let mut buffer = vec![0; READ_BYTES.min(max_bytes.try_into().unwrap_or(usize::MAX))];
        loop {
            let wanted = (max_bytes - hasher.bytes).min(buffer.len() as u64) as usize;
            match file.read_at(&mut buffer[..wanted], hasher.bytes)? {
                0 => return Ok(hasher),
                length => hasher.add(&buffer[..length]),
            }
        }
    }

    fn add(&mut self, data: &[u8]) {
        self.context.update(data);
        self.bytes += data.len() as u64;
    }

    fn content(&self) -> Content {
        let hash = self.context.clone().finish();
        Content {
            hash: hash.as_ref().try_into().expect("32 bytes"),
            bytes: self.bytes,
        }
    }
}

/// Of as much as the file has now. What is appended meanwhile is left out.
pub fn content_of(file: &File) -> io::Result<Content> {
    Ok(Hasher::of(file, file.metadata()?.len())?.content())
}

pub struct Partial {
    file: File,
    content: Content,
    hasher: Hasher,
}

impl Partial {
    /// Goes on from what the file has. It must be open for reading and writing.
    pub fn open(file: File, content: Content) -> io::Result<Self> {
        let hasher = Hasher::of(&file, content.bytes)?;
        file.set_len(hasher.bytes)?;
        Ok(Self {
            file,
            content,
            hasher,
        })
    }

    pub fn bytes(&self) -> u64 {
        self.hasher.bytes
    }

    pub fn is_full(&self) -> bool {
        self.bytes() == self.content.bytes
    }

    pub fn append(&mut self, data: &[u8]) -> Result<()> {
        let before = self.bytes();
        ensure!(
            data.len() as u64 <= self.content.bytes - before,
            "more has come than was announced"
        );
        self.file.write_all_at(data, before)?;
        self.hasher.add(data);
        if before / SYNC_BYTES != self.bytes() / SYNC_BYTES {
            self.file.sync_data()?;
        }
        Ok(())
    }

    /// Makes it durable. If it is [`Damaged`], it is emptied instead.
    pub fn finish(&mut self) -> Result<()> {
        if self.hasher.content() == self.content {
            return Ok(self.file.sync_all()?);
        }
        self.file.set_len(0)?;
        self.hasher = Hasher::new();
        Err(Damaged.into())
    }
}
