//! `ctl`'s way to the fleet service's spool.

use std::{
    collections::BTreeSet,
    fs::File,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use roost_client::{AskError, Caller, Event, Message, Unanswered};
use roost_host::report::{self, Hinted};
use roost_proto::{
    CommandId, Content, Encoding, Name, Route, Topic,
    content::{Step, Stepped},
    errand::{PUT, Put},
    live::{Answer, Ask},
    verbs::{Addressee, Files},
};
use roost_transfer::Spool;
use tokio::time::{sleep, timeout};

use super::local::Source;
use crate::output::progress::Progress;

/// For one piece. A slow link is waited for beyond this.
const PATIENCE: Duration = Duration::from_secs(3);
/// For any answer at all. The broker may restart meanwhile.
const LAST_PATIENCE: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// A smaller file is sent sooner than boxes are asked whether they have it.
const WORTH_ASKING_BYTES: u64 = 16 * 1024;
/// How fast a small box reads and hashes a file.
const SLOWEST_HASH_BYTES_PER_SECOND: u64 = 20 << 20;

/// The box and the id of a `get`.
type Job<'a> = (&'a Name, &'a CommandId);

fn request(content: Content, job: Option<Job<'_>>, step: Step) -> Files {
    Files {
        job: job.map(|(agent, id)| (agent.clone(), id.clone())),
        content,
        step,
    }
}

fn explain(unanswered: Unanswered) -> anyhow::Error {
    match unanswered.kind {
        // Rules that were edited before there were files lack this grant, and it is harmless.
        AskError::Denied => anyhow!(report::layers(&unanswered.report)[1..].join(": "))
            .context(unanswered.kind)
            .hint("add \"roost/fleet/files/{id}\" to this role's `publish`, then run `ctl acl reload`"),
        _ => unanswered.into(),
    }
}

struct Transfer<'a> {
    caller: &'a mut Caller,
    content: Content,
    job: Option<Job<'a>>,
    progress: Progress,
    last_answer: Option<Instant>,
    started: Instant,
}

impl<'a> Transfer<'a> {
    fn new(caller: &'a mut Caller, content: Content, job: Option<Job<'a>>) -> Self {
        Self {
            caller,
            content,
            job,
            progress: Progress::new(),
            last_answer: None,
            started: Instant::now(),
        }
    }
}

impl Spool for Transfer<'_> {
    async fn ask(&mut self, step: Step) -> Result<Option<Stepped>> {
        let unanswered = match self
            .caller
            .ask_within(PATIENCE, &request(self.content, self.job, step))
            .await
        {
            Ok(stepped) => {
                self.last_answer = Some(Instant::now());
                return Ok(Some(stepped));
            }
            Err(unanswered) => unanswered,
        };
        let may_pass = match unanswered.kind {
            AskError::NoAnswer | AskError::Failed(_) => true,
            AskError::NoFleet => self.last_answer.is_some(),
            AskError::Denied | AskError::Declined(_) => false,
        };
        if !may_pass || self.last_answer.unwrap_or(self.started).elapsed() > LAST_PATIENCE {
            return Err(explain(unanswered));
        }
        sleep(RETRY_PAUSE).await;
        Ok(None)
    }

    fn max_bytes(&self) -> usize {
        self.caller.client.max_payload()
    }

    fn progress(&mut self, bytes: u64) {
        // Most files are over before a bar could be read.
        if self.started.elapsed() < RETRY_PAUSE {
            return;
        }
        let way = if self.job.is_some() {
            "from the broker"
        } else {
            "to the broker"
        };
        self.progress
            .show(way.into(), Some((bytes, self.content.bytes)));
    }
}

pub(super) async fn upload(caller: &mut Caller, source: &Source) -> Result<()> {
    let mut transfer = Transfer::new(caller, source.content, None);
    roost_transfer::upload(&mut transfer, source.file.clone(), source.content).await
}

pub(super) async fn download(
    caller: &mut Caller,
    job: Job<'_>,
    draft: File,
    content: Content,
) -> Result<()> {
    roost_transfer::download(
        &mut Transfer::new(caller, content, Some(job)),
        draft,
        content,
    )
    .await
}

/// If this is lost, the spool lets the file go later.
pub(super) async fn release(caller: &mut Caller, content: Content, job: Option<Job<'_>>) {
    _ = caller
        .ask_within(PATIENCE, &request(content, job, Step::Release))
        .await;
}

/// So that no box sends a file that could not be collected.
pub(super) async fn check_access(caller: &mut Caller) -> Result<()> {
    let nothing = Content {
        hash: [0; 32],
        bytes: 0,
    };
    caller
        .try_ask(&request(nothing, None, Step::Release))
        .await
        .map(drop)
        .map_err(explain)
}

/// False only if each of the boxes says that it would not fetch the content.
pub(super) async fn is_needed(caller: &mut Caller, put: &Put, boxes: &[&Addressee]) -> bool {
    if put.content.bytes < WORTH_ASKING_BYTES || boxes.iter().any(|it| it.patience_ms == 0) {
        return true;
    }
    let correlation = roost_proto::random_id();
    for addressee in boxes {
        let topic = Topic::Command(Route {
            agent: addressee.name.clone(),
            action: Name::known(PUT),
            sender: caller.name.clone(),
        });
        let ask = Message {
            correlation: Some(correlation.clone().into()),
            ..Message::encoded(topic, Encoding::Cbor, &Ask::Compare(put.clone()))
        };
        caller.client.announce(ask.live());
    }
    let mut silent: BTreeSet<_> = boxes.iter().map(|it| it.name.clone()).collect();
    let hear_all = async {
        while !silent.is_empty() {
            if let Event::Message(incoming) = caller.next().await
                && incoming.message.correlation.as_deref() == Some(correlation.as_bytes())
                && let Some(Topic::Reply { agent, .. }) = Topic::parse(&incoming.message.topic)
            {
                match Encoding::Cbor.decode(&incoming.message.payload) {
                    Ok(Answer::Compared {
                        needs_content: false,
                    }) => silent.remove(&agent),
                    _ => return true,
                };
            }
        }
        false
    };
    let patience =
        PATIENCE + Duration::from_secs(put.content.bytes / SLOWEST_HASH_BYTES_PER_SECOND);
    timeout(patience, hear_all).await.unwrap_or(true)
}
