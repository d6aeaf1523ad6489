//! A real broker and three real agents on loopback, put through a bad day. It stays up afterwards, until Ctrl-C.
//!
//!     cargo run --release --example homelab

use anyhow::Result;
use roost_rig::{Lab, Ran, Signal, binary};
use tokio::signal::unix::{SignalKind, signal};

const ACTIONS: &str = r#"
heartbeat = "2s"

[actions.kernel]
description = "Which kernel runs here"
run = ["uname", "-sr"]
repeatable = true

[actions.water]
description = "Water a bed, and count how often that has happened"
run = ["sh", "-c", 'echo "$1" >> watered; echo "watered the $1: $(grep -c "$1" watered) time(s) so far"', "sh", "{bed}"]
args.bed = { one_of = ["tomatoes", "herbs"] }
dir = "$DIR"
"#;

fn heading(text: &str) {
    println!("\n# {text}");
}

fn show(line: &str, ran: Ran, expected_exit: i32) {
    println!(
        "$ ctl {line}\n{}{}[exit {}]",
        ran.stdout,
        ran.stderr,
        ran.code.unwrap_or(-1)
    );
    ran.exits(expected_exit);
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    heading("Building the binaries if need be, then starting a broker and three boxes");
    let mut lab = Lab::start();
    let ctl = |lab: &Lab, line: &str, exit| show(line, lab.ctl(line), exit);
    let [_attic, mut garden, _nas] =
        ["attic", "garden", "nas"].map(|name| lab.agent(name, ACTIONS));
    ctl(&lab, "send '*' kernel", 0);

    heading("The box `garden` loses power. A command for it is stored");
    garden.kill();
    lab.wait_until("garden", "down");
    ctl(&lab, "send garden water bed=tomatoes --id evening", 4);

    heading("The broker is killed too, and starts again. The command is still there");
    lab.restart_broker(Signal::KILL);
    ["attic", "nas"]
        .into_iter()
        .for_each(|name| lab.wait_until(name, "up"));
    ctl(&lab, "agents", 0);

    heading("`garden` comes back, and catches up");
    garden.start();
    ctl(&lab, "job evening --wait", 0);

    heading("A retry under the same id gets the same answer, and waters nothing");
    ctl(&lab, "send garden water bed=tomatoes --id evening", 0);

    heading("A dashboard's login may not send commands, and is told so");
    let line = "send garden water bed=herbs";
    show(line, lab.ctl_as(&lab.login("wall", "dashboard"), line), 3);

    heading("It keeps running until Ctrl-C. In another terminal, try");
    println!(
        "alias ctl='{} --profile {}'",
        binary("ctl").display(),
        lab.path("broker/admin.toml").display()
    );
    println!(
        "ctl agents\nctl actions garden\nctl send attic,nas water bed=herbs\nctl jobs\nctl acl denials\nctl watch"
    );
    println!(
        "\nThe status page is at http://{}/, for `admin` with the password {}",
        lab.web,
        lab.admin().password.0
    );
    tokio::select! {
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}
