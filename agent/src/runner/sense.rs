//! A runner's work for a sensor. Nothing of it is written to a disk, and it ends with the agent that has asked.

use std::{os::unix::process::ExitStatusExt, sync::Mutex, time::Duration};

use anyhow::{Context, Result};
use roost_host::report;
use roost_proto::{Blob, Name};
use tokio::time::timeout;

use super::{
    authority::Authority,
    process::{Process, Sink},
    wire::{Channel, Program, Sensed},
};

/// Of each stream. Nagios reads no more of a plugin either.
const KEPT_BYTES: usize = 8_192;

#[derive(Default)]
struct Heads(Mutex<[Vec<u8>; 2]>);

impl Sink for Heads {
    fn push(&self, stream: usize, bytes: &[u8]) {
        let head = &mut self.0.lock().expect("not poisoned")[stream];
        head.extend(&bytes[..bytes.len().min(KEPT_BYTES - head.len())]);
    }

    /// One that prints without end must not keep the box busy until its time limit.
    async fn room(&self, stream: usize) {
        if self.0.lock().expect("not poisoned")[stream].len() == KEPT_BYTES {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

/// It hangs up only when the program has gone, which one that is stuck in the kernel may never do.
pub(super) async fn sense(mut channel: Channel, authority: Authority) -> Result<()> {
    let (name, program): (Name, Program) = channel.receive().await.context("the agent has gone")?;
    let failure = |error| Sensed::Failed(report::line(&error));
    let limit = Duration::from_millis(program.limit_ms);
    let program = authority.program_of_sensor(&name, program, channel.peers_uid()?);
    let mut process = match program.and_then(|program| Process::spawn(&program, None)) {
        Ok(process) => process,
        Err(error) => {
            channel.send(&failure(error)).await;
            return Ok(());
        }
    };
    let sensed = tokio::select! {
        sensed = follow(&mut process, limit) => sensed.unwrap_or_else(failure),
        _ = channel.receive::<()>() => return Ok(()),
    };
    channel.send(&sensed).await;
    process.finish_off().await;
    Ok(())
}

async fn follow(process: &mut Process, limit: Duration) -> Result<Sensed> {
    let heads = Heads::default();
    let Ok(exit) = timeout(limit, process.finish(&heads)).await else {
        process.kill(&heads).await;
        return Ok(Sensed::TimedOut);
    };
    let exit = exit?;
    let code = exit
        .code()
        .with_context(|| format!("it was ended by signal {}", exit.signal().unwrap_or(0)))?;
    let [stdout, stderr] = heads.0.into_inner().expect("not poisoned").map(Blob);
    Ok(Sensed::Exited {
        code,
        stdout,
        stderr,
    })
}
