//! Whom the box takes for its owner, and what that one has signed so far. It is the file `owner.json`.

use std::{fs::File, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use roost_host::files;
use roost_proto::{Name, Owner, Token, errand::Errand, owner::OwnerKey};
use serde::{Deserialize, Serialize};

const FILE: &str = "owner.json";
const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Trust {
    format: u32,
    /// From the last managed token, with that token's own login.
    token: Option<(Name, Owner)>,
    accepted: Option<Accepted>,
}

/// All of it is void once the box has another key.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Accepted {
    key: OwnerKey,
    /// What the owner last called the box.
    name: Option<Name>,
    config_serial: u64,
    upgrade_serial: u64,
    config: Option<String>,
}

impl Default for Trust {
    fn default() -> Self {
        Self {
            format: FORMAT,
            token: None,
            accepted: None,
        }
    }
}

/// What the box's own files say of it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Identity<'a> {
    pub(crate) key: Option<&'a OwnerKey>,
    pub(crate) name: &'a Name,
}

/// Waits for sole use of the owner's directory, until the result is dropped.
pub(crate) fn lock(dir: &Path) -> Result<File> {
    files::create_dir(dir)?;
    let open = File::open(dir)?;
    open.lock()?;
    Ok(open)
}

/// Notes the owner that a token names, if it names one.
pub fn keep_owner_of(token: &Token, dir: &Path) -> Result<()> {
    let Some(owner) = &token.owner else {
        return Ok(());
    };
    let _lock = lock(dir)?;
    let mut trust = Trust::load(dir)?;
    if trust
        .token
        .as_ref()
        .is_some_and(|(login, _)| *login == token.login)
    {
        return Ok(());
    }
    trust.token = Some((token.login.clone(), owner.clone()));
    if let Some(accepted) = &mut trust.accepted {
        accepted.name = None;
    }
    trust.save(dir)
}

impl Trust {
    pub(crate) fn load(dir: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let path = dir.join(FILE);
        let load = || {
            if !path.try_exists()? {
                return Ok(Self::default());
            }
            let bytes = files::read(&path, files::MAX_TEXT_BYTES)?;
            let Header { format } = serde_json::from_slice(&bytes)?;
            ensure!(
                format <= FORMAT,
                "it has format {format}, from a newer Roost"
            );
            // Its error could quote the pushed config.
            serde_json::from_slice(&bytes).ok().context("it is damaged")
        };
        load().with_context(|| format!("cannot use {}", path.display()))
    }

    /// Under the package the directory is root's, and has the agent's group.
    pub(crate) fn save(&self, dir: &Path) -> Result<()> {
        files::write_for_group(&dir.join(FILE), serde_json::to_vec(self)?)
    }

    /// The one in the box's own config comes first.
    fn key<'a>(&'a self, configured: Option<&'a OwnerKey>) -> Option<&'a OwnerKey> {
        configured.or(self.token.as_ref().map(|(_, owner)| &owner.key))
    }

    fn accepted(&self, configured: Option<&OwnerKey>) -> Option<&Accepted> {
        self.accepted
            .as_ref()
            .filter(|it| Some(&it.key) == self.key(configured))
    }

    pub(crate) fn config_for(&self, configured: Option<&OwnerKey>) -> Option<&str> {
        self.accepted(configured)?.config.as_deref()
    }

    /// Judges an errand's warrant, and notes its serial, which counts once this is saved.
    /// `is_resumed`: this very job may have done so before.
    pub(crate) fn accept(
        &mut self,
        errand: &Errand,
        identity: Identity<'_>,
        is_resumed: bool,
    ) -> Result<()> {
        let warrant = errand.warrant().context("it has no warrant")?;
        let key = self.key(identity.key).ok_or(anyhow!(
            "this box has no owner: put the line that `ctl key show` prints in its config, or enrol it with --managed"
        ))?;
        ensure!(
            key.has_signed(errand),
            "it is not signed by this box's owner, whose key is {key}"
        );
        let mut accepted = self.accepted(identity.key).cloned().unwrap_or(Accepted {
            key: key.clone(),
            name: None,
            config_serial: 0,
            upgrade_serial: 0,
            config: None,
        });
        let from_token = self
            .token
            .as_ref()
            .and_then(|(_, owner)| owner.name.as_ref());
        let name = accepted
            .name
            .as_ref()
            .or(from_token)
            .unwrap_or(identity.name);
        let terms = &warrant.terms;
        if terms.to != *name && terms.was.as_ref() != Some(name) {
            bail!(
                "it is signed for `{}`, and this box knows itself as `{name}`; if you have renamed it, say so with --was {name}",
                terms.to
            );
        }
        let last = match errand {
            Errand::Upgrade(..) => &mut accepted.upgrade_serial,
            // So a warrant to show a config shows no later one.
            _ => &mut accepted.config_serial,
        };
        ensure!(
            terms.serial > *last || (terms.serial == *last && is_resumed),
            "it is not newer than the last that this box has taken, which was signed at {:.0}",
            roost_text::time::from_ms((*last).try_into().unwrap_or(i64::MAX))
        );
        *last = terms.serial;
        accepted.name = Some(terms.to.clone());
        self.accepted = Some(accepted);
        Ok(())
    }

    /// After [`Trust::accept`].
    pub(crate) fn set_config(&mut self, text: String) {
        if let Some(accepted) = &mut self.accepted {
            accepted.config = Some(text);
        }
    }
}

#[cfg(test)]
mod tests {
    use roost_proto::{
        Content,
        owner::{SigningKey, Terms},
    };

    use super::*;

    fn push(key: &SigningKey, to: &'static str, was: Option<&'static str>, serial: u64) -> Errand {
        let content = Content {
            hash: [0; 32],
            bytes: 0,
        };
        let terms = Terms {
            to: Name::known(to),
            was: was.map(Name::known),
            serial,
        };
        key.sign(terms, |warrant| Errand::PushConfig(content, warrant))
    }

    #[test]
    fn the_first_formats_of_a_managed_token_a_warrant_and_this_file_are_still_read() {
        let dir = Path::new(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../tests/fixtures/managed-format-1"
        ));
        let read = |name| std::fs::read_to_string(dir.join(name)).unwrap();
        let mut trust = Trust::load(dir).unwrap();
        assert_eq!(
            trust.config_for(None),
            Some("actions.say.run = ['echo', 'pushed']\n")
        );
        let token: Token = read("token-format-2.txt").parse().unwrap();
        assert_eq!(trust.token, Some((token.login, token.owner.unwrap())));
        let args = serde_json::from_str(&read("config-push.json")).unwrap();
        let push = Errand::of(&Name::known("config-push"), &args)
            .unwrap()
            .unwrap();
        let identity = Identity {
            key: None,
            name: &Name::known("other"),
        };
        assert!(trust.accept(&push, identity, false).is_err());
        trust.accept(&push, identity, true).unwrap();
        let job =
            serde_json::from_str::<serde_json::Value>(&read("upgrade.json")).unwrap()["job"].take();
        let verdict = crate::upgrade::Attempt::load(dir)
            .unwrap()
            .verdict_on(job.as_str().unwrap());
        assert!(
            verdict
                .unwrap()
                .unwrap_err()
                .to_string()
                .contains("does not start")
        );
    }

    #[test]
    fn a_box_follows_only_its_owners_renames_and_serials_and_a_new_key_voids_all() {
        let [key, next_key] =
            [(); 2].map(|()| SigningKey::generate().parse::<SigningKey>().unwrap());
        let (public, next_public, name) = (key.public(), next_key.public(), Name::known("pi1"));
        let identity = Identity {
            key: Some(&public),
            name: &name,
        };
        let mut trust = Trust::default();
        let script = [
            (push(&key, "pi1", None, 5), false, true),
            (push(&key, "pi1", None, 5), false, false),
            (push(&key, "pi1", None, 5), true, true),
            (push(&key, "pi1", None, 4), true, false),
            (push(&next_key, "pi1", None, 9), false, false),
            (push(&key, "nas", None, 6), false, false),
            (push(&key, "nas", Some("pi1"), 6), false, true),
            (push(&key, "pi1", None, 7), false, false),
            (push(&key, "nas", None, u64::MAX), false, true),
            (push(&key, "nas", None, 8), false, false),
        ];
        for (index, (errand, is_resumed, is_taken)) in script.into_iter().enumerate() {
            assert_eq!(
                trust.accept(&errand, identity, is_resumed).is_ok(),
                is_taken,
                "{index}"
            );
        }
        trust.set_config("a thief's".into());
        assert!(trust.config_for(Some(&public)).is_some());
        assert_eq!(
            [Some(&next_public), None].map(|key| trust.config_for(key)),
            [None; 2]
        );
        let identity = Identity {
            key: Some(&next_public),
            ..identity
        };
        trust
            .accept(&push(&next_key, "pi1", None, 1), identity, false)
            .unwrap();
    }
}
