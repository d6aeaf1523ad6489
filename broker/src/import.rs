//! `roost-broker import-mosquitto`.
//!
//! `conf`, `passwords`, `acl` and `fetch` read Mosquitto. `logins`, `roles`, `settings` and `retained` decide what that
//! comes to here, without I/O. `undo` takes back the files if the writing fails.

mod acl;
mod conf;
mod fetch;
mod logins;
mod passwords;
mod report;
mod retained;
mod roles;
mod settings;
mod source;
mod undo;

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, ensure};
use rmqtt_codec::types::Publish;
use roost_acl::{Rules, SHIPPED};
use roost_client::Url;
use roost_host::files;

pub use self::report::Report;
use self::{
    acl::Acl,
    conf::{Conf, Security},
    logins::{Found, Known},
    roles::RoleBook,
    undo::Undo,
};
use crate::{
    config::Config,
    data_dir,
    mqtt::{self, Import, Imported, ImportedLogin},
};

#[derive(Debug)]
pub struct MosquittoImport {
    pub mosquitto_conf: PathBuf,
    pub retained_from: Option<Url>,
    pub is_dry_run: bool,
    pub config: Config,
    /// Where the settings go.
    pub config_file: PathBuf,
}

/// All that has been read of Mosquitto.
struct Mosquitto {
    conf: Conf,
    logins: Vec<Found>,
    acls: BTreeMap<PathBuf, Acl>,
    retained: Vec<Publish>,
}

/// All that is to be written.
struct Plan {
    rules: String,
    settings: String,
    logins: Vec<ImportedLogin>,
    retained: Vec<Publish>,
}

impl MosquittoImport {
    /// No broker may be using the data directory, unless it is a dry run. If it fails, nothing has changed.
    pub async fn run(&self) -> Result<Report> {
        let mut report = Report::new(self.is_dry_run);
        let mosquitto = self.read(&mut report).await?;
        if self.is_dry_run {
            self.plan(mosquitto, &mut report)?;
            return Ok(report);
        }
        let undo = Undo::begin(
            &self.config.data,
            [self.config.rules_path(), self.config_file.clone()],
        )?;
        self.write(self.plan(mosquitto, &mut report)?)?;
        undo.keep_changes()?;
        Ok(report)
    }

    async fn read(&self, report: &mut Report) -> Result<Mosquitto> {
        let conf = Conf::read(&self.mosquitto_conf, report)?;
        let mut logins = Vec::new();
        let mut acls = BTreeMap::new();
        for security in conf.securities() {
            if let Some(file) = &security.password_file {
                let entries = passwords::read(file, report)?.into_iter();
                logins.extend(entries.map(|entry| Found {
                    entry,
                    security: security.clone(),
                }));
            }
            if let Some(file) = security
                .acl_file
                .as_ref()
                .filter(|file| !acls.contains_key(*file))
            {
                acls.insert(
                    file.clone(),
                    Acl::read(file, conf.client_id_is_name(), report)?,
                );
            }
        }
        let retained = match &self.retained_from {
            Some(url) => fetch::retained(url, report)
                .await
                .context("cannot copy the retained messages")?,
            None => {
                report.warn("retained messages: add --retained-from mqtt://NAME:PASSWORD@localhost while Mosquitto runs");
                Vec::new()
            }
        };
        Ok(Mosquitto {
            conf,
            logins,
            acls,
            retained,
        })
    }

    fn plan(
        &self,
        Mosquitto {
            conf,
            logins,
            acls,
            retained,
        }: Mosquitto,
        report: &mut Report,
    ) -> Result<Plan> {
        let data = &self.config.data;
        let own_rules =
            data_dir::read_rules(&self.config)?.filter(|text| !roost_acl::is_outdated_copy(text));
        let in_rules = || format!("cannot add roles to {}", self.config.rules_path().display());
        let mut roles = RoleBook::open(own_rules.as_deref().unwrap_or(SHIPPED), &acls)
            .with_context(in_rules)?;
        let imported = Imported::read(data)?;
        let known = Known {
            logins: mqtt::stored_logins(data)?,
            imported: &imported.hashes,
        };
        let logins = logins::plan(logins, &known, &mut roles, report);

        let anonymous = conf.anonymous(report);
        let role = anonymous
            .as_ref()
            .map(|(security, _): &(Security, _)| roles.provide(None, security, report));
        let rules = roles.finish(&self.config.rules_path(), report);
        let settings = self
            .config_file
            .try_exists()?
            .then(|| files::read_text(&self.config_file))
            .transpose()?;
        let settings = settings::plan(
            settings.as_deref().unwrap_or_default(),
            &self.config_file,
            &conf,
            anonymous.zip(role),
            report,
        )?;
        ensure!(
            rules.len() as u64 <= files::MAX_TEXT_BYTES,
            "{}: it would outgrow its limit of {} bytes",
            in_rules(),
            files::MAX_TEXT_BYTES
        );
        let parsed: Rules = rules.parse().with_context(in_rules)?;
        let config: Config = roost_host::settings::parse(&settings)?;
        config.check_settings()?;
        config.check_anonymous(&parsed)?;

        let kept = mqtt::retained_topics(data)?;
        let retained = retained::select(retained, &imported, &kept, &self.config.limits, report)?;
        Ok(Plan {
            rules,
            settings,
            logins,
            retained,
        })
    }

    fn write(
        &self,
        Plan {
            rules,
            settings,
            logins,
            retained,
        }: Plan,
    ) -> Result<()> {
        // An earlier release's rules are kept beside the new ones, as at a start.
        data_dir::load_rules(&self.config)?;
        for (path, text) in [
            (&self.config.rules_path(), rules),
            (&self.config_file, settings),
        ] {
            if files::read_text(path).unwrap_or_default() != text {
                files::rewrite(path, text)?;
            }
        }

        Import {
            logins: &logins,
            retained: &retained,
        }
        .write(&self.config.data)
    }
}
