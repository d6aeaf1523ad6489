//! Prometheus's text format. Names need no escaping in a label.

use std::fmt::Write;

use roost_proto::verbs::State;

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

pub(super) async fn render(viewer: &Viewer) -> String {
    let mut text = String::new();
    for (name, value) in viewer.broker_metrics().await {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        _ = writeln!(text, "# TYPE roost_{name} {kind}\nroost_{name} {value}");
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
    text
}
