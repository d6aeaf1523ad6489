//! Following an action from its start to its ending, and keeping its record.

use std::{
    fs::File,
    os::unix::process::ExitStatusExt,
    pin::{Pin, pin},
    time::Duration,
};

use anyhow::{Context, Result};
use futures_util::{FutureExt, future::FusedFuture};
use roost_host::report;
use roost_proto::live::HOLD;
use roost_store::clock::uptime_ms;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    process::{GRACE, Process, Sink},
    record::{End, Record, Writer},
    spool::Spool,
    wire::Program,
};
use crate::system;

/// New output is saved after a quarter of the time that the action has run, within these bounds.
const FIRST_SAVE: Duration = Duration::from_secs(1);
const LONGEST_UNSAVED: Duration = Duration::from_secs(300);
/// As good as none, and within what an `Instant` can hold.
const LONGEST_LIMIT: Duration = Duration::from_secs(30 * 365 * 86_400);
/// A shutdown signals every process, and may reach the action first.
const SAME_SHUTDOWN: Duration = Duration::from_millis(100);

/// How often readers who have fallen silent are looked for, and how often once the time limit depends on that.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const OVERDUE_LOOK_INTERVAL: Duration = Duration::from_millis(20);

/// A shell's way to say that SIGTERM has ended it, or its child.
const EXIT_AFTER_SIGTERM: i32 = 143;

#[derive(Clone, Copy, PartialEq)]
enum Event {
    Limit,
    Cancel,
    Stop,
    Exit,
}

pub(super) struct Progress {
    pub(super) spool: Spool,
    pub(super) has_started: bool,
    pub(super) ending: Option<Record>,
    pub(super) is_ending_stored: bool,
}

impl Progress {
    pub(super) fn new(awaits_reader: bool) -> Self {
        let run = u64::from_le_bytes(roost_proto::random_bytes());
        Self {
            spool: Spool::new(run, awaits_reader, Instant::now().into()),
            has_started: false,
            ending: None,
            is_ending_stored: false,
        }
    }
}

impl Sink for watch::Sender<Progress> {
    fn push(&self, stream: usize, bytes: &[u8]) {
        self.send_modify(|it| it.spool.push(stream, bytes, Instant::now().into()));
    }

    async fn room(&self, stream: usize) {
        _ = self
            .subscribe()
            .wait_for(|it| it.spool.has_room(stream))
            .await;
    }
}

/// Gives the process, whose pipes may still be open.
pub(super) async fn supervise(
    program: Result<(Program, Option<File>)>,
    writer: &mut Writer,
    progress: &watch::Sender<Progress>,
    cancel: watch::Receiver<bool>,
    stop: impl Future<Output = ()>,
) -> Option<Process> {
    let mut run = Run {
        writer,
        progress,
        cancel,
        started: Instant::now(),
        record: Record {
            started: uptime_ms(),
            ..Record::default()
        },
    };
    let mut stop = pin!(stop.fuse());
    let to_the_end = async {
        let spawned =
            program.and_then(|(program, input)| Ok((run.spawn(&program, input)?, program.reboots)));
        let (end, process) = match spawned {
            Ok((mut process, reboots)) => (
                run.follow(&mut process, reboots, stop.as_mut()).await,
                Some(process),
            ),
            Err(error) => (End::NotStarted(report::line(&error)), None),
        };
        run.end(end, stop).await;
        process
    };
    tokio::select! {
        process = to_the_end => process,
        never = keep_forgetting_silent_readers(progress) => match never {},
    }
}

async fn keep_forgetting_silent_readers(
    progress: &watch::Sender<Progress>,
) -> std::convert::Infallible {
    loop {
        sleep(LOOK_INTERVAL).await;
        progress.send_modify(|it| it.spool.forget_silent(Instant::now().into()));
    }
}

async fn until_overdue(progress: &watch::Sender<Progress>, limit: Instant) {
    sleep_until(limit).await;
    while !progress
        .borrow()
        .spool
        .is_overdue(limit.into(), Instant::now().into())
    {
        sleep(OVERDUE_LOOK_INTERVAL).await;
    }
}

/// False once nobody can cancel any more.
pub(crate) async fn cancelled(cancel: &mut watch::Receiver<bool>) -> bool {
    cancel.wait_for(|&is_cancelled| is_cancelled).await.is_ok()
}

struct Run<'a> {
    writer: &'a mut Writer,
    progress: &'a watch::Sender<Progress>,
    cancel: watch::Receiver<bool>,
    started: Instant,
    record: Record,
}

impl Run<'_> {
    fn spawn(&mut self, program: &Program, input: Option<File>) -> Result<Process> {
        self.record.limit_ms = program.limit_ms;
        // A blank record tells the next agent that nothing has started.
        self.writer
            .write(&self.record)
            .context("its runner cannot write to the box's disk")?;
        let process = Process::spawn(program, input)?;
        let id = process.id();
        self.record.process = system::process_start(id).map(|started| (id, started));
        _ = self.writer.write(&self.record);
        self.progress
            .send_modify(|progress| progress.has_started = true);
        Ok(process)
    }

    fn limit(&self) -> Instant {
        self.started + Duration::from_millis(self.record.limit_ms).min(LONGEST_LIMIT)
    }

    async fn follow(
        &mut self,
        process: &mut Process,
        reboots: bool,
        mut stop: Pin<&mut impl Future<Output = ()>>,
    ) -> End {
        let sink = self.progress;
        let mut limit = pin!(until_overdue(sink, self.limit()));
        let mut next_save = self.started + FIRST_SAVE;
        let event = loop {
            tokio::select! {
                biased;
                () = &mut limit => break Event::Limit,
                true = cancelled(&mut self.cancel) => break Event::Cancel,
                () = &mut stop => break Event::Stop,
                () = sleep_until(next_save) => next_save = self.save_output(),
                _ = process.finish(sink) => break Event::Exit,
            }
        };
        // A runner that was held up may hear of both at once.
        match (event, process.has_exited()) {
            (Event::Limit, false) => {
                return End::TimedOut {
                    is_gone: process.kill(sink).await,
                };
            }
            (Event::Cancel, false) => {
                return End::Cancelled {
                    is_gone: process.kill(sink).await,
                };
            }
            (Event::Stop, false) => {
                let end = self.end_when_stopped(reboots).await;
                process.kill(sink).await;
                return end;
            }
            _ => {}
        }
        let Ok(exit) = process.finish(sink).await else {
            return End::Stopped;
        };
        let patience = if reboots { 2 * GRACE } else { SAME_SHUTDOWN };
        let may_be_shutdown = exit.code().is_none_or(|code| code == EXIT_AFTER_SIGTERM);
        if may_be_shutdown && (event == Event::Stop || timeout(patience, stop).await.is_ok()) {
            return self.end_when_stopped(reboots).await;
        }
        match exit.code() {
            // `reboot` returns before the box goes down. Only a new boot means `ok`.
            Some(0) if reboots => End::Rebooting,
            Some(code) => End::Exited(code),
            None => End::Signalled(exit.signal().unwrap_or(0)),
        }
    }

    async fn end_when_stopped(&mut self, reboots: bool) -> End {
        if !(reboots && system::may_be_going_down().await) {
            return End::Stopped;
        }
        // SIGKILL may follow before the action has gone.
        self.record.end = Some(End::Rebooting);
        _ = self.writer.write(&self.record);
        self.writer.sync().await;
        End::Rebooting
    }

    /// Gives when to do so again.
    fn save_output(&mut self) -> Instant {
        if self
            .progress
            .borrow()
            .spool
            .copy_excerpts_to(&mut self.record)
        {
            _ = self.writer.write(&self.record);
            drop(self.writer.sync());
        }
        Instant::now() + (self.started.elapsed() / 4).clamp(FIRST_SAVE, LONGEST_UNSAVED)
    }

    async fn end(mut self, end: End, stop: Pin<&mut impl FusedFuture<Output = ()>>) {
        let is_rebooting = end == End::Rebooting;
        let was_killed = matches!(end, End::TimedOut { .. } | End::Cancelled { .. });
        self.progress
            .borrow()
            .spool
            .copy_excerpts_to(&mut self.record);
        self.record.duration_ms = self.started.elapsed().as_millis() as u64;
        self.record.end = Some(end);
        let is_stored = self.writer.write(&self.record).is_ok();
        // Any other ending goes into the journal at once, if an agent is there.
        if is_rebooting {
            self.writer.sync().await;
        }
        if self.progress.borrow().spool.is_awaited() && !stop.is_terminated() {
            tokio::select! {
                () = self.await_readers(was_killed) => {}
                () = stop => {}
            }
        }
        self.progress.send_modify(|progress| {
            progress.ending = Some(self.record);
            progress.is_ending_stored = is_stored;
        });
    }

    /// The ending is told only when they have the rest of the output, since that goes with this process.
    async fn await_readers(&mut self, was_killed: bool) {
        self.progress.send_modify(|it| it.spool.end());
        let mut changes = self.progress.subscribe();
        let until = if was_killed {
            Instant::now() + 2 * GRACE
        } else {
            self.limit().max(Instant::now() + HOLD)
        };
        let writer = &*self.writer;
        let sync_if_slow = async {
            sleep(FIRST_SAVE).await;
            drop(writer.sync());
            sleep_until(until).await;
        };
        tokio::select! {
            _ = changes.wait_for(|it| !it.spool.is_awaited()) => {}
            () = sync_if_slow => {}
            true = cancelled(&mut self.cancel), if !was_killed => {}
        }
    }
}
