//! Following an action from its start to its ending, and keeping its record.

use std::{os::unix::process::ExitStatusExt, pin::pin, time::Duration};

use anyhow::{Context, Result};
use roost_host::report;
use roost_proto::Blob;
use roost_store::clock::uptime_ms;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    output::Output,
    process::{GRACE, Process},
    record::{End, Record, Writer},
    wire::Program,
};
use crate::system;

/// New output is saved after a quarter of the time that the action has run, within these bounds.
const FIRST_SAVE: Duration = Duration::from_secs(1);
const LONGEST_UNSAVED: Duration = Duration::from_secs(300);
/// A shutdown signals every process, and may reach the action first.
const SAME_SHUTDOWN: Duration = Duration::from_millis(100);

/// A shell's way to say that SIGTERM has ended it, or its child.
const EXIT_AFTER_SIGTERM: i32 = 143;

#[derive(Clone, Copy, PartialEq)]
enum Event {
    Limit,
    Cancel,
    Stop,
    Exit,
}

#[derive(Default)]
pub(super) struct Progress {
    outputs: [Output; 2],
    pub(super) has_started: bool,
    pub(super) ending: Option<Record>,
    pub(super) is_ending_stored: bool,
}

impl Progress {
    pub(super) fn heads_from(&self, offsets: [usize; 2]) -> [Blob; 2] {
        [0, 1].map(|stream| Blob(self.outputs[stream].head_from(offsets[stream]).into()))
    }

    /// True if that has changed it.
    fn copy_output_to(&self, record: &mut Record) -> bool {
        let bytes =
            |it: &Record| (it.stdout.0.len() + it.stderr.0.len()) as u64 + it.bytes_left_out;
        let before = bytes(record);
        let [(stdout, out_missing), (stderr, err_missing)] =
            self.outputs.each_ref().map(Output::kept);
        record.stdout = Blob(stdout);
        record.stderr = Blob(stderr);
        record.bytes_left_out = out_missing + err_missing;
        bytes(record) != before
    }
}

/// Gives the process, whose pipes may still be open.
pub(super) async fn supervise(
    program: Result<Program>,
    writer: &mut Writer,
    progress: &watch::Sender<Progress>,
    cancel: watch::Receiver<bool>,
    stop: impl Future<Output = ()>,
) -> Option<Process> {
    let mut run = Run {
        writer,
        progress,
        started: Instant::now(),
        record: Record {
            started: uptime_ms(),
            ..Record::default()
        },
    };
    let spawned = program.and_then(|program| Ok((run.spawn(&program)?, program.reboots)));
    let (end, process) = match spawned {
        Ok((mut process, reboots)) => (
            run.follow(&mut process, reboots, cancel, stop).await,
            Some(process),
        ),
        Err(error) => (End::NotStarted(report::line(&error)), None),
    };
    run.end(end).await;
    process
}

/// False once nobody can cancel any more.
pub(crate) async fn cancelled(cancel: &mut watch::Receiver<bool>) -> bool {
    cancel.wait_for(|&is_cancelled| is_cancelled).await.is_ok()
}

struct Run<'a> {
    writer: &'a mut Writer,
    progress: &'a watch::Sender<Progress>,
    started: Instant,
    record: Record,
}

impl Run<'_> {
    fn spawn(&mut self, program: &Program) -> Result<Process> {
        self.record.limit_ms = program.limit_ms;
        // A blank record tells the next agent that nothing has started.
        self.writer
            .write(&self.record)
            .context("its runner cannot write to the box's disk")?;
        let process = Process::spawn(program)?;
        let id = process.id();
        self.record.process = system::process_start(id).map(|started| (id, started));
        _ = self.writer.write(&self.record);
        self.progress
            .send_modify(|progress| progress.has_started = true);
        Ok(process)
    }

    async fn follow(
        &mut self,
        process: &mut Process,
        reboots: bool,
        mut cancel: watch::Receiver<bool>,
        stop: impl Future<Output = ()>,
    ) -> End {
        let progress = self.progress;
        let sink =
            |stream: usize, bytes: &[u8]| progress.send_modify(|it| it.outputs[stream].push(bytes));
        let mut stop = pin!(stop);
        let mut limit = pin!(sleep(Duration::from_millis(self.record.limit_ms)));
        let mut next_save = self.started + FIRST_SAVE;
        let event = loop {
            tokio::select! {
                biased;
                () = &mut limit => break Event::Limit,
                true = cancelled(&mut cancel) => break Event::Cancel,
                () = &mut stop => break Event::Stop,
                () = sleep_until(next_save) => next_save = self.save_output(),
                _ = process.finish(&sink) => break Event::Exit,
            }
        };
        // A runner that was held up may hear of both at once.
        match (event, process.has_exited()) {
            (Event::Limit, false) => {
                return End::TimedOut {
                    is_gone: process.kill(&sink).await,
                };
            }
            (Event::Cancel, false) => {
                return End::Cancelled {
                    is_gone: process.kill(&sink).await,
                };
            }
            (Event::Stop, false) => {
                let end = self.end_when_stopped(reboots).await;
                process.kill(&sink).await;
                return end;
            }
            _ => {}
        }
        let Ok(exit) = process.finish(&sink).await else {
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
        if self.progress.borrow().copy_output_to(&mut self.record) {
            _ = self.writer.write(&self.record);
            drop(self.writer.sync());
        }
        Instant::now() + (self.started.elapsed() / 4).clamp(FIRST_SAVE, LONGEST_UNSAVED)
    }

    async fn end(mut self, end: End) {
        let is_rebooting = end == End::Rebooting;
        self.progress.borrow().copy_output_to(&mut self.record);
        self.record.duration_ms = self.started.elapsed().as_millis() as u64;
        self.record.end = Some(end);
        let is_stored = self.writer.write(&self.record).is_ok();
        // Any other ending goes into the journal at once, if an agent is there.
        if is_rebooting {
            self.writer.sync().await;
        }
        self.progress.send_modify(|progress| {
            progress.ending = Some(self.record);
            progress.is_ending_stored = is_stored;
        });
    }
}
