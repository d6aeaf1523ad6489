//! Following one runner to its command's outcome, and passing its output on meanwhile.

use std::{
    fs::File,
    io::{Seek, SeekFrom},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};

use roost_host::report;
use roost_proto::{
    Blob, CommandId, Content, Name, Reply, Status,
    errand::{Errand, STDIN_SALT_BYTES, content_for},
};
use roost_store::clock::uptime_ms;
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep, sleep_until},
};

use super::{
    orphan,
    outcome::{self, Origin, Outcome},
    readers::Readers,
    runs::Runs,
};
use crate::{
    Config,
    errand::{self, Cancelled, Errands, unless_cancelled},
    journal::{Seq, Work},
    reply::address::ReplyTo,
    runner::{
        cancelled,
        record::{Found, Record},
        wire::{Channel, Launch, Order, Report},
    },
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_secs(5);
const RECONNECT_PAUSE: Duration = Duration::from_millis(20);

/// What a running action has to tell before its end.
pub(crate) enum Sign {
    /// It has a process. Until then it may yet be refused, so nobody may hear that it runs.
    Started,
    /// It has outlasted a moment.
    Running,
    /// A piece of output, as a `running` reply. The next piece waits until the sender has been dropped.
    Output(Box<Reply>, oneshot::Sender<()>),
    /// The answer to a peek, which counts as under way until the sender has been dropped.
    Printed(Box<Reply>, ReplyTo, oneshot::Sender<()>),
    /// So much of its file has crossed. That is no sign that it has started.
    Moved { bytes: u64, of: u64 },
    /// It has ended, and only the box's reboot is still to come.
    Rebooting,
}

pub(super) struct Follower<T> {
    pub(super) runs: Runs,
    pub(super) seq: Seq,
    pub(super) cancel: watch::Receiver<bool>,
    pub(super) readers: Readers,
    pub(super) config: Arc<Config>,
    /// With the command's sender and id. A courier's pass has none, and starts nothing that needs them.
    pub(super) errands: Option<(Errands, Name, CommandId)>,
    pub(super) tell: T,
}

/// The runner stays until the channel is dropped, and then makes its record durable unless that has been removed.
pub(super) type Ending = (Outcome, Option<Channel>);

fn unstarted(error: anyhow::Error) -> Outcome {
    Outcome::Ended(match error.is::<Cancelled>() {
        true => Reply::withdrawn("it was cancelled before its input had arrived"),
        false => Reply::because(Status::Refused, report::line(&error)),
    })
}

impl<T: Fn(Sign) + Sync> Follower<T> {
    pub(super) async fn work(self, work: Work) -> Ending {
        match work {
            Work::Launch(launch) => match content_for(&launch.args) {
                Some(input) if self.runs.draft_bytes(self.seq) != Some(input.bytes) => {
                    self.fetch(input).await
                }
                input => self.launch(*launch, input).await,
            },
            Work::Adopt {
                input: Some(input), ..
            } if self.runs.draft_bytes(self.seq).is_some() => self.fetch(input).await,
            Work::Adopt { origin, .. } => self.follow(None, origin).await,
            Work::Errand {
                errand, is_resumed, ..
            } => (
                Outcome::Ended(self.run_errand(*errand, is_resumed).await),
                None,
            ),
        }
    }

    fn channel(&self) -> Result<(&Errands, errand::Channel<'_>)> {
        let (errands, sender, id) = self
            .errands
            .as_ref()
            .context("it needs a broker, and an id")?;
        Ok((
            errands,
            errand::Channel::new(errands, sender.clone(), id.clone(), &self.tell),
        ))
    }

    async fn run_errand(&self, errand: Errand, is_resumed: bool) -> Reply {
        let (errands, channel) = match self.channel() {
            Ok(found) => found,
            Err(error) => return Reply::because(Status::Refused, report::line(&error)),
        };
        let task = errand::Task {
            errands,
            config: self.config.clone(),
            runs: &self.runs,
            seq: self.seq,
            channel,
            cancel: self.cancel.clone(),
            is_resumed,
        };
        task.carry_out(errand).await
    }

    /// Fetches what the draft lacks, and checks all of it.
    async fn complete_draft(&self, content: Content) -> Result<()> {
        let complete = async {
            let draft = self.runs.open_draft(self.seq)?;
            self.channel()?.1.download(&draft, content).await
        };
        unless_cancelled(&mut self.cancel.clone(), complete)
            .await
            .context("cannot fetch its input")
    }

    async fn fetch(self, input: Content) -> Ending {
        let fetched = self.complete_draft(input).await;
        (fetched.map_or_else(unstarted, |()| Outcome::Fetched), None)
    }

    async fn open_input(&self, content: Content) -> Result<File> {
        self.complete_draft(content).await?;
        let (runs, seq) = (self.runs.clone(), self.seq);
        let mut input = roost_transfer::blocking(move || runs.take_input(seq)).await?;
        input.seek(SeekFrom::Start(STDIN_SALT_BYTES as u64))?;
        Ok(input)
    }

    async fn launch(self, launch: Launch, input: Option<Content>) -> Ending {
        let start_runner = async {
            let input = match input {
                Some(content) => Some(self.open_input(content).await?),
                None => None,
            };
            let start = || {
                self.config
                    .runners
                    .launch(&launch.program, self.runs.prepare(self.seq, input)?)
            };
            start().context("cannot start its runner")
        };
        match start_runner.await {
            Ok(mut channel) => {
                channel.send(&launch).await;
                self.follow(Some(channel), Origin::ThisAgent).await
            }
            Err(error) => (unstarted(error), None),
        }
    }

    async fn follow(mut self, mut channel: Option<Channel>, origin: Origin) -> Ending {
        let found = loop {
            if let Some(open) = &mut channel {
                if let Some(record) = self.talk(open).await {
                    break Found::Record(record);
                }
                channel = None;
                sleep(RECONNECT_PAUSE).await;
            }
            match self.runs.connect(self.seq).await {
                Ok(Some(socket)) => channel = Some(Channel::new(socket)),
                Ok(None) => break self.runs.read(self.seq),
                // It may be alive, so nothing else may start.
                Err(error) => {
                    tracing::warn!("cannot reach a runner: {error}; trying again");
                    sleep(RETRY_PAUSE).await;
                }
            }
        };
        if let Found::Record(record) = &found {
            let is_orphan = record.end.is_none() && origin != Origin::EarlierBoot;
            if let Some(process) = record.process.filter(|_| is_orphan) {
                orphan::end_or_await(process).await;
            }
            if let Some(left) = outcome::wait_for_reboot(record, origin, uptime_ms()) {
                (self.tell)(Sign::Running);
                (self.tell)(Sign::Rebooting);
                tokio::select! {
                    () = sleep(left) => {}
                    true = cancelled(&mut self.cancel) => return (outcome::of_cancelled_wait(Record::clone(record)), channel),
                }
            }
        }
        (outcome::of(found, origin), channel)
    }

    /// `None` if the runner hangs up before it has told the ending.
    async fn talk(&mut self, channel: &mut Channel) -> Option<Box<Record>> {
        let mut offsets = [0; 2];
        let mut has_sent_cancel = false;
        let mut has_outlasted_a_moment = false;
        // The last piece has gone out once its sender is dropped. `None` while the runner owes a report.
        let mut under_way: Option<oneshot::Receiver<()>> = None;
        let mut next_read = Instant::now();
        loop {
            let is_time_to_read = async {
                sleep_until(next_read).await;
                _ = under_way.as_mut()?.await;
                Some(())
            };
            tokio::select! {
                report = channel.receive() => match report? {
                    Report::Started => {
                        (self.tell)(Sign::Started);
                        under_way = Some(oneshot::channel().1);
                        next_read = Instant::now() + PROGRESS_INTERVAL;
                    }
                    Report::Output(pieces) => under_way = Some(self.pass_on(pieces, &mut offsets)),
                    Report::Piece(piece, address) => self.readers.send(piece, &address),
                    Report::Printed(record, address) => self.pass_on_printed(*record, &address),
                    Report::Ended(record) => return Some(record),
                },
                Some(order) = self.readers.next_order() => {
                    if !channel.is_backed_up() {
                        channel.post(&order);
                    }
                }
                true = cancelled(&mut self.cancel), if !has_sent_cancel => {
                    has_sent_cancel = true;
                    channel.post(&Order::Cancel);
                }
                Some(()) = is_time_to_read => {
                    if !std::mem::replace(&mut has_outlasted_a_moment, true) {
                        (self.tell)(Sign::Running);
                    }
                    next_read = Instant::now() + PROGRESS_INTERVAL;
                    under_way = None;
                    channel.post(&Order::Read(offsets));
                }
            }
        }
    }

    fn pass_on_printed(&mut self, record: Record, address: &Blob) {
        if let Some(to) = self.readers.addressee(address) {
            let printed = outcome::with_output(Reply::new(Status::Running), record);
            (self.tell)(Sign::Printed(
                printed.into(),
                to,
                self.readers.count_answer(),
            ));
        }
    }

    fn pass_on(
        &self,
        [stdout, stderr]: [Blob; 2],
        offsets: &mut [usize; 2],
    ) -> oneshot::Receiver<()> {
        let (done, under_way) = oneshot::channel();
        let at = *offsets;
        *offsets = [at[0] + stdout.0.len(), at[1] + stderr.0.len()];
        if *offsets != at {
            let piece = Reply {
                stdout,
                stderr,
                offsets: Some(at),
                ..Reply::new(Status::Running)
            };
            (self.tell)(Sign::Output(piece.into(), done));
        }
        under_way
    }
}
