//! The values that ride in a heartbeat.

use std::{collections::BTreeMap, fmt};

use roost_text::{clipped, printable};
use serde::{Deserialize, Deserializer, Serialize};

use crate::Name;

/// Of one box. So many fit a heartbeat.
pub const MAX_READINGS: usize = 40;
pub const MAX_TEXT_CHARS: usize = 100;
pub const MAX_UNIT_CHARS: usize = 16;
/// A disk that is fuller is a problem.
pub const FULL_DISK_PCT: f64 = 90.0;

/// In the order of Nagios's exit codes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Ok,
    Warning,
    Critical,
    Unknown,
}

impl State {
    pub const ALL: [Self; 4] = [Self::Ok, Self::Warning, Self::Critical, Self::Unknown];

    pub fn as_str(self) -> &'static str {
        ["ok", "warning", "critical", "unknown"][self as usize]
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Value {
    /// Always finite.
    Number(f64),
    Text(String),
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Reading {
    pub value: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    pub state: State,
    /// Why it has its state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// With its ellipsis, it has at most so many characters. Doing it twice changes nothing.
pub fn tidy(text: &str, max_chars: usize) -> String {
    let text = printable(text.trim());
    match text.chars().count() > max_chars {
        true => clipped(&text, max_chars - 1).into(),
        false => text.into(),
    }
}

impl Reading {
    pub fn of_number(number: f64, unit: Option<&str>) -> Self {
        Self {
            value: Some(Value::Number(number)),
            unit: unit
                .map(|unit| tidy(unit, MAX_UNIT_CHARS))
                .filter(|unit| !unit.is_empty()),
            ..Self::default()
        }
    }

    pub fn of_text(text: &str) -> Self {
        Self {
            value: Some(Value::Text(tidy(text, MAX_TEXT_CHARS))),
            ..Self::default()
        }
    }

    pub fn unknown(reason: &str) -> Self {
        Self::default().judged(State::Unknown, reason)
    }

    pub fn judged(self, state: State, reason: &str) -> Self {
        let reason = Some(tidy(reason, MAX_TEXT_CHARS)).filter(|reason| !reason.is_empty());
        Self {
            state,
            reason,
            ..self
        }
    }

    pub fn number(&self) -> Option<f64> {
        match self.value {
            Some(Value::Number(number)) => Some(number),
            _ => None,
        }
    }

    /// A bare number or text stands for the whole object.
    fn of_json(json: &serde_json::Value) -> Self {
        if let Some(number) = json.as_f64() {
            return Self::of_number(number, None);
        } else if let Some(text) = json.as_str() {
            return Self::of_text(text);
        }
        let text = |key| json.get(key).and_then(serde_json::Value::as_str);
        let reading = match (json["value"].as_f64(), text("value")) {
            (Some(number), _) => Self::of_number(number, text("unit")),
            (None, Some(text)) => Self::of_text(text),
            (None, None) => Self::default(),
        };
        let state = State::ALL
            .into_iter()
            .find(|state| Some(state.as_str()) == text("state"));
        match state {
            Some(state) => reading.judged(state, text("reason").unwrap_or_default()),
            None if !json["state"].is_null() => {
                reading.judged(State::Unknown, "its state is not one of the four")
            }
            None if reading.value.is_none() => {
                Self::unknown("its value is neither a number nor a text")
            }
            None => reading,
        }
    }
}

/// Reading them never fails: what has no plain name, or is past the limit, is left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Readings(pub BTreeMap<Name, Reading>);

impl Readings {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Such as `backup_age: critical`, for each that is not `ok`.
    pub fn troubles(&self) -> impl Iterator<Item = String> {
        let troubled = self
            .0
            .iter()
            .filter(|(_, reading)| reading.state != State::Ok);
        troubled.map(|(name, reading)| format!("{name}: {}", reading.state.as_str()))
    }
}

impl<'de> Deserialize<'de> for Readings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = serde_json::Value::deserialize(deserializer)?;
        let read = |(name, json): (&String, _)| Some((Name::exact(name)?, Reading::of_json(json)));
        Ok(Self(
            json.as_object()
                .into_iter()
                .flatten()
                .filter_map(read)
                .take(MAX_READINGS)
                .collect(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Encoding;

    #[test]
    fn whatever_a_third_party_sends_is_a_reading_or_is_left_out_and_reads_the_same_again() {
        let sent = json!({
            "bare": 3, "full": { "value": 1.5, "unit": "h", "state": "warning" }, "text": { "value": "x\u{1b}".repeat(99) },
            "list": [1], "odd": { "value": 1, "state": "fine" }, "No Name": 1,
        });
        let readings = Readings::deserialize(sent).unwrap();
        let told: Vec<_> = readings
            .0
            .iter()
            .map(|(name, it)| (&**name, it.number(), it.state))
            .collect();
        assert_eq!(
            told,
            [
                ("bare", Some(3.0), State::Ok),
                ("full", Some(1.5), State::Warning),
                ("list", None, State::Unknown),
                ("odd", Some(1.0), State::Unknown),
                ("text", None, State::Ok),
            ]
        );
        assert_eq!(
            Encoding::Cbor.decode(&Encoding::Cbor.encode(&readings)),
            Ok(readings)
        );
        assert!(Readings::deserialize(json!("none")).unwrap().is_empty());
    }
}
