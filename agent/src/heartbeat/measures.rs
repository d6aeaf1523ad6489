//! The numbers in a heartbeat. Whatever the kernel does not tell is left out.

use crate::system::read;

pub(super) fn load1() -> Option<f64> {
    read("/proc/loadavg")?.split(' ').next()?.parse().ok()
}

pub(crate) fn percent(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| (1_000.0 * part / whole).round() / 10.0)
}

/// Two lines of /proc/meminfo, by their starts.
pub(crate) fn meminfo(names: [&str; 2]) -> Option<[f64; 2]> {
    let info = read("/proc/meminfo")?;
    let field = |name| {
        info.lines().find_map(|line| {
            line.strip_prefix(name)?
                .split_whitespace()
                .next()?
                .parse::<f64>()
                .ok()
        })
    };
    Some([field(names[0])?, field(names[1])?])
}

pub(super) fn mem_used_pct() -> Option<f64> {
    let [total, available] = meminfo(["MemTotal:", "MemAvailable:"])?;
    percent(total - available, total)
}

/// As `df` counts it.
pub(crate) fn disk_used_pct(path: &std::path::Path) -> Option<f64> {
    let disk = rustix::fs::statvfs(path).ok()?;
    let used = disk.f_blocks.saturating_sub(disk.f_bfree) as f64;
    percent(used, used + disk.f_bavail as f64)
}
