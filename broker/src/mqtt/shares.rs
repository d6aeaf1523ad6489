//! No login can starve another: each has an account, with a share of everything that they all use.
//!
//! Whatever takes up a resource holds a [`Charge`] on its login's [`Account`], which ends when it is dropped. What
//! cannot be taken back is refused at the share, and what flows is slowed. Queues are cut back by `hub/relieve.rs`.

mod account;
mod company;
mod line;
mod resource;
mod turn;

use std::{collections::BTreeMap, ops::Bound, rc::Rc};

use roost_proto::{LoginName, usage::Excess};
use roost_share::Excesses;
use roost_store::clock::Now;

use self::account::Pool;
pub(crate) use self::{
    account::{Account, Charge, Rank},
    line::Ticket,
    resource::{Resource, SMALL_PACKET_BYTES},
};
use super::limits::Limits;

pub(super) struct Shares {
    pool: Rc<Pool>,
    accounts: BTreeMap<LoginName, Account>,
    excesses: Excesses,
}

impl Shares {
    pub(super) fn new(limits: &Limits) -> Self {
        let pool = Rc::new(Pool::new(limits));
        Self {
            accounts: BTreeMap::new(),
            excesses: Excesses::default(),
            pool,
        }
    }

    pub(super) fn account(&mut self, login: &LoginName) -> Account {
        let open = || Account::open(login.clone(), self.pool.clone());
        self.accounts
            .entry(login.clone())
            .or_insert_with(open)
            .clone()
    }

    /// By name, from a bound on.
    pub(super) fn accounts(&self, from: Bound<&LoginName>) -> impl Iterator<Item = &Account> {
        let range = self
            .accounts
            .range::<LoginName, _>((from, Bound::Unbounded));
        range.map(|(_, account)| account)
    }

    pub(super) fn total(&self, resource: Resource) -> u64 {
        self.pool.total(resource)
    }

    /// Whether a queue has taken its login over a share since the last call.
    #[inline]
    pub(super) fn take_pressure(&self) -> bool {
        self.pool.take_pressure()
    }

    /// Those that are over their share of a resource, the one that holds the most first.
    pub(super) fn over(&self, resource: Resource) -> Vec<Account> {
        let all = self.accounts.values();
        let mut over: Vec<_> = all.filter(|it| it.is_over(resource)).cloned().collect();
        over.sort_by_key(|account| std::cmp::Reverse(account.used(resource)));
        over
    }

    /// Somebody who has yet to log in is at the door.
    pub(super) fn note_stranger(&self, now: &Now) {
        self.pool.company.note(None, now.uptime());
    }

    /// Lets those who are slowed look again: a share also grows when others give something up.
    pub(super) fn wake_slowed(&self) {
        self.accounts.values().for_each(Account::wake_slowed);
    }

    /// Once a second: says who has met a limit, and closes the accounts that nothing uses.
    pub(super) fn close_second(&mut self, now: &Now) {
        self.accounts.retain(|login, account| {
            for resource in account.close_second() {
                self.excesses.note(login, resource.limit(), now);
            }
            account.is_in_use()
        });
    }

    pub(super) fn excesses(&self, now: &Now) -> Vec<Excess> {
        self.excesses.list(now)
    }
}
