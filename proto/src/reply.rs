//! What an agent says about a command.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Blob, CommandId, Digest, Invalid, Name};

/// In the reason of a refusal, after the sender's name. The fleet service then names that login to its owner.
pub const JOURNAL_SHARE: &str = "is over its share of this box's journal";

/// What a final reply has of each stream. That fits a 2 MiB packet even in JSON, where one byte can become six.
pub const HEAD_BYTES: usize = 96 * 1024;
pub const TAIL_BYTES: usize = 32 * 1024;
const LEFT_OUT: &str = " bytes of output are left out";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// It ran, and exited with 0.
    Ok,
    /// It ran, and exited with something else.
    Failed,
    /// It ran, and was killed at its time limit.
    Timeout,
    /// It was withdrawn before it started, or killed on request. [`Reply::started`] says which.
    Cancelled,
    /// It never ran, and sending it again as it is will not help.
    Refused,
    /// It never ran: its deadline passed first.
    Expired,
    /// It may have run, and nobody knows how it ended.
    Interrupted,
    Running,
    Queued,
}

impl Status {
    pub const ALL: [Self; 9] = {
        use Status::*;
        [
            Ok,
            Failed,
            Timeout,
            Cancelled,
            Refused,
            Expired,
            Interrupted,
            Running,
            Queued,
        ]
    };

    pub fn is_final(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Failed => "failed",
            Self::Timeout => "timeout",
            Self::Cancelled => "cancelled",
            Self::Refused => "refused",
            Self::Expired => "expired",
            Self::Interrupted => "interrupted",
            Self::Running => "running",
            Self::Queued => "queued",
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Status {
    type Err = Invalid;

    fn from_str(typed: &str) -> Result<Self, Invalid> {
        Self::ALL
            .into_iter()
            .find(|status| status.as_str().eq_ignore_ascii_case(typed))
            .ok_or_else(|| {
                let known = roost_text::listed(Self::ALL.map(Self::as_str));
                Invalid(format!(
                    "{} is not a status: use one of {known}",
                    roost_text::quoted(typed)
                ))
            })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reply {
    pub id: Option<CommandId>,
    pub action: Option<Name>,
    pub status: Status,
    pub exit_code: Option<i32>,
    #[serde(default)]
    pub stdout: Blob,
    #[serde(default)]
    pub stderr: Blob,
    /// The middle of an output, or all of an old one, is missing.
    #[serde(default)]
    pub truncated: bool,
    pub duration_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// With `cancelled`: whether the action had started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started: Option<bool>,
    /// Tells the answers to two different commands under one id apart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<Digest>,
    /// With `running`: where this piece of stdout and of stderr starts in the whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offsets: Option<[usize; 2]>,
    /// The box that the fleet service is speaking of. An agent's own replies name it in their topic.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<Name>,
}

impl Reply {
    /// A reply with no output, which names no command yet.
    pub fn new(status: Status) -> Self {
        Self {
            id: None,
            action: None,
            status,
            exit_code: None,
            stdout: Blob::default(),
            stderr: Blob::default(),
            truncated: false,
            duration_ms: None,
            reason: None,
            started: None,
            digest: None,
            offsets: None,
            agent: None,
        }
    }

    pub fn because(status: Status, reason: impl Into<String>) -> Self {
        Self {
            reason: Some(reason.into()),
            ..Self::new(status)
        }
    }

    /// `cancelled`, for a command that never started.
    pub fn withdrawn(reason: impl Into<String>) -> Self {
        Self {
            started: Some(false),
            ..Self::because(Status::Cancelled, reason)
        }
    }

    /// Says that so many bytes of output are missing, if any are. `how` follows that sentence.
    pub fn note_left_out(&mut self, bytes: u64, how: impl fmt::Display) {
        if bytes > 0 {
            self.truncated = true;
            self.reason.get_or_insert(format!("{bytes}{LEFT_OUT}{how}"));
        }
    }

    /// For one who has had the output in another way.
    pub fn forget_output(&mut self) {
        self.stdout = Blob::default();
        self.stderr = Blob::default();
        self.truncated = false;
        self.reason = self.reason.take().and_then(|reason| {
            let kept: Vec<_> = reason
                .split("; ")
                .filter(|it| !it.contains(LEFT_OUT))
                .collect();
            (!kept.is_empty()).then(|| kept.join("; "))
        });
    }

    /// Whether it says that the action never ran, and will not.
    pub fn never_started(&self) -> bool {
        matches!(self.status, Status::Refused | Status::Expired) || self.started == Some(false)
    }

    /// Names the command that this answers.
    pub fn about(self, id: Option<&CommandId>, action: &Name, digest: &Digest) -> Self {
        Self {
            id: id.cloned(),
            action: Some(action.clone()),
            digest: Some(digest.clone()),
            ..self
        }
    }
}
