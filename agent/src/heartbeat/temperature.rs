//! The CPU's temperature, among a machine's many sensors.

use std::{fs, path::Path};

/// Parts of the names that Linux gives a sensor on the CPU, the most telling first. `acpitz` is not among them: it is
/// somewhere on the board, and often a constant.
const ON_THE_CPU: [&str; 10] = [
    "x86_pkg_temp",
    "coretemp",
    "k10temp",
    "zenpower",
    "k8temp",
    "cpu",
    "soc",
    "bcm2",
    "armada",
    "imx_thermal",
];
/// What a running chip can have. Sensors that are off report such values as -263 and 255.
const POSSIBLE_C: std::ops::Range<f64> = -40.0..130.0;

/// Each class of sensors, the file with a sensor's name, and the one with its reading in thousandths of a degree.
const CLASSES: [[&str; 3]; 2] = [
    ["thermal", "type", "temp"],
    ["hwmon", "name", "temp1_input"],
];

/// In °C. `classes` is `/sys/class`.
pub(crate) fn of_cpu(classes: &Path) -> Option<f64> {
    let mut sensors = Vec::new();
    for [class, name_file, reading_file] in CLASSES {
        for sensor in fs::read_dir(classes.join(class))
            .into_iter()
            .flatten()
            .flatten()
        {
            let name = fs::read_to_string(sensor.path().join(name_file))
                .unwrap_or_default()
                .to_ascii_lowercase();
            if let Some(rank) = ON_THE_CPU.iter().position(|part| name.contains(part)) {
                sensors.push((rank, sensor.path().join(reading_file)));
            }
        }
    }
    sensors.sort();
    // No other sensor is read: that could wake a disk.
    sensors.into_iter().find_map(|(_, file)| {
        let thousandths: f64 = fs::read_to_string(file).ok()?.trim().parse().ok()?;
        Some((thousandths / 100.0).round() / 10.0).filter(|degrees| POSSIBLE_C.contains(degrees))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measured(sensors: &[(&str, &str, &str)]) -> Option<f64> {
        let classes = tempfile::tempdir().unwrap();
        for (place, name, reading) in sensors {
            let [class, name_file, reading_file] = CLASSES[usize::from(place.starts_with("hwmon"))];
            let dir = classes.path().join(class).join(place);
            fs::create_dir_all(&dir).unwrap();
            fs::write(dir.join(name_file), format!("{name}\n")).unwrap();
            if !reading.is_empty() {
                fs::write(dir.join(reading_file), format!("{reading}\n")).unwrap();
            }
        }
        of_cpu(classes.path())
    }

    #[test]
    fn the_cpu_is_found_behind_a_first_zone_that_is_constant_unreadable_or_impossible() {
        for first in ["16800", "", "-263200"] {
            let acpi = ("thermal_zone0", "acpitz", first);
            assert_eq!(
                measured(&[acpi, ("thermal_zone1", "x86_pkg_temp", "51000")]),
                Some(51.0)
            );
            assert_eq!(
                measured(&[
                    acpi,
                    ("hwmon0", "nvme", "33850"),
                    ("hwmon1", "k10temp", "48125")
                ]),
                Some(48.1)
            );
            assert_eq!(
                measured(&[acpi, ("thermal_zone1", "iwlwifi_1", "40000")]),
                None
            );
        }
    }

    #[test]
    fn an_impossible_reading_of_the_cpu_gives_way_to_the_next_or_to_none() {
        let broken = ("thermal_zone0", "cpu-thermal", "-263200");
        assert_eq!(measured(&[broken]), None);
        assert_eq!(
            measured(&[broken, ("thermal_zone1", "soc-thermal", "44444")]),
            Some(44.4)
        );
        assert_eq!(
            measured(&[("thermal_zone0", "cpu-thermal", "48686")]),
            Some(48.7)
        );
    }
}
