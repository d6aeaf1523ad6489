//! Getting a login, and obeying signals and changes of that login.

use std::{os::unix::process::CommandExt, process::Command, time::Duration};

use anyhow::{Context, Result, anyhow};
use roost_agent::{
    Agent, Config, Request, Runners,
    join::{self, FileTries},
    renamed,
    upgrade::{self, Candidate},
};
use roost_client::Profile;
use roost_host::report::{self, Hinted};
use roost_program::service::{self, Asked, Signals};
use roost_proto::Token;
use tokio::time::{Instant, sleep};

use crate::service::{
    fallback::Fallback,
    home::{Home, JOIN_HINT},
};

/// How soon a new login or a join file is noticed. A look reads the page cache, and writes nothing.
const LOOK_INTERVAL: Duration = Duration::from_secs(2);

/// How long a new `url` is tried before the login that last worked is, and the other way round.
const LOGIN_PATIENCE: Duration = Duration::from_secs(10);
/// The first looks come sooner, so that a `url` that works is remembered at once.
const FIRST_LOOK: Duration = Duration::from_millis(20);

/// Why an agent is stopped.
enum Next {
    Stop,
    Login(Profile),
    Upgrade(Candidate),
}

/// One agent after another, each for as long as its login is the box's.
pub(crate) struct Supervisor {
    home: Home,
    config: Config,
    /// Why the last reload has left the old config in force.
    reload_failure: Option<String>,
    fallback: Fallback,
    signals: Signals,
    tries: FileTries,
}

impl Supervisor {
    pub(crate) fn new(home: Home) -> Result<Self> {
        let fallback = Fallback::load(&home.data);
        let signals = Signals::listen()?;
        let tries = FileTries::default();
        Ok(Self {
            home,
            config: Config::default(),
            reload_failure: None,
            fallback,
            signals,
            tries,
        })
    }

    pub(crate) async fn live(mut self, token: Option<Token>) -> Result<()> {
        self.load_first_config(token.is_some())?;
        let _occupied = self.home.occupy()?;
        let mut login = tokio::select! {
            login = first_login(&self.home, &self.config, &self.fallback, &mut self.tries, token) => Some(login?),
            () = self.signals.until_stop() => None,
        };
        // The wait for a login may have been long.
        if let Ok(config) = self.home.load_config() {
            self.config = config;
        }
        while let Some(profile) = login {
            // Not always `profile`: a token on the command line outranks ROOST_URL for this run.
            let wanted = self.fallback.wanted(&self.config).ok().flatten();
            let present = renamed::apply(&self.home.data, profile.clone())?;
            tokio::select! {
                settled = upgrade::settle(&self.home.data, &self.config, &present) => settled?,
                () = self.signals.until_stop() => break,
            }
            let agent =
                Agent::start(&self.home.data, present.clone(), self.config_for(&profile)).await?;
            let next = self.serve(&agent, &profile, wanted).await;
            agent.stop().await?;
            login = match next {
                Next::Stop => None,
                Next::Login(next) => Some(next),
                Next::Upgrade(candidate) => {
                    self.upgrade(&present, candidate).await?.then_some(profile)
                }
            };
        }
        Ok(())
    }

    /// True if this program is to go on as the agent.
    async fn upgrade(&mut self, login: &Profile, candidate: Candidate) -> Result<bool> {
        let attempt = upgrade::attempt(&self.home.data, self.config.clone(), login, candidate);
        let is_installed = tokio::select! {
            is_installed = attempt => is_installed?,
            () = self.signals.until_stop() => return Ok(false),
        };
        if !is_installed {
            return Ok(true);
        }
        // The package's installer restarts the service, however it ends.
        if self.config.runners == Runners::Systemd {
            self.signals.until_stop().await;
            return Ok(false);
        }
        let program = self
            .home
            .program
            .as_ref()
            .context("the agent cannot tell which file it is")?;
        Err(Command::new(program)
            .args(std::env::args_os().skip(1))
            .exec())
        .context("cannot start the new agent")
    }

    /// A mistake stops the start only if the box would be out of reach in any case.
    fn load_first_config(&mut self, has_token: bool) -> Result<()> {
        match self.home.load_config() {
            Ok(config) => self.config = config,
            Err(error) => {
                self.config = self.home.salvage_config(&error);
                let can_join = has_token
                    || is_service()
                    || join::find_file(&self.home.data, &self.config).is_some();
                if !can_join && self.fallback.wanted(&self.config)?.is_none() {
                    return Err(error);
                }
                tracing::error!(
                    "no action runs until this is mended and reloaded: {}",
                    report::line(&error)
                );
            }
        }
        Ok(())
    }

    /// The config, with what the heartbeats under this login must say about it.
    fn config_for(&self, login: &Profile) -> Config {
        let mut config = self.config.clone();
        config.notices.extend(self.reload_failure.clone());
        config.joined_as = Some(login.name.clone());
        let told = join::login(&self.home.data, &config).ok().flatten();
        let is_fallback = told
            .is_none_or(|told| self.fallback.in_place_of(&told, &config).as_ref() == Some(login));
        if is_fallback && !config.has_mistake() {
            config.notices.push(
                "its config has no `url` that works, so it uses the login that last did".into(),
            );
        }
        config
    }

    async fn serve(&mut self, agent: &Agent, login: &Profile, wanted: Option<Profile>) -> Next {
        let mut last_error = String::new();
        let mut last_admitted = Instant::now();
        let mut pause = FIRST_LOOK;
        while !agent.has_died() {
            let look = async {
                sleep(pause).await;
                self.tries.next(&self.home.data, &self.config).await
            };
            tokio::select! {
                asked = self.signals.next() => match asked {
                    Asked::Stop => {
                        self.note_if_admitted(agent, login);
                        break;
                    }
                    Asked::Reload => {
                        self.reload(agent, login);
                        // The `url` that had failed gets another try.
                        last_admitted = Instant::now();
                        if let Some(wanted) = &wanted
                            && agent.is_idle()
                            && self.fallback.in_place_of(wanted, &self.config).as_ref() == Some(login)
                        {
                            return Next::Login(wanted.clone());
                        }
                    }
                },
                Some(request) = agent.next_request() => match request {
                    Request::Reload(done) => {
                        self.reload(agent, login);
                        _ = done.send(self.reload_failure.clone().map_or(Ok(()), Err));
                    }
                    Request::Upgrade(candidate) => return Next::Upgrade(candidate),
                },
                tried = look => tried.unwrap_or_else(|error| complain(&error)),
            }
            pause = LOOK_INTERVAL.min(2 * pause);
            if let Some(name) = agent.new_name().filter(|_| agent.is_idle()) {
                match renamed::note(&self.home.data, login, &name) {
                    Ok(()) => return Next::Login(login.clone()),
                    Err(error) => complain(&error),
                }
            }
            match self.fallback.wanted(&self.config) {
                Ok(Some(new)) if Some(&new) != wanted.as_ref() && new != *login => {
                    tracing::info!("the login has changed to `{}` at {}", new.name, new.hosts());
                    return Next::Login(new);
                }
                Err(error) if report::line(&error) != last_error => {
                    last_error = report::line(&error);
                    tracing::error!("the old login stays in force: {last_error}");
                }
                _ => {}
            }
            if self.note_if_admitted(agent, login) {
                last_admitted = Instant::now();
            } else if last_admitted.elapsed() > LOGIN_PATIENCE
                && agent.is_idle()
                && let Some(wanted) = &wanted
                && let Some(worked) = self.fallback.in_place_of(wanted, &self.config)
            {
                return Next::Login(if login == wanted {
                    worked
                } else {
                    wanted.clone()
                });
            }
        }
        Next::Stop
    }

    fn note_if_admitted(&mut self, agent: &Agent, login: &Profile) -> bool {
        let is_admitted = agent.is_admitted();
        if is_admitted {
            self.fallback
                .note_success(login, &self.config)
                .unwrap_or_else(|error| complain(&error));
        }
        is_admitted
    }

    fn reload(&mut self, agent: &Agent, login: &Profile) {
        self.reload_failure = None;
        match self.home.load_config() {
            Ok(config) => {
                self.config = config;
                tracing::info!("reloaded the config");
            }
            Err(error) if self.config.has_mistake() => {
                self.config = self.home.salvage_config(&error);
                tracing::error!("still no action runs: {}", report::line(&error));
            }
            Err(error) => {
                let cause = Config::cause_of(&error);
                self.reload_failure = Some(format!(
                    "its config has a mistake, so the old one stays in force: {cause}"
                ));
                tracing::error!("the old config stays in force: {}", report::line(&error));
            }
        }
        agent.reload(self.config_for(login));
    }
}

fn is_service() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some()
}

/// A token on the command line is tried once. One in a file is tried until it works, since the network may not be up
/// yet. Under systemd the agent waits even with neither, so that a later `--join` is all that the box needs.
async fn first_login(
    home: &Home,
    config: &Config,
    fallback: &Fallback,
    tries: &mut FileTries,
    token: Option<Token>,
) -> Result<Profile> {
    if let Some(token) = token {
        let joined = join::join(&home.data, &token).await?;
        tracing::info!("joined as `{}`", joined.name);
        if join::login(&home.data, config)?.as_ref() != Some(&joined) {
            tracing::warn!(
                "at the next start, ROOST_URL or the config's `url` will override this login"
            );
        }
        return Ok(joined);
    }
    let mut has_complained = false;
    loop {
        let mut trouble = tries.next(&home.data, config).await.err();
        if let Some(login) = fallback.wanted(config)? {
            if let Some(error) = &trouble {
                complain(error);
            }
            return Ok(login);
        } else if !has_complained {
            trouble
                .get_or_insert_with(|| anyhow!("this box has not joined a broker").hint(JOIN_HINT));
        }
        match trouble {
            Some(error) if !is_service() && !join::is_passing(&error) => return Err(error),
            Some(error) => complain(&error),
            None => {}
        }
        has_complained = true;
        sleep(LOOK_INTERVAL).await;
    }
}

fn complain(error: &anyhow::Error) {
    let line = report::line(error);
    service::set_status(&line);
    tracing::warn!("{line}");
}
