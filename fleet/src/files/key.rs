//! What names a file in the spool.

use std::path::PathBuf;

use roost_acl::Directory;
use roost_proto::{CommandId, Content, Digest, Name};

const PARTIAL: &str = ".part";

/// Whose share a file counts against. No other login can reach it, not even a later one of that name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Account(String);

impl Account {
    pub(crate) fn of(login: &Name, directory: &Directory) -> Self {
        let incarnation = directory
            .login(login)
            .and_then(|it| it.incarnation.as_deref());
        Self(format!("{login}.{:.8}", Digest::of(&incarnation).0))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    pub(super) account: Account,
    /// For a file that a box sends: its job. Otherwise there is one copy for all of the login's jobs.
    pub(super) get: Option<String>,
    pub(super) content: Content,
}

impl Key {
    pub(crate) fn for_boxes(account: Account, content: Content) -> Self {
        Self {
            account,
            get: None,
            content,
        }
    }

    pub(crate) fn from_box(
        account: Account,
        agent: &Name,
        id: &CommandId,
        content: Content,
    ) -> Self {
        Self {
            account,
            get: Some(name_of_get(agent, id)),
            content,
        }
    }

    /// `<login>.<incarnation>/[<job>_]<content>[.part]`.
    pub(super) fn path(&self, is_whole: bool) -> PathBuf {
        let job = self
            .get
            .as_ref()
            .map(|job| format!("{job}_"))
            .unwrap_or_default();
        let suffix = if is_whole { "" } else { PARTIAL };
        format!("{}/{job}{}{suffix}", self.account.0, self.content).into()
    }

    /// With whether the file is whole.
    pub(super) fn of_path(dir: &str, file: &str) -> Option<(Self, bool)> {
        let partial = file.strip_suffix(PARTIAL);
        let name = partial.unwrap_or(file);
        let (get, content) = name
            .split_once('_')
            .map_or((None, name), |(job, content)| (Some(job.into()), content));
        let key = Self {
            account: Account(dir.into()),
            get,
            content: content.parse().ok()?,
        };
        Some((key, partial.is_none()))
    }
}

pub(super) fn name_of_get(agent: &Name, id: &CommandId) -> String {
    Digest::of(&(agent, id)).0
}
