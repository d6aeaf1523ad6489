//! The command line. The help, the man page, the completions and `docs/cli.md` are all made from this.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use roost_acl::Operation;
use roost_program::manual::Page;
use roost_proto::{CommandId, LoginName, Name, Status};
use roost_text::time::Span;

const EXIT_CODES: &str = "\
Exit codes:
  0  ok on every target; with --detach, stored by the broker
  1  failed, timeout or cancelled
  2  wrong usage or config
  3  never ran: refused by the broker or the agent, no such agent, or expired
  4  stored, no result yet
  5  interrupted: the outcome is unknown
  6  the broker was not reached, or its answer was lost
  7  ok, but not all of its output was shown";

/// Send commands to Roost's boxes, and manage the broker.
#[derive(Parser)]
#[command(name = "ctl", version, after_help = EXIT_CODES)]
pub(crate) struct Cli {
    /// The login to use [default: ROOST_URL, else ~/.config/roost/ctl.toml, else the broker's admin.toml]
    #[arg(long, value_name = "FILE", global = true, display_order = 100)]
    pub(crate) profile: Option<PathBuf>,
    /// Print one JSON object a line
    #[arg(long, global = true, display_order = 100)]
    pub(crate) json: bool,
    #[command(subcommand)]
    pub(crate) task: Task,
}

#[derive(Subcommand)]
pub(crate) enum Task {
    /// Run an action on boxes, now or when they come back
    Send(Send),
    /// Copy a file to boxes, now or when they come back
    Put(Put),
    /// Copy a file from a box
    Get(Get),
    /// Make or show the owner's key, which signs configs and upgrades
    #[command(subcommand)]
    Key(KeyTask),
    /// Give boxes actions and settings
    #[command(subcommand)]
    Config(ConfigTask),
    /// Replace the agent on boxes. One that fails goes back by itself
    Upgrade(Upgrade),
    /// List the boxes
    Agents {
        /// Only these: names, globs and @tags, with commas between
        target: Option<String>,
    },
    /// Show what the boxes that are up have measured
    Sensors {
        /// Only these: names, globs and @tags, with commas between
        target: Option<String>,
    },
    /// Follow the boxes as they come and go
    Watch,
    /// List what boxes can do, even while they are away
    Actions {
        /// Names, globs and @tags, with commas between
        target: String,
    },
    /// Give a box another name. It keeps its tags, its history and its entities in Home Assistant
    Rename { old: Name, new: Name },
    /// Add or remove tags
    #[command(subcommand)]
    Tag(TagTask),
    /// List jobs, newest first
    Jobs(JobFilter),
    /// Show a job and its output
    Job {
        /// Its id, or the start of it
        id: String,
        /// Only on this box
        #[arg(long)]
        agent: Option<Name>,
        /// Wait for its result, or at most this long
        #[arg(long, value_name = "DURATION")]
        wait: Option<Option<Span>>,
    },
    /// Withdraw a job that is queued, or kill one that runs
    Cancel {
        /// Its id, or the start of it
        id: String,
        /// Only on this box
        #[arg(long)]
        agent: Option<Name>,
    },
    /// Run a plan of several steps, or resume one
    Run(Run),
    /// Carry commands to boxes that have no network
    #[command(subcommand)]
    Courier(CourierTask),
    /// Manage logins
    #[command(subcommand)]
    User(UserTask),
    /// Show who is connected, from where, at what rate, and using how much of its share
    Clients {
        /// Show each share and each connection of this login
        login: Option<LoginName>,
    },
    /// Make a token with which a box, or another machine's ctl, joins
    Enroll(Enroll),
    /// Manage join tokens
    #[command(subcommand)]
    Token(TokenTask),
    /// Give this machine's ctl a login, with a token from `ctl enroll NAME --role operator`
    Join { token: String },
    /// Check, explain and reload the access rules
    #[command(subcommand)]
    Acl(AclTask),
    /// Print completions for bash, zsh or fish; or this help as `man` or `markdown`
    Completions { shell: Page },
}

#[derive(Args)]
pub(crate) struct Send {
    /// Names, globs and @tags, with commas between: pi1,'web-*',@garage. A ! leaves out: '*,!nas'
    pub(crate) target: String,
    pub(crate) action: Name,
    #[arg(value_name = "KEY=VALUE")]
    pub(crate) args: Vec<String>,
    /// Give the action this program's standard input. It does not enter the history
    #[arg(long)]
    pub(crate) stdin: bool,
    /// Show all output as it comes, each line behind its box's name. Ctrl-C then cancels
    #[arg(long, short, conflicts_with = "detach")]
    pub(crate) follow: bool,
    #[command(flatten)]
    pub(crate) job: JobOptions,
    #[command(flatten)]
    pub(crate) batches: Batches,
}

#[derive(Args)]
pub(crate) struct Put {
    /// Names, globs and @tags, with commas between
    pub(crate) target: String,
    /// The file here, or - for the standard input
    pub(crate) local: PathBuf,
    /// Its path on the boxes, which must list that under [files]. With a / at the end it keeps its name
    pub(crate) remote: String,
    #[command(flatten)]
    pub(crate) job: JobOptions,
    #[command(flatten)]
    pub(crate) batches: Batches,
}

#[derive(Args)]
pub(crate) struct Get {
    /// The box's name
    #[arg(value_name = "BOX")]
    pub(crate) agent: Name,
    /// The file's path on the box, which must list that under [files]
    pub(crate) remote: String,
    /// A file or a directory here, or - for the standard output
    pub(crate) local: PathBuf,
    #[command(flatten)]
    pub(crate) job: JobOptions,
}

#[derive(Subcommand)]
pub(crate) enum KeyTask {
    /// Make ~/.config/roost/owner.key
    New,
    /// Print the line that makes a box trust that key
    Show,
}

#[derive(Subcommand)]
pub(crate) enum ConfigTask {
    /// Replace what has been pushed to boxes. It adds to each box's own config
    Push {
        /// Names, globs and @tags, with commas between
        target: String,
        /// It has the keys of agent.toml, except url, join_file and owner_key
        file: PathBuf,
        /// The name that the box had before you renamed it. It is needed once
        #[arg(long, value_name = "NAME")]
        was: Option<Name>,
        #[command(flatten)]
        job: JobOptions,
        #[command(flatten)]
        batches: Batches,
    },
    /// Print what has been pushed to a box
    Show {
        /// The box's name
        #[arg(value_name = "BOX")]
        agent: Name,
        /// The name that the box had before you renamed it
        #[arg(long, value_name = "NAME")]
        was: Option<Name>,
        #[command(flatten)]
        job: JobOptions,
    },
}

#[derive(Args)]
pub(crate) struct Upgrade {
    /// Names, globs and @tags, with commas between
    pub(crate) target: String,
    /// A directory of builds, or one file for all boxes [default: /usr/share/roost/agents, else ctl's own directory]
    #[arg(long, value_name = "PATH")]
    pub(crate) from: Option<PathBuf>,
    /// The name that the box had before you renamed it. It is needed once
    #[arg(long, value_name = "NAME")]
    pub(crate) was: Option<Name>,
    #[command(flatten)]
    pub(crate) job: JobOptions,
    #[command(flatten)]
    pub(crate) batches: Batches,
}

#[derive(Args)]
pub(crate) struct JobOptions {
    /// Sending again under the same id never runs it again [default: random]
    #[arg(long)]
    pub(crate) id: Option<CommandId>,
    /// The deadline for starting, up to the action's own `ttl` or else 30d [default: the action's own, else 24h]
    #[arg(long, value_name = "DURATION")]
    pub(crate) ttl: Option<Span>,
    /// Wait this long for results, even of boxes that are down [default: while the box is up]
    #[arg(long, value_name = "DURATION")]
    pub(crate) wait: Option<Span>,
    /// Return once the broker has stored it
    #[arg(long, conflicts_with = "wait")]
    pub(crate) detach: bool,
}

#[derive(Args, Default)]
pub(crate) struct Batches {
    /// Send to this many boxes at a time, and stop unless all of them say ok
    #[arg(long, value_name = "N", conflicts_with = "detach")]
    pub(crate) batch: Option<std::num::NonZeroUsize>,
    /// Pass over the boxes that are down at their turn, and queue nothing for them
    #[arg(long)]
    pub(crate) skip_down: bool,
}

#[derive(Subcommand)]
pub(crate) enum TagTask {
    /// Give boxes tags
    Add {
        target: String,
        #[arg(required = true)]
        tags: Vec<String>,
    },
    /// Take tags from boxes
    Remove {
        target: String,
        #[arg(required = true)]
        tags: Vec<String>,
    },
}

#[derive(Args)]
pub(crate) struct JobFilter {
    /// Only those of this box
    #[arg(long, visible_alias = "box")]
    pub(crate) agent: Option<Name>,
    /// Only those with this status
    #[arg(long)]
    pub(crate) status: Option<Status>,
    /// Only those sent within this time
    #[arg(long, value_name = "DURATION")]
    pub(crate) since: Option<Span>,
    /// Only the steps of this run of a plan
    #[arg(long)]
    pub(crate) run: Option<Name>,
    /// At most this many [default: 50, or all with --json]
    #[arg(long, value_name = "N")]
    pub(crate) limit: Option<std::num::NonZeroUsize>,
}

#[derive(Args)]
pub(crate) struct Run {
    pub(crate) plan: PathBuf,
    /// Running again under the same id resumes, and repeats nothing [default: random]
    #[arg(long)]
    pub(crate) id: Option<Name>,
    /// Check the plan and show it, but send nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Wait this long for each batch, even for boxes that are down [default: while the box is up]
    #[arg(long, value_name = "DURATION")]
    pub(crate) wait: Option<Span>,
    /// What you found when you checked the step that was interrupted
    #[arg(long, value_name = "VERDICT", requires = "id")]
    pub(crate) interrupted: Option<Verdict>,
    /// Give the verdict for this box only
    #[arg(long, requires = "interrupted")]
    pub(crate) agent: Option<Name>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Verdict {
    Done,
    Failed,
    Retry,
}

#[derive(Subcommand)]
pub(crate) enum CourierTask {
    /// Write the queued commands of boxes that are down to a drive
    Pack { dir: PathBuf },
    /// Say which box to carry the drive to next
    Route { dir: PathBuf },
    /// Bring the results on a drive into the history
    Unpack { dir: PathBuf },
}

#[derive(Subcommand)]
pub(crate) enum UserTask {
    /// Add a login, and print its password once
    Add {
        name: LoginName,
        #[arg(long)]
        role: Name,
        /// Read a password of your own from standard input
        #[arg(long)]
        password_stdin: bool,
    },
    /// Give a login a new password, and print it once. Its sessions and queues stay
    Passwd {
        name: LoginName,
        /// Read a password of your own from standard input
        #[arg(long)]
        password_stdin: bool,
    },
    /// Give a login another role. It keeps what that role allows of its sessions and queues
    Role { name: LoginName, role: Name },
    /// List the logins
    List,
    /// Remove a login with its sessions, its queue and its unsent commands
    Remove {
        name: LoginName,
        /// Also clear the retained messages that it has set
        #[arg(long)]
        clear_retained: bool,
    },
    /// Clear the retained messages that a login has set, also after its removal
    ClearRetained { name: LoginName },
}

#[derive(Args)]
pub(crate) struct Enroll {
    /// The box's name, or with --reusable the stem of the names [default: its host name]
    pub(crate) name: Option<Name>,
    /// Tag the boxes that join
    #[arg(long = "tag", value_name = "TAG")]
    pub(crate) tags: Vec<String>,
    /// Let any number of boxes join, each under a name of its own
    #[arg(long)]
    pub(crate) reusable: bool,
    /// Give an existing name, and its queue, to a box that was flashed anew
    #[arg(long, requires = "name", conflicts_with = "reusable")]
    pub(crate) replace: bool,
    /// Let the box take configs and upgrades that are signed with this machine's owner's key
    #[arg(long)]
    pub(crate) managed: bool,
    /// The role of the new login
    #[arg(long, default_value = "agent")]
    pub(crate) role: Name,
    /// How long the token can be used [default: 24h, or 7d with --reusable]
    #[arg(long, value_name = "DURATION")]
    pub(crate) ttl: Option<Span>,
}

#[derive(Subcommand)]
pub(crate) enum TokenTask {
    /// List the tokens that have not expired
    List,
    /// End a token. Boxes that have joined with it stay
    Revoke { token: Name },
}

#[derive(Subcommand)]
pub(crate) enum AclTask {
    /// Find what is missing, too wide or pointless in a rules file
    Check {
        /// [default: the rules that the broker has in force]
        file: Option<PathBuf>,
    },
    /// Say whether a login or role may do something, and by which grant
    Explain {
        /// A login, or else a role
        who: LoginName,
        /// publish, subscribe or retain
        operation: Operation,
        topic: String,
        /// Judge WHO as a login of this role
        #[arg(long)]
        role: Option<Name>,
        /// Use this file, and no broker
        #[arg(long, value_name = "FILE")]
        rules: Option<PathBuf>,
    },
    /// Have the broker read its rules and certificates again, and say how that went
    Reload,
    /// List recent refusals and failed logins, with the fix for each
    Denials,
    /// Print the rules as another broker's permissions
    Export {
        #[arg(long)]
        format: ExportFormat,
        /// That broker's logins, a line each: pi1.role = "agent"
        #[arg(long, value_name = "FILE", required_unless_present = "settings")]
        logins: Option<PathBuf>,
        /// [default: the shipped rules]
        #[arg(long, value_name = "FILE")]
        rules: Option<PathBuf>,
        /// Accept that the other broker does not enforce `retain` and `persistent`
        #[arg(long)]
        topics_only: bool,
        /// Print the settings that the other broker needs, in place of the permissions
        #[arg(long)]
        settings: bool,
    },
    /// Print the rules that Roost ships with
    Shipped,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum ExportFormat {
    Mosquitto,
    Rabbitmq,
}
