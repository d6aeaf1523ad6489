//! Errands: the commands that an agent carries out itself, and that move a file.
//!
//! Their arguments start with `@`, as none of a box's own actions can. The content travels beside the command.

use std::str::FromStr;

use roost_text::quoted;
use serde::{Deserialize, Serialize};

use crate::{Args, Content, Name, owner::Warrant};

pub const PUT: &str = "put";
pub const GET: &str = "get";
pub const PUSH_CONFIG: &str = "config-push";
pub const SHOW_CONFIG: &str = "config-show";
pub const UPGRADE: &str = "agent-upgrade";

pub const CONTENT: &str = "@content";
pub const WARRANT: &str = "@warrant";
const PATH: &str = "@path";
const MODE: &str = "@mode";
/// Beside the arguments of an ordinary action: what it reads.
pub const STDIN: &str = "@stdin";
/// That content starts with so many bytes that are not the action's. They keep a secret from being guessed by its hash.
pub const STDIN_SALT_BYTES: usize = 32;

/// The fleet service's objection, for a box whose agent knows none of this.
pub const TOO_OLD: &str =
    "its agent is too old for files, input, pushed configs and upgrades; replace it by hand once";

/// All that a box's output has room for.
pub const MAX_CONFIG_BYTES: u64 = crate::HEAD_BYTES as u64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Put {
    pub path: String,
    pub content: Content,
    /// The permissions of the sender's file, which a new one takes.
    pub mode: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Errand {
    Put(Put),
    /// It prints the file's [`Content`].
    Get(String),
    PushConfig(Content, Warrant),
    ShowConfig(Warrant),
    Upgrade(Content, Warrant),
}

fn parsed<T: FromStr>(args: &Args, key: &str) -> Result<T, String> {
    let text = args
        .get(key)
        .ok_or(format!("the argument `{key}` is missing"))?;
    text.parse()
        .map_err(|_| format!("`{key}` cannot be {}", quoted(text)))
}

impl Errand {
    /// `None` for an ordinary command. The error is the reason for a refusal.
    pub fn of(action: &Name, args: &Args) -> Option<Result<Self, String>> {
        args.keys()
            .find(|key| key.starts_with('@') && *key != STDIN)?;
        let read = || {
            let errand = match &**action {
                PUT => Self::Put(Put {
                    path: parsed(args, PATH)?,
                    content: parsed(args, CONTENT)?,
                    mode: u32::from_str_radix(&parsed::<String>(args, MODE)?, 8)
                        .map_err(|_| "`@mode` is not octal")?,
                }),
                GET => Self::Get(parsed(args, PATH)?),
                PUSH_CONFIG => Self::PushConfig(parsed(args, CONTENT)?, parsed(args, WARRANT)?),
                SHOW_CONFIG => Self::ShowConfig(parsed(args, WARRANT)?),
                UPGRADE => Self::Upgrade(parsed(args, CONTENT)?, parsed(args, WARRANT)?),
                _ => return Err(format!("`{action}` takes no argument that starts with @")),
            };
            let known = errand.args();
            match args.keys().find(|key| !known.contains_key(*key)) {
                Some(key) => Err(format!("`{action}` has no argument {}", quoted(key))),
                None => Ok(errand),
            }
        };
        Some(read())
    }

    pub fn action(&self) -> &'static str {
        match self {
            Self::Put(_) => PUT,
            Self::Get(_) => GET,
            Self::PushConfig(..) => PUSH_CONFIG,
            Self::ShowConfig(_) => SHOW_CONFIG,
            Self::Upgrade(..) => UPGRADE,
        }
    }

    pub fn path(&self) -> Option<&str> {
        match self {
            Self::Put(Put { path, .. }) | Self::Get(path) => Some(path),
            _ => None,
        }
    }

    /// What the box fetches.
    pub fn content(&self) -> Option<&Content> {
        match self {
            Self::Put(Put { content, .. })
            | Self::PushConfig(content, _)
            | Self::Upgrade(content, _) => Some(content),
            Self::Get(_) | Self::ShowConfig(_) => None,
        }
    }

    pub fn warrant(&self) -> Option<&Warrant> {
        match self {
            Self::PushConfig(_, warrant)
            | Self::ShowConfig(warrant)
            | Self::Upgrade(_, warrant) => Some(warrant),
            Self::Put(_) | Self::Get(_) => None,
        }
    }

    pub fn args(&self) -> Args {
        let mode = match self {
            Self::Put(put) => Some(format!("{:o}", put.mode)),
            _ => None,
        };
        let args = [
            (PATH, self.path().map(String::from)),
            (MODE, mode),
            (CONTENT, self.content().map(Content::to_string)),
            (WARRANT, self.warrant().map(Warrant::to_string)),
        ];
        Args(
            args.into_iter()
                .filter_map(|(key, value)| Some((key.into(), value?)))
                .collect(),
        )
    }
}

/// Parts an ordinary command's arguments into the action's own, and what that is to read.
pub fn split_stdin(args: &Args, takes_stdin: bool) -> Result<(Args, Option<Content>), String> {
    let mut own = args.clone();
    match own.0.remove(STDIN) {
        None => Ok((own, None)),
        Some(_) if takes_stdin => Ok((own, Some(parsed(args, STDIN)?))),
        Some(_) => Err("the action takes no input: it lacks `stdin = true`".into()),
    }
}

/// What the box of a command with these arguments may fetch.
pub fn content_for(args: &Args) -> Option<Content> {
    args.get(CONTENT).or(args.get(STDIN))?.parse().ok()
}

/// Whether a command needs the fleet service while it runs.
pub fn needs_spool(args: &Args) -> bool {
    args.keys().any(|key| key.starts_with('@'))
}
