//! The program's life as a service: getting a login, and obeying signals and changes of that login.

use std::time::Duration;

use anyhow::{Result, anyhow};
use roost_agent::{
    Agent, Config,
    join::{self, FileTries},
};
use roost_client::Profile;
use roost_host::{
    report::{self, Hinted},
    service::{self, Asked, Signals},
};
use roost_proto::Token;
use tokio::time::sleep;

use crate::{JOIN_HINT, home::Home};

/// How soon a new login or a join file is noticed. A look reads the page cache, and writes nothing.
const LOOK_INTERVAL: Duration = Duration::from_secs(2);

/// One agent after another, each for as long as its login is the box's.
pub(crate) struct Life {
    home: Home,
    config: Config,
    signals: Signals,
    tries: FileTries,
}

impl Life {
    pub(crate) fn new(home: Home, config: Config) -> Result<Self> {
        Ok(Self { home, config, signals: Signals::listen()?, tries: FileTries::default() })
    }

    pub(crate) async fn live(mut self, token: Option<Token>) -> Result<()> {
        let _occupied = self.home.occupy()?;
        let mut login = tokio::select! {
            login = first_login(&self.home, &self.config, &mut self.tries, token) => Some(login?),
            () = async { while self.signals.next().await != Asked::Stop {} } => None,
        };
        while let Some(profile) = login {
            // Not always `profile`: a token on the command line outranks ROOST_URL for this run.
            let known = join::login(&self.home.data, &self.config).ok().flatten();
            // The wait for a login may have been long.
            self.config = self.home.load_config().unwrap_or(self.config);
            let agent = Agent::start(&self.home.data, profile, self.config.clone()).await?;
            login = self.serve(&agent, known).await;
            agent.stop().await?;
        }
        Ok(())
    }

    /// Ends with the box's new login, or with none when it is time to stop.
    async fn serve(&mut self, agent: &Agent, known: Option<Profile>) -> Option<Profile> {
        let mut last_error = String::new();
        while !agent.has_died() {
            let look = async {
                sleep(LOOK_INTERVAL).await;
                self.tries.next(&self.home.data, &self.config).await
            };
            tokio::select! {
                asked = self.signals.next() => match asked {
                    Asked::Stop => break,
                    Asked::Reload => self.reload(agent),
                },
                tried = look => tried.unwrap_or_else(|error| complain(&error)),
            }
            match join::login(&self.home.data, &self.config) {
                Ok(Some(login)) if Some(&login) != known.as_ref() => {
                    tracing::info!("the login has changed to `{}` at {}", login.name, login.hosts());
                    return Some(login);
                }
                Err(error) if report::line(&error) != last_error => {
                    last_error = report::line(&error);
                    tracing::error!("the old login stays in force: {last_error}");
                }
                _ => {}
            }
        }
        None
    }

    fn reload(&mut self, agent: &Agent) {
        match self.home.load_config() {
            Ok(config) => {
                agent.reload(config.clone());
                self.config = config;
                tracing::info!("reloaded the config");
            }
            Err(error) => tracing::error!("the old config stays in force: {}", report::line(&error)),
        }
    }
}

/// A token on the command line is tried once. One in a file is tried until it works, since the network may not be up
/// yet. Under systemd the agent waits even with neither, so that a later `--join` is all that the box needs.
async fn first_login(
    home: &Home,
    config: &Config,
    tries: &mut FileTries,
    token: Option<Token>,
) -> Result<Profile> {
    if let Some(token) = token {
        let joined = join::join(&home.data, &token).await?;
        tracing::info!("joined as `{}`", joined.name);
        if join::login(&home.data, config)?.as_ref() != Some(&joined) {
            tracing::warn!("at the next start, ROOST_URL or the config's `url` will override this login");
        }
        return Ok(joined);
    }
    let (is_service, mut has_complained) = (std::env::var_os("NOTIFY_SOCKET").is_some(), false);
    loop {
        let mut trouble = tries.next(&home.data, config).await.err();
        if let Some(login) = join::login(&home.data, config)? {
            trouble.iter().for_each(complain);
            return Ok(login);
        } else if !has_complained {
            trouble.get_or_insert_with(|| anyhow!("this box has not joined a broker").hint(JOIN_HINT));
        }
        match trouble {
            Some(error) if !is_service && !join::is_passing(&error) => return Err(error),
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
