//! What the ACL has refused lately, and keeping that from flooding the log.

use std::fmt;

use foldhash::HashMap;
use roost_acl::{Operation, Role};
use roost_proto::{Name, text, time, verbs::Denial};

use crate::{
    deadline::Now,
    wire::{Code, Fault},
};

const MAX_KINDS: usize = 1_000;
const MAX_TOPIC_CHARS: usize = 200;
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

    pub(super) fn admit(&mut self, now: Now) -> Option<Skipped> {
        let full_at = self.full_at.max(now.monotonic) + self.interval_ms;
        if full_at - now.monotonic > self.burst * self.interval_ms {
            self.skipped += 1;
            return None;
        }
        self.full_at = full_at;
        Some(Skipped(std::mem::take(&mut self.skipped)))
    }
}

#[derive(Debug)]
struct Kind {
    role: String,
    fix: String,
    count: u64,
    /// The running number and the time of the last one.
    last: (u64, i64),
    quiet_until: i64,
}

#[derive(Debug)]
pub(crate) struct Denials {
    kinds: HashMap<(Name, Operation, String), Kind>,
    pub(super) total: u64,
    pace: Pace,
}

impl Default for Denials {
    fn default() -> Self {
        Self { kinds: HashMap::default(), total: 0, pace: Pace::for_logs() }
    }
}

impl Denials {
    /// Counts and logs a denial, and gives what the client is told.
    pub(super) fn record(
        &mut self,
        login: &Name,
        role: &Role,
        operation: Operation,
        topic: &str,
        now: Now,
    ) -> Fault {
        let refusal = role.refusal(operation, login, topic);
        self.total += 1;
        if self.kinds.len() >= 2 * MAX_KINDS {
            let mut ages: Vec<_> = self.kinds.values().map(|kind| kind.last.0).collect();
            let oldest_kept = *ages.select_nth_unstable(MAX_KINDS).1;
            self.kinds.retain(|_, kind| kind.last.0 >= oldest_kept);
        }
        let key = (login.clone(), operation, text::clipped(topic, MAX_TOPIC_CHARS).into_owned());
        let new = || Kind {
            role: role.name.clone(),
            fix: refusal.fix.clone(),
            count: 0,
            last: (0, 0),
            quiet_until: 0,
        };
        let kind = self.kinds.entry(key).or_insert_with(new);
        (kind.count, kind.last) = (kind.count + 1, (self.total, now.wall));
        if now.monotonic >= kind.quiet_until
            && let Some(skipped) = self.pace.admit(now)
        {
            kind.quiet_until = now.monotonic + QUIET_MS;
            let times =
                if kind.count > 1 { format!(" ({} times so far)", kind.count) } else { String::new() };
            tracing::warn!("denied login `{login}`: {refusal}{times}; to allow it, {}{skipped}", refusal.fix);
        }
        Fault::new(Code::NotAuthorized, refusal.cause)
            .hint(format!("{}, then reload the broker", refusal.fix))
    }

    /// Forgets the denials that the rules no longer cause.
    pub(super) fn retain(&mut self, still_denied: impl Fn(&Name, Operation, &str) -> bool) {
        self.kinds.retain(|(login, operation, topic), _| still_denied(login, *operation, topic));
    }

    /// The latest first.
    pub(crate) fn list(&self) -> Vec<Denial> {
        let mut kinds: Vec<_> = self.kinds.iter().collect();
        kinds.sort_unstable_by_key(|(_, kind)| std::cmp::Reverse(kind.last));
        let denial = |((login, operation, topic), kind): (&(Name, Operation, String), &Kind)| {
            let (login, operation, topic, fix) =
                (login.clone(), operation.to_string(), topic.clone(), kind.fix.clone());
            Some(Denial {
                login,
                role: Name::exact(&kind.role)?,
                operation,
                topic,
                count: kind.count,
                last: time::from_ms(kind.last.1),
                fix,
            })
        };
        kinds.into_iter().take(MAX_KINDS).filter_map(denial).collect()
    }
}
