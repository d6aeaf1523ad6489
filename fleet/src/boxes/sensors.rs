//! Which sensors a box has, and of what kind. No I/O.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use roost_proto::{
    Name,
    sensor::{MAX_READINGS, Readings, Value},
};
use serde::{Deserialize, Serialize};

/// One that its box has left out of its heartbeats for so long is gone. Until then it may only be slow to start.
const GONE_AFTER: Duration = Duration::from_secs(2 * 3_600);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Kind {
    Text,
    /// With its unit.
    Number(Option<String>),
}

/// Each change is stored and announced, so a box that keeps changing its mind is followed only this often.
const CHANGE_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Changes {
    /// Since when each known sensor has been missing.
    missing: BTreeMap<Name, Instant>,
    /// When one last changed its kind, or took another's place.
    last: Option<Instant>,
}

impl Changes {
    /// Brings what is known into line with a heartbeat.
    pub(super) fn update(
        &mut self,
        known: &mut BTreeMap<Name, Kind>,
        Readings(readings): &Readings,
        now: Instant,
    ) {
        let may_change = self.last.is_none_or(|last| now - last >= CHANGE_INTERVAL);
        for (name, reading) in readings {
            let kind = match reading.value {
                Some(Value::Number(_)) => Kind::Number(reading.unit.clone()),
                Some(Value::Text(_)) => Kind::Text,
                None => continue,
            };
            let is_change = known
                .get(name)
                .map_or(known.len() >= MAX_READINGS, |it| *it != kind);
            if is_change && may_change {
                self.last = Some(now);
            }
            if may_change || !is_change {
                known.insert(name.clone(), kind);
            }
        }
        let mut excess = known.len().saturating_sub(MAX_READINGS);
        known.retain(|name, _| {
            if readings.contains_key(name) {
                return true;
            }
            let is_gone =
                excess > 0 || now - *self.missing.entry(name.clone()).or_insert(now) >= GONE_AFTER;
            excess = excess.saturating_sub(1);
            !is_gone
        });
        self.missing
            .retain(|name, _| known.contains_key(name) && !readings.contains_key(name));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_sensor_keeps_its_kind_while_it_has_no_value_and_goes_when_it_has_long_been_missing_or_is_crowded_out()
     {
        let start = Instant::now();
        let (mut missing, mut known) = (Changes::default(), BTreeMap::new());
        let mut hear = |sensors, after| {
            missing.update(
                &mut known,
                &Readings::deserialize(sensors).unwrap(),
                start + after,
            );
            known.clone()
        };
        let first = hear(
            json!({ "a": { "value": 1, "unit": "h" }, "b": 2 }),
            Duration::ZERO,
        );
        assert_eq!(
            hear(json!({ "a": { "state": "unknown" } }), GONE_AFTER),
            first
        );
        assert_eq!(hear(json!({ "b": 2 }), 2 * GONE_AFTER), first);
        assert_eq!(hear(json!({ "b": 2 }), 3 * GONE_AFTER).len(), 1);
        let changed = hear(json!({ "b": "n/a" }), 3 * GONE_AFTER);
        assert_eq!(hear(json!({ "b": 2 }), 3 * GONE_AFTER), changed);
        let many = (0..99)
            .map(|number| (format!("c{number}"), json!(1)))
            .collect();
        assert_eq!(
            hear(serde_json::Value::Object(many), 4 * GONE_AFTER).len(),
            MAX_READINGS
        );
    }
}
