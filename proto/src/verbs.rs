//! Requests to the fleet service, and its answers.
//!
//! A request goes to `roost/fleet/<verb>/<sender>`, so the ACL decides who may ask what.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Args, Blob, CommandId, Content, Digest, Heartbeat, Info, JobNumber, LoginName, Name, Pin,
    Reply, SecretHash, Status,
    content::{Step, Stepped},
    usage::Usage,
};

pub trait Verb: Serialize + DeserializeOwned {
    const NAME: &'static str;
    type Answer: Serialize + DeserializeOwned;
}

/// Not a request. A login that may publish on this verb sees and cancels every sender's jobs.
pub const ALL_JOBS: &str = "all-jobs";
/// Not a request. The fleet service sends this to itself, to learn that it has read all that came before.
pub const SYNC: &str = "sync";

/// The payload of an answer.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Answer<T> {
    Ok(T),
    Error {
        cause: String,
        hint: Option<String>,
        /// The service could not do its work. Unlike a refusal, that says nothing about what was asked.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        failed: bool,
    },
}

/// Part of a long list. Ask again with `after` set to `next` for the rest.
#[derive(Debug, Serialize, Deserialize)]
pub struct Page<T, Cursor> {
    pub items: Vec<T>,
    pub next: Option<Cursor>,
}

/// Declares each request's fields, its verb and its answer in one place.
macro_rules! verbs {
    ($($(#[$doc:meta])* $verb:literal $type:ident { $($fields:tt)* } -> $answer:ty;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Serialize, Deserialize)]
        pub struct $type { $($fields)* }

        impl Verb for $type {
            const NAME: &'static str = $verb;
            type Answer = $answer;
        }
    )*};
}

verbs! {
    /// Every box, or those that a target names.
    "agents" Agents { pub target: Option<String>, pub after: Option<Name> } -> Page<Agent, Name>;

    /// The agents that a target stands for, with what `send` must know of each.
    "resolve" Resolve { pub target: String, pub action: Name, pub check: Option<Args> } -> Vec<Addressee>;

    /// What a box last said about its actions.
    "actions" Actions { pub agent: Name } -> Info;

    "tag" Tag { pub target: String, pub add: Vec<Name>, pub remove: Vec<Name> } -> Vec<Name>;

    /// Jobs, newest first.
    #[derive(Default)]
    "jobs" Jobs {
        /// An id, or a prefix of only one.
        pub id: Option<String>,
        pub run: Option<Name>,
        pub agent: Option<Name>,
        pub status: Option<Status>,
        pub since_s: Option<u64>,
        pub limit: Option<usize>,
        #[serde(default)]
        pub without_output: bool,
        /// Only the asker's own, to boxes that have not been removed since.
        #[serde(default)]
        pub own: bool,
        /// The box of the first running job is asked what that has printed.
        #[serde(default)]
        pub peek: bool,
        pub after: Option<JobNumber>,
    } -> Page<Job, JobNumber>;

    /// Withdraws the open jobs with this id or prefix, or asks their agents to end them. Answers with the whole id.
    "cancel" Cancel {
        pub id: String,
        pub agent: Option<Name>,
        /// Only the asker's own.
        #[serde(default)]
        pub own: bool,
    } -> CommandId;

    /// Starts or resumes a plan's run, adds `notes` to one of its steps, and answers with all notes of that step.
    "run" Run { pub id: Name, pub plan: Digest, pub step: String, pub notes: BTreeMap<Name, Note> }
        -> BTreeMap<Name, Note>;

    /// One step of moving a command's file. `ctl` writes before it sends the command, and reads what a `get` has fetched.
    "files" Files {
        /// Of a box, the command's sender and id. Of `ctl`, the box and the id of a `get`, or none for its own file.
        pub job: Option<(Name, CommandId)>,
        pub content: Content,
        pub step: Step,
    } -> Stepped;

    /// The rules in force, and the role of a login.
    "rules" Rules { pub login: Option<LoginName> } -> RulesInForce;

    /// Has the broker read its rules and certificates again.
    "reload" Reload {} -> RulesInForce;

    /// Answers with the roles whose grants name the box as it was called.
    "rename" Rename { pub old: Name, pub new: Name } -> Vec<Name>;

    "denials" Denials {
        #[serde(default)]
        pub with_failed_logins: bool,
    } -> Vec<Denial>;

    "users" Users { pub after: Option<LoginName> } -> Page<User, LoginName>;

    "user-add" UserAdd { pub name: LoginName, pub role: Name, pub hash: SecretHash } -> ();

    /// Disconnects the login's clients. Its sessions stay.
    "user-passwd" UserPasswd { pub name: LoginName, pub hash: SecretHash } -> User;

    "user-role" UserRole { pub name: LoginName, pub role: Name } -> NewRole;

    "user-remove" UserRemove { pub name: LoginName } -> ();

    /// Clears the retained messages that a login has set, also after its removal. Answers with how many.
    "clear-retained" ClearRetained { pub login: LoginName } -> u64;

    /// The logins that are connected or hold anything, or one login in full.
    "clients" Clients { pub login: Option<LoginName>, pub after: Option<LoginName> } -> Page<Usage, LoginName>;

    "enroll" Enroll { pub invitation: Invitation, pub hash: SecretHash, pub ttl_s: u64 } -> Whereabouts;

    "tokens" Tokens {} -> Vec<TokenInfo>;

    "revoke" Revoke { pub token: Name } -> ();

    /// Sent under a token's login. Sending the same `hash` again gives the same name.
    "join" Join { pub host_name: Name, pub hash: SecretHash, pub courier: Option<Blob> } -> Joined;

    /// Seals the open commands of boxes that are down. From then on they count as possibly delivered.
    "courier-pack" CourierPack { pub after: Option<JobNumber> } -> Page<Parcel, JobNumber>;

    "courier-unpack" CourierUnpack { pub agent: Name, pub job: JobNumber, pub file: Blob } -> Reply;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Up,
    Down,
    Never,
}

impl State {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Down => "down",
            Self::Never => "never",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Agent {
    pub name: Name,
    pub state: State,
    /// False for a sensor.
    pub takes_commands: bool,
    pub last_heard: Option<Timestamp>,
    /// How far the box's clock is ahead of the broker's.
    pub skew_s: Option<i64>,
    pub tags: BTreeSet<Name>,
    /// Commands that have no final status yet.
    pub queued: u64,
    /// Those of them that have started.
    #[serde(default)]
    pub running: u64,
    pub warning: Option<String>,
    pub heartbeat: Option<Heartbeat>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Addressee {
    pub name: Name,
    /// How long the box may stay silent before it is down. Zero for one that is known to be.
    pub patience_ms: u64,
    /// The action's own `ttl` on this box.
    pub ttl_s: Option<u32>,
    /// The action's time limit, if it reboots the box.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reboot_s: Option<u64>,
    /// Why the command would be refused, if arguments were given to check.
    pub objection: Option<String>,
}

/// One command to one box, and its outcome so far.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub number: JobNumber,
    pub sender: Name,
    pub args: Args,
    pub sent: Timestamp,
    pub deadline: Timestamp,
    pub finished: Option<Timestamp>,
    /// Has `agent` and `action` set.
    #[serde(flatten)]
    pub reply: Reply,
}

/// How far one step of a run has got on one box.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Note {
    /// How often a person has asked for the step to be tried again.
    pub retries: u32,
    pub outcome: Option<Status>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RulesInForce {
    pub text: String,
    pub role: Option<Name>,
}

/// One kind of refusal, and how often it has happened.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Denial {
    /// `None` for a name that is no login. It is not shown, since it may be a password in the wrong field.
    pub login: Option<LoginName>,
    pub role: Option<Name>,
    /// `publish`, `subscribe`, `retain`, or `connect` for a failed login.
    pub operation: String,
    /// Empty for `connect`.
    pub topic: String,
    /// For `connect`: where it came from, and the client id that it last had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_id: Option<String>,
    pub count: u64,
    pub last: Timestamp,
    /// The change to the rules that would allow it or, where none is safe, what to do instead.
    pub fix: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    pub name: LoginName,
    pub role: Name,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewRole {
    #[serde(flatten)]
    pub user: User,
    /// Of its persistent sessions. The role does not allow them, so what was queued for them has gone too.
    pub ended_subscriptions: usize,
}

/// What a join token allows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Invitation {
    /// The token's own login.
    pub token: Name,
    /// Without one, a box is named after its host name. For a reusable token it is the stem of the names.
    pub name: Option<Name>,
    pub role: Name,
    pub tags: BTreeSet<Name>,
    pub reusable: bool,
    /// The joining box may take this existing name, and its queue.
    pub replace: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TokenInfo {
    #[serde(flatten)]
    pub invitation: Invitation,
    pub expires: Timestamp,
    pub uses: u64,
}

/// How a new box finds and recognises the broker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Whereabouts {
    pub addresses: Vec<String>,
    pub pin: Pin,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Joined {
    pub name: Name,
    /// The fleet service's half of the courier key.
    pub courier: Option<Blob>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parcel {
    pub agent: Name,
    pub job: JobNumber,
    /// The sealed file, or why this command cannot go by courier.
    pub file: Result<Blob, String>,
}
