//! Measuring processes, and printing figures.

use std::{
    fs,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

pub(crate) fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values
        .get((values.len() as f64 * share) as usize)
        .copied()
        .unwrap_or(f64::NAN)
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}

pub(crate) fn timed(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

/// The median time of a whole process, which must succeed.
pub(crate) fn time_process(runs: usize, command: &mut Command) -> f64 {
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    median((0..runs).map(|_| {
        timed(|| {
            assert!(
                command.status().unwrap().success(),
                "{:?} failed",
                command.get_args()
            )
        })
    }))
}

/// User and system time of all of a process's threads, in seconds.
pub(crate) fn cpu(pid: u32) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks: f64 = stat
        .rsplit_once(") ")
        .unwrap()
        .1
        .split(' ')
        .skip(11)
        .take(2)
        .map(|field| field.parse::<f64>().unwrap())
        .sum();
    ticks / rustix::param::clock_ticks_per_second() as f64
}

/// The same command under strace, which stops it only at its fsyncs. The process that is started is still the command's.
pub(crate) fn watching_fsyncs(
    command: &Command,
    log: &std::path::Path,
    delay: Duration,
) -> Command {
    let mut traced = Command::new("strace");
    traced
        .args([
            "-D",
            "-f",
            "-qq",
            "--seccomp-bpf",
            "-e",
            "trace=fsync,fdatasync",
            "-o",
        ])
        .arg(log);
    traced.args(
        (!delay.is_zero())
            .then(|| format!("--inject=fsync,fdatasync:delay_exit={}", delay.as_micros())),
    );
    traced
        .arg(command.get_program())
        .args(command.get_args())
        .current_dir(command.get_current_dir().unwrap());
    traced.envs(
        command
            .get_envs()
            .filter_map(|(key, value)| Some((key, value?))),
    );
    traced
}

/// Three significant digits, or all before the point.
pub(crate) fn short(value: f64) -> String {
    format!(
        "{value:.*}",
        (2.0 - value.max(0.1).log10().floor()).clamp(0.0, 2.0) as usize
    )
}

pub(crate) fn count(value: f64) -> String {
    match value {
        1e6.. => format!("{}M", short(value / 1e6)),
        1e3.. => format!("{}k", short(value / 1e3)),
        _ => short(value),
    }
}

pub(crate) fn time(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{} s", short(seconds)),
        1e-3.. => format!("{} ms", short(seconds * 1e3)),
        _ => format!("{} µs", short(seconds * 1e6)),
    }
}

pub(crate) fn megabytes(kib: u64) -> String {
    format!("{} MB", short(kib as f64 * 1_024.0 / 1e6))
}

pub(crate) fn heading(columns: &[&str]) {
    println!(
        "\n| {} |\n|{}",
        columns.join(" | "),
        "---|".repeat(columns.len())
    );
}

pub(crate) fn row(cells: &[&str]) {
    println!("| {} |", cells.join(" | "));
}
