//! What the ACL has refused lately, and keeping that from flooding the log.

use std::fmt;

use foldhash::HashMap;
use roost_acl::{Operation, Role};
use roost_proto::{Name, verbs::Denial};
use roost_store::clock::{Now, Stamp};

use crate::wire::{Code, Fault};

const MAX_KINDS: usize = 1_000;
/// Of their topics and fixes, which are kept whole. The list must fit one packet.
const MAX_BYTES: usize = 512 * 1024;
/// How long the same denial, or the drops from one queue, are only counted after they were logged.
pub(super) const QUIET_MS: i64 = 60_000;

/// Lets a burst through, then so many a second.
#[derive(Debug)]
pub(super) struct Pace {
    burst: i64,
    interval_ms: i64,
    /// When the bucket will be full again.
    full_at: i64,
    skipped: u64,
}

/// How many were held back before the one that is let through.
pub(super) struct Skipped(u64);

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 > 0 { write!(f, " ({} other lines like this were left out)", self.0) } else { Ok(()) }
    }
}

impl Pace {
    pub(super) fn new(burst: i64, per_second: i64) -> Self {
        Self { burst, interval_ms: 1_000 / per_second, full_at: 0, skipped: 0 }
    }

    pub(super) fn for_logs() -> Self {
        Self::new(100, 1)
    }

    pub(super) fn admit(&mut self, now: &Now) -> Option<Skipped> {
        let full_at = self.full_at.max(now.uptime()) + self.interval_ms;
        if full_at - now.uptime() > self.burst * self.interval_ms {
            self.skipped += 1;
            return None;
        }
        self.full_at = full_at;
        Some(Skipped(std::mem::take(&mut self.skipped)))
    }
}

/// Who tried what, and where.
type Key = (Name, Operation, String);

#[derive(Debug)]
struct Kind {
    role: String,
    fix: String,
    count: u64,
    /// The running number and the time of the last one.
    last: (u64, Stamp),
    quiet_until: i64,
}

#[derive(Debug)]
pub(crate) struct Denials {
    kinds: HashMap<Key, Kind>,
    /// At least what the kinds take up.
    bytes: usize,
    pub(super) total: u64,
    pace: Pace,
}

impl Default for Denials {
    fn default() -> Self {
        Self { kinds: HashMap::default(), bytes: 0, total: 0, pace: Pace::for_logs() }
    }
}

impl Denials {
    /// Judges an attempt. A denial is counted and logged, and the error is what the client is told.
    pub(super) fn judge(
        &mut self,
        login: &Name,
        role: &Role,
        attempt: Operation,
        topic: &str,
        now: &Now,
    ) -> Result<(), Fault> {
        let Some(refusal) = role.refusal(attempt, login, topic) else { return Ok(()) };
        self.total += 1;
        if self.kinds.len() >= 2 * MAX_KINDS || self.bytes >= 2 * MAX_BYTES {
            self.forget_oldest();
        }
        let kind =
            self.kinds.entry((login.clone(), refusal.operation, topic.into())).or_insert_with(|| Kind {
                role: role.name.clone(),
                fix: String::new(),
                count: 0,
                last: (0, now.stamp()),
                quiet_until: 0,
            });
        // The fix for a retained publish also allows a plain one.
        if kind.count == 0 || attempt == Operation::Retain {
            kind.fix = refusal.fix.to_string();
            self.bytes += topic.len() + kind.fix.len();
        }
        kind.count += 1;
        kind.last = (self.total, now.stamp());
        if now.uptime() >= kind.quiet_until
            && let Some(skipped) = self.pace.admit(now)
        {
            kind.quiet_until = now.uptime() + QUIET_MS;
            let times =
                if kind.count > 1 { format!(" ({} times so far)", kind.count) } else { String::new() };
            let fix = roost_text::printable(&kind.fix);
            tracing::warn!("denied login `{login}`: {refusal}{times}; fix: {fix}{skipped}");
        }
        Err(Fault::new(Code::NotAuthorized, refusal.cause).hint(refusal.fix.hint()))
    }

    /// As many as are listed, the latest first, and what they take up.
    fn latest(&self) -> (Vec<(&Key, &Kind)>, usize) {
        let mut kinds: Vec<_> = self.kinds.iter().collect();
        kinds.sort_unstable_by_key(|(_, kind)| std::cmp::Reverse(kind.last));
        let mut bytes = 0;
        let fitting = kinds.into_iter().take(MAX_KINDS).take_while(|((.., topic), kind)| {
            bytes += topic.len() + kind.fix.len();
            bytes <= MAX_BYTES
        });
        (fitting.collect(), bytes)
    }

    fn forget_oldest(&mut self) {
        let (latest, bytes) = self.latest();
        let oldest_kept = latest.last().map_or(0, |(_, kind)| kind.last.0);
        self.kinds.retain(|_, kind| kind.last.0 >= oldest_kept);
        self.bytes = bytes;
    }

    /// Forgets the denials that the rules no longer cause.
    pub(super) fn retain(&mut self, still_denied: impl Fn(&Name, Operation, &str) -> bool) {
        self.kinds.retain(|(login, operation, topic), _| still_denied(login, *operation, topic));
    }

    /// The latest first.
    pub(crate) fn list(&self, now: &Now) -> Vec<Denial> {
        let denial = |((login, operation, topic), kind): (&Key, &Kind)| {
            let (login, operation, topic, fix) =
                (login.clone(), operation.to_string(), topic.clone(), kind.fix.clone());
            Some(Denial {
                login,
                role: Name::exact(&kind.role)?,
                operation,
                topic,
                count: kind.count,
                last: now.show(kind.last.1),
                fix,
            })
        };
        self.latest().0.into_iter().filter_map(denial).collect()
    }
}
