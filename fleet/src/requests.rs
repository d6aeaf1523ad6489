//! Answering `ctl`. The broker's ACL has already decided that the sender may ask.

use std::{ops::Bound, time::Instant};

use anyhow::{Context, Result, anyhow, ensure};
use roost_acl::Operation;
use roost_client::{Message, PublishError};
use roost_host::report::{self, Hinted};
use roost_proto::{
    Args, Info, Name, Route, Topic, builtin,
    verbs::{self, Addressee, Agent, Answer, Page, RulesInForce, State, User, Verb},
};

use crate::{
    NewLogin,
    history::History,
    service::{Service, Unavailable},
    target,
};

/// An agent takes under 1 KiB in JSON, so a page fits a packet.
const PAGE_ITEMS: usize = 1_500;
const MAX_TAGS: usize = 64;

/// One page of what is sorted by name.
fn page<T>(items: impl Iterator<Item = T>, name: impl Fn(&T) -> Name) -> Page<T, Name> {
    let mut items = items.peekable();
    let first: Vec<T> = items.by_ref().take(PAGE_ITEMS).collect();
    Page { next: items.peek().and(first.last()).map(name), items: first }
}

fn after(cursor: Option<Name>) -> (Bound<Name>, Bound<Name>) {
    (cursor.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)
}

impl Service {
    pub(crate) async fn answer(&self, verb: &Name, sender: Name, request: Message, busy: bool) {
        let encoding = request.encoding();
        macro_rules! dispatch {
            ($($verb:ident: $handle:expr,)*) => {
                match &**verb {
                    _ if busy => Err(anyhow!(Unavailable("the fleet service has too many requests at once")).hint("try again")),
                    $(verbs::$verb::NAME => async {
                        let asked: verbs::$verb = encoding.decode(&request.payload)?;
                        let answer: <verbs::$verb as Verb>::Answer = $handle(asked).await?;
                        Ok(encoding.encode(&Answer::Ok(answer)))
                    }.await,)*
                    _ => Err(anyhow!("the fleet service has no verb `{verb}`").hint("is it older than this ctl?")),
                }
            };
        }
        let answer: Result<Vec<u8>> = dispatch! {
            Agents: async |asked| self.saved(self.agents(asked)).await,
            Resolve: async |asked| self.resolve(&sender, asked),
            Actions: async |asked| self.saved(self.actions(asked)).await,
            Tag: |asked| self.tag(asked),
            Jobs: |asked| self.jobs(&sender, asked),
            Cancel: |asked| self.cancel(&sender, asked),
            Run: |asked| self.run(&sender, asked),
            Rules: async |asked| self.rules(asked),
            Denials: async |_| self.broker("the list of denials")?.denials().await,
            Users: async |asked| self.users(asked),
            UserAdd: |asked| self.add_user(asked),
            UserRemove: |asked| self.remove_user(&sender, asked),
            Enroll: |asked| self.enroll(asked),
            Tokens: |_| self.tokens(),
            Revoke: |asked| self.revoke(asked),
            Join: |asked| self.join(&sender, asked),
            CourierPack: |asked| self.pack(asked),
            CourierUnpack: |asked| self.unpack(asked),
        };
        let failure = |error: anyhow::Error| {
            let (cause, hint) = (report::layers(&error).join(": "), report::hint_of(&error).map(Into::into));
            let failed = error.is::<Unavailable>() || error.is::<rusqlite::Error>();
            encoding.encode(&Answer::<()>::Error { cause, hint, failed })
        };
        let branch = Topic::reply(&sender, &Name::fleet());
        let topic =
            request.response_topic.filter(|topic| branch.is_branch_of(topic)).unwrap_or(branch.to_string());
        let reply = |payload: Vec<u8>| {
            let (content_type, correlation) =
                (Some(encoding.content_type().into()), request.correlation.clone());
            self.client.publish(Message {
                content_type,
                correlation,
                expiry: request.expiry,
                ..Message::new(&topic, payload)
            })
        };
        if let Err(error @ PublishError::Refused { .. }) = reply(answer.unwrap_or_else(failure)).await {
            _ = reply(failure(error.explain().context(Unavailable("the answer cannot be sent")))).await;
        }
    }

    /// Gives an answer about the boxes once a crash can no longer take it back. A failing disk does not withhold it.
    async fn saved<T>(&self, answer: T) -> T {
        _ = self.save_boxes().await;
        answer
    }

    fn agents(&self, verbs::Agents { target, after: cursor }: verbs::Agents) -> Result<Page<Agent, Name>> {
        let (roster, now, time) = (self.roster(), Instant::now(), self.now());
        let chosen = target.map(|target| target::resolve(&roster.members, &target, |_| true)).transpose()?;
        let members = roster
            .members
            .range(after(cursor))
            .filter(|(name, _)| chosen.as_ref().is_none_or(|chosen| chosen.contains(*name)));
        Ok(page(members.map(|(name, member)| member.describe(name, now, &time)), |agent| agent.name.clone()))
    }

    fn resolve(
        &self,
        sender: &Name,
        verbs::Resolve { target, action, check }: verbs::Resolve,
    ) -> Result<Vec<Addressee>> {
        let (roster, now) = (self.roster(), Instant::now());
        let addressee = |name: Name| {
            let member = &roster.members[&name];
            // Another broker would acknowledge the command, for this service's sake, and keep it for nobody.
            if self.broker.is_none() && member.state(now) == State::Never {
                let error = anyhow!(
                    "`{name}` has never connected, and only Roost's own broker can queue for such a box"
                );
                return Err(error.hint("start its agent once"));
            }
            let ttl_s = member.record.info.as_ref().and_then(|info| info.actions.get(&action)?.ttl_s);
            let route = Route { agent: name.clone(), action: action.clone(), sender: sender.clone() };
            let objection =
                check.as_ref().and_then(|args| self.check(route, args, member.record.info.as_ref()).err());
            Ok(Addressee { name, patience_ms: member.patience(now).as_millis() as u64, ttl_s, objection })
        };
        target::resolve(&roster.members, &target, |member| member.takes_commands)?
            .into_iter()
            .map(addressee)
            .collect()
    }

    /// Judges a command as the broker and the box would, as far as the rules and the box's actions are known.
    fn check(&self, route: Route, args: &Args, info: Option<&Info>) -> Result<(), String> {
        let topic = Topic::Command(route.clone()).to_string();
        if let Some(role) = self.directory.borrow().role_of(&route.sender)
            && let Some(refusal) = role.refusal(Operation::Publish, &route.sender, &topic)
        {
            return Err(refusal.cause);
        }
        match info.filter(|_| !builtin::ALL.contains(&&*route.action)) {
            Some(info) => {
                roost_proto::bind(&roost_proto::find_action(&info.actions, &route.action)?.args, args)
                    .map(drop)
            }
            None => Ok(()),
        }
    }

    fn actions(&self, verbs::Actions { agent }: verbs::Actions) -> Result<Info> {
        let roster = self.roster();
        target::resolve(&roster.members, &agent, |member| member.takes_commands)?;
        let info = roster.members[&agent].record.info.clone();
        info.with_context(|| format!("`{agent}` has not told its actions yet"))
            .hint("it does so when it first connects")
    }

    async fn tag(&self, verbs::Tag { target, add, remove }: verbs::Tag) -> Result<Vec<Name>> {
        add.iter().try_for_each(Name::check_unreserved)?;
        let names = {
            let mut roster = self.roster();
            let names = target::resolve(&roster.members, &target, |_| true)?;
            let fits = |name| {
                roster.members[name].record.tags.iter().filter(|tag| !add.contains(tag)).count() + add.len()
                    <= MAX_TAGS
            };
            ensure!(add.is_empty() || names.iter().all(fits), "a box has at most {MAX_TAGS} tags");
            for name in &names {
                roster.edit(name, |member| {
                    member.record.tags.retain(|tag| !remove.contains(tag));
                    member.record.tags.extend(add.iter().cloned());
                });
            }
            names
        };
        self.save_boxes().await.map(|()| names.into_iter().collect())
    }

    fn rules(&self, verbs::Rules { login }: verbs::Rules) -> Result<RulesInForce> {
        let directory = self.directory.borrow();
        let role = login.map(|login| {
            directory
                .logins
                .get(&login)
                .map(|it| it.role.clone())
                .with_context(|| format!("there is no login `{login}`"))
        });
        Ok(RulesInForce {
            text: directory.rules.text().into(),
            role: role.transpose().hint("`ctl user list` shows the logins")?,
        })
    }

    fn users(&self, verbs::Users { after: cursor }: verbs::Users) -> Result<Page<User, Name>> {
        self.broker("the list of logins")?;
        let directory = self.directory.borrow();
        let logins = directory
            .logins
            .range(after(cursor))
            .filter(|(name, login)| !name.is_fleet() && !crate::enrolment::is_token(login));
        Ok(page(logins.map(|(name, login)| User { name: name.clone(), role: login.role.clone() }), |user| {
            user.name.clone()
        }))
    }

    async fn add_user(&self, verbs::UserAdd { name, role, hash }: verbs::UserAdd) -> Result<()> {
        let broker = self.broker("adding a login")?;
        let _alone = self.changing.lock().await;
        self.make_way(&name, &role).await?;
        broker.add_login(NewLogin { name, role, hash, replace: false }).await
    }

    async fn remove_user(&self, sender: &Name, verbs::UserRemove { name }: verbs::UserRemove) -> Result<()> {
        self.broker("removing a login")?;
        if name == *sender {
            return Err(anyhow!("a login cannot remove itself").hint("use another admin's profile"));
        }
        let _alone = self.changing.lock().await;
        self.remove_login(name).await.hint("`ctl user list` shows the logins")
    }

    /// The caller holds `changing`.
    pub(crate) async fn remove_login(&self, name: Name) -> Result<()> {
        self.broker("removing a login")?.remove_login(name.clone()).await?;
        self.roster().remove(&name, self.now().stamp());
        // The notices of its unsent commands come first. What is open after them, or without them, may have reached the box.
        _ = self.sync().await;
        let close = move |history: History<'_>| {
            let reason =
                "its box was removed before it reported; a box that is out of reach does not learn of that";
            let changes = history.interrupt(&name, reason, |_, _, _| true)?;
            history.orphan(&name)?;
            crate::runs::forget(history.db, &name).map(|()| changes)
        };
        self.apply(self.commit(close).await?);
        self.save_boxes().await
    }
}
