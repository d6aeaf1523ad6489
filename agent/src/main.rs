//! `roost-agent`.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use clap::{CommandFactory, Parser};
use roost_agent::{Agent, Config, join};
use roost_client::Profile;
use roost_host::{
    files,
    manual::Page,
    report::{self, Hinted},
    service::{self, Asked, Signals},
};
use roost_proto::{Token, text};
use tokio::time::sleep;

const JOIN_HINT: &str =
    "run `ctl enroll` on the broker's machine and paste the line that it prints here, or set ROOST_URL";

/// Roost's agent: sends heartbeats, and runs the actions that its config lists. SIGHUP reloads the config.
#[derive(Parser)]
#[command(name = "roost-agent", version)]
struct Cli {
    /// Where the login and the journal are kept [default: /var/lib/roost-agent for root, else ~/.local/share/roost-agent]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Actions and settings [default: agent.toml in the data directory, else /etc/roost/agent.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Join a broker with a token from `ctl enroll`, then run
    #[arg(long, value_name = "TOKEN")]
    join: Option<String>,
    /// Run this box's commands on a courier's drive, and exit
    #[arg(long, value_name = "DIR", conflicts_with = "join")]
    courier: Option<PathBuf>,
    /// Check the config, and exit
    #[arg(long, conflicts_with_all = ["join", "courier"])]
    check: bool,
    /// Print completions for a shell, or this help as `man` or `markdown`
    #[arg(long, value_name = "WHAT")]
    generate: Option<Page>,
}

fn main() -> ExitCode {
    report::exit(service::block_on(run(Cli::parse())))
}

async fn run(cli: Cli) -> Result<()> {
    if let Some(page) = cli.generate {
        return page.print(Cli::command());
    }
    service::init_logging()?;
    let data = cli.data.unwrap_or_else(|| files::default_data_dir("roost-agent"));
    let load_config = || {
        let usual =
            [data.join("agent.toml"), "/etc/roost/agent.toml".into()].into_iter().find(|file| file.exists());
        Config::load(cli.config.clone().or(usual).as_deref())
    };
    let config = load_config()?;
    if cli.check {
        println!(
            "the config can be used; its actions: {}",
            text::listed(config.describe().keys().map(|name| &**name))
        );
        return Ok(());
    }
    if let Some(drive) = cli.courier {
        let name =
            join::login(&data, &config)?.context("this box has not joined a broker").hint(JOIN_HINT)?.name;
        let count = roost_agent::courier_pass(&data, name.clone(), config, &drive).await?;
        println!("the drive has the results of {count} commands for `{name}`, and can be removed");
        return Ok(());
    }
    let mut signals = Signals::listen()?;
    let live = async {
        let profile = tokio::select! {
            profile = log_in(&data, &config, cli.join.as_deref()) => profile?,
            () = async { while signals.next().await != Asked::Stop {} } => return Ok(()),
        };
        if cli.join.is_some() && belongs_to_service(&data) {
            println!(
                "joined as `{}`. The roost-agent service takes over; if it ran under another login, restart it",
                profile.name
            );
            return Ok(());
        }
        serve(Agent::start(&data, profile, load_config()?).await?, &mut signals, load_config).await
    };
    tokio::select! {
        biased;
        outcome = live => outcome,
        () = service::keep_systemd_informed(async || ()) => Ok(()),
    }
}

/// Whether root is working in the data directory of a service with a user of its own, as the package sets it up.
fn belongs_to_service(data: &Path) -> bool {
    rustix::process::geteuid().is_root() && data.metadata().is_ok_and(|dir| dir.uid() != 0)
}

/// A token on the command line is tried once. One in a file is tried until it works, since the network may not be up yet.
async fn log_in(data: &Path, config: &Config, token: Option<&str>) -> Result<Profile> {
    if let Some(token) = token {
        let token: Result<Token> = token.parse().map_err(|error| anyhow!("{error}"));
        return join::join(data, &token.hint("copy the whole line that `ctl enroll` printed")?).await;
    }
    let mut last_said = String::new();
    loop {
        let file = join::find_file(data, config);
        let trouble = match &file {
            Some(file) => match join_by_file(data, file).await {
                Ok(profile) => return Ok(profile),
                Err(error) => error.context(format!("cannot use {}", file.display())),
            },
            None => anyhow!("this box has not joined a broker").hint(JOIN_HINT),
        };
        let (login, line) = (join::login(data, config)?, report::line(&trouble));
        let is_service = std::env::var_os("NOTIFY_SOCKET").is_some();
        if login.is_none() && !is_service && !trouble.is::<roost_client::Failure>() {
            return Err(trouble);
        } else if (login.is_none() || file.is_some()) && line != last_said {
            service::set_status(&line);
            tracing::warn!("{line}");
            last_said = line;
        }
        match login {
            Some(profile) => return Ok(profile),
            None => sleep(Duration::from_secs(if file.is_some() { 3 } else { 1 })).await,
        }
    }
}

async fn join_by_file(data: &Path, file: &Path) -> Result<Profile> {
    let profile = join::join(data, &files::read_text(file)?.parse()?).await?;
    tracing::info!("joined as `{}`", profile.name);
    files::remove(file)
        .unwrap_or_else(|error| tracing::warn!("remove the join token yourself: {}", report::line(&error)));
    Ok(profile)
}

async fn serve(agent: Agent, signals: &mut Signals, load_config: impl Fn() -> Result<Config>) -> Result<()> {
    while !agent.has_died() {
        match tokio::time::timeout(Duration::from_secs(5), signals.next()).await {
            Ok(Asked::Stop) => break,
            Ok(Asked::Reload) => match load_config() {
                Ok(config) => {
                    agent.reload(config);
                    tracing::info!("reloaded the config");
                }
                Err(error) => tracing::error!("the old config stays in force: {}", report::line(&error)),
            },
            Err(_) => {}
        }
    }
    agent.stop().await
}
