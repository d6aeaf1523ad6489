//! What people look at: Home Assistant, the status page, metrics and health.

mod browser;
mod discovery;
mod heavy;
mod http;
mod page;
mod sensors;

use roost_rig::{
    Lab,
    mqtt::{Mqtt, PubAckReason, message},
};
use serde_json::{Value, json};

/// `open` appends a line to the file `opened`.
const GARAGE: &str = r#"
heartbeat = "1s"

[actions.open]
run = ["sh", "-c", "echo open >> $DIR/opened"]

[actions.hurry]
run = ["true"]
ttl = "1s"

[actions.dim]
run = ["echo", "{level}"]
args.level = { type = "integer" }

[actions.wipe]
run = ["true"]
"#;

/// Grants Home Assistant every action of [`GARAGE`] but `wipe`.
fn grant_buttons(lab: &mut Lab) {
    let grant = |action| format!(r#""roost/cmd/+/{action}/{{id}}","#);
    lab.edit_rules(|rules| {
        rules.replace(
            &grant("ping"),
            &["ping", "open", "hurry", "dim"].map(grant).concat(),
        )
    });
}

/// A box that beats when it is told to, and then stays up for as long as any test takes.
struct Sensor {
    client: Mqtt,
    topic: String,
}

impl Sensor {
    fn add(lab: &Lab, name: &str) -> Self {
        Self::connect(&lab.login(name, "sensor"), name)
    }

    fn connect(login: &roost_client::Profile, name: &str) -> Self {
        Self {
            client: Mqtt::connect(login),
            topic: format!("roost/control/heartbeat/{name}"),
        }
    }

    fn send(&mut self, payload: &str) {
        assert_eq!(
            self.client.publish(message(&self.topic, payload)).reason,
            PubAckReason::Success
        );
    }

    /// A heartbeat with these fields added or replaced.
    fn beat(&mut self, mut fields: Value) {
        for (key, value) in [("status", json!("up")), ("interval_s", json!(600))] {
            fields.as_object_mut().unwrap().entry(key).or_insert(value);
        }
        self.send(&fields.to_string());
    }
}
