//! Roost's benchmarks. Each prints rows of a Markdown table; `docs/performance.md` has the last results.
//!
//! Everything runs on loopback, and whatever goes wrong, a lost message above all, panics.

mod broker;
mod fleet;
mod link;
mod neighbours;
mod scale;
mod server;
mod ssh;
mod stats;
mod traffic;
mod user;
mod wear;

use std::time::Duration;

use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Group {
    /// Message rates beside other brokers
    Broker,
    /// The same over TLS and WebSocket, with larger payloads, and on a slow disk
    Wide,
    /// The real binaries, beside ssh
    User,
    /// Backlogs, retained messages, roles, and memory under churn
    Scale,
    /// 10,000 boxes and 1,000,000 jobs
    Fleet,
    /// `ctl send` while another login floods
    Neighbours,
    /// Bytes written for retained messages, over ten minutes
    Wear,
}

/// Needs Debian's mosquitto, openssh-server and strace.
#[derive(Parser)]
struct Options {
    /// [default: all]
    groups: Vec<Group>,
    /// Only the rows whose name has this text
    #[arg(long, default_value = "")]
    only: String,
    /// How often each is measured. The median is shown
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// How long each run of a message rate lasts
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    /// Also measure the three-node RabbitMQ of examples/rabbitmq, where messages are stored
    #[arg(long)]
    rabbitmq: bool,
}

impl Options {
    fn wants(&self, row: &str) -> bool {
        row.contains(&self.only)
    }

    fn length(&self) -> Duration {
        Duration::from_secs_f64(self.seconds)
    }
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, work)
}

fn main() {
    let options = Options::parse();
    roost_program::service::raise_file_limit();
    for group in if options.groups.is_empty() {
        Group::value_variants()
    } else {
        &options.groups
    } {
        match group {
            Group::Broker => broker::targets(&options),
            Group::Wide => broker::wide(&options),
            Group::User => user::run(&options),
            Group::Scale => scale::run(&options),
            Group::Fleet => fleet::run(&options),
            Group::Neighbours => neighbours::run(&options),
            Group::Wear => wear::run(),
        }
    }
}
