//! Sealing open commands for a drive, and opening the results that come back. The keys never leave this service.

use std::time::Instant;

use anyhow::{Context, Result};
use roost_acl::Operation;
use roost_courier::{Key, PackedCommand, PackedResult, Queue, Slot};
use roost_host::report::Hinted;
use roost_proto::{
    Blob, Digest, Name, Reply, Route, Topic,
    verbs::{self, Job, Page, Parcel, State},
};

use crate::{
    history::{self, Event, History, Report},
    service::Service,
};

impl Service {
    fn courier_key(&self, agent: &Name) -> Result<Key> {
        let key = self
            .roster()
            .members
            .get(agent)
            .and_then(|member| Some(member.record.courier.as_ref()?.key.clone()));
        key.with_context(|| {
            format!("`{agent}` has no courier key: a box gets one when it joins with a token")
        })
    }

    pub(crate) async fn pack(
        &self,
        verbs::CourierPack { after }: verbs::CourierPack,
    ) -> Result<Page<Parcel, u64>> {
        // A box holds the deadlines on a drive against its own clock.
        let no_date = "this machine's clock has not been set, so the commands' deadlines have no date";
        self.now()
            .date()
            .context(no_date)
            .hint("set the clock; after a boot, it counts as set within five minutes")?;
        if after.is_none() {
            self.sync().await?;
        }
        let Page { items, next } =
            self.read(move |history| history::open_after(history, after.unwrap_or(0))).await?;
        let is_down = |agent: &Name| {
            self.roster().members.get(agent).is_some_and(|member| member.state(Instant::now()) != State::Up)
        };
        // One past its deadline goes too: if it was packed before, only the box can say whether it ran.
        let checked = |job: Job| {
            let agent = job.reply.agent.clone().filter(is_down)?;
            Some((job.number, self.packable(&agent, job).map_err(|error| error.to_string()), agent))
        };
        let jobs: Vec<_> = items.into_iter().filter_map(checked).collect();
        let seal = move |history: History<'_>| {
            let mut parcels = Vec::new();
            for (job, packable, agent) in jobs {
                // One that the broker has dropped meanwhile has been reported as never run, and so must not leave.
                if history::by_number(history, job)?.finished.is_some() {
                    continue;
                }
                let file = match packable {
                    Ok((key, command)) => {
                        let cancelled = history.mark(job, Event::Untracked)?;
                        let incarnation = history::incarnation_of(history.db, job)?;
                        let command = PackedCommand { cancelled, incarnation, ..command };
                        Ok(Blob(key.seal(Slot { agent: &agent, queue: Queue::Commands, job }, &command)?))
                    }
                    Err(why) => Err(why),
                };
                parcels.push(Parcel { agent, job, file });
            }
            Ok(parcels)
        };
        Ok(Page { items: self.commit(seal).await?, next })
    }

    fn packable(
        &self,
        agent: &Name,
        Job { sender, args, sent, deadline, reply, .. }: Job,
    ) -> Result<(Key, PackedCommand)> {
        let Reply { id, action, digest, .. } = reply;
        let (id, action) = id.zip(action).context("it has no id, so it could run twice")?;
        anyhow::ensure!(
            digest == Some(Digest::of_command(&action, &args)),
            "its payload is not a valid command"
        );
        let topic =
            Topic::Command(Route { agent: agent.clone(), action: action.clone(), sender: sender.clone() })
                .to_string();
        let granted = self
            .directory
            .borrow()
            .role_of(&sender)
            .is_some_and(|role| role.allows(Operation::Publish, &sender, &topic));
        anyhow::ensure!(granted, "`{sender}` may no longer send it");
        let packed = self.now().show(self.now().stamp());
        let command = PackedCommand {
            sender,
            action,
            id,
            args,
            deadline,
            packed,
            cancelled: false,
            incarnation: None,
            sent: Some(sent),
        };
        Ok((self.courier_key(agent)?, command))
    }

    pub(crate) async fn unpack(
        &self,
        verbs::CourierUnpack { agent, job, file }: verbs::CourierUnpack,
    ) -> Result<Reply> {
        let PackedResult { sender, reply, incarnation } =
            self.courier_key(&agent)?.open(Slot { agent: &agent, queue: Queue::Results, job }, &file.0)?;
        let report = Report { sender, incarnation, agent: agent.clone(), reply: reply.clone() };
        self.apply(self.commit(move |history| history.record_carried(&report)).await?);
        Ok(Reply { agent: Some(agent), ..reply })
    }
}
