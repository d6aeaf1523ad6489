//! The present, and how far stored moments are from it.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The milliseconds take this many of a stamp's bits, which is 278 years.
const MS_BITS: u32 = 43;

/// A moment in one boot. Boot 0 began in 1970, so the plain times in a store of format 1 are stamps too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Stamp(pub i64);

impl Stamp {
    fn new(boot: usize, ms: i64) -> Self {
        Self((boot as i64) << MS_BITS | ms.clamp(0, (1 << MS_BITS) - 1))
    }

    fn boot(self) -> usize {
        (self.0 >> MS_BITS) as usize
    }

    fn ms(self) -> i64 {
        self.0 & ((1 << MS_BITS) - 1)
    }
}

/// One boot in which a store was used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Boot {
    pub number: usize,
    pub id: String,
    /// When it began, in milliseconds since 1970. `None` if the wall clock has not been believed in it.
    pub date: Option<i64>,
    /// Its uptime when the store was first used in it. Until then the store may have been in use on another machine.
    pub began: i64,
    /// How long it has lasted at least.
    pub lasted: i64,
}

/// Where a boot that is over lies.
#[derive(Clone, Copy, Debug)]
struct Past {
    /// Its date, or else the earliest that it can have had.
    date: Option<i64>,
    /// The least time that there can be from its start to the start of the present boot.
    ran: i64,
    began: i64,
    lasted: i64,
}

#[derive(Clone, Debug)]
pub struct Now {
    uptime: i64,
    boot: Arc<Boot>,
    past: Arc<[Past]>,
}

impl Now {
    /// The last of the boots is the present one.
    pub(super) fn new(mut boots: Vec<Boot>, uptime: i64) -> Self {
        let boot = boots.pop().expect("the present boot");
        let mut in_use_since: i64 = boots.iter().map(|boot| boot.lasted - boot.began).sum();
        let mut last_end: Option<i64> = None;
        let mut past = Vec::new();
        for Boot {
            number,
            date,
            began,
            lasted,
            ..
        } in boots
        {
            let date = date.or(last_end.map(|end| end - began));
            past.push(Past {
                date,
                ran: began + in_use_since - boot.began,
                began,
                lasted,
            });
            in_use_since -= lasted - began;
            last_end = date.filter(|_| number > 0).map(|date| date + lasted);
        }
        Self {
            uptime,
            boot: Arc::new(boot),
            past: past.into(),
        }
    }

    pub(super) fn set_uptime(&mut self, uptime: i64) {
        self.uptime = uptime;
    }

    pub(super) fn revise(&mut self, date: Option<i64>) {
        let boot = Arc::make_mut(&mut self.boot);
        boot.date = date;
        boot.lasted = self.uptime;
    }

    pub(super) fn is_first_boot(&self) -> bool {
        self.boot.number <= 1
    }

    /// How long the store has been in use in this boot.
    pub(super) fn in_use(&self) -> i64 {
        self.uptime - self.boot.began
    }

    /// The earliest that the present can be, by the dates of earlier boots.
    pub(super) fn earliest(&self) -> i64 {
        let last = self.past.last().filter(|_| !self.is_first_boot());
        last.and_then(|last| Some(last.date? + last.lasted + self.in_use()))
            .unwrap_or(0)
    }

    pub fn boot(&self) -> &Boot {
        &self.boot
    }

    /// Milliseconds since the boot, for what is never stored.
    #[inline]
    pub fn uptime(&self) -> i64 {
        self.uptime
    }

    pub fn stamp(&self) -> Stamp {
        self.after(Duration::ZERO)
    }

    #[inline]
    pub fn after(&self, wait: Duration) -> Stamp {
        Stamp::new(self.boot.number, self.uptime + wait.as_millis() as i64)
    }

    /// Milliseconds until a moment, and negative after it. Time off that is not known counts as none.
    #[inline]
    pub fn until(&self, stamp: Stamp) -> i64 {
        let Some(past) = self.past.get(stamp.boot()) else {
            return stamp.ms() - self.uptime;
        };
        let at_most = stamp.ms() - past.ran - self.uptime;
        match (past.date, self.boot.date) {
            (Some(then), Some(date)) => at_most.min(then + stamp.ms() - date - self.uptime),
            _ => at_most,
        }
    }

    /// How long ago a moment was, as far as that is known.
    pub fn since(&self, stamp: Stamp) -> Duration {
        Duration::from_millis((-self.until(stamp)).max(0) as u64)
    }

    /// Whether [`Now::until`] may shrink once the wall clock is believed.
    pub fn is_unsure_of(&self, stamp: Stamp) -> bool {
        self.boot.date.is_none()
            && self
                .past
                .get(stamp.boot())
                .is_some_and(|past| past.date.is_some())
    }

    /// Whether the machine has been off since a moment, for a time that will never be known.
    pub fn has_lost_track_of(&self, stamp: Stamp) -> bool {
        self.past
            .get(stamp.boot())
            .is_some_and(|past| past.date.is_none())
    }

    /// A moment before which all is at least this old, whatever any wall clock has said. For deleting.
    pub fn certainly_ago(&self, age: Duration) -> Stamp {
        let then = self.uptime - age.as_millis() as i64;
        if then >= self.boot.began {
            return Stamp::new(self.boot.number, then);
        }
        match self
            .past
            .iter()
            .rposition(|past| past.ran + then >= past.began)
        {
            Some(boot) => Stamp::new(boot, self.past[boot].ran + then),
            None => Stamp(0),
        }
    }

    /// The time of day, if the wall clock has been believed in this boot.
    pub fn date(&self) -> Option<Timestamp> {
        self.boot
            .date
            .map(|date| roost_text::time::from_ms(date + self.uptime))
    }

    /// A moment as people read it. Nothing is decided by this.
    pub fn show(&self, stamp: Stamp) -> Timestamp {
        let dated = self.past.get(stamp.boot()).and_then(|past| past.date);
        let ms = match dated {
            Some(date) => date + stamp.ms(),
            None => self.date().unwrap_or_else(Timestamp::now).as_millisecond() + self.until(stamp),
        };
        roost_text::time::from_ms(ms)
    }
}
