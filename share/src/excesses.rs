//! The logins that have been over a share lately.

use std::{collections::BTreeMap, time::Duration};

use roost_proto::{LoginName, usage::Excess};
use roost_store::clock::{Now, Stamp};

/// Long enough for somebody who has noticed trouble to look.
const LISTED_FOR: Duration = Duration::from_secs(600);
const LOGGED_EVERY_MS: i64 = 60_000;

/// Something of which each login has a share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Limit {
    /// As `docs/shares.md` lists it.
    pub resource: &'static str,
    /// What happens to a login that is over it.
    pub effect: &'static str,
}

#[derive(Debug)]
struct Record {
    first: Stamp,
    last: Stamp,
    /// An uptime.
    quiet_until: i64,
}

#[derive(Debug, Default)]
pub struct Excesses(BTreeMap<(LoginName, Limit), Record>);

impl Excesses {
    /// Logs it once a minute. Nobody else's lines can crowd that out.
    pub fn note(&mut self, login: &LoginName, limit: Limit, now: &Now) {
        let key = (login.clone(), limit);
        if !self.0.contains_key(&key) && self.0.len().is_power_of_two() {
            self.0.retain(|_, record| record.is_recent(now));
        }
        let record = self.0.entry(key).or_insert(Record {
            first: now.stamp(),
            last: now.stamp(),
            quiet_until: 0,
        });
        if !record.is_recent(now) {
            record.first = now.stamp();
        }
        record.last = now.stamp();
        if record.quiet_until <= now.uptime() {
            record.quiet_until = now.uptime() + LOGGED_EVERY_MS;
            let Limit { resource, effect } = limit;
            tracing::warn!("login {login} is over its share of {resource}: {effect}");
        }
    }

    /// By login.
    pub fn list(&self, now: &Now) -> Vec<Excess> {
        let recent = self.0.iter().filter(|(_, record)| record.is_recent(now));
        recent
            .map(|((login, limit), record)| Excess {
                login: login.clone(),
                resource: limit.resource.into(),
                effect: limit.effect.into(),
                since: now.show(record.first),
                last: now.show(record.last),
            })
            .collect()
    }
}

impl Record {
    fn is_recent(&self, now: &Now) -> bool {
        now.since(self.last) < LISTED_FOR
    }
}
