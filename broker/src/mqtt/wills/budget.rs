//! How much each login's wills may make the disk write. No I/O.
//!
//! It matters for a client whose will is new each time, which then writes some 30 MB a day.

use foldhash::HashMap;
use roost_proto::LoginName;
use roost_store::clock::Now;

use crate::mqtt::log::{Pace, QUIET_MS};

#[derive(Clone, Copy)]
pub(super) enum Occasion {
    Connect,
    /// One commit takes all that is due.
    Tick,
}

struct Budget {
    commits_at_connect: Pace,
    commits_at_tick: Pace,
    kib: Pace,
    /// The uptime of the last tick that it has paid for.
    paid_tick: Option<i64>,
    warnings: Pace,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            commits_at_connect: Pace::every(64, 120_000),
            commits_at_tick: Pace::every(64, 60_000),
            kib: Pace::every(4_096, 20_000),
            paid_tick: None,
            warnings: Pace::every(1, QUIET_MS),
        }
    }
}

impl Budget {
    fn pay_for_commit(&mut self, occasion: Occasion, now: &Now) -> bool {
        let tick = Some(now.uptime());
        match occasion {
            Occasion::Connect => self.commits_at_connect.admit(now).is_some(),
            Occasion::Tick => {
                if self.paid_tick != tick && self.commits_at_tick.admit(now).is_some() {
                    self.paid_tick = tick;
                }
                self.paid_tick == tick
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Budgets(HashMap<LoginName, Budget>);

impl Budgets {
    /// Whether the login may write so many bytes now. It has then paid for them.
    pub(super) fn pay(
        &mut self,
        login: &LoginName,
        occasion: Occasion,
        bytes: usize,
        now: &Now,
    ) -> bool {
        let budget = self.0.entry(login.clone()).or_default();
        let kib = bytes.div_ceil(1_024) as i64;
        let is_paid = budget.kib.has_room(kib, now)
            && budget.pay_for_commit(occasion, now)
            && budget.kib.admit_many(kib, now).is_some();
        let is_late = !is_paid && matches!(occasion, Occasion::Tick);
        if is_late && budget.warnings.admit(now).is_some() {
            tracing::warn!("login {login} changes its wills so often that they are saved late");
        }
        is_paid
    }

    pub(super) fn forget(&mut self, login: &LoginName) {
        self.0.remove(login);
    }
}
