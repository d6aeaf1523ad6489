//! Replacing the agent, with a way back.
//!
//! The old agent stops, copies the journal, and has the new one prove that it opens that and reaches the broker. Only then is
//! anything installed, so a power cut before leaves the old one in place. The new one takes no command until the attempt is
//! settled, so putting the copy back can repeat none.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use roost_client::{Client, Event, Options, Profile, URL_VARIABLE};
use roost_host::{
    files::{self, Lock},
    report,
};
use roost_proto::{Content, needs::Component};
use roost_transfer::content_of;
use serde::{Deserialize, Serialize};
use tokio::{
    process::Command,
    time::{sleep, timeout},
};

use crate::{
    Config, Runners,
    intake::deadline::Clock,
    journal::{self, Journal, Step},
    privileged::{Task, perform},
};

/// For the new agent to reach the broker. `upgrade-package` waits as long.
const PATIENCE: Duration = Duration::from_secs(120);
/// A program that is no agent may exit with 0 too.
const PASSED: &str = "this agent has reached its broker";

/// In the data directory. A later release must read these as they are.
const ATTEMPT: &str = "upgrade.json";
const BACKUP: &str = "journal.before-upgrade";
/// `upgrade-package` waits for this.
const CONFIRMED: &str = "upgrade.confirmed";
/// In the owner's directory: why `upgrade-package` has put the old package back.
const PACKAGE_FAILURE: &str = "upgrade-failure";

/// There for as long as `upgrade-package` has work.
const PACKAGE_SERVICE: &str = "/etc/systemd/system/multi-user.target.wants/roost-upgrade.service";

/// A checked program that is not installed yet.
#[derive(Debug)]
pub struct Candidate {
    /// Names the command.
    pub(crate) job: String,
    pub(crate) path: PathBuf,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
enum State {
    Open,
    Succeeded,
    Failed(String),
}

/// The last upgrade.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Attempt {
    format: u32,
    job: String,
    old_version: String,
    new_program: Content,
    state: State,
}

impl Attempt {
    pub(crate) fn load(data: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(data.join(ATTEMPT)).ok()?).ok()
    }

    fn save(&self, data: &Path) -> Result<()> {
        files::write(&data.join(ATTEMPT), serde_json::to_vec(self)?)
    }

    /// What that command's job is to say, if this was it.
    pub(crate) fn verdict_on(self, job: &str) -> Option<Result<String>> {
        let version = env!("CARGO_PKG_VERSION");
        match self.state {
            _ if self.job != job => None,
            State::Open => None,
            State::Succeeded => Some(Ok(format!(
                "the agent is now {version}, and was {}\n",
                self.old_version
            ))),
            State::Failed(why) => Some(Err(anyhow!("{why}; the box has gone back to {version}"))),
        }
    }

    fn fail(mut self, data: &Path, why: String) -> Result<()> {
        tracing::error!("the upgrade has failed: {why}");
        let _lock = Lock::take(data, "agent")?;
        journal::put_back(data, &data.join(BACKUP))?;
        self.state = State::Failed(why);
        self.save(data)
    }
}

/// Nothing may use the journal meanwhile, since that may yet be put back.
pub(crate) fn is_open(data: &Path) -> bool {
    Attempt::load(data).is_some_and(|it| it.state == State::Open)
}

/// The life of `roost-agent --trial`. It starts no command.
pub async fn trial(data: &Path, config: Config, login: Profile) -> Result<()> {
    // An old agent that has died needs the journal again when it comes back.
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let _lock = Lock::take(data, "agent")?;
    let first_step = Step {
        recover: true,
        may_start: false,
        ..Step::new(login.name.clone(), config.into(), Clock::new().now())
    };
    Journal::open(data).await?.step(first_step).await?;
    reach_broker(login).await?;
    println!("{PASSED}");
    Ok(())
}

/// It acknowledges nothing, so all that is queued comes again.
async fn reach_broker(login: Profile) -> Result<()> {
    let (client, mut events) = Client::start(Options {
        window: 1,
        ..Options::of(Component::Agent, login.clone())
    })?;
    loop {
        match events.next().await.context("the client has stopped")? {
            Event::Connected(_) => break,
            Event::Disconnected(failure) => {
                tracing::warn!("{}", report::line(&failure.explain(&login)))
            }
            Event::Message(_) => {}
        }
    }
    client.disconnect().await;
    Ok(())
}

/// With the agent stopped. True if the candidate is installed, or is being. Otherwise all is as it was.
pub async fn attempt(
    data: &Path,
    config: Config,
    login: &Profile,
    candidate: Candidate,
) -> Result<bool> {
    let config = Arc::new(config);
    let mut attempt = Attempt {
        format: 1,
        job: candidate.job,
        old_version: env!("CARGO_PKG_VERSION").into(),
        new_program: content_of(&File::open(&candidate.path)?)?,
        state: State::Open,
    };
    let try_and_install = async |attempt: &mut Attempt| {
        _ = fs::remove_file(data.join(CONFIRMED));
        let lock = Lock::take(data, "agent")?;
        journal::copy(data, &data.join(BACKUP))?;
        attempt.save(data)?;
        drop(lock);
        run_trial(&candidate.path, data, &config, login).await?;
        perform(&config, Task::Install, None)
            .await
            .context("cannot install the new agent")
    };
    let Err(error) = try_and_install(&mut attempt).await else {
        return Ok(true);
    };
    attempt.fail(data, report::line(&error))?;
    _ = perform(&config, Task::Abandon, None).await;
    Ok(false)
}

async fn run_trial(program: &Path, data: &Path, config: &Config, login: &Profile) -> Result<()> {
    let mut command = Command::new(program);
    command.arg("--trial").arg("--data").arg(data);
    if let Some(file) = &config.places.config {
        command.arg("--config").arg(file);
    }
    // In memory, and no pipe: whatever it leaves running must not be waited for.
    let said = File::from(rustix::fs::memfd_create(
        "trial",
        rustix::fs::MemfdFlags::CLOEXEC,
    )?);
    command
        .env(URL_VARIABLE, login.url())
        .env_remove("NOTIFY_SOCKET");
    command
        .stdin(Stdio::null())
        .stdout(said.try_clone()?)
        .stderr(said.try_clone()?);
    let mut child = command
        .kill_on_drop(true)
        .spawn()
        .context("the new agent does not start")?;
    let exit = timeout(PATIENCE, child.wait()).await;
    _ = child.kill().await;
    let last_words = last_words(&said)?;
    let Ok(exit) = exit else {
        bail!("the new agent has not reached the broker within two minutes: {last_words}");
    };
    let exit = exit?;
    ensure!(
        exit.success() && last_words.contains(PASSED),
        "the new agent does not start ({exit}): {last_words}"
    );
    Ok(())
}

fn last_words(said: &File) -> Result<String> {
    use std::os::unix::fs::FileExt;
    let length = said.metadata()?.len();
    let mut end = vec![0; length.min(400) as usize];
    let start = length - end.len() as u64;
    said.read_exact_at(&mut end, start)?;
    let words = String::from_utf8_lossy(&end)
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    Ok(if words.is_empty() {
        "it has said nothing".into()
    } else {
        words
    })
}

/// Before an agent starts: if an attempt is open, this is either the new agent or the old one again.
pub async fn settle(data: &Path, config: &Config, login: &Profile) -> Result<()> {
    let Some(mut attempt) = Attempt::load(data).filter(|it| it.state == State::Open) else {
        return Ok(());
    };
    let places = &config.places;
    let package_failure = places
        .owner
        .as_ref()
        .and_then(|dir| fs::read_to_string(dir.join(PACKAGE_FAILURE)).ok());
    let installed = places
        .program
        .as_ref()
        .and_then(|path| content_of(&File::open(path).ok()?).ok());
    // The new agent must not run on while the old package is being put back.
    if package_failure.is_some() && installed == Some(attempt.new_program) {
        let put_back = async {
            while Path::new(PACKAGE_SERVICE).is_symlink() {
                sleep(Duration::from_secs(1)).await;
            }
        };
        _ = timeout(30 * PATIENCE, put_back).await;
    }
    if package_failure.is_some() || installed != Some(attempt.new_program) {
        let why = package_failure
            .unwrap_or("the box or its agent was stopped in the middle of it".into());
        attempt.fail(data, why.trim().into())?;
        _ = perform(&Arc::new(config.clone()), Task::Abandon, None).await;
        return Ok(());
    }
    // A package brings its own service, which has not been tried yet.
    if config.runners == Runners::Systemd {
        drop(Journal::open(data).await?);
        reach_broker(login.clone()).await?;
        files::write(&data.join(CONFIRMED), "")?;
    }
    attempt.state = State::Succeeded;
    attempt.save(data)?;
    _ = fs::remove_file(data.join(BACKUP));
    Ok(())
}
