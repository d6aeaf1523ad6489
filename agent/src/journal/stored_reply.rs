//! A final reply as the journal has it, in CBOR. Its output is stored apart, and goes earlier.

use roost_proto::{CommandId, Digest, Name, Reply, Status};
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct StoredReply {
    id: Option<CommandId>,
    action: Option<Name>,
    status: Status,
    exit_code: Option<i32>,
    truncated: bool,
    duration_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    started: Option<bool>,
    digest: Option<Digest>,
}

impl StoredReply {
    /// Gives its stdout and stderr too.
    pub(super) fn split(reply: Reply) -> (Self, [Vec<u8>; 2]) {
        let stored = Self {
            id: reply.id,
            action: reply.action,
            status: reply.status,
            exit_code: reply.exit_code,
            truncated: reply.truncated,
            duration_ms: reply.duration_ms,
            reason: reply.reason,
            started: reply.started,
            digest: reply.digest,
        };
        (stored, [reply.stdout.0, reply.stderr.0])
    }
}

impl From<StoredReply> for Reply {
    fn from(stored: StoredReply) -> Self {
        Self {
            id: stored.id,
            action: stored.action,
            exit_code: stored.exit_code,
            truncated: stored.truncated,
            duration_ms: stored.duration_ms,
            reason: stored.reason,
            started: stored.started,
            digest: stored.digest,
            ..Self::new(stored.status)
        }
    }
}
