//! `roost-broker`.

mod welcome;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};
use roost_broker::{Broker, Config, Listen, MosquittoImport};
use roost_host::{files, report};
use roost_program::{
    manual::Page,
    service::{self, Asked, Signals},
};

/// What the package's unit names with `--config`.
const PACKAGED_CONFIG: &str = "/etc/roost/broker.toml";

/// Roost's MQTT broker, with the fleet service. SIGHUP reloads the rules and certificates.
#[derive(Parser)]
#[command(name = "roost-broker", version)]
struct Cli {
    /// Where logins, queues, the history and the CA are kept [default: /var/lib/roost for root, else ~/.local/share/roost]
    #[arg(long, value_name = "DIR", global = true)]
    data: Option<PathBuf>,
    /// The access rules [default: rules.toml in the data directory]
    #[arg(long, value_name = "FILE", global = true)]
    rules: Option<PathBuf>,
    /// Settings; the options here override them [default: broker.toml in the data directory, if it is there]
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    /// Plain MQTT and WebSocket [default: localhost:1883]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
    /// MQTT and WebSocket over TLS [default: `[::]:8883`, which takes IPv4 too]
    #[arg(long, value_name = "ADDR|off")]
    listen_tls: Option<Listen>,
    /// The status page, metrics and health [default: localhost:8780]
    #[arg(long, value_name = "ADDR|off", global = true)]
    web: Option<Listen>,
    /// Print completions for a shell, or this help as `man` or `markdown`
    #[arg(long, value_name = "WHAT")]
    generate: Option<Page>,
    #[command(subcommand)]
    task: Option<Task>,
}

#[derive(Clone, Subcommand)]
enum Task {
    /// Check the settings and the rules as the service's user, and exit
    Check,
    /// Copy all data into a new directory, also while the broker runs
    Backup { dir: PathBuf },
    /// Take over Mosquitto's logins, rights, listeners and retained messages. It can be run again
    ImportMosquitto {
        /// Usually /etc/mosquitto/mosquitto.conf
        mosquitto_conf: PathBuf,
        /// The running Mosquitto, with a login that may read every topic: mqtt://NAME:PASSWORD@localhost
        #[arg(long, value_name = "URL")]
        retained_from: Option<String>,
        /// Say what it would do, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Run only the fleet service, on another broker. ROOST_URL or --profile has its login, `fleet`
    Fleet {
        /// A file with `url = "mqtt[s]://fleet:password@host:port"`
        #[arg(long, value_name = "FILE")]
        profile: Option<PathBuf>,
        /// That broker's logins and their roles, as for `ctl acl export`
        #[arg(long, value_name = "FILE")]
        logins: Option<PathBuf>,
    },
}

fn main() -> ExitCode {
    report::exit(service::block_on(run(Cli::parse())))
}

async fn run(cli: Cli) -> Result<()> {
    if let Some(page) = cli.generate {
        return page.print(Cli::command());
    }
    service::init_logging()?;
    let config = configure(&cli)?;
    match cli.task.clone() {
        None => serve(config).await,
        Some(Task::Check) => {
            // Root can read what the service cannot.
            let user = service::act_as_owner_of(&config.data)?;
            let checked = configure(&cli).and_then(|config| config.check());
            match user {
                Some(user) => checked
                    .with_context(|| format!("the service's user, `{user}`, cannot use this")),
                None => checked,
            }?;
            println!("the settings and the rules can be used");
            Ok(())
        }
        Some(Task::Backup { dir }) => roost_broker::back_up(&config, &dir)
            .inspect(|()| println!("the backup is in {}", dir.display())),
        Some(Task::ImportMosquitto {
            mosquitto_conf,
            retained_from,
            dry_run,
        }) => {
            let import = MosquittoImport {
                mosquitto_conf,
                // Not by clap, whose error would repeat the password.
                retained_from: retained_from.map(|url| url.parse()).transpose()?,
                is_dry_run: dry_run,
                config_file: config_file(&cli).unwrap_or(config.data.join("broker.toml")),
                config,
            };
            let report = import.run().await.context("nothing has been imported")?;
            print!("{report}");
            Ok(())
        }
        Some(Task::Fleet { profile, logins }) => {
            let profile = match profile {
                Some(file) => roost_client::Profile::load(&file)?,
                None => roost_client::Profile::from_environment()?
                    .context("the fleet service needs ROOST_URL or --profile")?,
            };
            let Config {
                data,
                rules,
                web,
                history,
                files,
                ..
            } = config;
            let web = web.bind("--web")?;
            roost_fleet::Standalone {
                data,
                profile,
                rules,
                logins,
                web,
                retention: history,
                files,
            }
            .run()
            .await
        }
    }
}

fn config_file(cli: &Cli) -> Option<PathBuf> {
    let data = cli.data.clone().unwrap_or_else(|| Config::default().data);
    let mut usual = vec![data.join("broker.toml")];
    if matches!(cli.task, Some(Task::Check | Task::ImportMosquitto { .. }))
        && data == files::system_data_dir("roost")
    {
        usual.insert(0, PACKAGED_CONFIG.into());
    }
    cli.config
        .clone()
        .or(usual.into_iter().find(|file| file.exists()))
}

fn configure(cli: &Cli) -> Result<Config> {
    let mut config = Config::load(config_file(cli).as_deref())?;
    config.data = cli.data.clone().unwrap_or(config.data);
    config.rules = cli.rules.clone().or(config.rules);
    config.listen = cli.listen.clone().unwrap_or(config.listen);
    config.listen_tls = cli.listen_tls.clone().unwrap_or(config.listen_tls);
    config.web = cli.web.clone().unwrap_or(config.web);
    Ok(config)
}

async fn serve(config: Config) -> Result<()> {
    let mut signals = Signals::listen()?;
    service::raise_file_limit();
    let first_start = !config.data.join("admin.toml").exists();
    let broker = Broker::start(config.clone()).await?;
    welcome::print(&config, broker.addresses(), first_start);
    let obey = async {
        while signals.next().await == Asked::Reload {
            if let Err(error) = broker.reload().await {
                tracing::error!("cannot reload: {}", report::line(&error));
            }
        }
    };
    tokio::select! {
        () = obey => {}
        () = broker.died() => {}
        () = roost_program::memory::keep_giving_back() => {}
        () = service::keep_systemd_informed(async || _ = broker.probe().await) => {}
    }
    broker.stop().await.inspect(|()| tracing::info!("stopped"))
}
