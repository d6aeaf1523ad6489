//! Prometheus's text format.

use std::fmt::Write;

use roost_proto::{sensor::Value, verbs::State};

use super::view::{Tile, Viewer};

type Gauge = fn(&Tile) -> Option<f64>;

const GAUGES: [(&str, Gauge); 6] = [
    ("up", |tile| Some(f64::from(tile.state == State::Up))),
    ("queued_commands", |tile| {
        Some((tile.queued? + tile.running?) as f64)
    }),
    ("load1", |tile| tile.load1),
    ("memory_used_percent", |tile| tile.mem_used_pct),
    ("disk_used_percent", |tile| tile.disk_used_pct),
    ("temperature_celsius", |tile| tile.temp_c),
];

/// For text that has no line break.
fn escaped(label: &str) -> String {
    label.replace('\\', r"\\").replace('"', r#"\""#)
}

fn labels(login: &str, resource: &str) -> String {
    let login = escaped(login);
    format!("{{login=\"{login}\",resource=\"{resource}\"}}")
}

pub(super) async fn render(viewer: &Viewer) -> String {
    let mut text = String::new();
    for (name, value) in viewer.broker_metrics().await.unwrap_or_default() {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        _ = writeln!(text, "# TYPE roost_{name} {kind}\nroost_{name} {value}");
    }
    text += "# TYPE roost_login_share_used_ratio gauge\n";
    for (login, share) in viewer.notable_shares().await.unwrap_or_default() {
        let labels = labels(&login, &share.resource);
        _ = writeln!(
            text,
            "roost_login_share_used_ratio{labels} {:.3}",
            share.ratio()
        );
    }
    text += "# TYPE roost_login_over_share gauge\n";
    for excess in viewer.excesses().await {
        _ = writeln!(
            text,
            "roost_login_over_share{} 1",
            labels(&excess.login, &excess.resource)
        );
    }
    let tiles = viewer.all_tiles();
    for (gauge, read) in GAUGES {
        _ = writeln!(text, "# TYPE roost_box_{gauge} gauge");
        for tile in &tiles {
            if let Some(value) = read(tile) {
                _ = writeln!(text, "roost_box_{gauge}{{box=\"{}\"}} {value}", tile.name);
            }
        }
    }
    let readings = || {
        tiles.iter().flat_map(|tile| {
            tile.sensors
                .0
                .iter()
                .map(move |(name, it)| (&tile.name, name, it))
        })
    };
    text += "# TYPE roost_sensor_value gauge\n";
    for (name, sensor, reading) in readings() {
        if let Some(number) = reading.number() {
            let unit = escaped(reading.unit.as_deref().unwrap_or_default());
            _ = writeln!(
                text,
                "roost_sensor_value{{box=\"{name}\",sensor=\"{sensor}\",unit=\"{unit}\"}} {number}"
            );
        }
    }
    text += "# TYPE roost_sensor_text gauge\n";
    for (name, sensor, reading) in readings() {
        if let Some(Value::Text(value)) = &reading.value {
            _ = writeln!(
                text,
                "roost_sensor_text{{box=\"{name}\",sensor=\"{sensor}\",text=\"{}\"}} 1",
                escaped(value)
            );
        }
    }
    text += "# TYPE roost_sensor_state gauge\n";
    for (name, sensor, reading) in readings() {
        _ = writeln!(
            text,
            "roost_sensor_state{{box=\"{name}\",sensor=\"{sensor}\"}} {}",
            reading.state as u8
        );
    }
    text
}
