//! `ctl`: Roost's command line. `cli` says what it takes, and `commands/` does each of those.
//! A `delivery` takes a `shipment` to its boxes, batch by batch. `follow/` waits for the outcomes, and `output/` shows things.

mod cli;
mod commands;
mod delivery;
mod exit;
mod follow;
mod outcome;
mod output;
mod session;
mod shipment;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use roost_host::report;
use roost_program::service;

use crate::{
    cli::{Cli, Task},
    commands::{
        acl, actions, boxes, clients, courier, jobs, owner, run, send, sensors, tokens, users,
        watch,
    },
    exit::Exit,
    output::terminal,
    session::Session,
};

fn main() -> ExitCode {
    let exit = service::block_on(run(Cli::parse())).unwrap_or_else(|error| {
        terminal::note(report::render(&error).trim_end());
        Exit::of_error(&error)
    });
    ExitCode::from(exit as u8)
}

async fn run(
    Cli {
        profile,
        json,
        task,
    }: Cli,
) -> Result<Exit> {
    let session = Session { profile, json };
    let done = |outcome: Result<()>| outcome.map(|()| Exit::Ok);
    match task {
        Task::Send(send) => send::send(&session, send).await,
        Task::Put(put) => send::put(&session, put).await,
        Task::Get(get) => send::get(&session, get).await,
        Task::Key(task) => done(owner::key(&session, task)),
        Task::Config(task) => owner::config(&session, task).await,
        Task::Upgrade(upgrade) => owner::upgrade(&session, upgrade).await,
        Task::Agents { target } => done(boxes::agents(&session, target).await),
        Task::Sensors { target } => done(sensors::list(&session, target).await),
        Task::Watch => done(watch::watch(&session).await),
        Task::Actions { target } => done(actions::list(&session, target).await),
        Task::Rename { old, new } => done(boxes::rename(&session, old, new).await),
        Task::Tag(task) => done(boxes::tag(&session, task).await),
        Task::Jobs(filter) => done(jobs::list(&session, filter).await),
        Task::Job { id, agent, wait } => jobs::show(&session, id, agent, wait).await,
        Task::Cancel { id, agent } => jobs::cancel(&session, id, agent).await,
        Task::Run(run) => run::run(&session, run).await,
        Task::Courier(task) => courier::run(&session, task).await,
        Task::User(task) => done(users::run(&session, task).await),
        Task::Clients { login } => done(clients::clients(&session, login).await),
        Task::Enroll(enroll) => done(tokens::enroll(&session, enroll).await),
        Task::Token(task) => done(tokens::token(&session, task).await),
        Task::Join { token } => done(tokens::join(&session, &token).await),
        Task::Acl(task) => acl::run(&session, task).await,
        Task::Completions { shell } => done(shell.print(Cli::command())),
    }
}
