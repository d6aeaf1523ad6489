//! How much the machine lets this process have.

use std::{fs, path::Path};

use rustix::process::{Resource, getrlimit};

/// For the stores, the listeners and the status page's connections.
const OTHER_DESCRIPTORS: u64 = 304;

/// The least of the machine's memory, that of each cgroup that the process is in, and its own limit.
pub(crate) fn memory_bytes() -> u64 {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let read = |file: &Path| fs::read_to_string(file).ok();
    let limits = [
        read("/proc/meminfo".as_ref()).and_then(|text| total_in(&text)),
        least_of_groups(&groups, read),
        getrlimit(Resource::Data).current,
        getrlimit(Resource::As).current,
    ];
    limits.into_iter().flatten().min().unwrap_or(u64::MAX)
}

fn total_in(meminfo: &str) -> Option<u64> {
    let total = meminfo
        .lines()
        .find_map(|line| line.strip_prefix("MemTotal:"))?;
    let kib: u64 = total.split_whitespace().next()?.parse().ok()?;
    Some(kib << 10)
}

/// `groups` has a line `number:controllers:path` for each hierarchy. A container sees its own group as the root.
fn least_of_groups(groups: &str, read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let mut limits = Vec::new();
    for line in groups.lines() {
        let (root, files, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", &["memory.max", "memory.high"][..], group),
            [_, "memory", group] => (
                "/sys/fs/cgroup/memory",
                &["memory.limit_in_bytes"][..],
                group,
            ),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let texts = files
                .iter()
                .filter_map(|file| read(&Path::new(root).join(group).join(file)));
            limits.extend(texts.filter_map(|text| text.trim().parse::<u64>().ok()));
        }
    }
    limits.into_iter().min()
}

/// How many MQTT sockets can be open at once.
pub(crate) fn sockets() -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let sockets = descriptors - OTHER_DESCRIPTORS.min(descriptors / 2);
    sockets.try_into().unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_group_counts_in_either_version_of_cgroups() {
        let read = |file: &Path| {
            Some(match file.to_str()? {
                "/sys/fs/cgroup/system.slice/roost.service/memory.max" => "max\n".into(),
                "/sys/fs/cgroup/system.slice/memory.max" => "268435456\n".into(),
                "/sys/fs/cgroup/memory/memory.limit_in_bytes" => "134217728\n".into(),
                _ => return None,
            })
        };
        assert_eq!(
            least_of_groups("0::/system.slice/roost.service\n", read),
            Some(256 << 20)
        );
        assert_eq!(
            least_of_groups("5:cpu:/\n4:memory:/docker/1f\n", read),
            Some(128 << 20)
        );
        assert_eq!(least_of_groups("0::/\n", read), None);
        assert_eq!(
            total_in("MemTotal:         437000 kB\nMemFree: 1 kB\n"),
            Some(437_000 << 10)
        );
    }
}
