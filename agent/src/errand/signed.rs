//! The errands that need the owner's warrant.

use anyhow::{Context, Result, bail};
use roost_proto::errand::Errand;
use tokio::sync::oneshot;

use super::{Task, unless_cancelled};
use crate::{
    Request,
    privileged::{self, Done, Signed, perform},
    upgrade::{Attempt, Candidate},
};

impl Task<'_> {
    fn signed(&self, errand: Errand) -> Signed {
        Signed {
            errand,
            joined_as: self
                .config
                .joined_as
                .clone()
                .unwrap_or(self.errands.agent.clone()),
            is_resumed: self.is_resumed,
        }
    }

    /// Nothing is fetched for a warrant that does not hold.
    async fn fetch_and_take(&mut self, errand: Errand, is_long: bool) -> Result<Done> {
        let content = *errand.content().context("it brings nothing to take")?;
        let signed = self.signed(errand);
        perform(&self.config, privileged::Task::Check(signed.clone()), None).await?;
        if is_long {
            self.channel.start();
        }
        let draft = self.runs.open_draft(self.seq)?;
        let download = self.channel.download(&draft, content);
        // An earlier agent may have taken it already, and then it is too late to cancel.
        match self.is_resumed && draft.metadata()?.len() == content.bytes {
            true => download.await?,
            false => unless_cancelled(&mut self.cancel, download).await?,
        }
        Ok(
            perform(&self.config, privileged::Task::Take(signed), Some(draft))
                .await?
                .0,
        )
    }

    pub(super) async fn push_config(&mut self, errand: Errand) -> Result<String> {
        let taken = self.fetch_and_take(errand, false).await?;
        let (done, reloaded) = oneshot::channel();
        _ = self.errands.requests.send(Request::Reload(done)).await;
        if let Ok(Err(why)) = reloaded.await {
            self.channel.start();
            bail!("the box has stored it, and {why}");
        }
        Ok(match taken {
            Done::Pushed(overruled) if !overruled.is_empty() => {
                let names = roost_text::listed(overruled.iter().map(|name| &**name));
                format!("the config is in force, but the box keeps its own {names}\n")
            }
            _ => "the config is in force\n".into(),
        })
    }

    pub(super) async fn show_config(&mut self, errand: Errand) -> Result<String> {
        match perform(
            &self.config,
            privileged::Task::Check(self.signed(errand)),
            None,
        )
        .await?
        .0
        {
            Done::PushedConfig(Some(text)) => Ok(text),
            _ => Ok("# No config has been pushed to this box.\n".into()),
        }
    }

    /// It ends in the next agent: the new one, or this one again.
    pub(super) async fn upgrade(&mut self, errand: Errand) -> Result<String> {
        let job = errand
            .warrant()
            .map(ToString::to_string)
            .unwrap_or_default();
        let earlier = self.config.places.data.as_deref().and_then(Attempt::load);
        if let Some(verdict) = earlier
            .filter(|_| self.is_resumed)
            .and_then(|it| it.verdict_on(&job))
        {
            self.channel.start();
            return verdict;
        }
        let Done::Candidate(path) = self.fetch_and_take(errand, true).await? else {
            bail!("its runner has named no program to try");
        };
        _ = self
            .errands
            .requests
            .send(Request::Upgrade(Candidate { job, path }))
            .await;
        std::future::pending().await
    }
}
