//! What the spool has, what it may take, and what may go. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use roost_host::report::Hinted;
use roost_proto::Content;
use roost_share::{Limit, share_of};
use roost_text::size;

use super::key::{Account, Key};
use crate::config::FileLimits;

pub(crate) const SPOOL: Limit = Limit {
    resource: "spool",
    effect: "its files are refused",
};

/// Between its upload and its command, no job speaks for a file. So long a `ctl` that has died keeps it.
const HOLD: Duration = Duration::from_secs(600);
/// The holds are forgotten at a restart, and `ctl` gives up within this.
const HOLD_AFTER_RESTART: Duration = Duration::from_secs(60);
/// Another `ctl` may be about to send a command for the same file.
const HOLD_AFTER_RELEASE: Duration = Duration::from_secs(3);
/// For an upload to be resumed, and for a file from a box to be collected.
const KEEP_PARTIAL: Duration = Duration::from_secs(86_400);
const KEEP_UNCOLLECTED: Duration = Duration::from_secs(7 * 86_400);
/// An upload that has been idle for so long gives way to another of its login.
const ABANDONED: Duration = Duration::from_secs(30);
const MAX_FILES_PER_LOGIN: usize = 1_000;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct OverShare(String);

#[derive(Debug)]
struct Item {
    /// A whole file that is on disk has `None`.
    stored: Option<u64>,
    touched: Instant,
    /// How old it was then.
    age: Duration,
    /// Until then it is kept for a command that is about to be sent.
    held_until: Instant,
}

/// What the open jobs need.
#[derive(Debug, Default)]
pub(super) struct Needs {
    pub(super) contents: BTreeSet<(Account, Content)>,
    pub(super) gets: BTreeSet<(Account, String)>,
}

impl Needs {
    pub(super) fn has(&self, key: &Key) -> bool {
        match &key.get {
            None => self.contents.contains(&(key.account.clone(), key.content)),
            Some(job) => self.gets.contains(&(key.account.clone(), job.clone())),
        }
    }
}

#[derive(Debug)]
pub(super) struct Stock {
    limits: FileLimits,
    items: BTreeMap<Key, Item>,
}

impl Stock {
    pub(super) fn new(limits: FileLimits) -> Self {
        Self {
            limits,
            items: BTreeMap::new(),
        }
    }

    /// A file that was there at the start. `stored` is `None` if it is whole.
    pub(super) fn restore(&mut self, key: Key, stored: Option<u64>, age: Duration, now: Instant) {
        let item = Item {
            stored,
            touched: now,
            age,
            held_until: now + HOLD_AFTER_RESTART,
        };
        self.items.insert(key, item);
    }

    pub(super) fn has(&self, key: &Key) -> bool {
        self.items.contains_key(key)
    }

    pub(super) fn is_whole(&self, key: &Key) -> bool {
        self.items
            .get(key)
            .is_some_and(|item| item.stored.is_none())
    }

    fn bytes_on_disk(&self) -> u64 {
        let stored = |(key, item): (&Key, &Item)| item.stored.unwrap_or(key.content.bytes);
        self.items.iter().map(stored).sum()
    }

    /// Those that a new file supersedes, or may push out if `is_crowded`.
    pub(super) fn in_the_way_of(&self, new: &Key, is_crowded: bool, now: Instant) -> Vec<Key> {
        let gives_way = |(key, item): &(&Key, &Item)| match &key.get {
            _ if key.account != new.account => false,
            Some(_) => key.get == new.get,
            None => is_crowded && item.stored.is_some() && now - item.touched > ABANDONED,
        };
        self.items
            .iter()
            .filter(gives_way)
            .map(|(key, _)| key.clone())
            .collect()
    }

    /// On a disk with less room than the limit, the shares are of that room.
    pub(super) fn check_room(&self, new: &Key, free_bytes: u64) -> Result<()> {
        let FileLimits {
            max_bytes,
            spool_bytes,
        } = self.limits;
        let bytes = new.content.bytes;
        let check_size = || {
            ensure!(
                bytes <= max_bytes,
                "the file has {}, and the limit is {}",
                size(bytes),
                size(max_bytes)
            );
            Ok(())
        };
        check_size().hint("raise `max_bytes` under [files] in the broker's config")?;
        let (own, others): (Vec<_>, Vec<_>) = self
            .items
            .keys()
            .partition(|key| key.account == new.account);
        let sum = |keys: &[&Key]| keys.iter().map(|key| key.content.bytes).sum::<u64>();
        let whole = spool_bytes.min(free_bytes.saturating_add(self.bytes_on_disk()));
        let share = share_of(whole, sum(&others));
        let excess = if own.len() >= MAX_FILES_PER_LOGIN {
            format!(
                "this login has {MAX_FILES_PER_LOGIN} files in the broker's spool, which is the limit"
            )
        } else if sum(&own).saturating_add(bytes) > share {
            format!(
                "the file has {}, and this login has taken {} of its share of the broker's spool, which is {}",
                size(bytes),
                size(sum(&own)),
                size(share)
            )
        } else {
            return Ok(());
        };
        let more = match whole < spool_bytes {
            true => "make room on the broker's disk, which is too full for more",
            false => "raise `spool_bytes` under [files] in the broker's config",
        };
        let hint = format!("cancel its queued transfers or collect its files, or {more}");
        Err(anyhow::Error::from(OverShare(excess)).hint(hint))
    }

    /// Adds it if it is new.
    pub(super) fn hold(&mut self, key: &Key, now: Instant) {
        let item = Item {
            stored: self.items.get(key).map_or(Some(0), |item| item.stored),
            touched: now,
            age: Duration::ZERO,
            // A box's own job speaks for what it sends.
            held_until: if key.get.is_none() { now + HOLD } else { now },
        };
        self.items.insert(key.clone(), item);
    }

    pub(super) fn release(&mut self, key: &Key) {
        if let Some(item) = self.items.get_mut(key) {
            item.held_until = item.touched + HOLD_AFTER_RELEASE;
        }
    }

    pub(super) fn note_stored(&mut self, key: &Key, stored: Option<u64>) {
        if let Some(item) = self.items.get_mut(key) {
            item.stored = stored;
        }
    }

    pub(super) fn remove(&mut self, key: &Key) {
        self.items.remove(key);
    }

    /// Those that go unless an open job needs them.
    pub(super) fn unclaimed(&self, now: Instant) -> Vec<Key> {
        let is_unclaimed = |(key, item): &(&Key, &Item)| {
            let kept_for = match (&key.get, item.stored) {
                (None, Some(_)) => KEEP_PARTIAL,
                (Some(_), None) => KEEP_UNCOLLECTED,
                (None, None) | (Some(_), Some(_)) => Duration::ZERO,
            };
            item.held_until <= now && item.age + (now - item.touched) >= kept_for
        };
        self.items
            .iter()
            .filter(is_unclaimed)
            .map(|(key, _)| key.clone())
            .collect()
    }

    /// Whether an unclaimed file may go, given what the jobs needed after `looked`.
    pub(super) fn may_go(&self, key: &Key, needs: &Needs, looked: Instant) -> bool {
        !needs.has(key)
            && self
                .items
                .get(key)
                .is_some_and(|item| item.touched < looked)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn key(login: &str, job: &str, bytes: u64) -> Key {
        let content = Content {
            hash: [7; 32],
            bytes,
        };
        Key::of_path(login, &format!("{job}{content}")).unwrap().0
    }

    #[test]
    fn a_file_stays_until_its_command_is_sent_and_its_jobs_are_over_or_until_it_is_collected() {
        let start = Instant::now();

        let mut stock = Stock::new(FileLimits::default());
        let [sent, deserted, cut, fetched] = [
            key("a", "", 1),
            key("a", "", 2),
            key("a", "", 3),
            key("a", "job_", 4),
        ];
        for key in [&sent, &deserted, &cut, &fetched] {
            stock.hold(key, start);
            stock.note_stored(key, (*key == cut).then_some(1));
        }
        assert_eq!(stock.unclaimed(start + SECOND), []);
        stock.release(&sent);
        let unclaimed = [HOLD_AFTER_RELEASE, HOLD, KEEP_PARTIAL, KEEP_UNCOLLECTED]
            .map(|after| stock.unclaimed(start + after).len());
        assert_eq!(unclaimed, [1, 2, 3, 4]);

        let mut needs = Needs::default();
        assert!(stock.may_go(&sent, &needs, start + SECOND));
        assert!(
            !stock.may_go(&sent, &needs, start),
            "it was offered again meanwhile"
        );
        needs.contents.insert((sent.account.clone(), sent.content));
        assert!(!stock.may_go(&sent, &needs, start + SECOND));
    }

    #[test]
    fn a_login_meets_its_share_first_and_only_its_own_abandoned_uploads_give_way() {
        let start = Instant::now();
        let mut stock = Stock::new(FileLimits {
            max_bytes: 45,
            spool_bytes: 100,
        });
        assert!(stock.check_room(&key("a", "", 46), 1_000).is_err());
        assert!(
            stock
                .check_room(&key("a", "", 40), 60)
                .unwrap_err()
                .is::<OverShare>()
        );
        stock.hold(&key("a", "", 40), start);
        assert!(
            stock
                .check_room(&key("a", "", 11), 1_000)
                .unwrap_err()
                .is::<OverShare>()
        );
        assert!(stock.check_room(&key("b", "", 40), 1_000).is_ok());
        let in_the_way = |login, after| {
            stock
                .in_the_way_of(&key(login, "", 11), true, start + after)
                .len()
        };
        assert_eq!(
            [
                in_the_way("a", SECOND),
                in_the_way("a", HOLD),
                in_the_way("b", HOLD)
            ],
            [0, 1, 0]
        );
    }
}
