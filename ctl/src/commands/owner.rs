//! `ctl key`, `ctl config` and `ctl upgrade`.

use anyhow::{Result, anyhow, ensure};
use roost_host::{files, report::Hinted};
use roost_proto::{Name, owner::SigningKey};
use serde_json::json;

use crate::{
    cli::{Batches, ConfigTask, KeyTask, Upgrade},
    delivery::Delivery,
    exit::Exit,
    output::terminal,
    session::Session,
    shipment::{Shipment, Signer, key_file},
};

pub(crate) fn key(session: &Session, task: KeyTask) -> Result<()> {
    let file = key_file();
    if let KeyTask::New = task {
        if file.try_exists()? {
            let error = anyhow!("there is a key already: {}", file.display());
            return Err(error.hint(
                "`ctl key show` prints its public half; docs/managing.md says how to replace it",
            ));
        }
        files::create_dir(&files::user_config_dir("roost"))?;
        files::write(&file, SigningKey::generate() + "\n")?;
        terminal::note(format!(
            "The key is in {}. Back it up, and keep it off the broker's machine.\n\
             Put this line at the top of each box's agent.toml, or enrol boxes with --managed.",
            file.display()
        ));
    }
    let public = Signer::load(None)?.public();
    session.confirm(
        json!({ "public": public, "file": file }),
        format!("owner_key = \"{public}\""),
    );
    Ok(())
}

fn signer(was: Option<Name>, delivery: &Delivery) -> Result<Signer> {
    ensure!(
        was.is_none() || delivery.only().is_some(),
        "--was needs a target that is one box's name"
    );
    Signer::load(was)
}

pub(crate) async fn config(session: &Session, task: ConfigTask) -> Result<Exit> {
    match task {
        ConfigTask::Push {
            target,
            file,
            was,
            job,
            batches,
        } => {
            let delivery = Delivery::new(&target, job, batches)?;
            delivery
                .deliver(
                    session,
                    Shipment::push_config(&file, signer(was, &delivery)?)?,
                )
                .await
        }
        ConfigTask::Show { agent, was, job } => {
            let delivery = Delivery::new(&agent, job, Batches::default())?;
            delivery
                .deliver(session, Shipment::show_config(signer(was, &delivery)?))
                .await
        }
    }
}

pub(crate) async fn upgrade(session: &Session, upgrade: Upgrade) -> Result<Exit> {
    let delivery = Delivery::new(&upgrade.target, upgrade.job, upgrade.batches)?;
    let shipment = Shipment::upgrade(upgrade.from.as_deref(), signer(upgrade.was, &delivery)?)?;
    delivery.deliver(session, shipment).await
}
