//! A file's content, and the requests that move it to and from the fleet service's spool.

use std::{fmt, str::FromStr};

use data_encoding::HEXLOWER;
use serde::{Deserialize, Serialize};

use crate::{Blob, Invalid};

/// With its message, a piece fits the 1 MiB that some brokers take at most.
pub const MAX_PIECE_BYTES: usize = 512 * 1024;

/// Names bytes by their SHA-256 and their number. As text, which is also safe as a file's name: `<hex>-<number>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Content {
    pub hash: [u8; 32],
    pub bytes: u64,
}

impl fmt::Display for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", HEXLOWER.encode(&self.hash), self.bytes)
    }
}

impl FromStr for Content {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let read = || {
            let (hash, bytes) = text.split_once('-')?;
            let content = Self {
                hash: HEXLOWER.decode(hash.as_bytes()).ok()?.try_into().ok()?,
                bytes: bytes.parse::<i64>().ok()?.try_into().ok()?,
            };
            (content.to_string() == text).then_some(content)
        };
        read().ok_or(Invalid(
            "a content is its SHA-256 in hex, a dash and its size".into(),
        ))
    }
}

impl TryFrom<String> for Content {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

impl From<Content> for String {
    fn from(content: Content) -> Self {
        content.to_string()
    }
}

/// Each is safe to repeat.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Step {
    /// Taken only if `offset` is where the spool's copy ends. With no data, it only asks where that is.
    Write {
        offset: u64,
        data: Blob,
    },
    Read {
        offset: u64,
        max_bytes: usize,
    },
    /// `ctl` has sent its command, or has collected the file.
    Release,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stepped {
    /// How much of the content the spool has. All of it only once that is checked and on disk.
    pub stored: u64,
    pub data: Blob,
}
