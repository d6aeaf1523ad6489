//! The figures under `$SYS/broker/`, with Mosquitto's names and forms. No I/O, and they are never stored.

use roost_proto::filter;

use super::{deadline::Deadline, message::Message, metrics::Metrics};

const ALL: &str = "$SYS/broker/#";
const LOAD_MINUTES: [u8; 3] = [1, 5, 15];

/// Events a minute, as moving averages over each of [`LOAD_MINUTES`].
#[derive(Default)]
struct Load([f64; 3]);

impl Load {
    fn add(&mut self, events: u64, seconds: f64) {
        let per_minute = events as f64 * 60.0 / seconds;
        for (average, minutes) in self.0.iter_mut().zip(LOAD_MINUTES) {
            let weight = (-seconds / (60.0 * f64::from(minutes))).exp();
            *average = per_minute + weight * (*average - per_minute);
        }
    }
}

pub(super) struct Figures {
    /// Uptimes.
    started: i64,
    measured: i64,
    metrics: Metrics,
    most_clients: u64,
    received: Load,
    sent: Load,
}

impl Figures {
    pub(super) fn new(uptime: i64) -> Self {
        Self {
            started: uptime,
            measured: uptime,
            metrics: Metrics::default(),
            most_clients: 0,
            received: Load::default(),
            sent: Load::default(),
        }
    }

    pub(super) fn update(&mut self, metrics: Metrics, uptime: i64) {
        let seconds = (uptime - self.measured).max(1) as f64 / 1_000.0;
        let before = self.metrics.totals;
        self.received
            .add(metrics.totals.received - before.received, seconds);
        self.sent
            .add(metrics.totals.delivered - before.delivered, seconds);
        self.most_clients = self.most_clients.max(metrics.connections);
        self.measured = uptime;
        self.metrics = metrics;
    }

    pub(super) fn all(&self) -> Vec<Message> {
        self.matching(ALL)
    }

    pub(super) fn matching(&self, filter: &str) -> Vec<Message> {
        if !filter::levels_overlap(ALL.split('/'), filter) {
            return Vec::new();
        }
        let message = |(name, value): (String, String)| {
            let topic = format!("$SYS/broker/{name}");
            filter::covers(filter, &topic)
                .then(|| Message::from_parts(&topic, b"", value.as_bytes(), Deadline::NEVER))
        };
        self.named().into_iter().filter_map(message).collect()
    }

    fn named(&self) -> Vec<(String, String)> {
        let Metrics {
            connections,
            totals,
            ..
        } = self.metrics;
        let sessions = self.metrics.sessions as u64;
        let retained = self.metrics.retained_messages as u64;
        let stored = retained + self.metrics.queued_messages as u64;
        let counts = [
            ("clients/connected", connections),
            ("clients/disconnected", sessions.saturating_sub(connections)),
            ("clients/total", sessions),
            ("clients/maximum", self.most_clients),
            ("subscriptions/count", self.metrics.subscriptions),
            ("retained messages/count", retained),
            ("messages/stored", stored),
            ("store/messages/count", stored),
            ("messages/received", totals.received),
            ("messages/sent", totals.delivered),
            ("publish/messages/received", totals.received),
            ("publish/messages/sent", totals.delivered),
            ("publish/messages/dropped", totals.dropped),
            ("bytes/received", totals.bytes_received),
            ("bytes/sent", totals.bytes_sent),
        ];
        let uptime_s = (self.measured - self.started) / 1_000;
        let mut named = vec![
            (
                "version".into(),
                format!("roost version {}", env!("CARGO_PKG_VERSION")),
            ),
            ("uptime".into(), format!("{uptime_s} seconds")),
        ];
        named.extend(counts.map(|(name, count)| (name.into(), count.to_string())));
        for (direction, Load(averages)) in [("received", &self.received), ("sent", &self.sent)] {
            for (average, minutes) in averages.iter().zip(LOAD_MINUTES) {
                named.push((
                    format!("load/messages/{direction}/{minutes}min"),
                    format!("{average:.2}"),
                ));
            }
        }
        named
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_rate_is_what_each_average_comes_to() {
        let mut figures = Figures::new(0);
        let mut metrics = Metrics::default();
        for second in 1..=20_000 {
            metrics.totals.received += 2;
            figures.update(metrics, second * 1_000);
        }
        let loads = figures.matching("$SYS/broker/load/+/received/+");
        let loads: Vec<_> = loads.iter().map(|it| &it.payload[..]).collect();
        assert_eq!(loads, [b"120.00"; 3]);
        assert_eq!(
            figures.matching("$SYS/+/uptime")[0].payload,
            "20000 seconds"
        );
        assert!(figures.matching("#").is_empty());
    }
}
