//! Prometheus's text format.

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

/// Only a login's name can need escaping.
fn labels(login: &str, resource: &str) -> String {
    let login = login.replace('\\', r"\\").replace('"', r#"\""#);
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
    text
}
