//! No login can starve another. These tests take the whole machine, so they are a program of their own, and take turns.

mod floods;
mod history;
mod loud;
mod own_share;

use std::sync::{Mutex, MutexGuard, PoisonError};

use roost_client::Profile;
use roost_rig::{
    Agent, Lab, Setup,
    flood::{BOX, Flood, Kind, Running},
    mqtt::{Mqtt, PubAckReason, Publish, QoS, hello, message, resume},
};

/// As on a machine of 256 MB.
const MEMORY_BYTES: u64 = 128_000_000;

/// A small broker with one box, and with logins that do nothing wrong.
struct House {
    lab: Lab,
    pi1: Agent,
    ana: Profile,
    garden: Profile,
    _turn: MutexGuard<'static, ()>,
}

impl House {
    /// `config` goes on in the table `[limits]`.
    fn with(config: &str) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let lab = Lab::with(Setup {
            roles: "",
            config: &format!("[limits]\nmemory_bytes = {MEMORY_BYTES}\n{config}"),
        });
        let house = Self {
            pi1: lab.agent(BOX, "[actions.hello]\nrun = ['echo', 'hi']"),
            ana: lab.login("ana", "operator"),
            garden: lab.login("garden", "device"),
            lab,
            _turn,
        };
        house
            .lab
            .ctl_as(&house.ana, "send pi1 hello --id before")
            .ok();
        let mut mailbox = Mqtt::connect_with(&house.garden, resume("mailbox"));
        mailbox.subscribe("garden/#");
        mailbox.leave();
        house.post("before");
        house
    }

    fn flood(&self, role: &'static str, kind: Kind) -> Running {
        Flood { role, kind }.start(&self.lab)
    }

    #[track_caller]
    fn post(&self, payload: &str) {
        let letter = Publish {
            retain: true,
            ..message(&format!("garden/{payload}"), payload)
        };
        assert_eq!(
            Mqtt::connect(&self.garden).publish(letter).reason,
            PubAckReason::Success
        );
    }

    /// The log names the flood's login, and so does `ctl clients`.
    #[track_caller]
    fn assert_named(&self, resource: &str) {
        self.lab
            .broker
            .wait_for(&format!("login flood is over its share of {resource}"));
        let first = self.lab.ctl("--json clients flood").ok().json().remove(0);
        let mut over = first["over"].as_array().unwrap().iter();
        assert!(over.any(|it| it["resource"] == resource), "{first}");
    }

    /// All that the others do still works, they have lost nothing, and the admin can end the flood.
    #[track_caller]
    fn assert_unharmed(&self) {
        let Self {
            lab, ana, garden, ..
        } = self;
        assert_eq!(lab.ctl_as(ana, "send pi1 hello").ok().stdout, "hi\n");
        assert_eq!(
            lab.ctl_as(ana, "--json agents pi1").ok().json()[0]["state"],
            "up"
        );
        assert_eq!(lab.ctl_as(ana, "job before").ok().stdout, "hi\n");

        let mut pi2 = lab.agent("pi2", "");
        let home_assistant = lab.login("ha", "homeassistant");
        assert_retained(
            &home_assistant,
            "homeassistant/device/roost/pi2/config",
            "roost/control/heartbeat/pi2",
        );
        pi2.kill();
        assert_retained(&home_assistant, "roost/status/pi2/online", "OFF");

        self.post("during");
        let mut mailbox = Mqtt::connect_with(garden, resume("mailbox"));
        assert_eq!(
            [mailbox.take().payload, mailbox.take().payload],
            ["before", "during"]
        );

        lab.ctl("user remove flood --clear-retained").ok();
        let peak = lab.broker.memory_kib("VmHWM") << 10;
        assert!(peak < MEMORY_BYTES, "the broker took {peak} bytes");
    }
}

/// Waits until a new subscriber gets this as a retained message.
#[track_caller]
fn assert_retained(login: &Profile, topic: &str, part: &str) {
    roost_rig::eventually(&format!("{topic} is retained"), || {
        let mut reader = Mqtt::connect(login);
        reader.subscribe(topic);
        let first = reader.take();
        (first.retain && String::from_utf8_lossy(&first.payload).contains(part)).then_some(())
    });
}
