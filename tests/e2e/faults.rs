//! The promises under faults: kills, cut connections, power loss, failing disks and hostile input.

mod dialling;
mod disks;
mod fixtures;
mod hostile_input;
mod journal_steps;
mod power_loss;
mod saved_files;
mod stores;
mod storm;

use std::process::Command;

use roost_rig::{
    Lab, Process, Signal,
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
    command.args(&wrapper[1..]).arg(inner.get_program()).args(inner.get_args());
    command.env_clear().envs(inner.get_envs().filter_map(|(key, value)| Some((key, value?))));
    command.current_dir(inner.get_current_dir().unwrap());
    command
}

/// The command with all its threads under strace, which writes to the file `trace` beside it.
/// The traced program itself is the child, so signals and exit codes are its own.
fn traced(options: &[&str], inner: &Command) -> Command {
    under(&[&["strace", "-D", "-f", "-qq", "-o", "trace"], options].concat(), inner)
}

/// Stops the lab's broker, and starts it with this command.
fn replace_broker(lab: &mut Lab, mut command: Command) {
    lab.broker.end(Signal::TERM).ok();
    lab.broker = Process::spawn(&mut command);
    lab.broker.wait_for("listening:");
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
        let texts = std::iter::repeat_with(|| String::from_utf8(reader.take().payload.into()).unwrap());
        let texts = texts.take_while(|text| text != "end").collect();
        reader.leave();
        texts
    }
}
