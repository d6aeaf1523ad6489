//! What the kernel tells at once. Whatever a box does not have is left out.

use std::path::Path;

use roost_proto::{
    Name,
    sensor::{Reading, Readings, State},
};

use super::disks;
use crate::{
    heartbeat::measures::{meminfo, percent},
    system::read,
};

pub(super) const NAMES: [&str; 7] = [
    "cpu",
    "swap",
    "net_in",
    "net_out",
    "reboot_pending",
    "under_voltage",
    "read_only",
];
/// A rate over less time would jump.
const SHORTEST_SPAN_MS: i64 = 900;

#[derive(Clone, Copy, Debug, Default)]
struct Counters {
    uptime_ms: i64,
    /// Busy, and in all.
    cpu_ticks: Option<[u64; 2]>,
    /// In, and out.
    net_bytes: Option<[u64; 2]>,
}

#[derive(Debug, Default)]
pub(crate) struct Kernel {
    last: Option<Counters>,
    /// The CPU's use and the two rates, between the last two looks.
    rates: [Option<Reading>; 3],
}

impl Kernel {
    pub(crate) fn measure(&mut self, uptime_ms: i64) -> Readings {
        if self
            .last
            .is_none_or(|last| uptime_ms - last.uptime_ms >= SHORTEST_SPAN_MS)
        {
            let has_device = |name: &str| {
                Path::new("/sys/class/net")
                    .join(name)
                    .join("device")
                    .exists()
            };
            let now = Counters {
                uptime_ms,
                cpu_ticks: read("/proc/stat").and_then(|text| cpu_ticks(&text)),
                net_bytes: read("/proc/net/dev").and_then(|text| net_bytes(&text, has_device)),
            };
            self.rates = self
                .last
                .replace(now)
                .map(|last| rates(last, now))
                .unwrap_or_default();
        }
        let [cpu, net_in, net_out] = self.rates.clone();
        let swap = meminfo(["SwapTotal:", "SwapFree:"])
            .and_then(|[total, free]| percent(total - free, total));
        let is_debian = Path::new("/etc/debian_version").exists();
        let readings = [
            cpu,
            swap.map(|swap| Reading::of_number(swap, Some("%"))),
            net_in,
            net_out,
            is_debian.then(|| {
                flag(
                    Path::new("/run/reboot-required").exists(),
                    State::Warning,
                    "an update needs a reboot",
                )
            }),
            is_under_voltage("/sys/class/hwmon".as_ref())
                .map(|is_low| flag(is_low, State::Critical, "the power supply is too weak")),
            disks::has_turned_read_only("/".as_ref()).map(|is_so| {
                flag(
                    is_so,
                    State::Critical,
                    "the root file system cannot be written",
                )
            }),
        ];
        Readings(
            NAMES
                .into_iter()
                .zip(readings)
                .filter_map(|(name, it)| Some((Name::known(name), it?)))
                .collect(),
        )
    }
}

fn flag(is_set: bool, state: State, reason: &str) -> Reading {
    let reading = Reading::of_number(f64::from(is_set), None);
    if is_set {
        reading.judged(state, reason)
    } else {
        reading
    }
}

/// A counter that has gone back, as when an adapter is unplugged, gives no rate.
fn rates(last: Counters, now: Counters) -> [Option<Reading>; 3] {
    let grown = |last: Option<[u64; 2]>, now: Option<[u64; 2]>, at: usize| {
        Some(now?[at].checked_sub(last?[at])? as f64)
    };
    let [busy, all] = [0, 1].map(|at| grown(last.cpu_ticks, now.cpu_ticks, at));
    let cpu = busy
        .zip(all)
        .and_then(|(busy, all)| percent(busy.min(all), all));
    let [net_in, net_out] = [0, 1].map(|at| {
        let bytes_per_ms =
            grown(last.net_bytes, now.net_bytes, at)? / (now.uptime_ms - last.uptime_ms) as f64;
        Some(Reading::of_number(
            (10.0 * bytes_per_ms).round() / 10.0,
            Some("kB/s"),
        ))
    });
    [
        cpu.map(|cpu| Reading::of_number(cpu, Some("%"))),
        net_in,
        net_out,
    ]
}

fn cpu_ticks(stat: &str) -> Option<[u64; 2]> {
    // The guests' times, which follow these eight, are counted in them already.
    let fields = stat.lines().next()?.split_whitespace().skip(1).take(8);
    let ticks: Vec<u64> = fields
        .map(|field| field.parse().ok())
        .collect::<Option<_>>()?;
    let all: u64 = ticks.iter().sum();
    let (idle, waiting) = (ticks.get(3)?, ticks.get(4)?);
    Some([all - idle - waiting, all])
}

/// Of the real adapters, since bridges and tunnels would count the same bytes again. A container has none, and counts its own.
fn net_bytes(table: &str, has_device: impl Fn(&str) -> bool) -> Option<[u64; 2]> {
    let row = |line: &'_ str| {
        let (name, counters) = line
            .split_once(':')
            .filter(|(name, _)| name.trim() != "lo")?;
        let field = |at| counters.split_whitespace().nth(at)?.parse::<u64>().ok();
        Some((has_device(name.trim()), [field(0)?, field(8)?]))
    };
    let rows: Vec<_> = table.lines().filter_map(row).collect();
    let has_real = rows.iter().any(|&(is_real, _)| is_real);
    let counted = rows.into_iter().filter(|&(is_real, _)| is_real == has_real);
    counted
        .map(|(_, bytes)| bytes)
        .reduce(|sum, more| [sum[0] + more[0], sum[1] + more[1]])
}

/// `None` on anything but a Raspberry Pi.
fn is_under_voltage(hwmon: &Path) -> Option<bool> {
    let text = |dir: &Path, file| read(dir.join(file).to_str()?);
    let mut dirs = hwmon.read_dir().ok()?.flatten().map(|entry| entry.path());
    let dir = dirs.find(|dir| text(dir, "name").as_deref() == Some("rpi_volt"))?;
    Some(text(&dir, "in0_lcrit_alarm")? == "1")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_count_real_adapters_once_and_none_comes_of_a_counter_that_has_gone_back() {
        let look = |uptime_ms, stat: &str, eth: u64| {
            let table = format!(
                "Inter-|   Receive\n face |bytes\n    lo: 999 0 0 0 0 0 0 0 999 0\n  eth0:{eth} 0 0 0 0 0 0 0 {} 0\ndocker0: {eth} 0 0 0 0 0 0 0 1 0",
                eth / 2
            );
            Counters {
                uptime_ms,
                cpu_ticks: cpu_ticks(stat),
                net_bytes: net_bytes(&table, |name| name == "eth0"),
            }
        };
        let first = look(1_000, "cpu  100 0 100 700 100 0 0 0 50 0\ncpu0 1", 10_000);
        let second = look(11_000, "cpu  130 0 120 840 110 0 0 0 80 0", 60_000);
        let numbers = |last, now| rates(last, now).map(|it| it.and_then(|it| it.number()));
        assert_eq!(numbers(first, second), [Some(25.0), Some(5.0), Some(2.5)]);
        assert_eq!(numbers(second, look(12_000, "cpu x", 0)), [None; 3]);
    }

    #[test]
    fn a_pi_tells_its_voltage_and_another_box_has_none() {
        let hwmon = tempfile::tempdir().unwrap();
        for (dir, name, expected) in [
            ("hwmon0", "cpu_thermal\n", None),
            ("hwmon1", "rpi_volt\n", Some(true)),
        ] {
            let dir = hwmon.path().join(dir);
            std::fs::create_dir(&dir).unwrap();
            std::fs::write(dir.join("name"), name).unwrap();
            std::fs::write(dir.join("in0_lcrit_alarm"), "1\n").unwrap();
            assert_eq!(is_under_voltage(hwmon.path()), expected);
        }
    }
}
