//! Every change to logins and tokens, one at a time.
//!
//! A *place* is the login of a box that has a token and has not joined yet. Nobody can use it, and commands queue for it.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use roost_acl::{Login, NewLogin};
use roost_host::report::Hinted;
use roost_proto::{
    LoginName, Name, SecretHash,
    needs::Component,
    verbs::{self, Invitation, Joined, TokenInfo, Whereabouts},
};
use tokio::sync::Mutex;

use super::{
    join,
    names::{self, is_token},
    rename, tokens,
};
use crate::{boxes::Boxes, jobs::Jobs, link::Link, store::Store};

const MAX_TOKEN_TTL_S: u64 = 366 * 86_400;

pub(crate) struct Enrolment {
    link: Link,
    store: Store,
    boxes: Arc<Boxes>,
    jobs: Arc<Jobs>,
    /// Held for the whole of each change.
    turn: Mutex<()>,
}

impl Enrolment {
    pub(crate) fn new(link: Link, store: Store, boxes: Arc<Boxes>, jobs: Arc<Jobs>) -> Self {
        Self {
            link,
            store,
            boxes,
            jobs,
            turn: Mutex::default(),
        }
    }

    pub(crate) async fn add_login(&self, login: NewLogin) -> Result<()> {
        let broker = self.link.own_broker_for("adding a login")?;
        let _turn = self.turn.lock().await;
        if let Some(name) = login.name.as_name() {
            self.make_way(&name, &login.role).await?;
        }
        broker.add_login(login).await
    }

    pub(crate) async fn set_password(&self, name: LoginName, hash: SecretHash) -> Result<()> {
        let broker = self.link.own_broker_for("changing a password")?;
        let _turn = self.turn.lock().await;
        self.check_is_user(&name)?;
        broker.set_password(name, hash).await
    }

    pub(crate) async fn set_role(&self, name: LoginName, role: Name) -> Result<usize> {
        let broker = self.link.own_broker_for("changing a role")?;
        let _turn = self.turn.lock().await;
        self.check_is_user(&name)?;
        ensure!(
            role != Component::Joiner.role(),
            "the role `{role}` is for join tokens alone"
        );
        broker.set_role(name, role).await
    }

    fn check_is_user(&self, name: &LoginName) -> Result<()> {
        let directory = self.link.directory();
        let is_user = directory
            .login(name)
            .is_none_or(|login| !is_token(login) && !login.is_unclaimed());
        ensure!(
            is_user,
            "`{name}` is a join token, or a box that has yet to join with one"
        );
        Ok(())
    }

    pub(crate) async fn rename(&self, old: &Name, new: &Name) -> Result<()> {
        let _turn = self.turn.lock().await;
        let mut tokens = self.tokens().await?;
        tokens.retain(|token| token.uses == 0);
        rename::rename(&self.link, &self.boxes, &self.jobs, &tokens, old, new).await
    }

    pub(crate) async fn remove_login(&self, name: LoginName) -> Result<()> {
        let _turn = self.turn.lock().await;
        self.end_login(name).await
    }

    pub(crate) async fn enroll(
        &self,
        verbs::Enroll {
            invitation,
            hash,
            ttl_s,
        }: verbs::Enroll,
    ) -> Result<Whereabouts> {
        let broker = self.link.own_broker_for("enrolment")?;
        let whereabouts = broker
            .whereabouts()
            .context("boxes join over TLS, and the broker's TLS listener is off")
            .hint("start the broker with --listen-tls 0.0.0.0:8883, or make a login with `ctl user add`")?;
        ensure!(
            (1..=MAX_TOKEN_TTL_S).contains(&ttl_s),
            "a token lasts from a second to a year"
        );
        invitation
            .tags
            .iter()
            .try_for_each(Name::check_unreserved)?;
        names::check_invitation(&self.link.directory(), &invitation)?;
        let _turn = self.turn.lock().await;
        // The row goes first: a login without one would never expire.
        let row = invitation.clone();
        self.store
            .commit(move |tx| tokens::insert(tx, row, Duration::from_secs(ttl_s)))
            .await?;
        self.keep_place(&invitation).await?;
        broker
            .add_login(NewLogin {
                name: invitation.token.into(),
                role: Component::Joiner.role(),
                hash,
                replace: false,
            })
            .await?;
        Ok(whereabouts)
    }

    pub(crate) async fn join(&self, token: &Name, request: verbs::Join) -> Result<Joined> {
        let _turn = self.turn.lock().await;
        join::join(&self.link, &self.store, &self.boxes, token, request).await
    }

    /// Those that have not expired.
    pub(crate) async fn tokens(&self) -> Result<Vec<TokenInfo>> {
        self.link.own_broker_for("enrolment")?;
        Ok(self.store.read(tokens::all).await?.valid)
    }

    pub(crate) async fn revoke(&self, token: Name) -> Result<()> {
        let _turn = self.turn.lock().await;
        self.end_token(token).await?;
        self.prune_places().await
    }

    /// Ends the tokens that have expired.
    pub(crate) async fn prune(&self) -> Result<()> {
        let _turn = self.turn.lock().await;
        for token in self.store.read(tokens::all).await?.expired {
            self.end_token(token).await?;
        }
        self.prune_places().await
    }

    async fn end_login(&self, name: LoginName) -> Result<()> {
        self.link
            .own_broker_for("removing a login")?
            .remove_login(name.clone())
            .await?;
        // No other can have been a box or a sender.
        let Some(name) = name.as_name() else {
            return Ok(());
        };
        self.boxes.roster().remove(&name, self.store.now().stamp());
        self.jobs.forget_login(name).await?;
        self.boxes.save().await
    }

    async fn end_token(&self, token: Name) -> Result<()> {
        let broker = self.link.own_broker_for("enrolment")?;
        if self.link.directory().login(&token).is_some_and(is_token) {
            broker.remove_login(token.clone().into()).await?;
        }
        self.store
            .commit(move |tx| tokens::delete(tx, &token))
            .await
            .hint("`ctl token list` shows them")
    }

    async fn keep_place(&self, invitation: &Invitation) -> Result<()> {
        let Some(name) = names::promised_by(invitation) else {
            return Ok(());
        };
        let role = &invitation.role;
        self.make_way(name, role).await?;
        let takes_commands = self.link.directory().rules.role(role)?.takes_commands();
        if !takes_commands
            || !self
                .link
                .directory()
                .login(name)
                .is_none_or(Login::is_unclaimed)
        {
            return Ok(());
        }
        let place = NewLogin {
            name: name.into(),
            role: role.clone(),
            hash: SecretHash::unclaimed(),
            replace: false,
        };
        self.link
            .own_broker_for("enrolment")?
            .add_login(place)
            .await?;
        self.boxes
            .roster()
            .edit_record(name, |record| record.tags.clone_from(&invitation.tags));
        self.boxes.save().await
    }

    /// Frees a name for a login of another role, if it is only a place where nothing is queued.
    async fn make_way(&self, name: &Name, role: &Name) -> Result<()> {
        let is_in_way = self
            .link
            .directory()
            .login(name)
            .is_some_and(|it| it.is_unclaimed() && it.role != *role);
        if is_in_way {
            self.give_up_place(name).await?;
        }
        Ok(())
    }

    /// A place lasts while a token promises it or a command waits there.
    async fn prune_places(&self) -> Result<()> {
        let places = self.places();
        if places.is_empty() {
            return Ok(());
        }
        let tokens = self.tokens().await?;
        for name in places
            .iter()
            .filter(|name| !self.is_awaited(name) && !names::is_promised(name, &tokens))
        {
            self.give_up_place(name).await?;
        }
        Ok(())
    }

    fn places(&self) -> Vec<Name> {
        let directory = self.link.directory();
        let unclaimed = directory
            .logins
            .iter()
            .filter(|(_, login)| login.is_unclaimed());
        unclaimed.filter_map(|(name, _)| name.as_name()).collect()
    }

    fn is_awaited(&self, name: &Name) -> bool {
        self.boxes
            .roster()
            .get(name)
            .is_some_and(|member| member.open_jobs() > 0)
    }

    async fn give_up_place(&self, name: &Name) -> Result<()> {
        self.jobs.catch_up().await?;
        if self.is_awaited(name) {
            return Ok(());
        }
        self.end_login(name.into()).await
    }
}
