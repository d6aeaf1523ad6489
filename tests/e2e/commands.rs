//! Commands from `ctl` to the box and back: actions, the journal, the history, plans and the courier.

mod actions;
mod connection;
mod courier;
mod deadlines;
mod edits;
mod files;
mod final_status;
mod history;
mod journal;
mod output;
mod owner;
mod plans;
mod protocol;
mod runners;
mod send;
mod stories;
mod streaming;
mod upgrades;

use std::fs;

use roost_client::Profile;
use roost_rig::{
    Agent, Lab, Proxy, eventually,
    mqtt::{Mqtt, Publish, PublishProperties, message},
};
use serde_json::Value;

/// `note` and `hold` append their argument to the file `effects`. `hold` then runs until [`release`], and `note` fails
/// on a box that has a file `broken-<argument>`.
const ACTIONS: &str = r#"
[actions.note]
run = ["sh", "-c", "test ! -e broken-{n} && echo {n} | tee -a effects"]
args.n = {}
dir = "$DIR"

[actions.hold]
run = ["sh", "$DIR/../hold.sh", "{n}"]
args.n = {}
dir = "$DIR"
"#;

/// It also ends when the lab's directory is gone, so that a failed test leaves nothing running.
const HOLD: &str = r#"
echo "holding $1"
echo $$ > "pid-$1"
echo "$1" >> effects
while [ ! -e "release-$1" ] && [ -e agent.toml ]; do sleep 0.05; done
echo "released $1"
"#;

/// A running box with [`ACTIONS`], after `more` of its config.
fn box_with(lab: &Lab, name: &str, more: &str) -> Agent {
    lab.write("hold.sh", HOLD);
    lab.agent(name, &format!("{more}\n{ACTIONS}"))
}

/// The config of one more action like `hold`.
fn hold_as(name: &str, keys: &str) -> String {
    format!(
        "[actions.{name}]\nrun = ['sh', '../hold.sh', '{{n}}']\nargs.n = {{}}\ndir = '$DIR'\n{keys}\n"
    )
}

/// A running box whose connection passes through a proxy.
fn box_behind_proxy(lab: &Lab, name: &str, more: &str) -> (Agent, Proxy) {
    let mut agent = box_with(lab, name, more);
    let proxy = Proxy::to(lab.plain);
    agent.stop();
    agent.login = agent.login.as_ref().map(|login| proxy.reroute(login));
    agent.start();
    (agent, proxy)
}

#[track_caller]
fn take_away(lab: &Lab, agent: &mut Agent) {
    agent.stop();
    lab.wait_until(agent.dir.file_name().unwrap().to_str().unwrap(), "down");
}

fn effects(agent: &Agent) -> String {
    agent.lines("effects").join(" ")
}

#[track_caller]
fn wait_for_effects(agent: &Agent, expected: &str) {
    eventually(&format!("the effects are {expected:?}"), || {
        (effects(agent) == expected).then_some(())
    });
}

fn release(agent: &Agent, n: &str) {
    fs::write(agent.dir.join(format!("release-{n}")), "").unwrap();
}

/// Waits until the process whose id is in one of the box's files has ended.
#[track_caller]
fn wait_for_death(agent: &Agent, file: &str) {
    let stat = format!("/proc/{}/stat", agent.lines(file)[0]);
    eventually("it has ended", || {
        fs::read_to_string(&stat)
            .map_or(true, |it| it.contains(") Z"))
            .then_some(())
    });
}

/// The history's only job with this id.
#[track_caller]
fn job(lab: &Lab, id: &str) -> Value {
    let [job] = lab
        .ctl(&format!("--json job {id}"))
        .json()
        .try_into()
        .unwrap();
    job
}

#[track_caller]
fn wait_for_status(lab: &Lab, id: &str, status: &str) {
    eventually(&format!("{id} is {status}"), || {
        // Its `ctl` may not have sent it yet.
        let jobs = lab.ctl(&format!("--json job {id}")).json();
        jobs.first().filter(|job| job["status"] == status).map(drop)
    });
}

/// One field of each line that `ctl --json` has printed.
fn column(lines: &[Value], key: &str) -> String {
    lines
        .iter()
        .map(|line| line[key].as_str().unwrap())
        .collect::<Vec<_>>()
        .join(" ")
}

/// Writes so many random bytes to a file of the lab.
fn write_random(lab: &Lab, file: &str, bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fastrand::Rng::with_seed(bytes as u64).fill(&mut data);
    lab.write(file, &data);
    data
}

/// Makes the lab's `ctl` a key, and gives the line with which a box trusts it.
fn own(lab: &Lab) -> String {
    lab.ctl("key new").ok().stdout
}

fn has(piece: &[u8], needle: &str) -> bool {
    piece
        .windows(needle.len())
        .any(|window| window == needle.as_bytes())
}

/// A sender that is not `ctl`, and so knows nothing of the history.
struct Sender {
    commands: Mqtt,
    replies: Mqtt,
    name: String,
}

impl Sender {
    fn new(login: &Profile) -> Self {
        let mut replies = Mqtt::connect(login);
        replies.subscribe(&format!("roost/reply/{}/pi1/#", login.name));
        Self {
            commands: Mqtt::connect(login),
            replies,
            name: login.name.to_string(),
        }
    }

    fn command(&self, action: &str, payload: &str, properties: PublishProperties) -> Publish {
        Publish {
            properties: Some(properties),
            ..message(&format!("roost/cmd/pi1/{action}/{}", self.name), payload)
        }
    }

    fn send(&mut self, action: &str, payload: &str) {
        self.commands
            .publish(self.command(action, payload, PublishProperties::default()));
    }

    #[track_caller]
    fn reply(&mut self) -> Value {
        serde_json::from_slice(&self.replies.take().payload).unwrap()
    }

    #[track_caller]
    fn ask(&mut self, action: &str, payload: &str) -> Value {
        self.send(action, payload);
        self.reply()
    }
}
