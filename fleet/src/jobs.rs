//! Listing and cancelling jobs.

use anyhow::{Context, Result};
use roost_acl::Operation;
use roost_proto::{
    Args, CommandId, ID_MEMORY, Incarnation, MAX_TTL, Name, Reply, Route, Status, Topic,
    builtin::{self, cancel_arg},
    property,
    verbs::{self, Job, Page},
};

use crate::{
    history::{self, Event, Search},
    presence::command,
    service::{Service, Unavailable},
};

impl Service {
    /// The sender whose jobs a login sees. `None` if it sees everybody's.
    pub(crate) fn view_of(&self, login: &Name) -> Option<Name> {
        let sees_all = self
            .directory
            .borrow()
            .role_of(login)
            .is_some_and(|role| role.allows_verb(login, verbs::ALL_JOBS));
        (!sees_all).then(|| login.clone())
    }

    pub(crate) async fn jobs(&self, login: &Name, filter: verbs::Jobs) -> Result<Page<Job, u64>> {
        let caught_up = if filter.after.is_none() { self.sync().await } else { Ok(()) };
        // A list may lag. An answer on which a sender decides may not, nor may "there is no such job".
        if filter.own {
            caught_up?;
        }
        let search =
            Search { sender: if filter.own { Some(login.clone()) } else { self.view_of(login) }, filter };
        let found = self.read(move |history| history::search(history, &search)).await;
        let mut page = found.map_err(|error| caught_up.err().map_or(error, Into::into))?;
        for job in page.items.iter_mut().filter(|job| job.reply.status == Status::Queued) {
            job.reply.reason = job.reply.reason.take().or_else(|| self.why_withheld(job));
        }
        Ok(page)
    }

    fn why_withheld(&self, Job { sender, reply, .. }: &Job) -> Option<String> {
        self.broker.as_ref()?;
        let route =
            Route { agent: reply.agent.clone()?, action: reply.action.clone()?, sender: sender.clone() };
        let (topic, directory) = (Topic::Command(route.clone()).to_string(), self.directory.borrow());
        let lacks = |login: &Name, operation| {
            let allows = directory.role_of(login).is_some_and(|role| role.allows(operation, login, &topic));
            (directory.logins.contains_key(login) && !allows)
                .then(|| format!("`{login}` to {operation} there"))
        };
        let lacking =
            lacks(sender, Operation::Publish).or_else(|| lacks(&route.agent, Operation::Subscribe))?;
        Some(format!("unless it has reached its box, it waits on {topic} until the rules allow {lacking}"))
    }

    pub(crate) async fn cancel(
        &self,
        login: &Name,
        verbs::Cancel { id, agent }: verbs::Cancel,
    ) -> Result<CommandId> {
        self.sync().await?;
        let view = self.view_of(login);
        let id = self.db.call(move |db| history::resolve_id(db, view.as_ref(), &id)).await?;
        let filter =
            verbs::Jobs { id: Some(id.to_string()), agent, without_output: true, ..Default::default() };
        if let Some(broker) = &self.broker {
            for (agent, job) in self.open_jobs(login, filter.clone()).await? {
                broker.withdraw(agent, job.sender, id.clone()).await?;
            }
        }
        // What is still open may have reached its agent, and only that can say what became of it.
        self.sync().await?;
        let open = self.open_jobs(login, filter).await?;
        let numbers: Vec<_> = open.iter().map(|(_, job)| job.number).collect();
        let mark_all = move |history: history::History<'_>| {
            let mark = |number| {
                history.mark(number, Event::CancelAsked)?;
                history::incarnation_of(history.db, number)
            };
            numbers.into_iter().map(mark).collect::<Result<Vec<_>>>()
        };
        let incarnations = self.commit(mark_all).await?;
        let now = self.now().show(self.now().stamp());
        let requests = open.iter().zip(incarnations).map(|((agent, job), incarnation)| {
            let journal = self
                .roster()
                .members
                .get(agent)
                .and_then(|it| Some(it.record.info.as_ref()?.journal.clone()));
            // A box that may have forgotten the id must not answer for it, as little as one with another journal.
            let is_ancient = now.duration_since(job.sent).as_secs() > ID_MEMORY.as_secs() as i64;
            let journal = if is_ancient { Some(String::new()) } else { journal };
            self.send_cancel(job, incarnation, journal.map(|journal| (cancel_arg::JOURNAL, journal)))
        });
        futures_util::future::try_join_all(requests).await.map(|_| id)
    }

    /// Sends a job's box the built-in `cancel`, with these arguments beside those that name the job.
    pub(crate) async fn send_cancel(
        &self,
        Job { sender, reply, .. }: &Job,
        incarnation: Option<Incarnation>,
        more: impl IntoIterator<Item = (&'static str, String)>,
    ) -> Result<()> {
        let Reply { agent: Some(agent), id: Some(id), action: Some(action), digest: Some(digest), .. } =
            reply
        else {
            return Ok(());
        };
        let named = [
            (cancel_arg::ID, id.to_string()),
            (cancel_arg::SENDER, sender.to_string()),
            (cancel_arg::ACTION, action.to_string()),
            (cancel_arg::DIGEST, digest.0.clone()),
        ];
        let args = Args(named.into_iter().chain(more).map(|(key, value)| (key.into(), value)).collect());
        let cancel = command(agent.clone(), builtin::CANCEL, CommandId::random(), args, MAX_TTL);
        let sent = self.client.publish(cancel.with_property(property::SENDERS_LOGIN, incarnation)).await;
        sent.map(drop).map_err(|error| error.explain()).context(Unavailable("the box cannot be asked"))
    }

    async fn open_jobs(&self, login: &Name, mut filter: verbs::Jobs) -> Result<Vec<(Name, Job)>> {
        let mut open = Vec::new();
        loop {
            let Page { items, next } = self.jobs(login, filter.clone()).await?;
            open.extend(
                items
                    .into_iter()
                    .filter(|job| job.finished.is_none())
                    .filter_map(|job| Some((job.reply.agent.clone()?, job))),
            );
            if next.is_none() {
                return Ok(open);
            }
            filter.after = next;
        }
    }
}
