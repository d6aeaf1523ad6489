//! Checking a login's password: fast for generated secrets, slow for chosen ones, and slower still for guessers.

use std::{collections::HashMap, net::IpAddr, sync::Mutex, time::Duration};

use anyhow::{Result, anyhow};
use argon2::{Argon2, PasswordHasher, PasswordVerifier};
use roost_proto::{Name, SecretHash};
use tokio::{sync::Semaphore, time::Instant};

/// The pause after a first failure. It doubles with each further one.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// Failures are forgotten after this long without one.
const MEMORY: Duration = Duration::from_secs(600);
/// Past this many sources, all further ones share one record.
const MAX_RECORDS: usize = 4_096;

/// Hashes a password that a person chose, with argon2id's default costs.
pub fn hash_chosen(password: &str) -> Result<SecretHash> {
    let hash = Argon2::default().hash_password(password.as_bytes()).map_err(|error| anyhow!("{error}"))?;
    Ok(hash.to_string().parse()?)
}

/// An address and the existing login that it tries.
type Source = Option<(IpAddr, Option<Name>)>;

#[derive(Debug)]
struct Failures {
    count: u32,
    next_try: Instant,
}

#[derive(Debug)]
pub struct Verifier {
    failures: Mutex<HashMap<Source, Failures>>,
    /// One argon2 at a time: each takes 19 MiB.
    slow_lane: Semaphore,
}

impl Default for Verifier {
    fn default() -> Self {
        Self { failures: Mutex::default(), slow_lane: Semaphore::new(1) }
    }
}

impl Verifier {
    /// `login` is `None` for a name that does not exist.
    ///
    /// A right generated secret never waits: it cannot be guessed, and one box with a stale password must not slow
    /// down the others behind the same address.
    pub async fn verify(&self, peer: IpAddr, login: Option<(Name, SecretHash)>, password: &[u8]) -> bool {
        let (name, hash) = login.unzip();
        // Comparing hashes leaks nothing that helps to find the secret.
        if hash.as_ref().is_some_and(|hash| !hash.is_chosen() && *hash == SecretHash::of_generated(password))
        {
            return true;
        }
        // The attempt counts as failed until it is proved right, so that guessing in parallel gains nothing.
        let (source, turn, next_try) = self.book(Some((peer, name)));
        if let Some(hash) = hash.filter(SecretHash::is_chosen) {
            tokio::time::sleep_until(turn).await;
            let _alone = self.slow_lane.acquire().await;
            let password = password.to_vec();
            let check = move || Argon2::default().verify_password(&password, &*hash).is_ok();
            if tokio::task::spawn_blocking(check).await.unwrap_or(false) {
                self.failures.lock().expect("not poisoned").remove(&source);
                return true;
            }
        }
        tokio::time::sleep_until(next_try.min(Instant::now() + LONGEST_PAUSE)).await;
        false
    }

    /// Gives this attempt its turn, and moves the next one's back.
    fn book(&self, mut source: Source) -> (Source, Instant, Instant) {
        let now = Instant::now();
        let mut failures = self.failures.lock().expect("not poisoned");
        if failures.len() >= MAX_RECORDS {
            failures.retain(|_, record| record.next_try + MEMORY > now);
            source = source
                .filter(|key| failures.len() < MAX_RECORDS || failures.contains_key(&Some(key.clone())));
        }
        let record = failures.entry(source.clone()).or_insert(Failures { count: 0, next_try: now });
        if record.next_try + MEMORY < now {
            record.count = 0;
        }
        let turn = record.next_try.max(now);
        // A burst of guesses locks its source out for a minute at most.
        record.next_try = (turn + LONGEST_PAUSE.min(FIRST_PAUSE * (1 << record.count.min(8))))
            .min(now + 12 * LONGEST_PAUSE);
        record.count = record.count.saturating_add(1);
        (source, turn, record.next_try)
    }
}
