//! Commands that the job history has closed, and whose boxes do not know that yet. A repeat of one must not reach its box.

use std::{
    hash::BuildHasher,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use foldhash::{HashMap, quality::RandomState};
use roost_fleet::KnownCommand;
use roost_proto::{CommandId, Digest, Name, Request, Route};

use crate::mqtt::{Code, Fault};

/// For one sender: a command a minute to each of five boxes, for the month that a bar lasts. They take 7 MB.
const MAX_OF_SENDER: usize = 250_000;
/// Past that, a sender still reaches the boxes for which it has fewer than this.
const FEW: usize = 100;
/// How often a sender with more than a few has its bars looked through.
const TIDY_MS: i64 = 60_000;

/// One sender's, for one box.
#[derive(Debug, Default)]
struct Bars {
    /// By a keyed hash of id and digest: the uptime until which each is barred.
    until: HashMap<u64, i64>,
    tidied: i64,
}

impl Bars {
    fn tidy(&mut self, uptime: i64) {
        self.until.retain(|_, until| *until > uptime);
        self.tidied = uptime;
    }
}

#[derive(Debug, Default)]
struct All {
    /// By sender, then by box.
    by_sender: HashMap<Name, HashMap<Name, Bars>>,
    hasher: RandomState,
}

impl All {
    fn key(&self, id: &CommandId, digest: &Digest) -> u64 {
        self.hasher.hash_one((id, digest))
    }
}

/// Clones share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Barred(Arc<Mutex<All>>);

impl Barred {
    fn all(&self) -> MutexGuard<'_, All> {
        self.0.lock().expect("not poisoned")
    }

    pub(crate) fn add(&self, command: KnownCommand, lasts: Duration, uptime: i64) {
        let mut all = self.all();
        let key = all.key(&command.id, &command.digest);
        let of_sender = all.by_sender.entry(command.sender).or_default();
        let bars = of_sender.entry(command.agent).or_default();
        // Before it grows, so that this costs a fixed share.
        if bars.until.len() == bars.until.capacity() {
            bars.tidy(uptime);
        }
        bars.until.insert(key, uptime + lasts.as_millis() as i64);
    }

    pub(crate) fn lift(&self, command: KnownCommand) {
        let mut all = self.all();
        let key = all.key(&command.id, &command.digest);
        if let Some(of_sender) = all.by_sender.get_mut(&command.sender)
            && let Some(bars) = of_sender.get_mut(&command.agent)
        {
            bars.until.remove(&key);
            if bars.until.is_empty() {
                of_sender.remove(&command.agent);
            }
        }
    }

    pub(crate) fn forget_login(&self, login: &Name) {
        let mut all = self.all();
        all.by_sender.remove(login);
        for of_sender in all.by_sender.values_mut() {
            of_sender.remove(login);
        }
    }

    /// The command is read only if its sender has any for its box.
    pub(super) fn has(&self, route: &Route, read: impl FnOnce() -> Request, uptime: i64) -> bool {
        let all = self.all();
        let of_sender = all.by_sender.get(&route.sender);
        let Some(bars) = of_sender.and_then(|it| it.get(&route.agent)) else {
            return false;
        };
        let Request { id, digest, .. } = read();
        let until = id.and_then(|id| bars.until.get(&all.key(&id, &digest)));
        until.is_some_and(|until| *until > uptime)
    }

    /// Refuses a command that would only add to too many that have expired for a box that is away.
    pub(super) fn check_room(&self, route: &Route, uptime: i64) -> Result<(), Fault> {
        let mut all = self.all();
        let Some(of_sender) = all.by_sender.get_mut(&route.sender) else {
            return Ok(());
        };
        if of_sender
            .get(&route.agent)
            .is_none_or(|bars| bars.until.len() < FEW)
        {
            return Ok(());
        }
        for bars in of_sender
            .values_mut()
            .filter(|bars| uptime - bars.tidied > TIDY_MS)
        {
            bars.tidy(uptime);
        }
        if of_sender.values().map(|it| it.until.len()).sum::<usize>() < MAX_OF_SENDER {
            return Ok(());
        }
        let Route { sender, agent, .. } = route;
        let reason = format!(
            "login `{sender}` has {MAX_OF_SENDER} commands that have ended without their boxes knowing"
        );
        Err(Fault::new(Code::QuotaExceeded, reason)
            .hint(format!("wait until `{agent}` is back, or remove it")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sender_with_too_many_is_refused_for_that_box_alone_until_they_have_aged() {
        let route = |sender, agent| Route {
            agent: Name::known(agent),
            action: Name::known("ping"),
            sender: Name::known(sender),
        };
        let barred = Barred::default();
        for id in 0..MAX_OF_SENDER {
            let Route {
                agent,
                action,
                sender,
            } = route("script", "away");
            let id = id.to_string().parse().unwrap();
            let command = KnownCommand {
                agent,
                sender,
                action,
                id,
                digest: Digest(String::new()),
            };
            barred.add(command, Duration::from_secs(3_600), 0);
        }
        let has_room =
            |sender, agent, uptime| barred.check_room(&route(sender, agent), uptime).is_ok();
        assert!(!has_room("script", "away", 0));
        assert!(has_room("script", "other", 0) && has_room("ana", "away", 0));
        assert!(has_room("script", "away", 3_600_000));
    }
}
