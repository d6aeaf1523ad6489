//! `ctl send`, `ctl put` and `ctl get`.

use anyhow::{Context, Result, ensure};
use roost_host::report::Hinted;
use roost_proto::Args;
use roost_text::quoted;

use crate::{
    cli::{Batches, Get, Put, Send},
    delivery::{self, Delivery},
    exit::Exit,
    output::terminal::{self, shell_word},
    session::Session,
    shipment::Shipment,
};

fn parse_args(typed: &[String]) -> Result<Args> {
    let mut args = Args::default();
    for pair in typed {
        let (key, value) = pair
            .split_once('=')
            .with_context(|| format!("{} is not KEY=VALUE", quoted(pair)))
            .hint("`ctl actions BOX` lists the keys")?;
        ensure!(
            args.0.insert(key.into(), value.into()).is_none(),
            "the argument {} is given twice",
            quoted(key)
        );
    }
    Ok(args)
}

pub(crate) async fn send(session: &Session, send: Send) -> Result<Exit> {
    let mut delivery = Delivery::new(&send.target, send.job, send.batches)?;
    delivery.follows = send.follow;
    let args = parse_args(&send.args)?;
    delivery::check(&args, None)?;
    let mut shipment = Shipment::command(send.action, args)?;
    if send.stdin {
        shipment.read_stdin(&session.profile()?.password, &delivery.id)?;
    }
    delivery.deliver(session, shipment).await
}

pub(crate) async fn put(session: &Session, put: Put) -> Result<Exit> {
    let delivery = Delivery::new(&put.target, put.job, put.batches)?;
    delivery
        .deliver(session, Shipment::put(&put.local, &put.remote)?)
        .await
}

pub(crate) async fn get(
    session: &Session,
    Get {
        agent,
        remote,
        local,
        job,
    }: Get,
) -> Result<Exit> {
    ensure!(
        !session.json || local != *"-",
        "the file and --json cannot both have the standard output"
    );
    let is_detached = job.detach;
    let delivery = Delivery::new(&agent, job, Batches::default())?;
    let exit = delivery
        .deliver(session, Shipment::get(&remote, &local)?)
        .await?;
    if exit == Exit::NoResultYet || (is_detached && exit == Exit::Ok) {
        let [remote, local, id] =
            [&*remote, &*local.to_string_lossy(), &*delivery.id].map(shell_word);
        terminal::note(format!(
            "collect the file with `ctl get {agent} {remote} {local} --id {id}`"
        ));
    }
    Ok(exit)
}
