//! From a token to a box that answers: joining, tokens, flashed cards, wrong clocks and life as a service.

mod clock;
mod flashing;
mod joining;
mod service;
mod tokens;

use std::{net::SocketAddr, process::Command};

use roost_client::Profile;
use roost_proto::Token;
use roost_rig::{Agent, Lab, Ran, run};

use crate::main_job::ACTIONS;

#[track_caller]
fn enroll(lab: &Lab, arguments: &str) -> Token {
    lab.ctl(&format!("--json enroll {arguments}")).ok().json()[0]["token"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap()
}

/// The same token with another address.
fn via(address: SocketAddr, token: &Token) -> Token {
    Token {
        addresses: vec![address.to_string()],
        ..token.clone()
    }
}

/// A box with no login.
fn blank(lab: &Lab, dir: &str) -> Agent {
    Agent::new(lab.path(dir), None, ACTIONS)
}

fn join_command(agent: &Agent, token: &Token) -> Command {
    let mut command = agent.command();
    command.args(["--join", &token.encode()]);
    command
}

/// A box that has joined and is up.
#[track_caller]
fn joined(lab: &Lab, dir: &str, token: &Token) -> Agent {
    let mut agent = blank(lab, dir);
    agent.spawn(join_command(&agent, token)).wait_for("up as");
    agent
}

/// A join that fails and leaves no login.
#[track_caller]
fn refused(lab: &Lab, dir: &str, token: &Token) -> Ran {
    let agent = blank(lab, dir);
    let ran = run(&mut join_command(&agent, token)).exits(1);
    assert!(!agent.dir.join("login.toml").exists());
    ran
}

fn saved_login(agent: &Agent) -> Profile {
    Profile::load(&agent.dir.join("login.toml")).unwrap()
}

fn boxes(lab: &Lab) -> Vec<String> {
    lab.ctl("--json agents")
        .ok()
        .json()
        .iter()
        .map(|agent| agent["name"].as_str().unwrap().into())
        .collect()
}

#[track_caller]
fn assert_answers(lab: &Lab, name: &str) {
    assert_eq!(
        lab.ctl(&format!("--json send {name} ping --wait 60s"))
            .ok()
            .json()[0]["stdout"],
        "pong\n"
    );
}
