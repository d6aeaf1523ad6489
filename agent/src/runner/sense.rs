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

pub(super) async fn sense(mut channel: Channel, authority: Authority) -> Result<()> {
    let (name, program): (Name, Program) = channel.receive().await.context("the agent has gone")?;
    let agents_uid = channel.peers_uid()?;
    let measure = async { run(&authority.program_of_sensor(&name, program, agents_uid)?).await };
    let sensed = tokio::select! {
        sensed = measure => sensed.unwrap_or_else(|error| Sensed::Failed(report::line(&error))),
        _ = channel.receive::<()>() => return Ok(()),
    };
    channel.send(&sensed).await;
    Ok(())
}

async fn run(program: &Program) -> Result<Sensed> {
    let heads = Heads::default();
    let mut process = Process::spawn(program, None)?;
    let Ok(exit) = timeout(
        Duration::from_millis(program.limit_ms),
        process.finish(&heads),
    )
    .await
    else {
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
