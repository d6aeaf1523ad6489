//! `ctl courier`. The fleet service seals and opens the files; this only carries them.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use anyhow::Result;
use roost_client::AskError;
use roost_courier::{Queue, Slot, drive};
use roost_host::report;
use roost_proto::{
    Blob, Name,
    verbs::{self, Parcel},
};
use serde::Serialize;

use crate::{
    cli::CourierTask,
    exit::Exit,
    outcome::Outcome,
    output::{
        table::{self, Cell},
        terminal,
    },
    session::{Session, all_pages},
};

pub(crate) async fn run(session: &Session, task: CourierTask) -> Result<Exit> {
    let outcome = match &task {
        CourierTask::Pack { dir } => pack(session, dir).await,
        CourierTask::Route { dir } => route(session, dir).map(|()| Exit::Ok),
        CourierTask::Unpack { dir } => unpack(session, dir).await,
    };
    // A drive that fails is not wrong usage.
    outcome.or_else(|error| {
        if error.is::<std::io::Error>() {
            Ok(complain(&error))
        } else {
            Err(error)
        }
    })
}

fn complain(error: &anyhow::Error) -> Exit {
    terminal::note(report::render(error).trim_end());
    Exit::Failed
}

async fn pack(session: &Session, dir: &Path) -> Result<Exit> {
    drive::check_writable(dir)?;
    let parcels = all_pages(&mut session.connect().await?, |after| verbs::CourierPack {
        after,
    })
    .await?;
    let (mut exit, mut packed) = (Exit::Ok, BTreeMap::<_, BTreeSet<_>>::new());
    for Parcel { agent, job, file } in &parcels {
        match file {
            Ok(file) => {
                drive::write(
                    dir,
                    Slot {
                        agent,
                        queue: Queue::Commands,
                        job: *job,
                    },
                    &file.0,
                )?;
                packed.entry(agent).or_default().insert(*job);
            }
            Err(why) => {
                exit = complain(
                    &anyhow::anyhow!("{why}")
                        .context(format!("a command for {agent} was not packed")),
                )
            }
        }
    }
    // What has finished since, or is for a box that is back, need not travel.
    for agent in &drive::agents(dir)? {
        for job in drive::jobs(dir, agent, Queue::Commands)?
            .into_iter()
            .filter(|job| packed.get(agent).is_none_or(|jobs| !jobs.contains(job)))
        {
            drive::remove(
                dir,
                Slot {
                    agent,
                    queue: Queue::Commands,
                    job,
                },
            )?;
        }
    }
    route(session, dir).map(|()| exit)
}

fn route(session: &Session, dir: &Path) -> Result<()> {
    #[derive(Serialize)]
    struct Stop {
        agent: Name,
        pending: usize,
        results: usize,
    }
    drive::require(dir)?;
    let stop = |agent: Name| {
        Ok(Stop {
            pending: drive::jobs(dir, &agent, Queue::Commands)?.len(),
            results: drive::jobs(dir, &agent, Queue::Results)?.len(),
            agent,
        })
    };
    let mut stops = drive::agents(dir)?
        .into_iter()
        .map(stop)
        .collect::<Result<Vec<_>>>()?;
    stops.retain(|stop| stop.pending + stop.results > 0);
    stops.sort_by_key(|stop| std::cmp::Reverse(stop.pending));
    let row = |stop: &Stop| {
        [
            Cell::from(&stop.agent),
            stop.pending.into(),
            stop.results.into(),
        ]
    };
    table::print(
        session.json,
        &stops,
        "the drive has no commands and no results",
        ["BOX", "PENDING", "RESULTS"],
        row,
    );
    match stops.first().filter(|_| !session.json) {
        Some(Stop {
            agent,
            pending: 1..,
            ..
        }) => terminal::say(format!("next: carry it to {agent}")),
        Some(_) => terminal::say("next: carry it home, and run `ctl courier unpack`"),
        None => {}
    }
    Ok(())
}

async fn unpack(session: &Session, dir: &Path) -> Result<Exit> {
    drive::require(dir)?;
    let mut caller = session.connect().await?;
    let agents = drive::agents(dir)?;
    let mut exit = Exit::Ok;
    let mut count = 0;
    let name_width = agents.iter().map(|agent| agent.len()).max().unwrap_or(0);
    for agent in &agents {
        for job in drive::jobs(dir, agent, Queue::Results)? {
            let slot = Slot {
                agent,
                queue: Queue::Results,
                job,
            };
            let unpacked = match drive::read(dir, slot) {
                Ok(file) => {
                    let request = verbs::CourierUnpack {
                        agent: agent.clone(),
                        job,
                        file: Blob(file),
                    };
                    match caller.try_ask(&request).await {
                        Err(other) if !matches!(other.kind, AskError::Declined(_)) => {
                            return Err(other.into());
                        }
                        answer => answer.map_err(anyhow::Error::from),
                    }
                }
                Err(unreadable) => Err(unreadable),
            };
            match unpacked {
                Ok(reply) => {
                    count += 1;
                    match Outcome::known(reply) {
                        Some(outcome) if session.json => terminal::json_lines([outcome.to_json()]),
                        Some(outcome) => terminal::say(outcome.line(name_width)),
                        None => {}
                    }
                    // Only now is the result safe in the history.
                    drive::remove(
                        dir,
                        Slot {
                            queue: Queue::Commands,
                            ..slot
                        },
                    )
                    .and_then(|()| drive::remove(dir, slot))?;
                }
                Err(error) => {
                    let error = error.context(format!(
                        "{} was rejected",
                        Queue::Results.file(dir, agent, job).display()
                    ));
                    exit = complain(&report::Hinted::hint(
                        error,
                        "the box still has the result: pack again and carry the drive there once more",
                    ));
                }
            }
        }
    }
    terminal::note(format!("results brought into the history: {count}"));
    Ok(exit)
}
