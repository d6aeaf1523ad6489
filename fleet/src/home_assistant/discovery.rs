//! Home Assistant's device discovery. Only names and units go into it, and no text that a box chose but a name reaches a template.

use std::collections::{BTreeMap, BTreeSet};

use roost_acl::{Operation, Role};
use roost_proto::{Name, Route, Topic, Ttl, builtin};
use serde_json::{Value, json};

use super::fact::Fact;
use crate::boxes::{Measure, Member, Record, sensors::Kind};

/// Starts a button's key, so that no action's name collides with a sensor's.
const BUTTON: &str = "run_";
/// The same for the key of a value that the box has named.
const VALUE: &str = "value_";

/// True in a template if the payload is a JSON object. A will is one; an empty or foreign payload is not.
const IS_OBJECT: &str = "value_json is defined and value_json is mapping";

/// Home Assistant sends a press again after a lost PUBACK. With an id of its own, that runs once.
const PRESS: &str =
    r#"{"id":"ha-{{ utcnow().strftime('%Y%m%d%H%M%S%f') }}-{{ range(10000) | random }}"}"#;

/// The configs of a box's entities, by key.
pub(crate) type Entities = BTreeMap<String, Value>;

/// A box in Home Assistant. Its id stays when it is renamed, and so do its entities.
pub(crate) struct Device {
    id: Name,
    pub(crate) name: Name,
}

impl Device {
    pub(crate) fn of(name: &Name, record: &Record) -> Self {
        Self {
            id: record.device_id(name).clone(),
            name: name.clone(),
        }
    }

    pub(crate) fn topic(&self) -> Topic {
        Topic::Discovery(self.id.clone())
    }
}

/// `presser` is Home Assistant's login and its role.
pub(crate) fn entities(name: &Name, member: &Member, presser: Option<(&Name, &Role)>) -> Entities {
    let record = member.record();
    let patience_s = record
        .patience_s
        .unwrap_or(roost_proto::patience(None).as_secs());
    // `off_delay`, not `expire_after`: with that, a dead box comes back lit when Home Assistant restarts.
    let online = json!({
        "name": "Online",
        "state_topic": Fact::Online.topic(name),
        "value_template": "{{ value }}",
        "device_class": "connectivity",
        "off_delay": patience_s,
    });
    let mut entities = Entities::from([(Fact::Online.key().into(), online)]);
    for &measure in &record.measures {
        entities.insert(measure.key().into(), sensor(name, measure, patience_s));
    }
    for (key, kind) in &record.sensors {
        entities.insert(format!("{VALUE}{key}"), value(name, key, kind, patience_s));
    }
    let mut status = |fact: Fact, mut config: Value, value: &str| {
        config["state_topic"] = fact.topic(name).into();
        config["value_template"] = format!("{{{{ {value} }}}}").into();
        entities.insert(fact.key().into(), config);
    };
    let problem = json!({
        "name": "Problem",
        "device_class": "problem",
        "json_attributes_topic": Fact::Problem.topic(name),
        "json_attributes_template": "{{ value or '{}' }}",
    });
    status(
        Fact::Problem,
        problem,
        &format!("('ON' if value_json.get('problems') else 'OFF') if {IS_OBJECT} else none"),
    );
    if record.boot.is_some() {
        status(
            Fact::Boot,
            json!({ "name": "Boot time", "device_class": "timestamp" }),
            "value or none",
        );
    }
    if member.takes_commands() {
        let queued = json!({ "name": "Queued commands", "state_class": "measurement" });
        status(Fact::Queued, queued, "value or none");
        let last = json!({
            "name": "Last result",
            "json_attributes_topic": Fact::Last.topic(name),
            "json_attributes_template": "{{ value or '{}' }}",
        });
        status(
            Fact::Last,
            last,
            &format!("value_json.action ~ ': ' ~ value_json.status if {IS_OBJECT} else none"),
        );
        if let Some(presser) = presser {
            entities.extend(buttons(name, member, presser));
        }
    }
    entities
}

fn sensor(name: &Name, measure: Measure, patience_s: u64) -> Value {
    let (title, unit) = match measure {
        Measure::Load1 => ("Load", None),
        Measure::MemUsedPct => ("Memory", Some("%")),
        Measure::DiskUsedPct => ("Disk", Some("%")),
        Measure::TempC => ("Temperature", Some("°C")),
    };
    let key = measure.key();

    // `float`, because a template counts `true` as a number and a sensor does not.
    let value = format!(
        "value_json.{key} | float if {IS_OBJECT} and value_json.get('{key}') is number else none"
    );
    let kind = Kind::Number(unit.map(Into::into));
    let mut config = from_heartbeat(
        name,
        title,
        &kind,
        &format!("{{{{ {value} }}}}"),
        patience_s,
    );
    if measure == Measure::TempC {
        config["device_class"] = "temperature".into();
    }
    config
}

fn value(name: &Name, key: &Name, kind: &Kind, patience_s: u64) -> Value {
    let shown = match kind {
        Kind::Number(_) => "found | float if found is number and found is not boolean else none",
        Kind::Text => "found[:255] if found is string else none",
    };
    let template = format!(
        "{{% set all = value_json.get('sensors') if {IS_OBJECT} else none %}}\
         {{% set own = all.get('{key}') if all is mapping else none %}}\
         {{% set found = own.get('value') if own is mapping else own %}}{{{{ {shown} }}}}"
    );
    from_heartbeat(name, key, kind, &template, patience_s)
}

fn from_heartbeat(name: &Name, title: &str, kind: &Kind, template: &str, patience_s: u64) -> Value {
    let heartbeat = Topic::Heartbeat(name.clone()).to_string();
    let available =
        format!("'online' if {IS_OBJECT} and value_json.get('status') == 'up' else 'offline'");
    let mut config = json!({
        "name": title,
        "state_topic": heartbeat,
        "value_template": template,
        "availability_topic": heartbeat,
        "availability_template": format!("{{{{ {available} }}}}"),
        "expire_after": patience_s,
    });
    if let Kind::Number(unit) = kind {
        config["state_class"] = "measurement".into();
        if let Some(unit) = unit {
            config["unit_of_measurement"] = unit.as_str().into();
        }
    }
    config
}

/// One for each action that needs no arguments and that Home Assistant's login is granted.
fn buttons(name: &Name, member: &Member, (presser, role): (&Name, &Role)) -> Entities {
    let Some(info) = member.info() else {
        return Entities::new();
    };
    let plain = info
        .actions
        .iter()
        .filter(|(_, action)| !action.needs_arguments());
    let built_in = [builtin::PING, builtin::INFO].map(|action| (Name::known(action), None));
    let button = |(action, ttl): (Name, Option<std::time::Duration>)| {
        let route = Route {
            agent: name.clone(),
            action: action.clone(),
            sender: presser.clone(),
        };
        let topic = Topic::Command(route).to_string();
        // It has no availability, or a press could not queue for a box that is away.
        let config = json!({
            "name": action,
            "command_topic": topic,
            "command_template": PRESS,
            "qos": 1,
            "message_expiry_interval": Ttl::asked(None).under(ttl).left().as_secs(),
        });
        role.allows(Operation::Publish, presser, &topic)
            .then(|| (format!("{BUTTON}{action}"), config))
    };
    plain
        .map(|(action, info)| (action.clone(), info.ttl()))
        .chain(built_in)
        .filter_map(button)
        .collect()
}

/// Stand-ins for entities that are gone. Home Assistant removes only what it has discovered since it started.
pub(crate) fn stand_ins(name: &Name, retired: &BTreeSet<String>) -> Entities {
    let nowhere = Fact::Gone.topic(name);
    let stand_in = |key: &String| {
        let topic = if key.starts_with(BUTTON) {
            "command_topic"
        } else {
            "state_topic"
        };
        (key.clone(), json!({ "name": key, topic: nowhere }))
    };
    retired.iter().map(stand_in).collect()
}

/// A device's config. Leaving an entity out does not remove it. Naming it with nothing but its platform does.
pub(crate) fn config(
    Device { id, name }: &Device,
    mut entities: Entities,
    retired: &BTreeSet<String>,
) -> String {
    for (key, config) in &mut entities {
        config["unique_id"] = format!("roost:{id}:{key}").into();
    }
    entities.extend(retired.iter().map(|key| (key.clone(), json!({}))));
    for (key, config) in &mut entities {
        let platform = if [Fact::Online, Fact::Problem]
            .map(Fact::key)
            .contains(&&**key)
        {
            "binary_sensor"
        } else if key.starts_with(BUTTON) {
            "button"
        } else {
            "sensor"
        };
        config["platform"] = platform.into();
    }
    let device =
        json!({ "identifiers": [format!("roost:{id}")], "name": name, "manufacturer": "Roost" });
    json!({ "device": device, "origin": { "name": "Roost" }, "components": entities }).to_string()
}
