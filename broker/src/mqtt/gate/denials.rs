//! What the ACL has refused lately, and who has failed to log in.

use std::{cmp::Reverse, net::IpAddr};

use foldhash::{HashMap, HashSet};
use roost_acl::{Operation, Role};
use roost_proto::LoginName;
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
pub(crate) enum Attempt {
    Topic {
        login: LoginName,
        operation: Operation,
        topic: String,
    },
    /// There is no login for a name that is none. It may be a password in the wrong field.
    Connect {
        login: Option<LoginName>,
        address: IpAddr,
    },
}

impl Attempt {
    pub(crate) fn login(&self) -> Option<&LoginName> {
        match self {
            Self::Topic { login, .. } => Some(login),
            Self::Connect { login, .. } => login.as_ref(),
        }
    }
}

/// One kind of attempt that has been refused.
#[derive(Clone, Debug)]
pub(crate) struct Denial {
    pub(crate) attempt: Attempt,
    pub(crate) role: Option<String>,
    /// Of the last failed login.
    pub(crate) client_id: Option<String>,
    pub(crate) fix: String,
    pub(crate) count: u64,
    pub(crate) last: Stamp,
    /// The running number of the last one.
    number: u64,
    quiet_until: i64,
}

impl Denial {
    fn bytes(&self) -> usize {
        let subject = match &self.attempt {
            Attempt::Topic { topic, .. } => topic.len(),
            Attempt::Connect { .. } => self.client_id.as_ref().map_or(0, String::len),
        };
        subject + self.fix.len() + self.attempt.login().map_or(0, |login| login.len())
    }
}

fn as_listed(client_id: &str) -> String {
    roost_text::clipped(client_id, 100).into()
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
        login: &LoginName,
        role: &Role,
        operation: Operation,
        topic: &str,
        now: &Now,
    ) -> Result<(), Fault> {
        let Some(refusal) = role.refusal(operation, login, topic) else {
            return Ok(());
        };
        let attempt = Attempt::Topic {
            login: login.clone(),
            operation: refusal.operation,
            topic: topic.into(),
        };
        self.count(&attempt, now, |denial| {
            denial.role = Some(role.name.clone());
            // The fix for a retained publish also allows a plain one.
            if denial.fix.is_empty() || operation == Operation::Retain {
                denial.fix = refusal.fix.to_string();
            }
        });
        if let Some(denial) = self.kinds.get_mut(&attempt)
            && now.uptime() >= denial.quiet_until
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

    /// The handshake logs it.
    pub(super) fn note_failed_login(
        &mut self,
        login: Option<LoginName>,
        role: Option<String>,
        address: IpAddr,
        client_id: &str,
        now: &Now,
    ) {
        let fix = match &login {
            None => "its name is no login: correct it on the device, or add it with `ctl user add`",
            Some(login) if login.is_anonymous() => {
                "it sends no name: give it a login, or set `anonymous` in broker.toml"
            }
            Some(_) => {
                "its password is wrong: correct it on the device, or set another with `ctl user passwd`"
            }
        };
        self.count(&Attempt::Connect { login, address }, now, |denial| {
            denial.role = role;
            denial.client_id = Some(as_listed(client_id));
            denial.fix = fix.into();
        });
    }

    pub(super) fn forget_failed_login(
        &mut self,
        login: Option<LoginName>,
        address: IpAddr,
        client_id: &str,
    ) {
        let attempt = Attempt::Connect { login, address };
        let denial = self.kinds.get(&attempt);
        if denial.is_some_and(|denial| denial.client_id == Some(as_listed(client_id))) {
            self.kinds.remove(&attempt);
        }
    }

    fn count(&mut self, attempt: &Attempt, now: &Now, describe: impl FnOnce(&mut Denial)) {
        self.total += 1;
        if self.kinds.len() >= 2 * MAX_KINDS || self.bytes >= 2 * MAX_BYTES {
            self.forget_oldest();
        }
        let denial = self.kinds.entry(attempt.clone()).or_insert_with(|| Denial {
            attempt: attempt.clone(),
            role: None,
            client_id: None,
            fix: String::new(),
            count: 0,
            last: now.stamp(),
            number: 0,
            quiet_until: 0,
        });
        let bytes_before = if denial.count == 0 { 0 } else { denial.bytes() };
        describe(denial);
        self.bytes += denial.bytes().saturating_sub(bytes_before);
        denial.count += 1;
        denial.number = self.total;
        denial.last = now.stamp();
    }

    /// As many as are listed, the latest first. Each login gets its latest in before any gets a second.
    fn latest(&self) -> Vec<&Denial> {
        let mut denials: Vec<_> = self.kinds.values().collect();
        denials.sort_unstable_by_key(|denial| Reverse(denial.number));
        let mut of_login = HashMap::<_, usize>::default();
        denials.sort_by_cached_key(|denial| {
            let later_ones = of_login.entry(denial.attempt.login()).or_default();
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

    pub(super) fn retain(&mut self, is_kept: impl Fn(&Attempt) -> bool) {
        self.kinds.retain(|attempt, _| is_kept(attempt));
    }

    pub(super) fn list(&self) -> Vec<Denial> {
        self.latest().into_iter().cloned().collect()
    }

    pub(super) fn total(&self) -> u64 {
        self.total
    }
}
