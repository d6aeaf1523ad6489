//! Reaching the hub from other threads.

use anyhow::{Context, Result, anyhow};
use bytestring::ByteString;
use foldhash::HashSet;
use roost_acl::NewLogin;
use roost_host::report::Hinted;
use roost_proto::LoginName;
use tokio::sync::{mpsc, oneshot};

use super::{hub::Orders, message::Message};

const STOPPED: &str = "the broker has stopped";
/// All backlogs wait while so many messages are read.
const SEARCHED_AT_ONCE: usize = 64;

pub(super) type Call = Box<dyn FnOnce(&mut Orders<'_>) + Send>;

#[derive(Clone, Debug)]
pub(crate) struct Handle {
    calls: mpsc::Sender<Call>,
}

impl Handle {
    pub(super) fn channel() -> (Self, mpsc::Receiver<Call>) {
        let (calls, receiver) = mpsc::channel(256);
        (Self { calls }, receiver)
    }

    pub(super) async fn closed(&self) {
        self.calls.closed().await;
    }

    pub(crate) async fn call<T: Send + 'static>(
        &self,
        step: impl FnOnce(&mut Orders<'_>) -> T + Send + 'static,
    ) -> Result<T> {
        let (answer, answered) = oneshot::channel();
        _ = self
            .calls
            .send(Box::new(|hub| _ = answer.send(step(hub))))
            .await;
        answered.await.context(STOPPED)
    }

    /// Makes a change, and waits until it is on disk.
    pub(crate) async fn change(
        &self,
        step: impl FnOnce(&mut Orders<'_>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let saved = self
            .call(|hub| step(hub).map(|()| hub.when_saved()))
            .await??;
        let saved = saved.await.context(STOPPED)?;
        saved.map_err(|fault| anyhow!(fault.reason).hint(fault.hint.unwrap_or_default()))
    }

    /// Changes the logins or the rules, and waits until the stored queues obey them. It may not be on disk yet.
    pub(crate) async fn revise<T: Send + 'static>(
        &self,
        step: impl FnOnce(&mut Orders<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (outcome, reviewed) = self
            .call(|hub| step(hub).map(|outcome| (outcome, hub.when_reviewed())))
            .await??;
        if let Some(reviewed) = reviewed {
            reviewed
                .await
                .context(STOPPED)?
                .map_err(anyhow::Error::msg)?;
        }
        Ok(outcome)
    }

    /// Returns once all changes so far are on disk, with the notices of all that they have removed.
    pub(crate) async fn settle(&self) -> Result<()> {
        // If the store fails, the next step says so.
        _ = self.call(|hub| hub.when_losses_reported()).await?.await;
        self.change(|_| Ok(())).await
    }

    /// Returns once the login is on disk.
    pub(crate) async fn add_login(&self, login: NewLogin) -> Result<()> {
        let NewLogin { name, hash, .. } = login.clone();
        let asked = name.clone();
        let existed = self.call(move |hub| hub.hash_of(&asked).is_some()).await?;
        let added = self.change(move |hub| hub.add_login(&login)).await;
        if added.is_err() && !existed {
            // Whoever is told that it failed never learns the password, so the login must not turn up later.
            let take_back = move |hub: &mut Orders<'_>| {
                if hub.hash_of(&name) == Some(hash) {
                    _ = hub.remove_login(&name);
                }
            };
            self.call(take_back).await?;
        }
        added
    }

    /// Takes the addressed messages that the test picks out of a login's queues, if they have never been sent.
    pub(crate) async fn withdraw(
        &self,
        login: LoginName,
        pick: impl Fn(&Message) -> bool + Clone + Send + 'static,
    ) -> Result<()> {
        let asked = login.clone();
        let unsent = self.call(move |hub| hub.unsent_rows(&asked)).await?;
        let mut rows = HashSet::default();
        for some in unsent.chunks(SEARCHED_AT_ONCE) {
            let some = some.to_vec();
            let pick = pick.clone();
            let picked = self.call(|hub| hub.pick_among(some, pick)).await?;
            rows.extend(picked.await.context(STOPPED)?);
        }
        if rows.is_empty() {
            return Ok(());
        }
        self.call(move |hub| hub.withdraw(&login, &rows)).await?;
        self.settle().await
    }

    /// Clears the retained messages that a login has set. Gives how many.
    pub(crate) async fn clear_retained(&self, login: LoginName) -> Result<u64> {
        let mut count = 0;
        let mut after = ByteString::new();
        loop {
            let login = login.clone();
            let mut topics = self
                .call(move |hub| hub.clear_retained(&login, &after))
                .await?;
            count += topics.len() as u64;
            self.change(|_| Ok(())).await?;
            match topics.pop() {
                Some(last) => after = last,
                None => return Ok(count),
            }
        }
    }
}
