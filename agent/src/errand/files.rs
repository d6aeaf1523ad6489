//! `put` and `get`.

use std::{
    fs::File,
    io::{self, Read},
    sync::Arc,
};

use anyhow::{Context, Result};
use roost_proto::{Content, errand::Put};
use roost_text::size;
use roost_transfer::{blocking, content_of};
use rustix::fs::{MemfdFlags, memfd_create};

use super::{Task, unless_cancelled};
use crate::{
    Config,
    privileged::{self, Done, perform},
};

/// A smaller file is copied first. It may then change freely, and may be of the kernel's, which tell no size.
const SNAPSHOT_BYTES: u64 = 1 << 20;

/// Whether a `put` would fetch its content.
pub(crate) async fn needs_content(config: &Arc<Config>, put: Put) -> bool {
    let compared = perform(config, privileged::Task::Compare(put), None).await;
    matches!(compared, Ok((Done::Ok, _)))
}

impl Task<'_> {
    pub(super) async fn put(&mut self, put: Put) -> Result<String> {
        let landed = self.land(&put).await;
        if landed.is_err() && (self.is_resumed || self.channel.has_started()) {
            _ = perform(&self.config, privileged::Task::Discard(put), None).await;
        }
        landed
    }

    async fn land(&mut self, put: &Put) -> Result<String> {
        let (_, draft) = perform(&self.config, privileged::Task::Begin(put.clone()), None).await?;
        let Some(draft) = draft else {
            return Ok("unchanged\n".into());
        };
        self.channel.start();
        unless_cancelled(&mut self.cancel, self.channel.download(&draft, put.content)).await?;
        perform(&self.config, privileged::Task::Commit(put.clone()), None).await?;
        Ok(format!("{} written\n", size(put.content.bytes)))
    }

    pub(super) async fn get(&mut self, path: String) -> Result<String> {
        let (_, file) = perform(&self.config, privileged::Task::Open(path), None).await?;
        let file = file.context("its runner has not handed the file over")?;
        self.channel.start();
        let send = async {
            let (file, content) = blocking(|| fix(file))
                .await
                .context("cannot read the file")?;
            self.channel.upload(file.into(), content).await?;
            Ok(format!("{content}\n"))
        };
        unless_cancelled(&mut self.cancel, send).await
    }
}

/// Settles what is to be sent.
fn fix(mut file: File) -> io::Result<(File, Content)> {
    if file.metadata()?.len() < SNAPSHOT_BYTES {
        let mut copy = File::from(memfd_create("get", MemfdFlags::CLOEXEC)?);
        let limit = 16 * SNAPSHOT_BYTES;
        if io::copy(&mut file.take(limit), &mut copy)? == limit {
            return Err(io::Error::other(
                "it does not tell its size, and has over 16 MiB",
            ));
        }
        file = copy;
    }
    let content = content_of(&file)?;
    Ok((file, content))
}
