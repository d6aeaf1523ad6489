//! Join tokens. Each is a login that may only ask to join, and that lasts until the token expires.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use roost_acl::{Directory, Login};
use roost_courier::KeyOffer;
use roost_host::report::Hinted;
use roost_proto::{
    Blob, Name, SecretHash,
    needs::Component,
    verbs::{self, Invitation, Joined, TokenInfo, Whereabouts},
};
use roost_store::db::{self, Cached, Columns};
use rusqlite::params;

use crate::{NewLogin, history::History, roster::Courier, service::Service};

const MAX_TOKEN_TTL_S: u64 = 366 * 86_400;

pub(crate) fn is_token(login: &Login) -> bool {
    login.role == Component::Joiner.role()
}

impl Service {
    pub(crate) async fn enroll(
        &self,
        verbs::Enroll { invitation, hash, ttl_s }: verbs::Enroll,
    ) -> Result<Whereabouts> {
        let broker = self.broker("enrolment")?;
        let whereabouts =
            broker.whereabouts().context("boxes join over TLS, and the broker's TLS listener is off");
        let whereabouts = whereabouts
            .hint("start the broker with --listen-tls 0.0.0.0:8883, or make a login with `ctl user add`")?;
        ensure!((1..=MAX_TOKEN_TTL_S).contains(&ttl_s), "a token lasts from a second to a year");
        invitation.tags.iter().try_for_each(Name::check_unreserved)?;
        self.check_invitation(&invitation)?;
        let _alone = self.changing.lock().await;
        let row = invitation.clone();
        // The row goes first: a login without one would never expire.
        let insert = move |History { db, now }: History<'_>| {
            let expires = now.after(Duration::from_secs(ttl_s));
            Ok(db.run(
                "INSERT OR IGNORE INTO token VALUES (?1, ?2, ?3)",
                params![&*row.token, expires, db::cbor(&row)],
            )?)
        };
        self.commit(insert).await?;
        self.keep_place(&invitation).await?;
        broker
            .add_login(NewLogin {
                name: invitation.token,
                role: Component::Joiner.role(),
                hash,
                replace: false,
            })
            .await?;
        Ok(whereabouts)
    }

    /// Gives the one box that a token names a login that nobody can use yet, so that commands queue for it.
    async fn keep_place(&self, Invitation { name, role, tags, reusable, .. }: &Invitation) -> Result<()> {
        let Some(name) = name.as_ref().filter(|_| !reusable) else { return Ok(()) };
        self.make_way(name, role).await?;
        let is_wanted = {
            let directory = self.directory.borrow();
            directory.rules.role(role)?.takes_commands()
                && directory.logins.get(name).is_none_or(Login::is_unclaimed)
        };
        if is_wanted {
            let login = NewLogin {
                name: name.clone(),
                role: role.clone(),
                hash: SecretHash::unclaimed(),
                replace: false,
            };
            self.broker("enrolment")?.add_login(login).await?;
            self.roster().edit(name, |member| member.record.tags.clone_from(tags));
            self.save_boxes().await?;
        }
        Ok(())
    }

    /// Frees a name for a login of another role, if it is only kept for a box that has nothing queued.
    pub(crate) async fn make_way(&self, name: &Name, role: &Name) -> Result<()> {
        let is_in_way =
            self.directory.borrow().logins.get(name).is_some_and(|it| it.is_unclaimed() && it.role != *role);
        if is_in_way { self.give_up_place(name).await } else { Ok(()) }
    }

    async fn give_up_place(&self, name: &Name) -> Result<()> {
        self.sync().await?;
        let is_awaited = self.roster().members.get(name).is_some_and(|member| member.queued > 0);
        if is_awaited { Ok(()) } else { self.remove_login(name.clone()).await }
    }

    /// A place lasts while a token promises it or a command waits there.
    async fn prune_places(&self) -> Result<()> {
        let _alone = self.changing.lock().await;
        let is_idle = |name: &Name| self.roster().members.get(name).is_none_or(|member| member.queued == 0);
        let places: Vec<Name> = {
            let directory = self.directory.borrow();
            directory
                .logins
                .iter()
                .filter(|(_, login)| login.is_unclaimed())
                .map(|(name, _)| name.clone())
                .collect()
        };
        if places.is_empty() {
            return Ok(());
        }
        let tokens = self.tokens().await?;
        for name in places.iter().filter(|name| is_idle(name) && !is_promised(name, &tokens)) {
            self.give_up_place(name).await?;
        }
        Ok(())
    }

    fn check_invitation(
        &self,
        Invitation { token, name, role, reusable, replace, .. }: &Invitation,
    ) -> Result<()> {
        let directory = self.directory.borrow();
        Directory::check_new(&directory.rules, name.as_ref().unwrap_or(token), role)?;
        ensure!(directory.logins.get(token).is_none_or(is_token), "`{token}` is a login");
        match name.as_ref().filter(|_| !reusable).map(|name| (name, directory.logins.get(name))) {
            Some((_, Some(login))) if login.is_unclaimed() => Ok(()),
            Some((name, Some(_))) if !replace => Err(anyhow!("the login `{name}` exists")
                .hint(format!("to give its name and its queue to a box that was flashed anew, use `ctl enroll {name} --replace`"))),
            Some((name, Some(login))) if login.role != *role => Err(anyhow!("`{name}` has the role `{}`", login.role).hint("name that with --role")),
            Some((name, None)) if *replace => Err(anyhow!("there is no login `{name}` to replace")),
            None if *replace => Err(anyhow!("only a token for one name can replace a login")),
            _ => Ok(()),
        }
    }

    pub(crate) async fn tokens(&self) -> Result<Vec<TokenInfo>> {
        self.broker("enrolment")?;
        let all = self.all_tokens().await?;
        Ok(all.into_iter().filter(|(_, has_expired)| !has_expired).map(|(token, _)| token).collect())
    }

    /// Each with whether it has expired.
    async fn all_tokens(&self) -> Result<Vec<(TokenInfo, bool)>> {
        let sql = "SELECT invitation, expires, (SELECT count(*) FROM joined WHERE token = login) FROM token ORDER BY expires";
        let read = move |History { db, now }: History<'_>| {
            Ok(db.rows(sql, [], |row| {
                let expires = row.get(1)?;
                let token =
                    TokenInfo { invitation: row.cbor(0)?, expires: now.show(expires), uses: row.get(2)? };
                Ok((token, now.until(expires) <= 0))
            })?)
        };
        self.read(read).await
    }

    pub(crate) async fn revoke(&self, verbs::Revoke { token }: verbs::Revoke) -> Result<()> {
        self.end_token(token).await?;
        self.prune_places().await
    }

    async fn end_token(&self, token: Name) -> Result<()> {
        let broker = self.broker("enrolment")?;
        let _alone = self.changing.lock().await;
        if self.directory.borrow().logins.get(&token).is_some_and(is_token) {
            broker.remove_login(token.clone()).await?;
        }
        let delete = move |db: &rusqlite::Connection| {
            db.run("DELETE FROM joined WHERE token = ?1", [&*token])?;
            ensure!(
                db.run("DELETE FROM token WHERE login = ?1", [&*token])? > 0,
                "there is no token `{token}`"
            );
            Ok(())
        };
        self.db.commit(delete).await.hint("`ctl token list` shows them")
    }

    pub(crate) async fn prune_tokens(&self) -> Result<()> {
        for (token, _) in self.all_tokens().await?.into_iter().filter(|(_, has_expired)| *has_expired) {
            self.end_token(token.invitation.token).await?;
        }
        self.prune_places().await
    }

    /// Each step can be repeated, so a join that was cut short anywhere is finished by the next try.
    pub(crate) async fn join(
        &self,
        token: &Name,
        verbs::Join { host_name, hash, courier }: verbs::Join,
    ) -> Result<Joined> {
        let broker = self.broker("enrolment")?;
        ensure!(!hash.is_chosen(), "a box joins with a generated secret");
        let _alone = self.changing.lock().await;
        let tokens = self.tokens().await?;
        let own = tokens
            .iter()
            .find(|info| info.invitation.token == *token)
            .context("the token has expired or been revoked");
        let TokenInfo { invitation, uses, .. } = own.hint("make a new one with `ctl enroll`")?;
        // Only an agent offers a courier key.
        if courier.is_some() && !self.directory.borrow().rules.role(&invitation.role)?.takes_commands() {
            let error = anyhow!("this token is for the role `{}`, which takes no commands", invitation.role);
            return Err(error.hint("use it with `ctl join`, or make one without --role"));
        }
        let key = [token.to_string(), hash.to_string()];
        let (sql, lookup) = ("SELECT name, complete FROM joined WHERE token = ?1 AND hash = ?2", key.clone());
        let earlier: Option<(Name, bool)> = self
            .db
            .call(move |db| Ok(db.first(sql, lookup, |row| Ok((row.parsed(0)?, row.get(1)?)))?))
            .await?;
        let note = |name: &Name, complete: bool| {
            let row = (key[0].clone(), key[1].clone(), name.to_string(), complete);
            self.db.commit(move |db| Ok(db.run("REPLACE INTO joined VALUES (?1, ?2, ?3, ?4)", row)?))
        };
        let is_anothers = |name: &Name| {
            !invitation.replace
                && self
                    .directory
                    .borrow()
                    .credentials(name)
                    .is_some_and(|(_, known)| known != hash && known != SecretHash::unclaimed())
        };
        if earlier.is_none() && *uses > 0 && !invitation.reusable {
            let error = anyhow!("another box has used this token");
            return Err(error.hint("make one for each box, or one with --reusable"));
        }
        // A name that a box was about to get may have gone to somebody else while the box was away.
        let (name, complete) = match earlier.filter(|(name, complete)| *complete || !is_anothers(name)) {
            Some(earlier) => earlier,
            None => {
                let name = self.free_name(invitation, &host_name, &tokens)?;
                note(&name, false).await.map(|_| (name, false))?
            }
        };
        if complete {
            let unchanged =
                self.directory.borrow().credentials(&name).is_some_and(|(_, known)| known == hash);
            ensure!(
                unchanged,
                "this box joined as `{name}`, and that login has been removed or replaced since"
            );
        } else {
            broker
                .add_login(NewLogin {
                    name: name.clone(),
                    role: invitation.role.clone(),
                    hash,
                    replace: invitation.replace,
                })
                .await?;
        }
        let agreed = self.roster().edit(&name, |member| {
            if !complete {
                member.record.tags.extend(invitation.tags.iter().cloned());
                member.record.courier = None;
            }
            courier.map(|theirs| agree(&mut member.record.courier, theirs)).transpose()
        });
        self.save_boxes().await?;
        note(&name, true).await?;
        tracing::info!("`{name}` has joined with the token {token}");
        Ok(Joined { name, courier: agreed.transpose()?.flatten().flatten() })
    }

    /// The invitation's own name, or else the first of `stem`, `stem-2`, `stem-3`… that no login has and no token promises.
    fn free_name(&self, invitation: &Invitation, host_name: &Name, tokens: &[TokenInfo]) -> Result<Name> {
        if let Some(name) = invitation.name.as_ref().filter(|_| !invitation.reusable) {
            return self.check_invitation(invitation).map(|()| name.clone());
        }
        let (stem, directory) = (invitation.name.as_ref().unwrap_or(host_name), self.directory.borrow());
        let numbered = (2..).filter_map(|number| Name::exact(&format!("{stem:.55}-{number}")));
        let free = |name: &Name| {
            name.check_unreserved().is_ok()
                && !directory.logins.contains_key(name)
                && !is_promised(name, tokens)
        };
        std::iter::once(stem.clone()).chain(numbered).find(free).context("no name is free")
    }
}

fn is_promised(name: &Name, tokens: &[TokenInfo]) -> bool {
    tokens.iter().any(|TokenInfo { invitation: it, .. }| !it.reusable && it.name.as_ref() == Some(name))
}

/// Agrees on a courier key, and gives this side's half. The same offer gets the same answer.
fn agree(known: &mut Option<Courier>, theirs: Blob) -> Result<Option<Blob>> {
    if known.as_ref().is_none_or(|known| known.offers.0 != theirs && !known.settled) {
        let offer = KeyOffer::generate();
        let ours = offer.public();
        *known = Some(Courier { key: offer.agree(&theirs)?, offers: (theirs.clone(), ours), settled: false });
    }
    Ok(known.as_ref().filter(|known| known.offers.0 == theirs).map(|known| known.offers.1.clone()))
}
