//! Signing warrants with the owner's key.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use roost_host::{files, report::Hinted};
use roost_proto::{
    Args, Name,
    errand::Errand,
    owner::{OwnerKey, SigningKey, Terms, Warrant},
    verbs::Job,
};

pub(crate) fn key_file() -> PathBuf {
    files::user_config_dir("roost").join("owner.key")
}

pub(crate) struct Signer {
    key: SigningKey,
    was: Option<Name>,
}

impl Signer {
    pub(crate) fn load(was: Option<Name>) -> Result<Self> {
        let file = key_file();
        if !file.exists() {
            let error =
                anyhow!("there is no {}", file.display()).context("this needs the owner's key");
            return Err(error.hint(
                "`ctl key new` makes one; if the boxes have an owner already, copy that key here",
            ));
        }
        let key = files::read_text(&file)?
            .parse()
            .with_context(|| format!("cannot use {}", file.display()))?;
        Ok(Self { key, was })
    }

    pub(crate) fn public(&self) -> OwnerKey {
        self.key.public()
    }

    /// The arguments of the errand that `make` builds. If the `earlier` job under its id is that errand, they are its own,
    /// so that a retry is the same command.
    pub(super) fn sign(
        &self,
        make: impl Fn(Warrant) -> Errand,
        to: &Name,
        earlier: Option<&Job>,
    ) -> Args {
        let is_same = |job: &&Job| {
            let errand = job
                .reply
                .action
                .as_ref()
                .and_then(|action| Errand::of(action, &job.args)?.ok());
            errand.is_some_and(|errand| {
                errand
                    .warrant()
                    .is_some_and(|it| make(it.clone()) == errand)
            })
        };
        if let Some(job) = earlier.filter(is_same) {
            return job.args.clone();
        }
        let terms = Terms {
            to: to.clone(),
            was: self.was.clone(),
            serial: next_serial(),
        };
        self.key.sign(terms, make).args()
    }
}

/// The time, unless the clock has gone back since the last one.
fn next_serial() -> u64 {
    let file = key_file().with_extension("serial");
    let last = std::fs::read_to_string(&file)
        .ok()
        .and_then(|text| text.trim().parse::<u64>().ok());
    let now = jiff::Timestamp::now()
        .as_millisecond()
        .try_into()
        .unwrap_or(0);
    let serial = last.map_or(1, |last| last.saturating_add(1)).max(now);
    // A key on a read-only medium goes by the clock alone.
    _ = files::write(&file, format!("{serial}\n"));
    serial
}
