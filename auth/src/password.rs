//! Checking a login's password: fast for generated secrets, slow for chosen ones, and slower still for guessers.

use std::{collections::HashMap, net::IpAddr, sync::Mutex, time::Duration};

use anyhow::{Result, anyhow};
use argon2::{Argon2, PasswordHasher, PasswordVerifier};
use roost_proto::{Name, SecretHash};
use tokio::{sync::MutexGuard, time::Instant};

/// The pause after a first failure. It doubles with each further one.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// Failures are forgotten after this long without one.
const MEMORY: Duration = Duration::from_secs(600);
/// Past this many sources, all further ones share one record.
const MAX_RECORDS: usize = 4_096;

/// Hashes a password that a person chose, with argon2id's default costs.
pub fn hash_chosen(password: &str) -> Result<SecretHash> {
    let hash = Argon2::default()
        .hash_password(password.as_bytes())
        .map_err(|error| anyhow!("{error}"))?;
    Ok(hash.to_string().parse()?)
}

/// An address and the existing login that it tries.
type Source = Option<(IpAddr, Option<Name>)>;

#[derive(Debug)]
struct Failures {
    count: u32,
    next_try: Instant,
}

#[derive(Debug, Default)]
pub struct Verifier {
    failures: Mutex<HashMap<Source, Failures>>,
    /// For each login with a chosen password that has been proved, its stored hash and a quick hash of that password.
    /// Holding the lock also keeps argon2, which takes 19 MiB, to one at a time.
    proved: tokio::sync::Mutex<HashMap<Name, (SecretHash, SecretHash)>>,
}

impl Verifier {
    /// `login` is `None` for a name that does not exist.
    ///
    /// A right generated secret never waits: it cannot be guessed, and one box with a stale password must not slow
    /// down the others behind the same address.
    pub async fn verify(
        &self,
        peer: IpAddr,
        login: Option<(Name, SecretHash)>,
        password: &[u8],
    ) -> bool {
        let source = Some((peer, login.as_ref().map(|(name, _)| name.clone())));
        // Comparing hashes leaks nothing that helps to find the secret.
        let quick = SecretHash::of_generated(password);
        let pause_ends = match login {
            Some((_, hash)) if hash == quick => return true,
            Some((name, hash)) if hash.is_chosen() => {
                // A failure is noted before the lock is given up, so guessing in parallel gains nothing.
                let mut proved = self.turn_of(&source).await;
                let proof = (hash.clone(), quick);
                let password = password.to_vec();
                let check = move || Argon2::default().verify_password(&password, &*hash).is_ok();
                if proved.get(&name) == Some(&proof)
                    || tokio::task::spawn_blocking(check).await.unwrap_or(false)
                {
                    if proved.len() >= MAX_RECORDS {
                        proved.clear();
                    }
                    proved.insert(name, proof);
                    return true;
                }
                self.note_failure(source)
            }
            _ => self.note_failure(source),
        };
        tokio::time::sleep_until(pause_ends).await;
        false
    }

    /// Takes the lock at a moment when the source has no pause to sit out.
    async fn turn_of(
        &self,
        source: &Source,
    ) -> MutexGuard<'_, HashMap<Name, (SecretHash, SecretHash)>> {
        loop {
            let proved = self.proved.lock().await;
            match self.with_record(source.clone(), |record| record.next_try) {
                next_try if next_try <= Instant::now() => return proved,
                next_try => {
                    drop(proved);
                    tokio::time::sleep_until(next_try).await;
                }
            }
        }
    }

    /// Gives the end of the pause that the failure costs.
    fn note_failure(&self, source: Source) -> Instant {
        self.with_record(source, |record| {
            record.next_try =
                Instant::now() + LONGEST_PAUSE.min(FIRST_PAUSE * (1 << record.count.min(8)));
            record.count = record.count.saturating_add(1);
            record.next_try
        })
    }

    fn with_record<T>(&self, mut source: Source, work: impl FnOnce(&mut Failures) -> T) -> T {
        let now = Instant::now();
        let mut failures = self.failures.lock().expect("not poisoned");
        if failures.len() >= MAX_RECORDS && !failures.contains_key(&source) {
            failures.retain(|_, record| record.count > 0 && record.next_try + MEMORY > now);
            source = source.filter(|_| failures.len() < MAX_RECORDS);
        }
        let record = failures.entry(source).or_insert(Failures {
            count: 0,
            next_try: now,
        });
        if record.next_try + MEMORY < now {
            record.count = 0;
        }
        work(record)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    /// Tries a password from one address, many times at once. Gives how many got in, and how many count as failures.
    async fn burst(password: &'static str, tries: usize) -> (usize, u32) {
        let login = (Name::known("plug"), hash_chosen("right").unwrap());
        let verifier = Arc::new(Verifier::default());
        let attempt = |_| {
            let verifier = verifier.clone();
            let login = login.clone();
            async move {
                verifier
                    .verify([127, 0, 0, 1].into(), Some(login), password.as_bytes())
                    .await
            }
        };
        let verdicts = (0..tries)
            .map(attempt)
            .collect::<tokio::task::JoinSet<_>>()
            .join_all()
            .await;
        let failures = verifier
            .failures
            .lock()
            .unwrap()
            .values()
            .map(|record| record.count)
            .sum();
        (
            verdicts.into_iter().filter(|&passed| passed).count(),
            failures,
        )
    }

    #[tokio::test]
    async fn many_devices_with_the_right_password_never_pause_and_parallel_guesses_do() {
        assert_eq!(burst("right", 50).await, (50, 0));
        let started = Instant::now();
        assert_eq!(burst("wrong", 4).await, (0, 4));
        assert!(started.elapsed() >= Duration::from_millis(100 + 200 + 400 + 800));
    }
}
