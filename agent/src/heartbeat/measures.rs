//! The numbers in a heartbeat. Whatever the kernel does not tell is left out.

use crate::system::read;

pub(super) fn load1() -> Option<f64> {
    read("/proc/loadavg")?.split(' ').next()?.parse().ok()
}

fn percent(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| (1_000.0 * part / whole).round() / 10.0)
}

pub(super) fn mem_used_pct() -> Option<f64> {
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
    percent(
        field("MemTotal:")? - field("MemAvailable:")?,
        field("MemTotal:")?,
    )
}

/// Of the root file system, as `df` counts it.
pub(super) fn disk_used_pct() -> Option<f64> {
    let disk = rustix::fs::statvfs("/").ok()?;
    let used = disk.f_blocks.saturating_sub(disk.f_bfree) as f64;
    percent(used, used + disk.f_bavail as f64)
}
