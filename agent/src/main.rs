//! `roost-agent`.

mod service;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use roost_agent::{Authority, Places, Sleeper, join, renamed, upgrade};
use roost_client::Profile;
use roost_host::report::{self, Hinted};
use roost_program::{
    manual::Page,
    service::{block_on, init_logging, keep_systemd_informed},
};
use roost_proto::Token;

use crate::service::{
    home::{Home, JOIN_HINT},
    supervisor::Supervisor,
};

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
    /// The agent starts itself so for each action
    #[arg(long, hide = true, exclusive = true)]
    runner: bool,
    /// systemd starts it so for each action, as root
    #[arg(long, hide = true, exclusive = true)]
    system_runner: bool,
    /// Check the system's config as root, and keep a copy for runners
    #[arg(long, hide = true, exclusive = true)]
    keep_config: bool,
    /// Note, as root, the owner that the token on standard input names
    #[arg(long, hide = true, exclusive = true)]
    keep_owner: bool,
    /// The old agent starts a new one so before it installs that. Every release must take this, with --data and --config
    #[arg(long, hide = true)]
    trial: bool,
    /// The ready-made action `wake` starts it so
    #[arg(long, hide = true, exclusive = true)]
    wake: Option<Sleeper>,
}

fn main() -> ExitCode {
    report::exit(block_on(run(Cli::parse())))
}

/// Under the package only root can say who the owner is. The join itself reports a token that cannot be read.
fn keep_owner_for_package(token: &str) -> Result<()> {
    let dir = Places::of_package()
        .owner
        .filter(|dir| dir.exists() && rustix::process::geteuid().is_root());
    match token.parse().ok().zip(dir) {
        Some((token, dir)) => roost_agent::keep_owner_of(&token, &dir),
        None => Ok(()),
    }
}

async fn run(cli: Cli) -> Result<()> {
    if let Some(page) = cli.generate {
        return page.print(Cli::command());
    }
    if cli.runner {
        return roost_agent::run_as_program(Authority::Agent).await;
    }
    if cli.system_runner {
        return roost_agent::run_as_program(Authority::SystemConfig).await;
    }
    if cli.keep_config {
        return roost_agent::keep_system_config();
    }
    if let Some(sleeper) = cli.wake {
        return sleeper.wake();
    }
    if cli.keep_owner {
        return keep_owner_for_package(&std::io::read_to_string(std::io::stdin())?);
    }
    if let Some(token) = cli
        .join
        .as_ref()
        .filter(|_| cli.data.is_none() || cli.data == Places::of_package().data)
    {
        keep_owner_for_package(token)?;
    }
    init_logging()?;
    let home = Home::find(cli.data, cli.config, cli.join.is_some())?;
    if cli.check {
        let config = home.load_config()?;
        println!(
            "the config can be used; its actions: {}",
            roost_text::listed(config.describe().keys().map(|name| &**name))
        );
        return Ok(());
    }
    if cli.trial {
        let config = home.load_config()?;
        let login = Profile::from_environment()?.context("a trial needs ROOST_URL")?;
        return upgrade::trial(&home.data, config, login).await;
    }
    if let Some(drive) = cli.courier {
        let config = home.load_config()?;
        let login = join::login(&home.data, &config)?
            .context("this box has not joined a broker")
            .hint(JOIN_HINT)?;
        let name = renamed::apply(&home.data, login)?.name;
        let count = roost_agent::courier_pass(&home.data, name.clone(), config, &drive).await?;
        println!("the drive can be removed; results written for `{name}`: {count}");
        return Ok(());
    }
    let token = cli
        .join
        .map(|token| Ok(token.parse::<Token>()?))
        .transpose();
    let token = token.hint("copy the whole line that `ctl enroll` printed")?;
    if let Some(token) = token.as_ref().filter(|_| home.is_occupied()) {
        let name = join::join(&home.data, token).await?.name;
        println!("joined as `{name}`. The agent that is already running here takes over");
        return Ok(());
    }
    tokio::select! {
        biased;
        outcome = Supervisor::new(home)?.live(token) => outcome,
        () = keep_systemd_informed(async || ()) => Ok(()),
    }
}
