//! Live messages: what passes between a sender and a box about a command that is open.
//!
//! They take the topics of commands and replies, so the same grants cover them. They are CBOR, have the user property
//! [`LIVE`](crate::property::LIVE), and are never stored. Whoever asks must ask again if no answer comes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Blob, CommandId, Name, Reply, errand::Put, verbs};

/// How long a box keeps output for a reader that it does not hear from. Two reconnects fit in it.
pub const HOLD: Duration = Duration::from_secs(30);
/// Of an [`Ask`], with its topic and properties.
pub const MAX_ASK_BYTES: usize = 8_192;

/// What the sender of a command wants to hear while it is open, beyond `running`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Follow {
    /// What it waits behind, and no output.
    Status,
    /// That, and all output, which it will [`Read`].
    Output,
}

impl Follow {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Status => "status",
            Self::Output => "output",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Status, Self::Output]
            .into_iter()
            .find(|follow| follow.as_str() == name)
    }
}

/// To a box. None is a valid [`Command`](crate::Command), so an agent that does not know them runs nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ask {
    Read(Read),
    /// Nothing more is to be kept for this reader.
    Leave {
        id: CommandId,
        reader: u64,
    },
    /// What has it printed? The fleet service names another sender in the user properties.
    Peek {
        id: CommandId,
    },
    /// Before a `put` is sent: would it need its content?
    Compare(Put),
}

impl Ask {
    /// Of the running command that it is about.
    pub fn id(&self) -> Option<&CommandId> {
        match self {
            Self::Read(Read { id, .. }) | Self::Leave { id, .. } | Self::Peek { id } => Some(id),
            Self::Compare(_) => None,
        }
    }
}

/// Asks for one [`Piece`], as soon as there is one, in place of this reader's last request. All before `from` may go.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Read {
    pub id: CommandId,
    /// Chosen at random by each reader.
    pub reader: u64,
    /// Echoed in the piece.
    pub turn: u64,
    /// That of the last piece. For another, `from` counts as the start.
    pub run: Option<u64>,
    /// In stdout and in stderr.
    pub from: [u64; 2],
    /// With 0, an empty piece comes at once.
    pub max_bytes: usize,
}

/// From a box.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Answer {
    Piece(Piece),
    /// To a peek: `running`, with as much output as a final reply would have.
    Printed(Box<Reply>),
    /// Not if the file is there already, or the `put` would be refused.
    Compared {
        needs_content: bool,
    },
    /// Unasked: so much of the command's file has crossed the box's link.
    Moved {
        bytes: u64,
        of: u64,
    },
    /// To the fleet service, which answers with a live message that has the same Correlation Data.
    Files(verbs::Files),
    /// Unasked: the command waits for another. Only its own sender is told which.
    Waiting {
        behind: Option<(Name, CommandId)>,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    pub reader: u64,
    pub turn: u64,
    /// Changes when a repeatable action starts again.
    pub run: u64,
    /// Where these parts of stdout and stderr start. Past `from`, if what lay between is gone.
    pub offsets: [u64; 2],
    pub output: [Blob; 2],
    /// The action has ended, and printed no more than this.
    pub is_last: bool,
}

impl Piece {
    pub fn bytes(&self) -> usize {
        self.output.iter().map(|Blob(part)| part.len()).sum()
    }

    /// Where the next one starts.
    pub fn ends(&self) -> [u64; 2] {
        [0, 1].map(|stream| self.offsets[stream].saturating_add(self.output[stream].0.len() as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Command, Encoding};

    #[test]
    fn no_ask_is_a_command_and_no_command_an_ask() {
        let id: CommandId = "7".parse().unwrap();
        let peek = Encoding::Cbor.encode(&Ask::Peek { id: id.clone() });
        assert!(Command::decode(Encoding::Cbor, &peek).is_err());
        for id in [None, Some(id)] {
            let command = Encoding::Cbor.encode(&Command {
                id,
                ..Command::default()
            });
            assert!(Encoding::Cbor.decode::<Ask>(&command).is_err());
        }
        assert!(Encoding::Cbor.decode::<Ask>(b"").is_err());
    }
}
