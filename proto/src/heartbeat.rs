//! The two control messages: a box's heartbeat and the fleet service's clock.

use std::time::Duration;

use jiff::Timestamp;
use roost_text::clipped;
use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};

use crate::{Digest, Encoding, Name, sensor::Readings};

pub const DEFAULT_INTERVAL: Duration = Duration::from_secs(10);

/// How long a box that beats at this interval may be silent before it is down.
pub fn patience(interval_s: Option<f64>) -> Duration {
    let seconds = interval_s
        .filter(|seconds| *seconds > 0.0)
        .unwrap_or(DEFAULT_INTERVAL.as_secs_f64());
    Duration::from_secs_f64(3.0 * seconds.min(3_600.0))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Vital {
    #[default]
    Up,
    /// The will: the connection ended without a goodbye.
    Lost,
    Stopped,
}

/// Only `status` is required. Any other field that has the wrong type is ignored, so that a third-party sensor's
/// odd clock format does not make it look dead.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    #[serde(
        default,
        deserialize_with = "lenient",
        skip_serializing_if = "Option::is_none"
    )]
    pub v: Option<u32>,
    /// For people who read the payload. Programs take the name from the topic.
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub name: Option<Name>,
    pub status: Vital,
    #[serde(
        default,
        deserialize_with = "lenient",
        skip_serializing_if = "Option::is_none"
    )]
    pub time: Option<Timestamp>,
    #[serde(
        default,
        deserialize_with = "lenient",
        skip_serializing_if = "Option::is_none"
    )]
    pub interval_s: Option<serde_json::Number>,
    #[serde(
        default,
        deserialize_with = "lenient",
        skip_serializing_if = "Option::is_none"
    )]
    pub uptime_s: Option<u64>,
    #[serde(
        default,
        deserialize_with = "lenient",
        skip_serializing_if = "Option::is_none"
    )]
    pub load1: Option<f64>,
    #[serde(
        default,
        deserialize_with = "lenient",
        skip_serializing_if = "Option::is_none"
    )]
    pub mem_used_pct: Option<f64>,
    #[serde(
        default,
        deserialize_with = "lenient",
        skip_serializing_if = "Option::is_none"
    )]
    pub disk_used_pct: Option<f64>,
    #[serde(
        default,
        deserialize_with = "lenient",
        skip_serializing_if = "Option::is_none"
    )]
    pub temp_c: Option<f64>,
    #[serde(
        default,
        deserialize_with = "lenient",
        skip_serializing_if = "Option::is_none"
    )]
    pub running: Option<u32>,
    #[serde(
        default,
        deserialize_with = "lenient",
        skip_serializing_if = "Option::is_none"
    )]
    pub version: Option<String>,
    /// Random for each journal. A new one means that the box has forgotten its commands.
    #[serde(
        default,
        deserialize_with = "lenient",
        skip_serializing_if = "Option::is_none"
    )]
    pub journal: Option<String>,
    /// Random for each start of the agent. Two that take turns mean that the login is used twice.
    #[serde(
        default,
        deserialize_with = "lenient",
        skip_serializing_if = "Option::is_none"
    )]
    pub instance: Option<String>,
    /// Changes when the box's actions do.
    #[serde(
        default,
        deserialize_with = "lenient",
        skip_serializing_if = "Option::is_none"
    )]
    pub actions: Option<Digest>,
    /// What the agent can do that the first release could not.
    #[serde(
        default,
        deserialize_with = "lenient",
        skip_serializing_if = "Option::is_none"
    )]
    pub features: Option<Vec<String>>,
    /// What is wrong on the box, such as why it cannot run commands at present.
    #[serde(
        default,
        deserialize_with = "lenient",
        skip_serializing_if = "Option::is_none"
    )]
    pub problem: Option<String>,
    #[serde(default, skip_serializing_if = "Readings::is_empty")]
    pub sensors: Readings,
}

fn lenient<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    Ok(serde_json::from_value(serde_json::Value::deserialize(deserializer)?).ok())
}

impl Heartbeat {
    /// The feature of taking a new name from the broker.
    pub const RENAME: &str = "rename";
    /// Its agent answers [live messages](crate::live).
    pub const LIVE: &str = "live";

    pub fn has_feature(&self, feature: &str) -> bool {
        self.features.iter().flatten().any(|it| it == feature)
    }

    /// The first release takes no larger one either.
    pub const MAX_BYTES: usize = 4_096;
    /// A longer `problem` is cut.
    pub const MAX_PROBLEM_CHARS: usize = 400;

    /// `None` for a payload that is no heartbeat, which lights nothing.
    pub fn decode(payload: &[u8]) -> Option<Self> {
        let mut beat: Self =
            (payload.len() <= Self::MAX_BYTES).then(|| Encoding::Json.decode(payload).ok())??;
        for (text, limit) in [
            (&mut beat.version, 32),
            (&mut beat.problem, Self::MAX_PROBLEM_CHARS),
        ] {
            *text = text.take().map(|text| clipped(&text, limit).into_owned());
        }
        Some(beat)
    }

    /// How long after this heartbeat's arrival its box counts as up.
    pub fn patience(&self) -> Duration {
        match self.status {
            Vital::Up => patience(
                self.interval_s
                    .as_ref()
                    .and_then(serde_json::Number::as_f64),
            ),
            Vital::Lost | Vital::Stopped => Duration::ZERO,
        }
    }
}

/// The time on the broker's machine, for boxes without a battery clock.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Clock {
    pub time: Timestamp,
    /// The machine has just booted, and its clock may not have been set yet. No deadline is judged by this time.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unsure: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patience_of(json: &str) -> Option<u64> {
        Heartbeat::decode(json.as_bytes()).map(|beat| beat.patience().as_secs())
    }

    #[test]
    fn a_box_is_up_for_three_intervals_of_at_most_an_hour() {
        assert_eq!(patience_of(r#"{"status":"up"}"#), Some(30));
        assert_eq!(
            patience_of(r#"{"status":"up","interval_s":60,"time":17,"load1":"low"}"#),
            Some(180)
        );
        assert_eq!(
            patience_of(r#"{"status":"up","interval_s":1e300}"#),
            Some(10_800)
        );
        assert_eq!(patience_of(r#"{"status":"up","interval_s":-1}"#), Some(30));
        assert_eq!(patience_of(r#"{"status":"lost"}"#), Some(0));
    }

    #[test]
    fn a_payload_without_a_known_status_lights_nothing() {
        for json in ["", "{}", "up", r#"{"status":"fine"}"#] {
            assert_eq!(patience_of(json), None, "{json}");
        }
    }
}
