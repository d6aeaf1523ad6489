//! One command's way to the fleet service's spool, and to those who follow it.

use std::{fs::File, sync::Arc, time::Duration};

use anyhow::Result;
use roost_client::{AskError, Message, read_answer};
use roost_proto::{
    CommandId, Content, Encoding, Name, Topic,
    content::{Step, Stepped},
    live::Answer,
    verbs::Files,
};
use roost_transfer::{Spool, check_room};
use tokio::time::{Instant, sleep};

use super::Errands;
use crate::run::running::Sign;

/// A piece takes a moment, and a slow link is waited for beyond this.
const PATIENCE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct Channel<'a> {
    errands: &'a Errands,
    sender: Name,
    id: CommandId,
    tell: &'a (dyn Fn(Sign) + Sync),
    has_started: bool,
}

struct Transfer<'a> {
    channel: &'a Channel<'a>,
    content: Content,
    told: Instant,
}

impl<'a> Channel<'a> {
    pub(crate) fn new(
        errands: &'a Errands,
        sender: Name,
        id: CommandId,
        tell: &'a (dyn Fn(Sign) + Sync),
    ) -> Self {
        Self {
            errands,
            sender,
            id,
            tell,
            has_started: false,
        }
    }

    /// From now on it can fail, but not be refused.
    pub(super) fn start(&mut self) {
        self.has_started = true;
        (self.tell)(Sign::Started);
        (self.tell)(Sign::Running);
    }

    pub(super) fn has_started(&self) -> bool {
        self.has_started
    }

    fn transfer(&self, content: Content) -> Transfer<'_> {
        Transfer {
            channel: self,
            content,
            told: Instant::now(),
        }
    }

    pub(crate) async fn download(&self, draft: &File, content: Content) -> Result<()> {
        check_room(draft, content.bytes.saturating_sub(draft.metadata()?.len()))?;
        roost_transfer::download(&mut self.transfer(content), draft.try_clone()?, content).await
    }

    pub(super) async fn upload(&self, file: Arc<File>, content: Content) -> Result<()> {
        roost_transfer::upload(&mut self.transfer(content), file, content).await
    }
}

/// It tries for as long as the command is open.
impl Spool for Transfer<'_> {
    async fn ask(&mut self, step: Step) -> Result<Option<Stepped>> {
        let Channel {
            errands,
            sender,
            id,
            ..
        } = self.channel;
        let request = Answer::Files(Files {
            job: Some((sender.clone(), id.clone())),
            content: self.content,
            step,
        });
        let request = Message::encoded(
            Topic::reply(&Name::fleet(), &errands.agent),
            Encoding::Cbor,
            &request,
        );
        errands.awaited.client().connected().await;
        let Some(answer) = errands.awaited.ask(request, PATIENCE).await else {
            return Ok(None);
        };
        match read_answer(&answer) {
            Err(unanswered) if matches!(unanswered.kind, AskError::Failed(_)) => {
                sleep(RETRY_PAUSE).await;
                Ok(None)
            }
            answer => Ok(Some(answer?)),
        }
    }

    fn max_bytes(&self) -> usize {
        self.channel.errands.awaited.client().max_payload()
    }

    fn progress(&mut self, bytes: u64) {
        if self.told.elapsed() >= PROGRESS_INTERVAL {
            self.told = Instant::now();
            (self.channel.tell)(Sign::Moved {
                bytes,
                of: self.content.bytes,
            });
        }
    }
}
