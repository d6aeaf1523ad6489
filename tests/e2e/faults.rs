//! The promises under faults: kills, cut connections, slow links, bad clocks, power loss, failing disks and hostile input.

mod clocks;
mod dialling;
mod disks;
mod failing_disk;
mod fixtures;
mod hostile_input;
mod journal_steps;
mod links;
mod permissions;
mod power_loss;
mod restored;
mod saved_files;
mod stores;
mod storm;

use std::process::Command;

use roost_rig::{
    Agent, Lab, Process, Signal,
    mqtt::{Mqtt, PubAckReason, message, resume},
};

/// `once` and `again` append `n` to the file `effects`.
const ACTIONS: &str = r#"
heartbeat = "1s"

[actions.once]
run = ["/bin/sh", "-c", "echo {n} >> $DIR/effects; echo did-{n}"]
args.n = { type = "integer" }

[actions.again]
run = ["/bin/sh", "-c", "echo {n} >> $DIR/effects; echo did-{n}"]
args.n = { type = "integer" }
repeatable = true
"#;

/// The command, started by another program that takes it as its last arguments.
fn under(wrapper: &[&str], inner: &Command) -> Command {
    let mut command = Command::new(wrapper[0]);
    command
        .args(&wrapper[1..])
        .arg(inner.get_program())
        .args(inner.get_args());
    command.env_clear().envs(
        inner
            .get_envs()
            .filter_map(|(key, value)| Some((key, value?))),
    );
    command.current_dir(inner.get_current_dir().unwrap());
    command
}

/// The command with all its threads under strace, which writes to the file `trace` beside it.
/// The traced program itself is the child, so signals and exit codes are its own.
fn traced(options: &[&str], inner: &Command) -> Command {
    under(
        &[&["strace", "-D", "-f", "-qq", "-o", "trace"], options].concat(),
        inner,
    )
}

/// Stops the lab's broker, and starts it with this command.
fn replace_broker(lab: &mut Lab, mut command: Command) {
    lab.broker.end(Signal::TERM).ok();
    lab.broker = Process::spawn(&mut command);
    lab.broker.wait_for("listening:");
}

/// After a reboot, the broker believes its clock only once the machine has been up for a while.
fn let_the_machine_settle() {
    use roost_store::clock::{SETTLE_MS, uptime_ms};
    roost_rig::let_pass(
        (SETTLE_MS - uptime_ms())
            .max(0)
            .cast_unsigned()
            .div_ceil(1_000),
    );
}

#[track_caller]
fn status(lab: &Lab, id: &str) -> String {
    lab.ctl(&format!("--json job {id}")).json()[0]["status"]
        .as_str()
        .unwrap()
        .into()
}

/// A box with [`ACTIONS`] that has been up, and is away.
fn absent_box(lab: &Lab) -> Agent {
    let mut pi1 = lab.agent("pi1", ACTIONS);
    pi1.stop();
    lab.wait_until("pi1", "down");
    pi1
}

/// A session that is away and queues `home/#`, and a client that may publish there.
struct Mailbox {
    login: roost_client::Profile,
}

impl Mailbox {
    fn new(lab: &Lab) -> Self {
        let login = lab.login("house", "device");
        let mut reader = Mqtt::connect_with(&login, resume("mailbox"));
        reader.subscribe("home/#");
        reader.leave();
        Self { login }
    }

    #[track_caller]
    fn post(&self, text: &str) {
        let ack = Mqtt::connect(&self.login).publish(message("home/mail", text));
        assert_eq!(ack.reason, PubAckReason::Success, "{ack:?}");
    }

    /// Takes all that is queued.
    fn empty(&self) -> Vec<String> {
        self.post("end");
        let mut reader = Mqtt::connect_with(&self.login, resume("mailbox"));
        let texts =
            std::iter::repeat_with(|| String::from_utf8(reader.take().payload.into()).unwrap());
        let texts = texts.take_while(|text| text != "end").collect();
        reader.leave();
        texts
    }
}
