//! Home Assistant's device discovery. Only names go into it: no text that a box chose reaches a template.

use std::collections::BTreeSet;

use roost_acl::{Directory, Operation};
use roost_proto::{DEFAULT_TTL, Name, Route, Topic, builtin};
use serde_json::{Map, Value, json};

use crate::{
    presence::{fact, status_topic},
    roster::Record,
};

/// A heartbeat field, its entity's name, and its unit.
const MEASURES: [(&str, &str, Option<&str>); 4] = [
    ("load1", "Load", None),
    ("mem_used_pct", "Memory", Some("%")),
    ("disk_used_pct", "Disk", Some("%")),
    ("temp_c", "Temperature", Some("°C")),
];

/// True in a template if the payload is a JSON object. A will is one; an empty or foreign payload is not.
const IS_OBJECT: &str = "value_json is defined and value_json is mapping";

/// Home Assistant sends a press again after a lost PUBACK. With an id of its own, that runs once.
const PRESS: &str = r#"{"id":"ha-{{ utcnow().strftime('%Y%m%d%H%M%S%f') }}-{{ range(10000) | random }}"}"#;

fn command_topic(agent: &Name, action: &Name, sender: &Name) -> String {
    Topic::Command(Route { agent: agent.clone(), action: action.clone(), sender: sender.clone() }).to_string()
}

/// The box's actions that need no arguments and that Home Assistant's login is granted.
pub(crate) fn granted_buttons(
    name: &Name,
    record: &Record,
    presser: Option<&Name>,
    directory: &Directory,
) -> BTreeSet<Name> {
    let (Some(presser), Some(info)) = (presser, &record.info) else { return BTreeSet::new() };
    let plain =
        info.actions.iter().filter(|(_, action)| !action.needs_arguments()).map(|(action, _)| action.clone());
    let granted = |action: &Name| {
        directory.role_of(presser).is_some_and(|role| {
            role.allows(Operation::Publish, presser, &command_topic(name, action, presser))
        })
    };
    plain.chain([builtin::PING, builtin::INFO].map(Name::known)).filter(granted).collect()
}

pub(crate) struct Discovery<'a> {
    pub(crate) name: &'a Name,
    pub(crate) record: &'a Record,
    pub(crate) presser: Option<&'a Name>,
    pub(crate) takes_commands: bool,
    /// Lists the retired buttons as if they were there.
    pub(crate) revive: bool,
}

impl<'a> Discovery<'a> {
    /// All that Home Assistant may remember of the box. It removes only what it has discovered since it started.
    pub(crate) fn ghost(name: &'a Name, record: &'a Record) -> Self {
        Self { name, record, presser: None, takes_commands: true, revive: true }
    }

    pub(crate) fn payload(&self) -> String {
        let Self { name, record, .. } = *self;
        let patience_s = record.patience_s.unwrap_or(roost_proto::patience(None).as_secs());
        let mut components = Map::new();
        let mut add = |key: &str, platform: &str, title: &str, mut config: Value| {
            (config["platform"], config["name"]) = (platform.into(), title.into());
            config["unique_id"] = format!("roost:{name}:{key}").into();
            components.insert(key.into(), config);
        };
        // `off_delay`, not `expire_after`: with that, a dead box comes back lit when Home Assistant restarts.
        let state_topic = status_topic(name, fact::ONLINE);
        let online = json!({ "state_topic": state_topic, "value_template": "{{ value }}", "device_class": "connectivity", "off_delay": patience_s });
        add("online", "binary_sensor", "Online", online);
        for (key, title, unit) in MEASURES.into_iter().filter(|(key, ..)| record.measures.contains(*key)) {
            add(key, "sensor", title, self.measure(key, unit, patience_s));
        }
        let status = |fact, template: &str| json!({ "state_topic": status_topic(name, fact), "value_template": template });
        if record.boot.is_some() || self.revive {
            let mut boot = status(fact::BOOT, "{{ value or none }}");
            boot["device_class"] = "timestamp".into();
            add("boot", "sensor", "Boot time", boot);
        }
        if self.takes_commands {
            let mut queued = status(fact::QUEUED, "{{ value or none }}");
            queued["state_class"] = "measurement".into();
            add("queued", "sensor", "Queued commands", queued);
            let mut last = status(
                fact::LAST,
                &format!("{{{{ value_json.action ~ ': ' ~ value_json.status if {IS_OBJECT} else none }}}}"),
            );
            (last["json_attributes_topic"], last["json_attributes_template"]) =
                (last["state_topic"].clone(), "{{ value or '{}' }}".into());
            add("last", "sensor", "Last result", last);
        }
        for action in record.buttons.iter().chain(record.retired_buttons.iter().filter(|_| self.revive)) {
            add(&format!("run_{action}"), "button", action, self.button(action));
        }
        // Leaving a button out does not remove it. Naming it with nothing but its platform does.
        for action in record.retired_buttons.iter().filter(|_| !self.revive) {
            components.insert(format!("run_{action}"), json!({ "platform": "button" }));
        }
        let device =
            json!({ "identifiers": [format!("roost:{name}")], "name": name, "manufacturer": "Roost" });
        json!({ "device": device, "origin": { "name": "Roost" }, "components": components }).to_string()
    }

    fn measure(&self, key: &str, unit: Option<&str>, patience_s: u64) -> Value {
        let heartbeat = Topic::Heartbeat(self.name.clone()).to_string();
        let mut config = json!({
            "state_topic": heartbeat,
            "value_template": format!("{{{{ value_json.{key} if {IS_OBJECT} and value_json.get('{key}') is number else none }}}}"),
            "availability_topic": heartbeat,
            "availability_template": format!("{{{{ 'online' if {IS_OBJECT} and value_json.get('status') == 'up' else 'offline' }}}}"),
            "expire_after": patience_s,
            "state_class": "measurement",
        });
        unit.into_iter().for_each(|unit| config["unit_of_measurement"] = unit.into());
        if key == "temp_c" {
            config["device_class"] = "temperature".into();
        }
        config
    }

    /// A button has no availability, or a press could not queue for a box that is away.
    fn button(&self, action: &Name) -> Value {
        let own_ttl = self.record.info.as_ref().and_then(|info| info.actions.get(action)?.ttl_s);
        json!({
            "command_topic": command_topic(self.name, action, self.presser.unwrap_or(&Name::known("homeassistant"))),
            "command_template": PRESS,
            "qos": 1,
            "message_expiry_interval": own_ttl.unwrap_or(DEFAULT_TTL.as_secs() as u32),
        })
    }
}
