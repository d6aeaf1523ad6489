//! What one login holds of each resource, and whether it may have more. No I/O.

use std::{cell::Cell, fmt, rc::Rc, task::Waker};

use roost_proto::{LoginName, usage::Share};
use roost_share::share_of;

use super::{
    company::{Company, Guest},
    line::{Line, Ticket},
    resource::{Capacity, Resource},
    turn::Turn,
};
use crate::mqtt::{
    limits::Limits,
    wire::{Code, Fault},
};

const RESOURCES: usize = Resource::ALL.len();
/// A login that has been slowed in so many seconds in a row counts as over its share.
const SLOWED_SECONDS: u8 = 3;

/// A login that takes less of each second on the network thread asks for little.
const LITTLE_TIME_MS: u64 = 20;

type Amounts = [Cell<u64>; RESOURCES];

/// What all logins hold together.
pub(super) struct Pool {
    capacities: [Capacity; RESOURCES],
    used: Amounts,
    has_pressure: Cell<bool>,
    pub(super) company: Company,
}

impl Pool {
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            capacities: Resource::ALL.map(|resource| resource.capacity(limits)),
            used: Amounts::default(),
            has_pressure: Cell::new(false),
            company: Company::default(),
        }
    }

    pub(super) fn total(&self, resource: Resource) -> u64 {
        self.used[resource as usize].get()
    }

    #[inline]
    pub(super) fn take_pressure(&self) -> bool {
        self.has_pressure.take()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rank {
    Ordinary,
    /// Its share is never less than a reserve.
    Admin,
    /// It works for all the others, so their shares are its bound.
    Unlimited,
}

struct Holdings {
    login: LoginName,
    pool: Rc<Pool>,
    rank: Cell<Rank>,
    used: Amounts,
    /// For each resource: whether it has met its share in this second, and in how many before it in a row.
    hits: [Cell<(bool, u8)>; RESOURCES],
    /// Cutting its queues back has not helped, and is not tried again in this second.
    is_past_relief: Cell<bool>,
    /// Its connections that are not read from until a charge ends.
    slowed: Line,
    /// In this second, it is another login's doing if it is slowed for the disk or the thread.
    is_excused: Cell<bool>,
    turn: Turn,
}

/// Clones are the same account.
#[derive(Clone)]
pub(crate) struct Account(Rc<Holdings>);

impl PartialEq for Account {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.login.fmt(f)
    }
}

impl Account {
    pub(super) fn open(login: LoginName, pool: Rc<Pool>) -> Self {
        Self(Rc::new(Holdings {
            login,
            pool,
            rank: Cell::new(Rank::Ordinary),
            used: Amounts::default(),
            hits: Default::default(),
            is_past_relief: Cell::new(false),
            slowed: Line::default(),
            is_excused: Cell::new(false),
            turn: Turn::default(),
        }))
    }

    /// One that is no login's, and whose charges count against nobody.
    pub(crate) fn alone(limits: &Limits) -> Self {
        Self::open("nobody".parse().unwrap(), Rc::new(Pool::new(limits)))
    }

    pub(crate) fn login(&self) -> &LoginName {
        &self.0.login
    }

    pub(crate) fn rank(&self) -> Rank {
        self.0.rank.get()
    }

    pub(crate) fn set_rank(&self, rank: Rank) {
        self.0.rank.set(rank);
    }

    pub(crate) fn turn(&self) -> &Turn {
        &self.0.turn
    }

    pub(super) fn is_in_use(&self) -> bool {
        Rc::strong_count(&self.0) > 1
    }

    #[inline]
    pub(crate) fn used(&self, resource: Resource) -> u64 {
        self.0.used[resource as usize].get()
    }

    /// The most that it may hold at present.
    #[inline]
    pub(crate) fn share(&self, resource: Resource) -> u64 {
        let pool = &self.0.pool;
        let capacity = pool.capacities[resource as usize];
        let others = pool.total(resource) - self.used(resource);
        let fair = capacity
            .whole
            .map_or(u64::MAX, |whole| share_of(whole, others));
        match self.rank() {
            Rank::Ordinary => fair.min(capacity.per_login),
            Rank::Admin => fair.max(capacity.reserve).min(capacity.per_login),
            Rank::Unlimited => u64::MAX,
        }
    }

    #[inline]
    pub(crate) fn is_over(&self, resource: Resource) -> bool {
        self.used(resource) > self.share(resource)
    }

    #[inline]
    pub(crate) fn has_room(&self, resource: Resource, amount: u64) -> bool {
        self.used(resource) + amount <= self.share(resource)
    }

    /// Whether it has met its share in this second, or all logins together have taken nearly all there is.
    pub(crate) fn is_short_of(&self, resource: Resource) -> bool {
        let pool = &self.0.pool;
        let whole = pool.capacities[resource as usize].whole;
        let (has_hit, _) = self.0.hits[resource as usize].get();
        has_hit || whole.is_some_and(|whole| pool.total(resource) > whole / 4 * 3)
    }

    /// Refuses what would take it over its share.
    #[inline]
    pub(crate) fn check(&self, resource: Resource, amount: u64) -> Result<(), Fault> {
        if self.has_room(resource, amount) {
            return Ok(());
        }
        Err(self.refusal(resource))
    }

    pub(crate) fn refusal(&self, resource: Resource) -> Fault {
        self.note_hit(resource);
        let reason = format!(
            "login `{}` has used its share of {}, which is {} (limits.{})",
            self.login(),
            resource.limit().resource,
            self.share(resource),
            resource.setting(),
        );
        Fault::new(Code::QuotaExceeded, reason).hint("`ctl clients` shows what each login uses")
    }

    /// For a message that may push out older ones. Past the share it has the login's queues cut back, and it is let in
    /// for an eighth more, which covers the step until then.
    #[inline]
    pub(crate) fn stretches_to(&self, resource: Resource, amount: u64) -> bool {
        let wanted = self.used(resource) + amount;
        let share = self.share(resource);
        if wanted <= share {
            return true;
        }
        self.note_hit(resource);
        if !self.0.is_past_relief.get() {
            self.0.pool.has_pressure.set(true);
        }
        wanted <= share + share / 8
    }

    pub(crate) fn note_past_relief(&self) {
        self.0.is_past_relief.set(true);
    }

    pub(crate) fn note_hit(&self, resource: Resource) {
        self.0.hits[resource as usize].update(|(_, before)| (true, before));
    }

    fn as_guest(&self) -> Guest {
        Some(Rc::as_ptr(&self.0).addr())
    }

    /// It has sent something.
    #[inline]
    pub(crate) fn note_activity(&self, uptime: i64) {
        let time_ms = self
            .used(Resource::Time)
            .max(self.0.turn.busy_time().as_millis() as u64);
        if time_ms < LITTLE_TIME_MS {
            self.0.pool.company.note(self.as_guest(), uptime);
        }
    }

    #[inline]
    pub(crate) fn has_company(&self, uptime: i64) -> bool {
        self.0.pool.company.has_other_than(self.as_guest(), uptime)
    }

    pub(crate) fn charge(&self, resource: Resource, amount: u64) -> Charge {
        self.adjust(resource, 0, amount);
        Charge {
            account: self.clone(),
            resource,
            amount,
        }
    }

    #[inline]
    fn adjust(&self, resource: Resource, old: u64, new: u64) {
        for amounts in [&self.0.used, &self.0.pool.used] {
            amounts[resource as usize].update(|used| used - old + new);
        }
        let is_awaited = matches!(
            resource,
            Resource::Input | Resource::Unread | Resource::Commit
        );
        // Not at the first free byte, which would let one message through at a time.
        if is_awaited
            && new < old
            && !self.0.slowed.is_empty()
            && self.used(resource) <= self.share(resource) / 4 * 3
        {
            self.wake_slowed();
        }
    }

    /// Has a connection woken once it may go on.
    pub(crate) fn slow_down(&self, resource: Resource, ticket: &mut Option<Ticket>, waker: &Waker) {
        self.note_hit(resource);
        self.0.slowed.join(ticket, waker);
    }

    pub(super) fn wake_slowed(&self) {
        self.0.slowed.wake_first(usize::MAX);
    }

    pub(crate) fn excuse(&self) {
        self.0.is_excused.set(true);
    }

    /// Whether it has met this share in each of the last few seconds.
    pub(crate) fn keeps_hitting(&self, resource: Resource) -> bool {
        let (_, seconds) = self.0.hits[resource as usize].get();
        seconds >= SLOWED_SECONDS
    }

    /// Gives the resources whose shares it has been over in the second that has ended.
    pub(super) fn close_second(&self) -> Vec<Resource> {
        let time_ms = self.0.turn.take_busy_time().as_millis() as u64;
        self.adjust(Resource::Time, self.used(Resource::Time), time_ms);
        if self.is_over(Resource::Time) {
            self.note_hit(Resource::Time);
        }
        self.0.is_past_relief.set(false);
        if self.0.is_excused.take() {
            self.0.hits[Resource::Commit as usize].take();
            self.0.hits[Resource::Time as usize].take();
        }
        let was_over = |&resource: &Resource| {
            let hits = &self.0.hits[resource as usize];
            let (has_hit, before) = hits.get();
            let seconds = if has_hit { before.saturating_add(1) } else { 0 };
            hits.set((false, seconds));
            has_hit && (seconds >= SLOWED_SECONDS || !resource.counts_only_if_lasting())
        };
        Resource::ALL.into_iter().filter(was_over).collect()
    }

    pub(crate) fn describe(&self) -> impl Iterator<Item = Share> {
        let counted = Resource::ALL
            .into_iter()
            .filter(|&it| !matches!(it, Resource::Queue | Resource::Copies));
        counted.map(|resource| self.describe_one(resource))
    }

    pub(crate) fn describe_one(&self, resource: Resource) -> Share {
        Share {
            resource: resource.limit().resource.into(),
            used: self.used(resource),
            share: Some(self.share(resource)).filter(|&share| share < u64::MAX),
        }
    }
}

/// An amount that an account holds until this is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    account: Account,
    resource: Resource,
    amount: u64,
}

impl Charge {
    pub(crate) fn account(&self) -> &Account {
        &self.account
    }

    pub(crate) fn amount(&self) -> u64 {
        self.amount
    }

    #[inline]
    pub(crate) fn set(&mut self, amount: u64) {
        if amount != self.amount {
            self.account.adjust(self.resource, self.amount, amount);
            self.amount = amount;
        }
    }

    #[inline]
    pub(crate) fn add(&mut self, amount: u64) {
        self.set(self.amount + amount);
    }

    #[inline]
    pub(crate) fn subtract(&mut self, amount: u64) {
        self.set(self.amount - amount);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accounts<const N: usize>() -> [Account; N] {
        let limits = Limits {
            connections: 90,
            ..Limits::default()
        };
        let pool = Rc::new(Pool::new(&limits));
        [(); N].map(|()| Account::open("lamp".parse().unwrap(), pool.clone()))
    }

    fn connect_all(account: &Account) -> Vec<Charge> {
        let connect = || {
            account.check(Resource::Connections, 1).ok()?;
            Some(account.charge(Resource::Connections, 1))
        };
        std::iter::from_fn(connect).take(1_000).collect()
    }

    #[test]
    fn greedy_logins_leave_room_for_the_next_and_all_of_them_for_the_admin() {
        let [admin, greedy @ ..] = accounts::<8>();
        let held = greedy.each_ref().map(connect_all);
        assert_eq!(held.each_ref().map(Vec::len), [45, 30, 10, 4, 1, 0, 0]);
        admin.set_rank(Rank::Admin);
        assert_eq!(connect_all(&admin).len(), 16);
        drop(held);
        assert_eq!(connect_all(&greedy[6]).len(), 45);
    }

    #[test]
    fn a_refusal_is_reported_at_once_and_being_slowed_only_when_it_lasts() {
        let [account] = accounts();
        let reports = [true, true, false, true, true, true].map(|is_slowed| {
            if is_slowed {
                account.note_hit(Resource::Commit);
            }
            account.close_second().len()
        });
        assert_eq!(reports, [0, 0, 0, 0, 0, 1]);
        connect_all(&account);
        assert_eq!(account.close_second(), [Resource::Connections]);
    }
}
