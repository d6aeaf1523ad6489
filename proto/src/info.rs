//! What the built-in `info` action prints, as JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{CommandId, Name};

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
    pub args: BTreeMap<String, ArgInfo>,
    pub timeout_s: u64,
    /// The deadline for starting, where the sender names none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_s: Option<u32>,
    pub repeatable: bool,
    pub parallel: bool,
    pub reboots: bool,
}

impl ActionInfo {
    pub fn needs_arguments(&self) -> bool {
        self.args.values().any(|arg| arg.default.is_none())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ArgInfo {
    /// The values that it takes, in words.
    pub takes: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default: Option<String>,
}
