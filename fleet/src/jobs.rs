//! Listing and cancelling jobs.

use anyhow::Result;
use roost_proto::{
    Args, CommandId, MAX_TTL, Name, Reply, builtin,
    verbs::{self, Job, Page},
};

use crate::{
    history::{self, Mark, Search},
    service::Service,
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
        if filter.after.is_none() {
            self.sync().await;
        }
        let search =
            Search { sender: if filter.own { Some(login.clone()) } else { self.view_of(login) }, filter };
        self.db.call(move |db| history::search(db, &search)).await
    }

    pub(crate) async fn cancel(
        &self,
        login: &Name,
        verbs::Cancel { id, agent }: verbs::Cancel,
    ) -> Result<CommandId> {
        self.sync().await;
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
        let open = self.open_jobs(login, filter).await?;
        let numbers: Vec<_> = open.iter().map(|(_, job)| job.number).collect();
        self.db
            .commit(move |db| {
                numbers.iter().try_for_each(|&number| history::mark(db, number, Mark::Cancelled).map(drop))
            })
            .await?;
        let journal_of =
            |agent: &Name| Some(self.roster().members.get(agent)?.record.info.as_ref()?.journal.clone());
        let requests =
            open.into_iter().map(|(agent, Job { sender, reply: Reply { action, digest, .. }, .. })| {
                let args = [
                    ("id", Some(id.to_string())),
                    ("sender", Some(sender.to_string())),
                    ("action", action.map(|it| it.to_string())),
                    ("digest", digest.map(|it| it.0)),
                    ("journal", journal_of(&agent)),
                ];
                let args =
                    Args(args.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect());
                self.command(agent, builtin::CANCEL, CommandId::random(), args, MAX_TTL)
            });
        futures_util::future::try_join_all(requests).await.map(|_| id)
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
