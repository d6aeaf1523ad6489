//! What the built-in `info` action prints, as JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Args, Argument, CommandId, Name, builtin};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Info {
    pub version: String,
    pub journal: String,
    /// Host name, operating system, kernel and the like.
    pub system: BTreeMap<String, String>,
    pub actions: BTreeMap<Name, ActionInfo>,
    /// Only for the fleet service: the sender and id of each command whose final reply is still to come.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub open: Option<Vec<(Name, Option<CommandId>)>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ActionInfo {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    pub args: BTreeMap<String, Argument>,
    pub timeout_s: u64,
    /// The longest that a command for it may wait to start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_s: Option<u32>,
    pub repeatable: bool,
    pub parallel: bool,
    pub reboots: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stdin: bool,
}

impl Info {
    /// In `system`: what kind of agent it is, as `aarch64` or `aarch64 package`. An agent without it runs no errands.
    pub const BUILD: &str = "build";
}

impl ActionInfo {
    pub fn ttl(&self) -> Option<std::time::Duration> {
        self.ttl_s
            .map(|seconds| std::time::Duration::from_secs(seconds.into()))
    }
    pub fn needs_arguments(&self) -> bool {
        self.args
            .values()
            .any(|argument| argument.default().is_none())
    }
}

/// Each argument's value, with defaults filled in. The error is the reason for a refusal.
pub fn bind<'a>(
    declared: &'a BTreeMap<String, Argument>,
    given: &'a Args,
) -> Result<BTreeMap<&'a str, &'a str>, String> {
    if let Some(unknown) = given.keys().find(|name| !declared.contains_key(*name)) {
        return Err(format!(
            "the action has no argument {}; it has {}",
            roost_text::quoted(unknown),
            roost_text::listed(declared.keys())
        ));
    }
    let bind_one = |(name, argument): (&'a String, &'a Argument)| match given
        .get(name)
        .map(String::as_str)
        .or(argument.default())
    {
        None => Err(format!(
            "the argument `{name}` is missing: it takes {}",
            argument.takes()
        )),
        Some(value) if argument.allows(value) => Ok((name.as_str(), value)),
        Some(value) => Err(format!(
            "`{name}` cannot be {}: it takes {}",
            roost_text::quoted(value),
            argument.takes()
        )),
    };
    declared.iter().map(bind_one).collect()
}

/// Looks up an action that is not built in. The error is the reason for a refusal.
pub fn find_action<'a, T>(actions: &'a BTreeMap<Name, T>, name: &Name) -> Result<&'a T, String> {
    actions.get(name).ok_or_else(|| {
        let known = || actions.keys().map(|name| &**name).chain(builtin::ALL);
        match roost_text::closest(name, known()) {
            Some(meant) => format!("this box has no action `{name}`; did you mean `{meant}`?"),
            None => format!(
                "this box has no action `{name}`; it has {}",
                roost_text::clipped(&roost_text::listed(known()), 300)
            ),
        }
    })
}
