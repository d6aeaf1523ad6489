//! What the kernel says about the box. Whatever is missing is left out.

use std::{collections::BTreeMap, fs};

pub(crate) fn read(path: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).trim().into())
}

/// As `packaging/static-agent` names them. The kernel's own name would be wrong for a 32-bit system on a 64-bit Pi.
fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "arm" if cfg!(target_feature = "v7") => "armv7",
        "arm" => "armv6",
        other => other,
    }
}

pub(crate) fn facts(is_packaged: bool) -> BTreeMap<String, String> {
    let kind = if is_packaged { " package" } else { "" };
    let uname = rustix::system::uname();
    let release = read("/etc/os-release").unwrap_or_default();
    let facts = [
        (
            roost_proto::Info::BUILD,
            Some(format!("{}{kind}", architecture())),
        ),
        ("host", Some(roost_host::host_name())),
        (
            "os",
            release
                .lines()
                .find_map(|line| Some(line.strip_prefix("PRETTY_NAME=")?.trim_matches('"').into())),
        ),
        ("kernel", Some(uname.release().to_string_lossy().into())),
        ("arch", Some(uname.machine().to_string_lossy().into())),
        (
            "cpus",
            std::thread::available_parallelism()
                .ok()
                .map(|count| count.to_string()),
        ),
        (
            "model",
            read("/proc/device-tree/model").map(|model| model.replace('\0', "")),
        ),
    ];
    facts
        .into_iter()
        .filter_map(|(key, value)| Some((key.into(), value?)))
        .collect()
}

/// When a process started, in clock ticks since the boot. With its id, that names it for good.
pub(crate) fn process_start(pid: i32) -> Option<i64> {
    read(&format!("/proc/{pid}/stat"))?
        .rsplit_once(") ")?
        .1
        .split(' ')
        .nth(19)?
        .parse()
        .ok()
}

/// Whether the SIGTERM that the agent has just had may be the machine's shutdown. Only systemd can say that it is not.
pub(crate) async fn may_be_going_down() -> bool {
    let answer = tokio::process::Command::new("systemctl")
        .arg("is-system-running")
        .output()
        .await;
    !answer.is_ok_and(|answer| {
        matches!(
            answer.stdout.trim_ascii(),
            b"running" | b"degraded" | b"starting"
        )
    })
}
