//! Checking a login's password: fast for generated secrets, slow for chosen ones, and slower still for guessers.

use std::{collections::HashMap, net::IpAddr, sync::Mutex, time::Duration};

use roost_acl::Credentials;
use roost_proto::{LoginName, SecretHash};
use tokio::{sync::MutexGuard, time::Instant};

use crate::hash;

/// The pause after a first failure. It doubles with each further one.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// Failures are forgotten after this long without one.
const MEMORY: Duration = Duration::from_secs(600);
/// Past this many sources, all further ones share one record.
const MAX_RECORDS: usize = 4_096;

/// An address and the existing login that it tries.
type Source = Option<(IpAddr, Option<LoginName>)>;

/// For each login with a chosen password that has been proved, its stored hash and a quick hash of that password.
type Proofs = HashMap<LoginName, (SecretHash, SecretHash)>;

#[derive(Debug)]
struct Failures {
    count: u32,
    next_try: Instant,
}

#[derive(Debug, Default)]
pub struct Verifier {
    failures: Mutex<HashMap<Source, Failures>>,
    /// Holding the lock also keeps argon2, which takes 19 MiB, to one at a time.
    proved: tokio::sync::Mutex<Proofs>,
}

impl Verifier {
    /// Gives the one of these logins whose password it is.
    ///
    /// A right generated secret never waits: it cannot be guessed, and one box with a stale password must not slow
    /// down the others behind the same address.
    pub async fn verify(
        &self,
        peer: IpAddr,
        mut candidates: Vec<Credentials>,
        password: &[u8],
    ) -> Option<Credentials> {
        let source = Some((peer, candidates.first().map(|(name, _)| name.clone())));
        // Comparing hashes leaks nothing that helps to find the secret.
        let quick = SecretHash::of_generated(password);
        if let Some(login) = candidates.iter().find(|(_, hash)| *hash == quick) {
            return Some(login.clone());
        }
        candidates.retain(|(_, hash)| hash.is_chosen());
        // A failure is noted before the lock is given up, so guessing in parallel gains nothing.
        let mut turn = None;
        for login in candidates {
            let proofs = match &mut turn {
                Some(proofs) => proofs,
                None => turn.insert(self.turn_of(&source).await),
            };
            if prove(proofs, &login, &quick, password).await {
                return Some(login);
            }
        }
        let pause_ends = self.note_failure(source);
        drop(turn);
        tokio::time::sleep_until(pause_ends).await;
        None
    }

    /// Whether a password that has been proved is that of this login too.
    pub async fn also_proves(&self, login: &Credentials, password: &[u8]) -> bool {
        let quick = SecretHash::of_generated(password);
        let (_, hash) = login;
        if !hash.is_chosen() {
            return *hash == quick;
        }
        prove(&mut *self.proved.lock().await, login, &quick, password).await
    }

    /// Takes the lock at a moment when the source has no pause to sit out.
    async fn turn_of(&self, source: &Source) -> MutexGuard<'_, Proofs> {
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

async fn prove(
    proofs: &mut Proofs,
    (name, hash): &Credentials,
    quick: &SecretHash,
    password: &[u8],
) -> bool {
    let proof = (hash.clone(), quick.clone());
    if proofs.get(name) == Some(&proof) {
        return true;
    }
    let hash = hash.clone();
    let password = password.to_vec();
    let check = tokio::task::spawn_blocking(move || hash::matches(&hash, &password));
    let is_right = check.await.unwrap_or(false);
    if is_right {
        if proofs.len() >= MAX_RECORDS {
            proofs.clear();
        }
        proofs.insert(name.clone(), proof);
    }
    is_right
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    /// Tries a password from one address, many times at once. Gives how many got in, and how many count as failures.
    async fn burst(password: &'static str, tries: usize) -> (usize, u32) {
        let login: Credentials = ("plug".parse().unwrap(), hash::of_chosen("right").unwrap());
        let verifier = Arc::new(Verifier::default());
        let attempt = |_| {
            let verifier = verifier.clone();
            let login = login.clone();
            async move {
                verifier
                    .verify([127, 0, 0, 1].into(), vec![login], password.as_bytes())
                    .await
                    .is_some()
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
