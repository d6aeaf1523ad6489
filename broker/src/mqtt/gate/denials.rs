//! What the ACL has refused lately.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use roost_acl::{Operation, Role};
use roost_proto::Name;
use roost_store::clock::{Now, Stamp};

use crate::mqtt::{
    log::{Pace, QUIET_MS},
    wire::{Code, Fault},
};

const MAX_KINDS: usize = 1_000;
/// Of their topics and fixes, which are kept whole. The list must fit one packet.
const MAX_BYTES: usize = 512 * 1024;

/// Who tried what, and where.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attempt {
    pub(crate) login: Name,
    pub(crate) operation: Operation,
    pub(crate) topic: String,
}

/// One kind of attempt that has been refused.
#[derive(Clone, Debug)]
pub(crate) struct Denial {
    pub(crate) attempt: Attempt,
    pub(crate) role: String,
    pub(crate) fix: String,
    pub(crate) count: u64,
    pub(crate) last: Stamp,
    /// The running number of the last one.
    number: u64,
    quiet_until: i64,
}

impl Denial {
    fn bytes(&self) -> usize {
        self.attempt.topic.len() + self.fix.len()
    }
}

#[derive(Debug)]
pub(super) struct Denials {
    kinds: HashMap<Attempt, Denial>,
    /// At least what the kinds take up.
    bytes: usize,
    total: u64,
    pace: Pace,
}

impl Default for Denials {
    fn default() -> Self {
        Self {
            kinds: HashMap::default(),
            bytes: 0,
            total: 0,
            pace: Pace::for_logs(),
        }
    }
}

impl Denials {
    /// Judges an attempt. A denial is counted and logged, and the error is what the client is told.
    pub(super) fn judge(
        &mut self,
        login: &Name,
        role: &Role,
        operation: Operation,
        topic: &str,
        now: &Now,
    ) -> Result<(), Fault> {
        let Some(refusal) = role.refusal(operation, login, topic) else {
            return Ok(());
        };
        self.total += 1;
        if self.kinds.len() >= 2 * MAX_KINDS || self.bytes >= 2 * MAX_BYTES {
            self.forget_oldest();
        }
        let attempt = Attempt {
            login: login.clone(),
            operation: refusal.operation,
            topic: topic.into(),
        };
        let denial = self
            .kinds
            .entry(attempt)
            .or_insert_with_key(|attempt| Denial {
                attempt: attempt.clone(),
                role: role.name.clone(),
                fix: String::new(),
                count: 0,
                last: now.stamp(),
                number: 0,
                quiet_until: 0,
            });
        // The fix for a retained publish also allows a plain one.
        if denial.count == 0 || operation == Operation::Retain {
            denial.fix = refusal.fix.to_string();
            self.bytes += denial.bytes();
        }
        denial.count += 1;
        denial.number = self.total;
        denial.last = now.stamp();
        if now.uptime() >= denial.quiet_until
            && let Some(skipped) = self.pace.admit(now)
        {
            denial.quiet_until = now.uptime() + QUIET_MS;
            let times = match denial.count {
                1 => String::new(),
                count => format!(" ({count} times so far)"),
            };
            let fix = roost_text::printable(&denial.fix);
            tracing::warn!("denied login `{login}`: {refusal}{times}; fix: {fix}{skipped}");
        }
        Err(Fault::new(Code::NotAuthorized, refusal.cause).hint(refusal.fix.hint()))
    }

    /// As many as are listed, the latest first. Each login gets its latest in before any gets a second.
    fn latest(&self) -> Vec<&Denial> {
        let mut denials: Vec<_> = self.kinds.values().collect();
        denials.sort_unstable_by_key(|denial| Reverse(denial.number));
        let mut of_login = HashMap::<_, usize>::default();
        denials.sort_by_cached_key(|denial| {
            let later_ones = of_login.entry(&denial.attempt.login).or_default();
            *later_ones += 1;
            *later_ones
        });
        let mut bytes = 0;
        let fits = |denial: &&Denial| {
            bytes += denial.bytes();
            bytes <= MAX_BYTES
        };
        let mut listed: Vec<_> = denials
            .into_iter()
            .take(MAX_KINDS)
            .take_while(fits)
            .collect();
        listed.sort_unstable_by_key(|denial| Reverse(denial.number));
        listed
    }

    fn forget_oldest(&mut self) {
        let kept: HashSet<u64> = self.latest().iter().map(|denial| denial.number).collect();
        self.kinds.retain(|_, denial| kept.contains(&denial.number));
        self.bytes = self.kinds.values().map(Denial::bytes).sum();
    }

    /// Forgets the denials that the rules no longer cause.
    pub(super) fn retain(&mut self, still_denied: impl Fn(&Name, Operation, &str) -> bool) {
        self.kinds
            .retain(|attempt, _| still_denied(&attempt.login, attempt.operation, &attempt.topic));
    }

    pub(super) fn list(&self) -> Vec<Denial> {
        self.latest().into_iter().cloned().collect()
    }

    pub(super) fn total(&self) -> u64 {
        self.total
    }
}
