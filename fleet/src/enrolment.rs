//! Join tokens. Each is a login that may only ask to join, and that lasts until the token expires.

use anyhow::{Context, Result, anyhow, ensure};
use roost_acl::{Directory, Login};
use roost_host::{
    db::{self, Cached, Columns},
    report::Hinted,
};
use roost_proto::{
    Blob, Name,
    courier::KeyOffer,
    needs::Component,
    time::{from_ms, now_ms},
    verbs::{self, Invitation, Joined, TokenInfo, Whereabouts},
};
use rusqlite::params;

use crate::{NewLogin, roster::Courier, service::Service};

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
        let (token, expires) = (invitation.token.clone(), now_ms() + 1_000 * ttl_s as i64);
        // The row goes first: a login without one would never expire.
        let insert = move |db: &rusqlite::Connection| {
            Ok(db.run(
                "INSERT OR IGNORE INTO token VALUES (?1, ?2, ?3)",
                params![&*invitation.token, expires, db::cbor(&invitation)],
            )?)
        };
        self.db.commit(insert).await?;
        broker
            .add_login(NewLogin { name: token, role: Component::Joiner.role(), hash, replace: false })
            .await?;
        Ok(whereabouts)
    }

    fn check_invitation(
        &self,
        Invitation { token, name, role, reusable, replace, .. }: &Invitation,
    ) -> Result<()> {
        let directory = self.directory.borrow();
        Directory::check_new(&directory.rules, name.as_ref().unwrap_or(token), role)?;
        ensure!(directory.logins.get(token).is_none_or(is_token), "`{token}` is a login");
        match name.as_ref().filter(|_| !reusable).map(|name| (name, directory.logins.get(name))) {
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
        let sql = "SELECT invitation, expires, (SELECT count(*) FROM joined WHERE token = login) FROM token WHERE expires > ?1 ORDER BY expires";
        let read = |row: &rusqlite::Row<'_>| {
            Ok(TokenInfo { invitation: row.cbor(0)?, expires: from_ms(row.get(1)?), uses: row.get(2)? })
        };
        self.db.call(move |db| Ok(db.rows(sql, [now_ms()], read)?)).await
    }

    pub(crate) async fn revoke(&self, verbs::Revoke { token }: verbs::Revoke) -> Result<()> {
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
        let expired = self.db.call(|db| {
            Ok(db.rows("SELECT login FROM token WHERE expires <= ?1", [now_ms()], |row| row.parsed(0))?)
        });
        for token in expired.await? {
            self.revoke(verbs::Revoke { token }).await?;
        }
        Ok(())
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
                && self.directory.borrow().credentials(name).is_some_and(|(_, known)| known != hash)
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
        let promised = |name: &Name| {
            tokens
                .iter()
                .any(|TokenInfo { invitation: it, .. }| !it.reusable && it.name.as_ref() == Some(name))
        };
        let numbered = (2..).filter_map(|number| Name::exact(&format!("{stem:.55}-{number}")));
        let free = |name: &Name| {
            name.check_unreserved().is_ok() && !directory.logins.contains_key(name) && !promised(name)
        };
        std::iter::once(stem.clone()).chain(numbered).find(free).context("no name is free")
    }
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
