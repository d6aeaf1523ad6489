//! Commands that come on a drive. They go through the journal like any other, so one that comes both ways runs once.

use std::{
    collections::HashMap,
    io::ErrorKind,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use roost_courier::{Key, PackedCommand, PackedResult, Queue, Slot, drive};
use roost_host::{
    files::{self, Lock},
    report::{self, Hinted},
};
use roost_proto::{JobNumber, Name};
use tokio::{sync::watch, task::spawn_blocking, time::sleep};

use crate::{
    Config, dispatcher::Dispatcher, heartbeat::heart::Health, join::COURIER_KEY_FILE,
    journal::Journal,
};

const LOOK_INTERVAL: Duration = Duration::from_secs(2);
const RESULT_INTERVAL: Duration = Duration::from_millis(50);
/// How many commands are read into memory at a time.
const BATCH: usize = 32;

/// Runs this box's commands on a drive, and writes their results beside them. Gives how many there were.
///
/// If the agent is running, it does the running. If not, this process does.
pub async fn courier_pass(data: &Path, name: Name, config: Config, drive: &Path) -> Result<usize> {
    let journal = Journal::open(data).await?;
    let done = watch::Sender::new(false);
    let config = watch::Sender::new(Arc::new(config));
    let stand_in = async {
        while !*done.borrow() {
            if let Some(_lock) = Lock::try_take(data)? {
                if rustix::process::geteuid().is_root() && std::fs::metadata(data)?.uid() != 0 {
                    return Err(anyhow!(
                        "the agent has stopped, and root must not run its actions"
                    )
                    .hint("run this again"));
                }
                if crate::upgrade::is_open(data) {
                    return Err(anyhow!("the agent is being upgraded")
                        .hint("start the agent, and run this again"));
                }
                let health = watch::Sender::new(Health::default());
                let mut problems = health.subscribe();
                let dispatcher = Dispatcher::new(
                    name.clone(),
                    Journal::open(data).await?,
                    config.subscribe(),
                    health,
                    None,
                );
                tokio::select! {
                    _ = dispatcher.run(async { done.subscribe().wait_for(|done| *done).await.ok().and(None) }) => {}
                    Ok(health) = problems.wait_for(|health| health.problem.is_some()) => return Err(anyhow!(health.problem.clone().unwrap_or_default())),
                }
            } else {
                sleep(RESULT_INTERVAL).await;
            }
        }
        Ok(())
    };
    let carry = async {
        let outcome = pass(data, &name, &journal, drive).await;
        done.send_replace(true);
        Ok(outcome)
    };
    tokio::try_join!(carry, stand_in)?.0
}

/// A slow drive must not hold up heartbeats.
async fn on_drive<T: Send + 'static>(
    drive: &Path,
    name: &Name,
    work: impl FnOnce(&Path, &Name) -> Result<T> + Send + 'static,
) -> Result<T> {
    let drive = drive.to_owned();
    let name = name.clone();
    spawn_blocking(move || work(&drive, &name)).await?
}

async fn pass(data: &Path, name: &Name, journal: &Journal, drive: &Path) -> Result<usize> {
    let key = files::read_text(&data.join(COURIER_KEY_FILE)).context("this box has no courier key");
    let key = Key(key
        .hint("a box gets one when it joins with a token from `ctl enroll`")?
        .trim()
        .into());
    let jobs = on_drive(drive, name, |drive, name| {
        drive::require(drive).and_then(|()| drive::jobs(drive, name, Queue::Commands))
    })
    .await?;
    let mut rejected = Vec::new();
    for batch in jobs.chunks(BATCH) {
        let mut commands = Vec::new();
        for &job in batch {
            let key = key.clone();
            let open = move |drive: &Path, agent: &Name| {
                let slot = Slot {
                    agent,
                    queue: Queue::Commands,
                    job,
                };
                Ok(key.open::<PackedCommand>(slot, &drive::read(drive, slot)?)?)
            };
            match on_drive(drive, name, open).await {
                Ok(command) => commands.push((job, command)),
                Err(error) => rejected.push(format!(
                    "{}: {}",
                    Queue::Commands.file(drive, name, job).display(),
                    report::line(&error)
                )),
            }
        }
        journal
            .submit(
                commands
                    .iter()
                    .map(|(_, command)| command.clone())
                    .collect(),
            )
            .await?;
        for (job, command) in commands {
            let reply = loop {
                match journal.result(command.clone()).await? {
                    Some(reply) => break reply,
                    None => sleep(RESULT_INTERVAL).await,
                }
            };
            let PackedCommand {
                sender,
                incarnation,
                action,
                id,
                ..
            } = command;
            tracing::info!("from the drive: `{action}`, id {id}: {}", reply.status);
            let key = key.clone();
            // The command leaves the drive only after its result is safely on it.
            let write = move |drive: &Path, agent: &Name| {
                let slot = Slot {
                    agent,
                    queue: Queue::Results,
                    job,
                };
                drive::write(
                    drive,
                    slot,
                    &key.seal(
                        slot,
                        &PackedResult {
                            sender,
                            reply,
                            incarnation,
                        },
                    )?,
                )?;
                drive::remove(
                    drive,
                    Slot {
                        queue: Queue::Commands,
                        ..slot
                    },
                )
            };
            on_drive(drive, name, write)
                .await
                .context("the command has its result, which the next pass writes")?;
        }
    }
    match rejected.len() {
        0 => Ok(jobs.len()),
        count => Err(anyhow!(rejected.join("\n"))
            .context(format!(
                "{count} of the {} files on the drive were rejected, and have not run",
                jobs.len()
            ))
            .hint("`ctl courier pack` writes them again")),
    }
}

/// What a look at the places for drives has found.
#[derive(Clone, Default)]
struct Found {
    /// Each directory that has commands for this box, with their jobs.
    drives: Vec<(PathBuf, Vec<JobNumber>)>,
    /// A place where a drive may be, and where this user may not look.
    closed: Option<PathBuf>,
}

/// Looks in the directories, and up to two levels below them.
fn find_drives(roots: &[PathBuf], name: &Name) -> Found {
    let below = |dirs: &[PathBuf]| -> Vec<PathBuf> {
        let entries = dirs
            .iter()
            .filter_map(|dir| dir.read_dir().ok())
            .flat_map(|entries| entries.flatten().take(256));
        entries
            .filter(|entry| {
                entry.file_type().is_ok_and(|kind| kind.is_dir())
                    && entry.file_name() != "lost+found"
            })
            .map(|entry| entry.path())
            .collect()
    };
    let children = below(roots);
    let grandchildren = below(&children);
    let is_denied = |dir: &Path| {
        dir.read_dir()
            .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
    };
    let device = |dir: &Path| Some(dir.metadata().ok()?.dev());
    // Any disk has private directories. Those that matter are mount points, and the ways to them.
    let mount_points = grandchildren
        .iter()
        .filter(|dir| is_denied(dir) && device(dir) != dir.parent().and_then(device));
    let closed = roots
        .iter()
        .chain(&children)
        .filter(|dir| is_denied(dir))
        .chain(mount_points)
        .next()
        .cloned();
    let mut found = Found {
        drives: Vec::new(),
        closed,
    };
    for dir in [roots, &grandchildren, &children].concat() {
        match drive::jobs(&dir, name, Queue::Commands) {
            Ok(jobs) if !jobs.is_empty() => found.drives.push((dir, jobs)),
            Err(_) if dir.join(&**name).is_dir() => {
                found.closed = found.closed.or(Some(dir.join(&**name)))
            }
            _ => {}
        }
    }
    found
}

fn report_trouble(health: &watch::Sender<Health>, trouble: Option<String>) {
    health.send_if_modified(|health| {
        let is_news = health.courier_trouble != trouble;
        if let Some(trouble) = trouble.as_ref().filter(|_| is_news) {
            tracing::error!("{trouble}");
        }
        health.courier_trouble = trouble;
        is_news
    });
}

/// Makes a pass over each drive that appears where the config says to look.
pub(crate) async fn watch_for_drives(
    data: PathBuf,
    name: Name,
    journal: Journal,
    mut config: watch::Receiver<Arc<Config>>,
    health: watch::Sender<Health>,
) {
    // What each drive still had after its pass. That is not tried again until the drive has been away or has changed.
    let mut left_over = HashMap::new();
    while let Ok(roots) = config
        .wait_for(|config| !config.courier.is_empty())
        .await
        .map(|config| config.courier.clone())
    {
        let look = || {
            on_drive(Path::new(""), &name, {
                let roots = roots.clone();
                move |_, name| Ok(find_drives(&roots, name))
            })
        };
        let Found {
            drives: found,
            closed,
        } = look().await.unwrap_or_default();
        let closed = closed.map(|dir| {
            let dir = roost_text::quoted(&dir.to_string_lossy());
            format!("the agent's user may not look for a courier's drive in {dir}")
        });
        report_trouble(&health, closed);
        let fresh: Vec<_> = found
            .iter()
            .filter(|(drive, jobs)| left_over.get(drive) != Some(jobs))
            .collect();
        for (drive, _) in &fresh {
            match pass(&data, &name, &journal, drive).await {
                Ok(count) => tracing::info!(
                    "the drive at {} can be removed; results written: {count}",
                    drive.display()
                ),
                Err(error) => {
                    tracing::error!("the drive at {}: {}", drive.display(), report::line(&error))
                }
            }
        }
        let after = if fresh.is_empty() {
            found.clone()
        } else {
            look().await.unwrap_or_default().drives
        };
        let was_tried = |(drive, jobs): &(PathBuf, Vec<JobNumber>)| {
            found.iter().any(|(seen, tried)| {
                seen == drive && jobs.iter().all(|job| tried.binary_search(job).is_ok())
            })
        };
        left_over = after.into_iter().filter(was_tried).collect();
        sleep(LOOK_INTERVAL).await;
        if config.borrow().courier.is_empty() {
            report_trouble(&health, None);
        }
    }
}
