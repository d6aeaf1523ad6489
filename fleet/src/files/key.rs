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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_names_of_format_1_stay_as_they_are() {
        let content = "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03-6";
        let account = Account::of(
            &Name::known("ana"),
            &Directory::new(roost_acl::Rules::shipped(), Default::default()),
        );
        let id = "7".parse().unwrap();
        let sent = Key::for_boxes(account.clone(), content.parse().unwrap());
        let fetched = Key::from_box(account, &Name::known("pi1"), &id, sent.content);
        for (key, is_whole, file) in [
            (sent, true, content.into()),
            (
                fetched,
                false,
                format!("11babcef11256593c3836d85_{content}.part"),
            ),
        ] {
            assert_eq!(
                key.path(is_whole),
                PathBuf::from(format!("ana.b0b2988b/{file}"))
            );
            assert_eq!(Key::of_path("ana.b0b2988b", &file), Some((key, is_whole)));
        }
    }
}
