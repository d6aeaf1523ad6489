//! What the rest of the program asks of the hub, from other threads.

use std::ops::Bound;

use anyhow::Result;
use bytestring::ByteString;
use foldhash::HashSet;
use roost_acl::{NewLogin, Rules};
use roost_proto::{
    LoginName, Name, SecretHash,
    usage::{Excess, Share, Usage},
};
use roost_store::clock::Now;
use tokio::sync::oneshot;

use super::{clear, fetch, parts::Parts, revoke, usage};
use crate::mqtt::{
    gate::{self, Denial},
    message::Message,
    metrics::Metrics,
    session::Addressing,
    store::RowId,
    wire::Fault,
};

pub(crate) struct Orders<'a>(pub(super) &'a mut Parts);

impl Orders<'_> {
    pub(crate) fn hash_of(&self, login: &LoginName) -> Option<SecretHash> {
        self.0.gate.directory().hash_of(login).cloned()
    }

    pub(crate) fn add_login(&mut self, login: &NewLogin) -> Result<()> {
        revoke::add_login(self.0, login)
    }

    pub(crate) fn check_roles_are_kept(&self, rules: &Rules) -> Result<()> {
        gate::check_roles_are_kept(&self.0.gate.directory(), rules)
    }

    pub(crate) fn remove_login(&mut self, name: &LoginName) -> Result<()> {
        revoke::remove_login(self.0, name)
    }

    pub(crate) fn set_rules(&mut self, rules: Rules) -> Result<()> {
        revoke::set_rules(self.0, rules)
    }

    pub(crate) fn set_password(&mut self, name: &LoginName, hash: SecretHash) -> Result<()> {
        revoke::set_password(self.0, name, hash)
    }

    pub(crate) fn lock_out(&mut self, name: &LoginName) {
        revoke::lock_out(self.0, name);
    }

    pub(crate) fn set_role(&mut self, name: &LoginName, role: Name) -> Result<usize> {
        revoke::set_role(self.0, name, role)
    }

    pub(crate) fn rename(&mut self, old: &LoginName, new: &LoginName) -> Result<()> {
        revoke::rename(self.0, old, new)
    }

    pub(in crate::mqtt) fn clear_retained(
        &mut self,
        login: &LoginName,
        after: &str,
    ) -> Vec<ByteString> {
        clear::clear_retained(self.0, login, after)
    }

    pub(in crate::mqtt) fn pick_among(
        &self,
        rows: Vec<RowId>,
        pick: impl Fn(&Message) -> bool + Send + 'static,
    ) -> oneshot::Receiver<Vec<RowId>> {
        fetch::pick_among(self.0, rows, pick)
    }

    pub(in crate::mqtt) fn withdraw(&mut self, login: &LoginName, rows: &HashSet<RowId>) {
        fetch::withdraw(self.0, login, rows);
    }

    /// The stored messages that are addressed to a login, and have never been sent.
    pub(crate) fn unsent_rows(&self, login: &LoginName) -> Vec<RowId> {
        let sessions = &self.0.sessions;
        let ids = sessions.ids_of(login).into_iter();
        let unsent = ids.flat_map(|id| sessions[id].queue().unsent());
        let addressed = unsent.filter(|waiting| waiting.addressing() != Addressing::Plain);
        addressed.filter_map(|waiting| waiting.row()).collect()
    }

    /// Answers once all that has been written so far is on disk, or cannot be.
    pub(in crate::mqtt) fn when_saved(&mut self) -> oneshot::Receiver<Result<(), Fault>> {
        self.0.waiters.await_commit(self.0.store.barrier())
    }

    /// Answers once the stored queues obey the present rules. `None` if they do.
    pub(in crate::mqtt) fn when_reviewed(
        &mut self,
    ) -> Option<oneshot::Receiver<Result<(), String>>> {
        self.0
            .review
            .is_some()
            .then(|| self.0.waiters.await_review())
    }

    /// Answers once the policy's notices of all that has been withdrawn or revoked so far have been published.
    pub(in crate::mqtt) fn when_losses_reported(&mut self) -> oneshot::Receiver<()> {
        self.0.losses.when_reported()
    }

    /// Answers once a client has acknowledged all that is stored for it now. `None` if there is nothing.
    pub(crate) fn when_drained(
        &mut self,
        login: &LoginName,
        client_id: &str,
    ) -> Option<oneshot::Receiver<()>> {
        let sessions = &self.0.sessions;
        let id = sessions.find(login, &client_id.into())?;
        let last_row = sessions[id].queue().rows().next_back()?;
        Some(self.0.waiters.await_drain(sessions.refer_to(id), last_row))
    }

    /// The latest first, and the time to read them by.
    pub(crate) fn denials(&self) -> (Vec<Denial>, Now) {
        (self.0.gate.denials(), self.0.clock.now().clone())
    }

    pub(crate) fn metrics(&self) -> Metrics {
        self.0.metrics()
    }

    /// Of so many logins from a bound on, each with so many of its connections.
    pub(crate) fn usage(
        &self,
        from: Bound<&LoginName>,
        logins: usize,
        clients: usize,
    ) -> Vec<Usage> {
        usage::usage(self.0, from, logins, clients)
    }

    pub(crate) fn notable_shares(&self) -> Vec<(LoginName, Share)> {
        usage::notable_shares(self.0)
    }

    pub(crate) fn excesses(&self) -> Vec<Excess> {
        self.0.shares.excesses(self.0.clock.now())
    }
}
